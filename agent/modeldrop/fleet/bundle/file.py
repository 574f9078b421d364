"""Writing and reading a bundle, one member at a time.

A bundle is an uncompressed ustar archive: a header, documents and blobs in any order, and the
SHA-256 of all the bytes before it. Nothing is ever extracted, and no name decides where anything
goes. Members are read with `TarInfo` alone, because `TarFile` takes a cut archive for a shorter
one, and reads an extended header of any size into memory.
"""

import contextlib
import hashlib
import os
import secrets
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from modeldrop.fleet.bundle.documents import Entry
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES
from modeldrop.protocol.schema import Versioned, digest_of
from modeldrop.protocol.signing import MAX_ENVELOPE_BYTES

MAX_BUNDLE_BYTES = 16 << 30
MAX_BLOBS = 500_000
MAX_DOCUMENTS = 50_000
MAX_DOCUMENT_BYTES = 128 << 20
"""Of all documents together, which a reader holds in memory."""

_HEADER, _CHECKSUM = "modeldrop-bundle.json", "checksum"
_MAX_MEMBER_BYTES = max(MAX_BLOB_BYTES, MAX_ENVELOPE_BYTES)
_END = bytes(2 * tarfile.BLOCKSIZE)


class BundleHeader(Versioned):
    """The first member."""


class BundleFull(Rejected):
    """One of the limits above is passed."""


class _Totals:
    """The limits of a bundle. Writers keep to them too, so that what is written can be read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts = dict.fromkeys(("bytes", "blobs", "documents", "bytes of documents"), 0)

    def add(self, what: str, amount: int, limit: int) -> None:
        self._counts[what] += amount
        if self._counts[what] > limit:
            raise BundleFull(Code.TOO_LARGE, f"{self._path}: a bundle holds {limit} {what} at most")

    def add_document(self, envelope: bytes) -> None:
        self.add("documents", 1, MAX_DOCUMENTS)
        self.add("bytes of documents", len(envelope), MAX_DOCUMENT_BYTES)


class BundleWriter:
    """Make one with `write_bundle`. What is added twice is stored once."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._running, self._totals = file, hashlib.sha256(), _Totals(path)
        self._names: set[str] = set()
        self._totals.add("bytes", len(_END), MAX_BUNDLE_BYTES)
        self._add(_HEADER, BundleHeader().encode())

    def add_document(self, envelope: bytes) -> None:
        """A deployment, settings or a version of the fleet's keys, signed or not yet."""
        Entry.read(envelope)
        if (name := f"documents/{digest_of(envelope)}") not in self._names:
            self._totals.add_document(envelope)
            self._add(name, envelope)

    def add_blob(self, data: bytes) -> None:
        if len(data) > MAX_BLOB_BYTES:
            raise Rejected(Code.TOO_LARGE, f"a blob has {MAX_BLOB_BYTES} bytes at most")
        if not self.has_blob(digest := digest_of(data)):
            self._totals.add("blobs", 1, MAX_BLOBS)
            self._add(f"blobs/{digest}", data)

    def has_blob(self, digest: str) -> bool:
        return f"blobs/{digest}" in self._names

    def _finish(self) -> None:
        self._add(_CHECKSUM, self._running.hexdigest().encode())
        self._file.write(_END)

    def _add(self, name: str, data: bytes) -> None:
        member = _member(name, data)
        self._totals.add("bytes", len(member), MAX_BUNDLE_BYTES)
        self._names.add(name)
        self._running.update(member)
        self._file.write(member)


def _member(name: str, data: bytes) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)


