"""The releases in a bundle: checked against their digests, and written out for a mirror."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from modeldrop.fleet.bundle.file import MAX_BLOBS, MAX_BUNDLE_BYTES, Bundle, replacing
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, File, Release, decode_index

_MAX_INDEXES = 2 * MAX_BLOBS * 36 // MAX_BLOB_BYTES  # an index has 36 bytes for each piece


@dataclass(frozen=True)
class WholeRelease:
    """A release of which the bundle has every blob."""

    digest: str
    release: Release
    blobs: tuple[str, ...]
    """The release's own blob is the last, so that it is published after all that it names."""


def decode_release(data: bytes) -> Release:
    """Its size is limited, since a few blobs can list one piece any number of times."""
    release = Release.decode(data)
    release.check_supported()
    files = set(release.files())
    size, indexes = sum(file.size for file in files), sum(len(file.index) for file in files)
    if size > MAX_BUNDLE_BYTES or indexes > _MAX_INDEXES:
        raise Rejected(
            Code.TOO_LARGE,
            f"version {release.version} has {size} bytes in {indexes} indexes, and the limits of "
            f"a bundle are {MAX_BUNDLE_BYTES} and {_MAX_INDEXES}",
        )
    return release


class Releases:
    """Remembers which files of one bundle were checked, since releases share most of theirs."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._found: dict[str, WholeRelease | None] = {}
        self._sound: set[File] = set()

    def find(self, digest: str) -> WholeRelease | None:
        """None if a blob is missing. Raises if the blobs do not make the files that it lists."""
        if digest not in self._found:
            self._found[digest] = self._read(digest) if digest in self._bundle.sizes else None
        return self._found[digest]

    def fill_mirror(self, whole: WholeRelease, folder: Path) -> None:
        """Write the files, the indexes and the release, each named by its digest."""
        folder.mkdir(parents=True, exist_ok=True)
        files = set(whole.release.files())
        contents = {file.sha256: self._pieces(file) for file in files}
        for name in (*(name for file in files for name in file.index), whole.digest):
            contents[name] = [name]
        for name, blobs in contents.items():
            with replacing(folder / name) as written:
                written.writelines(self._content(blobs))

    def _read(self, digest: str) -> WholeRelease | None:
        release, blobs = decode_release(self._bundle.read_blob(digest)), dict[str, None]()
        present = self._bundle.sizes.keys()
        for file in dict.fromkeys(release.files()):
            if not (present >= set(file.index) and present >= set(pieces := self._pieces(file))):
                return None
            self._check(file, pieces)
            blobs |= dict.fromkeys((*pieces, *file.index))
        blobs.pop(digest, None)
        return WholeRelease(digest, release, (*blobs, digest))

    def _pieces(self, file: File) -> list[str]:
        pieces, sizes = decode_index(file, self._content(file.index)), self._bundle.sizes
        if any(sizes.get(piece.sha256, piece.size) != piece.size for piece in pieces):
            raise self._mismatch(file)
        return [piece.sha256 for piece in pieces]

    def _check(self, file: File, pieces: Iterable[str]) -> None:
        if file not in self._sound:
            running = hashlib.sha256()
            for data in self._content(pieces):
                running.update(data)
            if running.hexdigest() != file.sha256:
                raise self._mismatch(file)
            self._sound.add(file)

    def _content(self, blobs: Iterable[str]) -> Iterator[bytes]:
        return map(self._bundle.read_blob, blobs)

    def _mismatch(self, file: File) -> Rejected:
        return Rejected(
            Code.MALFORMED,
            f"{self._bundle.path}: the pieces that a release lists for file {file.sha256} do not "
            "make that file",
        )
