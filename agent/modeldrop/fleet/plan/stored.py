"""Releases that a fleet file names by digest, in a folder that is laid out as a mirror is."""

import contextlib
from pathlib import Path

from modeldrop.fleet.broker.connection import Connection
from modeldrop.fleet.release.build import BuiltRelease
from modeldrop.fleet.release.chunking import ChunkSet, Place
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, Release, decode_index
from modeldrop.protocol.schema import digest_of


async def save_release(connection: Connection, model: str, digest: str, folder: Path) -> None:
    """Copy it from the broker, with a few blobs in memory at a time."""
    blobs = await connection.blobs.read(model, [digest])
    release = Release.decode(blobs[digest])
    release.check_supported()
    files = {file.sha256: file for file in release.files()}
    blobs |= await connection.blobs.read(model, (n for file in files.values() for n in file.index))
    folder.mkdir(parents=True, exist_ok=True)
    for file in files.values():
        offsets: dict[str, list[int]] = {}
        for piece in decode_index(file, (blobs[name] for name in file.index)):
            offsets.setdefault(piece.sha256, []).append(piece.offset)
        draft = folder / f".{file.sha256}"
        with draft.open("wb") as copy:
            async with contextlib.aclosing(connection.blobs.pull(model, offsets)) as pieces:
                async for name, data in pieces:
                    for offset in offsets[name]:
                        copy.seek(offset)
                        copy.write(data)
        draft.replace(folder / file.sha256)
    for name, data in blobs.items():
        (folder / name).write_bytes(data)


def load_release(folder: Path, digest: str) -> BuiltRelease:
    """Every blob is checked, so that a damaged folder stops `apply` before it publishes."""
    chunks = ChunkSet()

    def check(name: str, path: Path, offset: int = 0, size: int = MAX_BLOB_BYTES) -> bytes:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read(size)
        except OSError as error:
            raise Rejected(
                Code.BLOB_MISSING,
                f"the release is not whole on the broker, and {path} cannot be read "
                f"({error.strerror}): restore it, or name the model's `files`",
            ) from None
        if digest_of(data) != name:
            raise Rejected(
                Code.BLOB_CORRUPT, f"{path} was changed, perhaps by git's conversion of line ends"
            )
        chunks.blobs[name] = Place(path, offset, len(data))
        return data

    release = Release.decode(check(digest, folder / digest))
    release.check_supported()
    for file in release.files():
        for piece in decode_index(file, (check(name, folder / name) for name in file.index)):
            check(piece.sha256, folder / file.sha256, piece.offset, piece.size)
    return BuiltRelease(release, digest, chunks, content="", loads={}, interface=None)
