"""Makes the arrays that a job brings fit the tensors that a model takes."""

import functools
import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import DTYPES, Array, TensorSpec, datatype_of

MAX_RANK = 16
MAX_BATCH = 4096
Shape = tuple[int, ...]

_LENGTH = struct.Struct("<I")
_STRUCT_CODES = dict(zip(DTYPES, "?BHIQbhiqefd", strict=False))


def bad_input(message: str) -> Rejected:
    return Rejected(Code.BAD_INPUT, message)


def shown(value: object) -> str:
    """A sender's value, short and with its control characters escaped."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = repr(value[:64] if isinstance(value, str) else value)
    return {"None": "null", "True": "true", "False": "false"}.get(text, text)


def described(spec: TensorSpec) -> str:
    return f"{spec.name} ({spec.datatype} {'of any shape' if spec.any_rank else list(spec.shape)})"


def require_memory(size_bytes: int) -> None:
    """Raise MemoryError unless this much could be allocated. No page of it is touched."""
    np.empty(size_bytes, np.uint8)


def check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise Rejected(
            Code.TOO_LARGE,
            f"the inputs would take {size_bytes} bytes, and the limit is {limit_bytes}",
        )


def matches(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (size, -1) for size, wanted in zip(shape, pattern, strict=True)
    )


def smallest(pattern: Shape) -> Shape:
    return tuple(abs(size) for size in pattern)


@functools.lru_cache(maxsize=256)
def _fitted_shape(shape: Shape, pattern: Shape) -> Shape | None:
    """Dimensions of 1 may be left out, and a batch may stand where the model takes one item."""
    for candidate in (shape, (1, *shape)):
        if matches(candidate, pattern):
            return candidate
    batched = pattern[:1] in ((1,), (-1,))
    if batched and matches(shape[1:], pattern[1:]) and shape:
        return shape
    if -1 in pattern[batched:]:
        return None
    one = smallest(pattern)
    solid = [size for size in one if size != 1]
    if [size for size in shape if size != 1] in (solid, [math.prod(one)]):
        return one
    if batched and len(shape) > 1 and [size for size in shape[1:] if size != 1] == solid:
        return (shape[0], *one[1:])
    return None


def can_take(spec: TensorSpec, shape: Shape) -> bool:
    """Whether the shape fits, as a whole or as one step of a series."""
    patterns = (spec.shape, spec.shape[-1:])
    return spec.any_rank or any(_fitted_shape(shape, p) is not None for p in patterns)


def fit(array: Array, spec: TensorSpec) -> Array:
    """The array in the input's type and rank. Its first dimension may still hold a batch."""
    if array.shape != spec.shape and not spec.any_rank:
        shape = _fitted_shape(array.shape, spec.shape)
        if shape is None or not (array.size or matches(array.shape, spec.shape)):
            raise bad_input(f"input {described(spec)} cannot take the shape {list(array.shape)}")
        if shape != array.shape:
            array = array.reshape(shape)
    dtype = DTYPES[spec.datatype]
    if array.dtype != dtype:
        array = _cast(array, dtype, spec)
    return array if array.flags.c_contiguous else array.copy(order="C")


def _cast(array: Array, dtype: np.dtype[Any], spec: TensorSpec) -> Array:
    """Only conversions that need no guess about what the numbers mean."""
    sent, kind = datatype_of(array.dtype), array.dtype.kind
    if not array.size:
        return np.empty(array.shape, dtype)
    if sent == spec.datatype:
        return _utf8(array, spec.name) if kind == "U" else array.astype(dtype)
    if kind == "f" and spec.scale:
        if np.isnan(array).any():
            raise bad_input(f"input {described(spec)} is quantised, so it cannot take NaN")
        return quantize(array, spec)
    if kind == dtype.kind == "f":
        cast = array.astype(dtype)
        if np.isinf(cast).sum() == np.isinf(array).sum():
            return cast
    elif kind in "iu" and dtype.kind in "iu" and not spec.scale:
        if np.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= np.iinfo(dtype).max:
            return array.astype(dtype)
    else:
        other = ", or FP32 to be quantised" if spec.scale else ""
        raise bad_input(
            f"input {spec.name} takes {spec.datatype}{other}, not {sent or array.dtype.name}"
        )
    raise bad_input(f"input {spec.name} has values outside the range of {spec.datatype}")


def _utf8(array: Array, name: str) -> Array:
    # numpy trusts its text to be valid, and fails badly where it is not.
    try:
        text = array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    except UnicodeDecodeError:
        raise bad_input(f"input {name} holds characters that are not Unicode") from None
    width = len(text) // array.size
    items = (text[at : at + width].rstrip("\0") for at in range(0, len(text), width))
    return _strings([item.encode() for item in items], array.shape)


