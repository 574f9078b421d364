"""Dynamic-range layers: float tensors and 8-bit weights, with the input quantised at each job.

As in LiteRT, each item of a batch has a range of its own, and so has each row of a dense layer's
input and each pixel of a 1x1 convolution's.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx

from modeldrop.compiler.tvm.graph import Node, emit, shape_of
from modeldrop.compiler.tvm.integers import Steps, rescaled
from modeldrop.compiler.tvm.loops import (
    bind,
    fold,
    function,
    like,
    load,
    local,
    loop,
    pick,
    resize,
    sequence,
    span,
    spread,
    store,
)
from modeldrop.compiler.tvm.pieces import Makers, Piece
from modeldrop.compiler.tvm.window import Window

# TensorFlow's converter leaves fewer in float, even if they happen to be whole numbers.
LEAST_WEIGHTS = 1024
_PARALLEL_ELEMENTS = 64 * 1024


def ranges_type(window: Window, head: Node) -> Any:
    """A scale and a zero point for each range, in a shape that broadcasts to the layer's output."""
    *outer, _ = shape_of(head.var) or ()
    is_dense = window.groups == 1 and window.rows.is_plain and window.columns.is_plain
    return relax.TensorType((*outer, 2) if is_dense else (outer[0], 1, 1, 2), "float32")


def lowest(dtype: str) -> int:
    """Of the 256 numbers that a staged input of this type takes."""
    return -128 if dtype == "int8" else 0


def range_kernel(pieces: list[Piece], ranges: Any, dtype: str, lanes: int) -> Any:
    items = math.prod(shape_of(ranges) or ()) // 2
    pixels = math.prod((shape_of(pieces[0].tensor) or ())[:-1]) // items
    longest = max(piece.size * (pixels if piece.is_whole else 1) for piece in pieces)
    lanes = min(lanes, 1 << longest.bit_length() - 1)
    parallel = items * pixels * sum(piece.size for piece in pieces) >= _PARALLEL_ELEMENTS
    joins = (tirx.Min, tirx.Max)

    def measure(sources: list[Any], out: Any, item: Any) -> Any:
        statements: list[Any] = []
        ends = local(statements, "ends", 2, lanes)
        statements += [store(ends, end, spread(tirx.const(0, "float32"), lanes)) for end in (0, 1)]

        def widen(source: Any, start: Any, at: Any, count: int) -> Any:
            value = load(source, start + at, count)
            value = pick(value, [n % count for n in range(lanes)]) if 1 < count < lanes else value
            value = resize(value, 1, lanes) if count == 1 else value
            return sequence(
                store(ends, n, join(load(ends, n), value)) for n, join in enumerate(joins)
            )

        def scan(piece: Piece, source: Any, size: int, pixel: Any) -> Any:
            start = (item * pixels + pixel) * piece.depth + piece.first
            return span(size, lanes, partial(widen, source, start))

        for piece, source in zip(pieces, sources, strict=True):
            runs, size = (1, pixels * piece.size) if piece.is_whole else (pixels, piece.size)
            statements.append(loop("pixel", runs, partial(scan, piece, source, size)))

        low, high = (fold(statements, load(ends, n), join) for n, join in enumerate(joins))
        # A range too small for its reciprocal holds nothing that matters.
        scale = bind(statements, "scale", tirx.Max((high - low) / 255, like(low, 1e-37)))
        zero_point = like(low, lowest(dtype)) - tirx.nearbyint(low / scale)
        return sequence(
            [*statements, store(out, 2 * item, scale), store(out, 2 * item + 1, zero_point)]
        )

    return function(
        [*(piece.tensor for piece in pieces), ranges],
        lambda *buffers: loop(
            "item", items, partial(measure, list(buffers[:-1]), buffers[-1]), parallel=parallel
        ),
    )


def rescaled_by_range(chain: list[Node], steps: Steps, ranges: Any, makers: Makers) -> list[Node]:
    """As `rescaled`, for a scale and zero point that each job gives. Adds to `makers`."""
    head, *rest = rescaled(chain, steps.scales, 0)
    slices: list[Node] = []
    last = len(shape_of(ranges) or ()) - 1
    scale, zero_point = (
        emit(slices, relax.op.strided_slice(ranges, [last], [n], [n + 1])) for n in (0, 1)
    )
    makers.update({node.var: node for node in slices})
    nodes = [Node(relax.DataflowVar("sums", head.var.ty), head.value)]
    totals = relax.const(-steps.whole.sum((0, 1, 2)).astype(np.float32))
    value = emit(nodes, relax.op.multiply(zero_point, totals))
    value = emit(nodes, relax.op.add(value, nodes[0].var))
    emit(nodes, relax.op.multiply(value, scale))
    nodes[-1].var = head.var
    return [*nodes, *rest]
