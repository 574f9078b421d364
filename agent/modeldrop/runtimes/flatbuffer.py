"""Reads a FlatBuffers table by field number. Standard library only.

Generated readers would cost each worker hundreds of imports for the sake of three fields, and
none is published for the schema of TFLite's metadata.
"""

import struct
from mmap import mmap
from typing import Any, Self

Bytes = bytes | mmap


class Table:
    """Every method raises struct.error where the file is cut short or damaged."""

    def __init__(self, data: Bytes, at: int) -> None:
        self._data, self._at = data, at

    @classmethod
    def root(cls, data: Bytes) -> Self:
        return cls(data, struct.unpack_from("<I", data)[0])

    def number(self, field: int, code: str) -> Any:
        """A scalar, in the notation of `struct`. An absent one reads as 0."""
        at = self._field(field)
        return self._read(code, at) if at else 0

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        at, count = self.vector(field, struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self._data, at)

    def blob(self, field: int) -> bytes:
        at, count = self.vector(field, 1)
        return self._data[at : at + count]

    def text(self, field: int) -> str:
        return self.blob(field).decode(errors="replace")

    def texts(self, field: int) -> list[str]:
        starts = (item._at for item in self.tables(field))
        return [
            self._data[at + 4 : at + 4 + self._read("I", at)].decode(errors="replace")
            for at in starts
        ]

    def table(self, field: int) -> "Table | None":
        at = self._field(field)
        return Table(self._data, self._follow(at)) if at else None

    def tables(self, field: int) -> "list[Table]":
        at, count = self.vector(field, 4)
        return [Table(self._data, self._follow(at + 4 * index)) for index in range(count)]

    def _read(self, code: str, at: int) -> Any:
        if at < 0:
            raise struct.error("an offset points before the start of the file")
        return struct.unpack_from("<" + code, self._data, at)[0]

    def _follow(self, at: int) -> int:
        return at + int(self._read("I", at))

    def _field(self, field: int) -> int:
        vtable, slot = self._at - self._read("i", self._at), 4 + 2 * field
        offset: int = self._read("H", vtable + slot) if slot < self._read("H", vtable) else 0
        return offset and self._at + offset

    def vector(self, field: int, item_bytes: int) -> tuple[int, int]:
        """Where its items start, and their number."""
        at = self._field(field)
        if not at:
            return 0, 0
        at = self._follow(at)
        count: int = self._read("I", at)
        if at + 4 + count * item_bytes > len(self._data):
            raise struct.error("a vector runs past the end of the file")
        return at + 4, count
