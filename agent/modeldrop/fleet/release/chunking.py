"""Cutting files into blobs where their content says to, so that an edit changes few of them."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, File, Piece, Release, encode_index
from modeldrop.protocol.schema import digest_of

_MIN_BYTES = MAX_BLOB_BYTES // 2
_WINDOW_BYTES = 8
_SEED = 0x9E3779B97F4A7C15


class Place(NamedTuple):
    source: Path | bytes
    offset: int
    size: int


@dataclass
class ChunkSet:
    """Where each blob of a release can be read, so that no model is held in memory."""

    blobs: dict[str, Place] = field(default_factory=dict)
    whole: dict[str, Path | bytes] = field(default_factory=dict)
    """What a mirror holds: files, indexes and the release."""

    def add_file(self, source: Path | bytes) -> File:
        return self.add_pieces(source, cut(source))

    def add_pieces(self, source: Path | bytes, contents: Iterable[bytes]) -> File:
        """`contents`, joined, are what `source` holds."""
        pieces, offset, running = [], 0, hashlib.sha256()
        for data in contents:
            pieces.append(Piece(digest_of(data), offset, len(data)))
            self.blobs[pieces[-1].sha256] = Place(source, offset, len(data))
            running.update(data)
            offset += len(data)
        self.whole[running.hexdigest()] = source
        index = tuple(map(self.add_blob, encode_index(pieces)))
        return File(sha256=running.hexdigest(), size=offset, index=index)

    def finished(self, release: Release) -> Release:
        """The release as it is published, once all its files have been added."""
        return release

    def add_blob(self, data: bytes) -> str:
        digest = digest_of(data)
        self.blobs[digest], self.whole[digest] = Place(data, 0, len(data)), data
        return digest

    def read(self, digest: str) -> bytes:
        place = self.blobs[digest]
        with _open(place.source) as file:
            file.seek(place.offset)
            data = file.read(place.size)
        if digest_of(data) != digest:
            raise Rejected(Code.BAD_MODEL, f"{place.source!s} changed during the push: push again")
        return data


def cut(
    source: Path | bytes, max_bytes: int = MAX_BLOB_BYTES, seed: int = _SEED
) -> Iterator[bytes]:
    """A file's pieces. Another `seed`, of 64 bits, cuts at other places."""
    mix = np.uint64(seed | 1)
    with _open(source) as file:
        ahead = file.read(max_bytes + 1)
        while ahead:
            size = _piece_bytes(ahead, max_bytes, mix)
            yield ahead[:size]
            ahead = ahead[size:] + file.read(size)


def _open(source: Path | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _piece_bytes(ahead: bytes, max_bytes: int, mix: np.uint64) -> int:
    """After the eight bytes with the highest hash: a place that an insertion does not move."""
    if len(ahead) <= max_bytes:
        return len(ahead)
    count, start = max_bytes - _MIN_BYTES + 1, _MIN_BYTES - _WINDOW_BYTES
    windows = np.ndarray((count,), "<u8", ahead, start, (1,))
    return max_bytes - int((windows * mix)[::-1].argmax())
