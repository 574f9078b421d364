"""A model's files in the state folder. Every method blocks: call it through `durable.on_disk`.

models/NAME/files/SHA256     immutable: releases, indexes, and the files that they list
models/NAME/partial/SHA256   a download, each piece at its own offset
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from modeldrop.device.storage import durable
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.release import File, Piece, Release, decode_index
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import check_name, is_name

log = logging.getLogger(__name__)


@contextlib.contextmanager
def claim_folder(root: Path) -> Iterator[list[str]]:
    """Hold the state folder against other daemons, and give the names of its models."""
    try:
        durable.make_folder(root)
        # The folder itself is the lock, so a read-only disk can be locked too.
        descriptor = os.open(root, os.O_RDONLY)
    except OSError as error:
        raise Rejected(
            Code.BAD_CONFIG, f"cannot use the state folder {root}: {error.strerror} (--state-dir)"
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Rejected(
                Code.CONFLICT, f"another modeldrop is using {root}: give each its own --state-dir"
            ) from None
        yield sorted(p.name for p in root.glob("models/*") if is_name(p.name) and p.is_dir())
    finally:
        os.close(descriptor)


class Damaged(Unavailable):
    """A file of a stored release is missing, or no longer matches its digest."""

    def __init__(self, release: str) -> None:
        super().__init__(Code.DISK_ERROR, "a stored file is damaged")
        self.release = release


class Store:
    """One model's part of the folder."""

    def __init__(self, root: Path, model: str) -> None:
        self.model, self.folder = model, root / "models" / check_name(model, "model")

    def path(self, digest: str) -> Path:
        return self.folder / "files" / digest

    def partial(self, digest: str) -> Path:
        return self.folder / "partial" / digest

    def prepare(self) -> None:
        durable.make_folder(self.folder / "files")
        durable.make_folder(self.folder / "partial")

    def put(self, data: bytes) -> None:
        digest = digest_of(data)
        durable.write_durably(self.path(digest), data, self.partial(digest))

    def get(self, digest: str) -> bytes | None:
        """A small file, if it is there and whole."""
        return self.path(digest).read_bytes() if self.is_intact(digest) else None

    def is_intact(self, digest: str) -> bool:
        """A damaged file becomes a partial one, so that only its bad pieces are fetched again."""
        try:
            if _digest_of_file(self.path(digest)) == digest:
                return True
        except FileNotFoundError:
            return False
        except OSError as error:
            log.error("cannot read %s: %s", self.path(digest), error)
        with contextlib.suppress(OSError):
            self.path(digest).replace(self.partial(digest))
        return False

    def complete(self, file: File) -> None:
        partial = self.partial(file.sha256)
        os.truncate(partial, file.size)
        if _digest_of_file(partial) != file.sha256:
            partial.unlink()
            raise OSError(f"the pieces of {file.sha256} were right, but the file reads back wrong")
        durable.move_durably(partial, self.path(file.sha256))

    def release(self, digest: str) -> Release | None:
        data = self.get(digest)
        with contextlib.suppress(Rejected):
            return Release.decode(data) if data else None
        return None

    def pieces(self, file: File) -> list[Piece] | None:
        blobs = [self.get(digest) for digest in file.index]
        return None if None in blobs else decode_index(file, filter(None, blobs))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def unreachable(self, releases: Iterable[str]) -> list[Path]:
        kept: set[str] = set()
        for digest in releases:
            if (release := self.release(digest)) is None:
                raise Damaged(digest)
            kept.update([digest], *((file.sha256, *file.index) for file in release.files()))
        return [path for path in self.folder.glob("*/*") if path.name not in kept]

    def collect_garbage(self, releases: Iterable[str]) -> None:
        """Delete all that `releases` do not reach. Deletes nothing if one of them is unreadable."""
        for path in self.unreachable(releases):
            path.unlink()


def _digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