@contextlib.contextmanager
def write_bundle(path: Path) -> Iterator[BundleWriter]:
    """Nothing is written to `path` if the block raises."""
    with replacing(path) as file:
        writer = BundleWriter(file, path)
        yield writer
        writer._finish()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` is replaced in one step when the block ends, and not at all if it raises."""
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise Rejected(Code.BAD_INPUT, f"{path} is not a regular file, so it cannot be replaced")
    if not real.parent.is_dir():
        raise Rejected(Code.NOT_FOUND, f"{path} cannot be written: its folder does not exist")
    draft = real.with_name(f".{real.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("xb") as file:
            if real.exists():
                with contextlib.suppress(PermissionError):  # a FAT stick has no modes
                    draft.chmod(stat.S_IMODE(real.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # Windows cannot open a folder
        folder = os.open(real.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def save_bundle(path: Path, envelopes: Iterable[bytes], blobs: Iterable[bytes] = ()) -> None:
    """Pass `blobs` as a generator, and only one is in memory at a time."""
    with write_bundle(path) as writer:
        for envelope in envelopes:
            writer.add_document(envelope)
        for data in blobs:
            writer.add_blob(data)


class Bundle:
    """Make one with `open_bundle`. It holds the documents, and the place of each blob."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.path, self._file = path, file
        self.entries: list[Entry] = []
        self.sizes: dict[str, int] = {}
        """Of each blob, by digest."""
        self._offsets: dict[str, int] = {}
        self._read_all()

    def read_blob(self, digest: str) -> bytes:
        self._file.seek(self._offsets[digest])
        data = self._file.read(self.sizes[digest])
        if digest_of(data) != digest:
            raise Rejected(Code.BLOB_CORRUPT, f"{self.path} changed while it was being read")
        return data

    def was_replaced(self) -> bool:
        return not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())

    def close(self) -> None:
        self._file.close()

    def _read_all(self) -> None:
        totals, running = _Totals(self.path), hashlib.sha256()
        totals.add("bytes", os.fstat(self._file.fileno()).st_size, MAX_BUNDLE_BYTES)
        if self._file.read(len(_HEADER) + 1) != f"{_HEADER}\0".encode():
            raise Rejected(
                Code.MALFORMED,
                f"{self.path} is not a bundle, as `export` and `--out` write them "
                "(if it was compressed, decompress it first)",
            )
        self._file.seek(0)
        while True:
            offset = self._file.tell()
            name, data, member = self._next_member()
            if name == _CHECKSUM:
                break
            running.update(member)
            if offset == 0:
                BundleHeader.decode(data).check_supported()
            elif name == f"blobs/{(digest := digest_of(data))}":
                totals.add("blobs", 1, MAX_BLOBS)
                self.sizes[digest], self._offsets[digest] = len(data), offset + tarfile.BLOCKSIZE
            elif name == f"documents/{digest}":
                totals.add_document(data)
                self._add_entry(data)
            else:
                raise self._altered(f"the member {name!r} is not named after its content")
        if member != _member(_CHECKSUM, running.hexdigest().encode()):
            raise self._altered("its checksum is wrong")
        if self._take(len(_END)) != _END or self._file.read(1):
            raise self._altered("something follows its checksum")

    def _add_entry(self, envelope: bytes) -> None:
        try:
            self.entries.append(Entry.read(envelope))
        except Rejected as error:
            where = f"{self.path}: document {len(self.entries) + 1}"
            raise Rejected(error.code, f"{where}: {error}") from None

    def _next_member(self) -> tuple[str, bytes, bytes]:
        """Its name, its content, and all its bytes as they stand in the file."""
        offset, block = self._file.tell(), self._take(tarfile.BLOCKSIZE)
        try:
            info = tarfile.TarInfo.frombuf(block, "ascii", "replace")
        except tarfile.HeaderError:
            raise self._altered(f"there is no tar header at byte {offset}") from None
        if info.type != tarfile.REGTYPE:
            raise self._altered(f"the member {info.name!r} is not a plain file")
        if not 0 <= info.size <= _MAX_MEMBER_BYTES:
            raise Rejected(
                Code.TOO_LARGE,
                f"{self.path}: the member {info.name!r} has {info.size} bytes, and the limit is "
                f"{_MAX_MEMBER_BYTES}",
            )
        padded = self._take(info.size + -info.size % tarfile.BLOCKSIZE)
        return info.name, padded[: info.size], block + padded

    def _take(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise Rejected(
                Code.MALFORMED,
                f"{self.path} is cut short after {self._file.tell()} bytes: copy it again",
            )
        return data

    def _altered(self, how: str) -> Rejected:
        return Rejected(Code.MALFORMED, f"{self.path} is damaged or was altered: {how}")


@contextlib.contextmanager
def open_bundle(path: Path) -> Iterator[Bundle]:
    """Raises unless the whole file is sound. It does not verify signatures."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise Rejected(Code.BAD_INPUT, f"{path} is not a regular file, so it cannot be a bundle")
    with path.open("rb", buffering=0) as file:
        yield Bundle(file, path)
