"""Copy a quantised layer's input into the form that its dot products read.

The copy joins the pieces, has the instruction's type, and is padded with the zero point. Unlike
0.0, a zero point counts in the sums, so tiles could not simply leave the padding out.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import relax, tirx

from modeldrop.compiler.tvm.dynamic import lowest
from modeldrop.compiler.tvm.graph import dtype_of, shape_of
from modeldrop.compiler.tvm.loops import (
    bind,
    cast,
    function,
    index,
    lanes_of,
    like,
    load,
    loop,
    same_bits,
    sequence,
    span,
    spread,
    store,
)
from modeldrop.compiler.tvm.pieces import Piece
from modeldrop.compiler.tvm.rounding import rounded
from modeldrop.compiler.tvm.targets import Target
from modeldrop.compiler.tvm.window import Axis, Window

# The last load of a tile may reach this many elements past the last pixel.
_SLACK = 4
_PARALLEL_ELEMENTS = 64 * 1024


def staged_window(window: Window) -> Window:
    def grown(axis: Axis) -> Axis:
        reach = axis.source(axis.out - 1, axis.taps - 1) + 1
        return replace(axis, size=axis.pad + max(axis.size, reach), pad=0)

    return replace(window, rows=grown(window.rows), columns=grown(window.columns))


def staged_type(window: Window, dtype: str) -> Any:
    grown = staged_window(window)
    size = grown.batch * grown.rows.size * grown.columns.size * grown.depth
    return relax.TensorType((size + _SLACK,), dtype)


def staged_zero_point(piece: Piece, dtype: str) -> int:
    if dtype == "int16":
        return 0
    return piece.zero_point + {"int8": -128, "uint8": 128}[dtype] * (
        dtype != dtype_of(piece.tensor)
    )


def generate(window: Window, pieces: list[Piece], ranges: Any, out: Any, target: Target) -> Any:
    """Float pieces come with `ranges`, by which they are quantised. For others that is None."""
    dtype, lanes = dtype_of(out), 4 * target.lanes
    grown, depth = staged_window(window), window.depth
    height, width = window.rows.size, window.columns.size
    top, left = window.rows.pad, window.columns.pad
    rows, length = window.batch * grown.rows.size, grown.columns.size * depth
    items = math.prod(shape_of(ranges) or ()) // 2 if ranges is not None else 1
    is_padded = (grown.rows, grown.columns) != (window.rows, window.columns)
    if not is_padded:
        # A dense layer is one long row, which threads could not share, and may have many ranges.
        pixels = rows * width
        width = math.gcd(math.prod((shape_of(pieces[0].tensor) or ())[2:-1]), pixels // items)
        rows, length = pixels // width, width * depth

    def write_row(buffers: tuple[Any, ...], row: Any) -> Any:
        statements: list[Any] = []
        sources, staged, to = buffers[: len(pieces)], buffers[-1], row * length
        if ranges is None:
            zero_point = tirx.const(staged_zero_point(pieces[0], dtype), dtype)
            convert = partial(_retyped, pieces[0], dtype)
        else:
            at = row // (rows // items) * 2
            factor = bind(statements, "factor", 1 / load(buffers[-2], at))
            shift = bind(statements, "shift", load(buffers[-2], at + 1))
            zero_point = cast(cast(shift, "int32"), dtype)
            convert = partial(_quantised, factor, shift, dtype, target)

        def fill(start: Any, count: int) -> Any:
            return span(
                count, lanes, lambda at, n: store(staged, start + at, spread(zero_point, n), n)
            )

        def copy(source: Any, start: Any, to: Any, at: Any, count: int) -> Any:
            named: list[Any] = []
            value = convert(named, load(source, start + at, count))
            return sequence([*named, store(staged, to + at, value, count)])

        def copy_pixel(row: Any, to: Any, column: Any) -> Any:
            copies, to = [], to + column * depth
            for piece, source in zip(pieces, sources, strict=True):
                start = (row * width + column) * piece.depth + piece.first
                copies.append(span(piece.size, lanes, partial(copy, source, start, to)))
                to += piece.size
            return sequence(copies)

        def copy_row(row: Any, to: Any) -> Any:
            if len(pieces) == 1 and pieces[0].is_whole:
                return span(
                    width * depth, lanes, partial(copy, sources[0], row * width * depth, to)
                )
            return loop("column", width, partial(copy_pixel, row, to))

        if not is_padded:
            return sequence([*statements, copy_row(row, to)])
        y, end = index(row % grown.rows.size - top), (left + width) * depth
        inside = [
            fill(to, left * depth),
            copy_row(row // grown.rows.size * height + y, to + left * depth),
            fill(to + end, length - end),
        ]
        choice = tirx.IfThenElse(tirx.all(y >= 0, y < height), sequence(inside), fill(to, length))
        return sequence([*statements, choice])

    parallel = rows * length >= _PARALLEL_ELEMENTS
    return function(
        [*(piece.tensor for piece in pieces), *([] if ranges is None else [ranges]), out],
        lambda *buffers: loop("row", rows, partial(write_row, buffers), parallel=parallel),
    )


def _retyped(piece: Piece, dtype: str, _: list[Any], value: Any) -> Any:
    change = staged_zero_point(piece, dtype) - piece.zero_point
    if dtype == "int16":
        value = cast(value, dtype)
        return value + like(value, change)
    # Between the two kinds of byte, adding 128 and taking it off flip the same bit.
    value = same_bits(value, dtype)
    return value ^ like(value, change)


def _quantised(
    factor: Any, shift: Any, dtype: str, target: Target, statements: list[Any], value: Any
) -> Any:
    steps = value * spread(factor, lanes_of(value)) + spread(shift, lanes_of(value))
    return cast(rounded(statements, steps, 0, "int8" if lowest(dtype) else "uint8", target), dtype)
