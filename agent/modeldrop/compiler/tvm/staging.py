"""Copy a quantised layer's input into the form that its dot products read.

The copy joins the pieces, has the instruction's type, and is padded with the zero point. Unlike
0.0, a zero point counts in the sums, so tiles could not simply leave the padding out.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import relax, tirx

from modeldrop.compiler.tvm.graph import dtype_of, shape_of
from modeldrop.compiler.tvm.loops import (
    cast,
    function,
    index,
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


def generate(window: Window, pieces: list[Piece], out: Any, target: Target) -> Any:
    dtype, lanes = dtype_of(out), 4 * target.lanes
    zero_point = staged_zero_point(pieces[0], dtype)
    grown, depth = staged_window(window), window.depth
    height, width = window.rows.size, window.columns.size
    top, left = window.rows.pad, window.columns.pad
    rows, length = window.batch * grown.rows.size, grown.columns.size * depth
    if grown == window:
        # A dense layer is one long row, which threads could not share.
        width = math.prod((shape_of(pieces[0].tensor) or ())[2:-1])
        rows, length = rows * window.columns.size // width, width * depth

    def body(*buffers: Any) -> Any:
        *sources, staged = buffers

        def fill(start: Any, count: int) -> Any:
            value = tirx.const(zero_point, dtype)
            return span(count, lanes, lambda at, n: store(staged, start + at, spread(value, n), n))

        def copy(source: Any, start: Any, to: Any, at: Any, count: int) -> Any:
            value, change = load(source, start + at, count), zero_point - pieces[0].zero_point
            if dtype == "int16":
                value = cast(value, dtype)
                value += like(value, change)
            elif change:
                # Between the two kinds of byte, adding 128 and taking it off flip the same bit.
                value = same_bits(value, dtype)
                value ^= like(value, change)
            return store(staged, to + at, value, count)

        def copy_pixel(row: Any, to: Any, column: Any) -> Any:
            statements, to = [], to + column * depth
            for piece, source in zip(pieces, sources, strict=True):
                start = (row * width + column) * piece.depth + piece.first
                statements.append(span(piece.size, lanes, partial(copy, source, start, to)))
                to += piece.size
            return sequence(statements)

        def copy_row(row: Any, to: Any) -> Any:
            if len(pieces) == 1 and pieces[0].is_whole:
                return span(
                    width * depth, lanes, partial(copy, sources[0], row * width * depth, to)
                )
            return loop("column", width, partial(copy_pixel, row, to))

        def write_row(row: Any) -> Any:
            to = row * length
            if grown == window:
                return copy_row(row, to)
            y, end = index(row % grown.rows.size - top), (left + width) * depth
            inside = [
                fill(to, left * depth),
                copy_row(row // grown.rows.size * height + y, to + left * depth),
                fill(to + end, length - end),
            ]
            return tirx.IfThenElse(tirx.all(y >= 0, y < height), sequence(inside), fill(to, length))

        return loop("row", rows, write_row, parallel=rows * length >= _PARALLEL_ELEMENTS)

    return function([*(piece.tensor for piece in pieces), out], body)
