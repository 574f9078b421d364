"""Tiles read their weights in place, from the library's own pages.

As TVM's constants, each worker would copy them to its heap, by way of two more copies.
"""

from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax, tirx

from modeldrop.runtimes.base import Array

_ALIGNMENT_BYTES = 64
_LOOKUP = "modeldrop_weights_at"
_SOURCE = rf"""
__asm__(
    ".pushsection .rodata\n"
    ".balign {_ALIGNMENT_BYTES}\n"
    "modeldrop_weights: .incbin \"weights.bin\"\n"
    ".popsection\n");
extern const char modeldrop_weights[] __attribute__((visibility("hidden")));

__attribute__((visibility("hidden"))) const void *{_LOOKUP}(long offset) {{
    return modeldrop_weights + offset;
}}
"""


class Weights:
    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add(self, packed: Array) -> Any:
        """Their offset. A kernel takes it as an argument, so layers of one shape share code."""
        data = packed.astype(packed.dtype.newbyteorder("<")).tobytes()
        data += bytes(-len(data) % _ALIGNMENT_BYTES)
        if data not in self._offsets:
            self._offsets[data] = self._size
            self._size += len(data)
        return relax.const(np.array([self._offsets[data]], np.int64), "int64")

    def write(self, folder: Path) -> str:
        """The name of a source file in `folder`, to be compiled there into the library."""
        with (folder / "weights.bin").open("wb") as file:
            file.writelines(self._offsets)
        (folder / "weights.c").write_text(_SOURCE)
        return "weights.c"


def declare(statements: list[Any], offset: Any, size: int, dtype: str) -> Any:
    """The buffer of `size` weights at `offset`, declared by adding to `statements`."""
    buffer = tirx.decl_buffer((size,), dtype, "weights", layout=None)
    address = tirx.Var("weights_address", buffer.data.ty)
    statements.append(tirx.Bind(address, tirx.call_extern(address.ty, _LOOKUP, offset)))
    statements.append(tirx.DeclBuffer(buffer, data=address))
    return buffer
