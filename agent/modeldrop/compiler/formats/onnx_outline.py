"""An ONNX file without its weights. Protobuf's parsers read a whole message into memory."""

import io
from pathlib import Path
from typing import BinaryIO

# ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_PATH_TO_WEIGHTS = (7, 5, 9)
_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def outline(path: Path) -> tuple[bytes, int]:
    """The model with one byte in place of each initializer's data, and how many bytes that saves.

    Raises ValueError if the file is cut short or damaged.
    """
    with path.open("rb") as file:
        return _message(file, path.stat().st_size, _PATH_TO_WEIGHTS)


def _message(file: BinaryIO, end: int, fields: tuple[int, ...]) -> tuple[bytes, int]:
    kept, saved = bytearray(), 0
    while file.tell() < end:
        tag = _read_varint(file)
        kept += _varint(tag)
        field, kind = divmod(tag, 8)
        if kind == _VARINT:
            kept += _varint(_read_varint(file))
            continue
        size = _read_varint(file) if kind == _LENGTH else _FIXED_BYTES.get(kind)
        if size is None or file.tell() + size > end:
            raise ValueError("a field runs past the end of its message")
        if (field, kind) != (fields[0], _LENGTH) or not size:
            value = file.read(size)
        elif fields[1:]:
            value, inner = _message(file, file.tell() + size, fields[1:])
            saved += inner
        else:
            file.seek(size, io.SEEK_CUR)
            value, saved = b"\0", saved + size - 1
        kept += _varint(len(value)) + value if kind == _LENGTH else value
    if file.tell() > end:
        raise ValueError("a number runs past the end of its message")
    return bytes(kept), saved


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a number has no end")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
