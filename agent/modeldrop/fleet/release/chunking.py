"""Cutting files into blobs where their content says to, so that an edit changes few of them."""

import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, File, Piece, encode_index
from modeldrop.protocol.schema import digest_of

_MIN_BYTES = MAX_BLOB_BYTES // 2
_WINDOW_BYTES = 8
_MIX = np.uint64(0x9E3779B97F4A7C15)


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
        pieces, offset, running = [], 0, hashlib.sha256()
        with _open(source) as file:
            ahead = file.read(MAX_BLOB_BYTES + 1)
            while ahead:
                size = _cut(ahead)
                pieces.append(Piece(digest_of(ahead[:size]), offset, size))
                self.blobs[pieces[-1].sha256] = Place(source, offset, size)
                running.update(ahead[:size])
                offset, ahead = offset + size, ahead[size:] + file.read(size)
        self.whole[running.hexdigest()] = source
        index = tuple(map(self.add_blob, encode_index(pieces)))
        return File(sha256=running.hexdigest(), size=offset, index=index)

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


def _open(source: Path | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _cut(ahead: bytes) -> int:
    """After the eight bytes with the highest hash: a place that an insertion does not move."""
    if len(ahead) <= MAX_BLOB_BYTES:
        return len(ahead)
    count, start = MAX_BLOB_BYTES - _MIN_BYTES + 1, _MIN_BYTES - _WINDOW_BYTES
    windows = np.ndarray((count,), "<u8", ahead, start, (1,))
    return MAX_BLOB_BYTES - int((windows * _MIX)[::-1].argmax())
