"""One kernel for each chain of transposes, slices and concatenations that is still needed.

The chain is run here on the positions of the elements, and loops are fitted to where they end up.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, tirx

from modeldrop.compiler.tvm.graph import Node, constant_of, dtype_of, ints, shape_of
from modeldrop.compiler.tvm.loops import bind, function, index, load, loop, sequence, span, store
from modeldrop.compiler.tvm.pieces import Makers, joined, slices
from modeldrop.runtimes.base import Array

# Smaller tensors are left to TVM, which fuses the move with the arithmetic beside it.
_LEAST_ELEMENTS = 4096
_PARALLEL_ELEMENTS = 64 * 1024
_MAX_COPIES = 16


class _Loop(NamedTuple):
    size: int
    to_step: int
    from_step: int


class Copy(NamedTuple):
    source: Any
    to: int
    start: int
    loops: list[_Loop]
    """The innermost first, in the order of the output."""


def is_move(node: Node) -> bool:
    if not node.op or not shape_of(node.var):
        return False
    if node.op == "concat":
        return bool(joined(node)) and node.attrs.axis is not None
    if node.op == "take":
        at, sizes = constant_of(node.args[1]), shape_of(node.args[0])
        if at is None or not sizes or node.attrs.axis is None:
            return False
        return bool(((at >= 0) & (at < sizes[int(node.attrs.axis)])).all())
    is_plain = node.op in ("reshape", "permute_dims") and bool(shape_of(node.args[0]))
    return is_plain or (node.op == "strided_slice" and slices(node) is not None)


def plan(last: Node, inner: Makers) -> tuple[list[Copy], list[str]] | None:
    """The copies that make `last`, through the moves in `inner`, and the operators among those."""
    if math.prod(shape_of(last.var) or ()) < _LEAST_ELEMENTS:
        return None
    sources: list[Any] = []
    operators: list[str] = []

    def positions(value: Any) -> Array:
        """Each element's place in its source, with the number of that source in the high bits."""
        shape, node = shape_of(value) or (), last if value.same_as(last.var) else inner.get(value)
        if node is None or len(sources) > _MAX_COPIES:
            sources.append(value)
            return np.arange(math.prod(shape)).reshape(shape) + (len(sources) - 1 << 32)
        parts = [*map(positions, joined(node) if node.op == "concat" else node.args[:1])]
        operators.append(node.op)
        return _moved(node, parts).reshape(shape)

    found, copies = positions(last.var).ravel(), []
    for nth, source in enumerate(sources):
        to = np.flatnonzero(found >> 32 == nth)
        if to.size:
            start = found[to] & 0xFFFFFFFF
            loops = _fit(np.stack([to, start]))
            if loops is None:
                return None
            copies.append(Copy(source, int(to[0]), int(start[0]), loops))
    names = [name for name in dict.fromkeys(operators) if name != "reshape"]
    return (copies, names) if names else None


def _moved(node: Node, parts: list[Array]) -> Array:
    if node.op == "concat":
        return np.concatenate(parts, int(node.attrs.axis))
    if node.op == "permute_dims":
        return parts[0].transpose(ints(node.attrs.axes) if node.attrs.axes else None)
    if node.op == "take":
        return parts[0].take(np.asarray(constant_of(node.args[1])), int(node.attrs.axis))
    return parts[0][slices(node)] if node.op == "strided_slice" else parts[0]


def _fit(pairs: Array) -> list[_Loop] | None:
    """Nested loops that visit these pairs of positions in their order, if there are any."""
    loops = []
    while pairs.shape[1] > 1:
        steps = np.diff(pairs)
        breaks = np.flatnonzero((steps != steps[:, :1]).any(axis=0)) + 1
        size = int(np.gcd.reduce(np.append(breaks, pairs.shape[1])))
        if size == 1:
            return None
        loops.append(_Loop(size, *map(int, steps[:, 0])))
        pairs = pairs[:, ::size]
    return loops


def generate(copies: list[Copy], out: Any, lanes: int) -> Any:
    # Squares of 16 bytes or 8 floats take the fewest shuffles for the registers that they need.
    side = 16 if dtype_of(out).endswith("int8") else min(lanes, 8)

    def body(*buffers: Any) -> Any:
        pairs = zip(copies, buffers, strict=False)
        return sequence(_write(copy, source, buffers[-1], lanes, side) for copy, source in pairs)

    return function([*(copy.source for copy in copies), out], body)


def _write(copy: Copy, source: Any, out: Any, lanes: int, side: int) -> Any:
    along = next((each for each in copy.loops if each.to_step == 1), None)
    across = next((each for each in copy.loops if each.from_step == 1), None)
    loops = [(each, 1) for each in reversed(copy.loops)]

    def move(to: Any, start: Any, at: Any = 0, count: int = 1) -> Any:
        return store(out, to + at, load(source, start + at, count), count)

    def run(to: Any, start: Any) -> Any:
        return span(copy.loops[0].size, 4 * lanes, partial(move, to, start))

    innermost: Callable[[Any, Any], Any] = move
    if along and along is across:
        loops, innermost = loops[:-1], run
    elif along and across and min(along.size, across.size) >= 4:
        side = min(side, 1 << min(along.size, across.size).bit_length() - 1)
        loops = [(each, 1) for each, _ in loops if each not in (along, across)]
        loops += [(each, side) for each in sorted((along, across), reverse=True)]
        innermost = partial(_transpose, source, out, along.from_step, across.to_step, side)
    is_large = math.prod(each.size for each in copy.loops) >= _PARALLEL_ELEMENTS

    def nest(depth: int, to: Any, start: Any) -> Any:
        if depth == len(loops):
            return innermost(to, start)
        each, step = loops[depth]

        def enter(nth: Any) -> Any:
            # The last square overlaps the one before it.
            at = tirx.min(index(nth * step), each.size - step) if each.size % step else nth * step
            return nest(depth + 1, to + at * each.to_step, start + at * each.from_step)

        return loop("axis", -(-each.size // step), enter, parallel=is_large and not depth)

    return nest(0, copy.to, copy.start)


def _transpose(
    source: Any, out: Any, from_step: int, to_step: int, side: int, to: Any, start: Any
) -> Any:
    statements: list[Any] = []
    half = side // 2
    rows = [bind(statements, "row", load(source, start + n * from_step, side)) for n in range(side)]
    zips = [[index(first + n // 2 + n % 2 * side) for n in range(side)] for first in (0, half)]
    for _ in range(half.bit_length()):
        zipped = (tirx.Shuffle(rows[n::half], order) for n in range(half) for order in zips)
        rows = [bind(statements, "row", row) for row in zipped]
    return sequence(
        [*statements, *(store(out, to + n * to_step, row, side) for n, row in enumerate(rows))]
    )


def ends_of_chains(nodes: list[Node], read_by: dict[Any, set[Node]]) -> tuple[list[Node], Makers]:
    """The moves whose results must exist, and the rest by their variables."""
    moves = set(filter(is_move, nodes))
    inner = {
        node.var: node
        for node in moves
        if isinstance(node.var, relax.DataflowVar) and read_by[node.var] <= moves
    }
    return [node for node in nodes if node in moves and node.var not in inner], inner
