"""Writing a release's files into the folder of an HTTPS mirror."""

import hashlib
import shutil
from pathlib import Path

from modeldrop.fleet.release.build import BuiltRelease
from modeldrop.protocol.errors import Code, Rejected


def fill_mirror(built: BuiltRelease, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for digest, source in built.chunks.whole.items():
        draft = folder / f".{digest}"
        if isinstance(source, bytes):
            draft.write_bytes(source)
        else:
            shutil.copyfile(source, draft)
            with draft.open("rb") as copy:
                unchanged = hashlib.file_digest(copy, "sha256").hexdigest() == digest
            if not unchanged:
                draft.unlink()
                raise Rejected(Code.BAD_MODEL, f"{source} changed during the push: push again")
        draft.replace(folder / digest)