def quantize(real: Array, spec: TensorSpec) -> Array:
    dtype = DTYPES[spec.datatype]
    precise: Any = np.float32 if dtype.itemsize < 4 else np.float64
    steps = np.rint(real.astype(precise, copy=False) / precise(spec.scale or 1)) + spec.zero_point
    return np.asarray(steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


def dequantize(array: Array, spec: TensorSpec) -> Array:
    if not spec.scale:
        return array
    return np.asarray((array.astype(np.float32) - spec.zero_point) * np.float32(spec.scale))


def from_json(data: Any, datatype: str, shape: Shape | None, name: str) -> Array:
    """`data` is flat or nested. Without a `shape`, its nesting is the shape."""
    values, nesting = _flatten(data, name)
    if shape is None:
        shape = nesting
    elif len(values) != math.prod(shape):
        raise bad_input(
            f"input {name} has {len(values)} values, and its shape {list(shape)} "
            f"needs {math.prod(shape)}"
        )
    elif len(nesting) > 1 and [n for n in nesting if n != 1] != [n for n in shape if n != 1]:
        raise bad_input(f"input {name} is nested as {list(nesting)}, not as {list(shape)}")
    if datatype == "BYTES":
        _demand_all(values, lambda value: isinstance(value, str), name, "text")
        return _strings([value.encode() for value in values], shape)
    if datatype == "BOOL":
        _demand_all(values, lambda value: value in (0, 1), name, "true or false")
    return np.ndarray(shape, DTYPES[datatype], _pack(values, datatype, name))


def _flatten(data: Any, name: str) -> tuple[list[Any], Shape]:
    if not isinstance(data, list):
        return [data], ()
    nesting = [len(data)]
    while data and type(data[0]) is list:
        size = len(data[0])
        if len(nesting) == MAX_RANK:
            raise bad_input(f"input {name} is nested more than {MAX_RANK} deep")
        if set(map(type, data)) != {list} or set(map(len, data)) != {size}:
            raise bad_input(f"input {name} has rows of different lengths")
        nesting.append(size)
        data = list(chain.from_iterable(data))
    return data, tuple(nesting)


def _pack(values: list[Any], datatype: str, name: str) -> bytes:
    """`struct` is faster than numpy at this, and neither wraps, truncates nor parses text."""
    layout = f"<{len(values)}{_STRUCT_CODES[datatype]}"
    try:
        return bytes(values) if datatype == "UINT8" else struct.pack(layout, *values)
    except (struct.error, TypeError, ValueError, OverflowError):
        _demand_all(values, lambda value: isinstance(value, int | float), name, "a number")
    if DTYPES[datatype].kind == "f":
        raise bad_input(f"input {name} has values outside the range of {datatype}")
    low, high = np.iinfo(DTYPES[datatype]).min, np.iinfo(DTYPES[datatype]).max
    wanted = f"a whole number from {low} to {high} ({datatype})"
    _demand_all(values, lambda value: low <= value <= high and value % 1 == 0, name, wanted)
    return struct.pack(layout, *map(int, values))


def _demand_all(values: Sequence[Any], is_good: Any, name: str, wanted: str) -> None:
    for position, value in enumerate(values):
        if not is_good(value):
            raise bad_input(f"value {position} of input {name} is {shown(value)}, not {wanted}")


def _strings(items: list[bytes], shape: Shape) -> Array:
    return np.array(items, object).reshape(shape)


def _unpack_strings(data: bytes, shape: Shape, name: str) -> Array:
    items: list[bytes] = []
    at, count = 0, math.prod(shape)
    while at + _LENGTH.size <= len(data) and len(items) < count:
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        items.append(data[start:at])
    if at != len(data) or len(items) != count:
        raise bad_input(f"the bytes of input {name} are not {count} strings, each after its length")
    return _strings(items, shape)


def from_bytes(data: bytes | bytearray, datatype: str, shape: Shape, name: str) -> Array:
    if datatype == "BYTES":
        return _unpack_strings(bytes(data), shape, name)
    return np.frombuffer(data, DTYPES[datatype].newbyteorder("<")).reshape(shape)


def to_bytes(array: Array) -> bytes:
    """Triton's layout: little-endian numbers, or each string after its 32-bit length."""
    if array.dtype.kind not in "OSU":
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    items = (i if isinstance(i, bytes) else str(i).encode() for i in array.ravel().tolist())
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)
