"""Reads .npy and .npz jobs. Sizes are checked before memory is spent, and nothing is unpickled."""

import functools
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from modeldrop.runtimes.base import Array, datatype_of
from modeldrop.worker.tensors import MAX_RANK, Shape, bad_input, check_size

MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 4096
_MAX_ARRAYS = 256


def read_npy(data: bytes) -> Array:
    length_bytes = 2 if data[6:7] == b"\x01" else 4
    start = 8 + length_bytes + int.from_bytes(data[8 : 8 + length_bytes], "little")
    if start > min(len(data), _MAX_HEADER_BYTES):
        raise bad_input(f"the .npy header is cut short, or longer than {_MAX_HEADER_BYTES} bytes")
    shape, fortran, dtype = _read_header(data[:start])
    size = math.prod(shape) * dtype.itemsize
    if len(data) - start != size or not dtype.itemsize:
        raise bad_input(
            f"the .npy file holds {len(data) - start} bytes of values, and {dtype.name} "
            f"{list(shape)} needs {size}"
        )
    return np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")


@functools.lru_cache(maxsize=32)
def _read_header(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    """numpy parses the header as Python source, which takes longer than a small model runs."""
    stream = io.BytesIO(header)
    try:
        with warnings.catch_warnings(action="ignore"):
            old = npy_format.read_magic(stream) == (1, 0)
            read = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
            shape, fortran, dtype = read(stream)
    except Exception:  # Whatever Python's own parser raises.
        raise bad_input("the .npy header is damaged") from None
    if dtype.hasobject:
        raise bad_input("the .npy file holds pickled objects: save an array of numbers or text")
    if datatype_of(dtype) is None:
        raise bad_input(f"the .npy file holds {dtype.name}, which no model takes")
    if len(shape) > MAX_RANK or any(type(size) is not int or size < 0 for size in shape):
        raise bad_input(f"the .npy shape must be up to {MAX_RANK} sizes, none of them negative")
    return shape, fortran, dtype


def read_npz(
    data: bytes, limit_bytes: int, check_names: Callable[[list[str]], object]
) -> dict[str, Array]:
    import zipfile  # Most workers never meet one.

    if data.count(b"PK\x01\x02") > _MAX_ARRAYS:
        raise bad_input(f"the .npz file holds more than {_MAX_ARRAYS} arrays")
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except Exception:  # zipfile has half a dozen ways to say so.
        raise bad_input("the .npz file is cut short or damaged") from None
    members = archive.infolist()
    names = [member.filename.removesuffix(".npy") for member in members]
    check_names(names)
    check_size(sum(member.file_size for member in members), limit_bytes)
    # zipfile bounds the output of deflate, but not that of bzip2 or LZMA.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise bad_input("the .npz file must be written by numpy.savez or savez_compressed")
    try:
        contents = [archive.open(member).read(member.file_size) for member in members]
    except MemoryError:
        raise
    except Exception:
        raise bad_input("the .npz file is cut short or damaged") from None
    return dict(zip(names, map(read_npy, contents), strict=True))
