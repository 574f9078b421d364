"""Softmax and layer normalisation along the last axis, a row at a time and on whole vectors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from modeldrop.compiler.tvm.graph import Node, dtype_of, ints, shape_of
from modeldrop.compiler.tvm.loops import (
    bind,
    fold,
    function,
    like,
    load,
    local,
    loop,
    sequence,
    span,
    spread,
    store,
)
from modeldrop.compiler.tvm.pieces import Piece
from modeldrop.compiler.tvm.tail import Tail, real

# A row is held on the stack.
_MAX_LENGTH = 16 * 1024
_PARALLEL_ELEMENTS = 16 * 1024


def matches(node: Node) -> bool:
    if node.op not in ("nn.softmax", "nn.layer_norm") or dtype_of(node.var) != "float32":
        return False
    shape = shape_of(node.var)
    if not shape or 0 in shape or shape[-1] > _MAX_LENGTH:
        return False
    if node.op == "nn.softmax":
        return int(node.attrs.axis) % len(shape) == len(shape) - 1
    is_plain = node.attrs.center and node.attrs.scale
    is_plain = is_plain and all(shape_of(arg) == shape[-1:] for arg in node.args[1:])
    return bool(is_plain) and [axis % len(shape) for axis in ints(node.attrs.axes)] == [
        len(shape) - 1
    ]


def generate(node: Node, piece: Piece, tail: Tail, tensors: list[Any], lanes: int) -> Any:
    """`tensors` are the piece's, the node's other arguments, the tail's operands and the output."""
    *outer, length = shape_of(node.var) or ()
    widest = min(2 * lanes, 1 << length.bit_length() - 1)

    def write_row(buffers: tuple[Any, ...], row: Any) -> Any:
        source, *others, out = buffers
        statements: list[Any] = []
        held = local(statements, "row", length, 1)

        def sweep(join: Any, start: float, term: Callable[[list[Any], Any, int], Any]) -> Any:
            """Join a term for each element of the row."""
            counts = [1 << bit for bit in range(widest.bit_length()) if length >> bit & 1]
            totals = {n: local(statements, "total", 1, n) for n in sorted({*counts, widest})}
            first = tirx.const(start, "float32")
            statements.extend(store(total, 0, spread(first, n)) for n, total in totals.items())

            def add(at: Any, count: int) -> Any:
                steps: list[Any] = []
                value = join(load(totals[count], 0), term(steps, at, count))
                return sequence([*steps, store(totals[count], 0, value)])

            statements.append(span(length, widest, add))
            result, *rest = (fold(statements, load(total, 0), join) for total in totals.values())
            for each in rest:
                result = join(result, each)
            return bind(statements, "joined", result)

        def hold(steps: list[Any], at: Any, count: int, value: Any) -> Any:
            value = bind(steps, "x", value)
            steps.append(store(held, at, value, count))
            return value

        def fetch(steps: list[Any], at: Any, count: int) -> Any:
            stored = load(source, row * piece.depth + piece.first + at, count)
            return hold(steps, at, count, real(piece, stored))

        def less(centre: Any, at: Any, count: int) -> Any:
            return load(held, at, count) - spread(centre, count)

        if node.op == "nn.softmax":
            top = sweep(tirx.Max, -math.inf, fetch)
            size = sweep(tirx.Add, 0, lambda s, at, n: hold(s, at, n, tirx.exp(less(top, at, n))))
        else:
            mean = bind(statements, "mean", sweep(tirx.Add, 0, fetch) / length)
            squares = sweep(
                tirx.Add, 0, lambda s, at, n: _square(hold(s, at, n, less(mean, at, n)))
            )
            size = tirx.sqrt(squares / length + like(mean, node.attrs.epsilon))
        factor = bind(statements, "factor", like(size, 1) / size)

        def finish(at: Any, count: int) -> Any:
            value = load(held, at, count) * spread(factor, count)
            if node.op == "nn.layer_norm":
                value = value * load(others[0], at, count) + load(others[1], at, count)
            return tail.finish(value, count, row, at, others[len(node.args) - 1 :], out)

        return sequence([*statements, span(length, widest, finish)])

    parallel = math.prod(outer) * length >= _PARALLEL_ELEMENTS
    return function(
        tensors,
        lambda *buffers: loop(
            "row", math.prod(outer), partial(write_row, buffers), parallel=parallel
        ),
    )


def _square(value: Any) -> Any:
    return value * value
