"""Kernels read through concatenations and slices of channels, and through `dequantize`.

Those operators then need no kernel and no copy, unless something else reads their result.
"""

from dataclasses import dataclass, replace
from typing import Any

from tvm import relax

from modeldrop.compiler.tvm.graph import BYTES, Node, constant_of, dtype_of, emit, shape_of

Makers = dict[Any, Node]


@dataclass(frozen=True, eq=False)
class Piece:
    """Neighbouring channels of a stored tensor."""

    tensor: Any
    first: int
    size: int
    depth: int
    """From one pixel of the tensor to the next."""
    scale: float | None = None
    """None unless the tensor is quantised."""
    zero_point: int = 0

    @property
    def is_whole(self) -> bool:
        return self.size == self.depth


def whole(tensor: Any) -> Piece:
    depth = (shape_of(tensor) or (1,))[-1]
    return Piece(tensor, 0, depth, depth)


def trace(value: Any, makers: Makers, *, quantised: bool = False) -> list[Piece]:
    """Where the channels of `value` are stored, in their order."""
    node, shape = makers.get(value), shape_of(value)
    if node is None or not shape or 0 in shape:
        return [whole(value)]
    if node.op == "dequantize" and quantised and (found := quantisation(node)):
        scale, zero_point = found
        return [replace(p, scale=scale, zero_point=zero_point) for p in trace(node.args[0], makers)]
    if node.op == "concat" and int(node.attrs.axis or 0) % len(shape) == len(shape) - 1:
        parts = [part for part in joined(node) if 0 not in (shape_of(part) or ())]
        if parts:
            return [piece for part in parts for piece in trace(part, makers, quantised=quantised)]
    if node.op == "strided_slice" and (first := _first_channel(node)) is not None:
        return _cut(trace(node.args[0], makers, quantised=quantised), first, shape[-1])
    return [whole(value)]


def single(value: Any, makers: Makers) -> Piece:
    """For a reader that takes one piece only, quantised or not."""
    found = trace(value, makers, quantised=True)
    if len(found) == 1:
        return found[0]
    node = makers[value]
    if node.op == "dequantize":
        return replace(whole(node.args[0]), scale=found[0].scale, zero_point=found[0].zero_point)
    return whole(value)


def joined(concat: Node) -> list[Any]:
    return list(concat.args[0].fields) if isinstance(concat.args[0], relax.Tuple) else []


def quantisation(node: Node) -> tuple[float, int] | None:
    """The scale and zero point of a `quantize` or `dequantize`, if one pair serves all 8 bits."""
    stored, real = (node.var, node.args[0]) if node.op == "quantize" else (node.args[0], node.var)
    scale, zero_point = map(constant_of, node.args[1:])
    if scale is None or zero_point is None or (scale.size, zero_point.size) != (1, 1):
        return None
    if dtype_of(stored) not in BYTES or dtype_of(real) != "float32" or not scale.item() > 0:
        return None
    return float(scale.item()), int(zero_point.item())


def splits_as_slices(nodes: list[Node]) -> list[Node]:
    result: list[Node] = []
    splits = {node.var: node for node in nodes if node.op == "split"}
    for node in nodes:
        is_item = isinstance(node.value, relax.TupleGetItem)
        split = splits.get(node.value.tuple_value) if is_item else None
        if split and shape_of(split.args[0]):
            shapes = [shape_of(relax.Var("part", each)) or () for each in split.var.ty.fields]
            axis, nth = int(split.attrs.axis) % len(shapes[0]), int(node.value.index)
            begin = sum(shape[axis] for shape in shapes[:nth])
            cut = relax.op.strided_slice(
                split.args[0], [axis], [begin], [begin + shapes[nth][axis]]
            )
            node.value = emit(result, cut)
        result.append(node)
    return result


def slices(node: Node) -> tuple[slice, ...] | None:
    """What a `strided_slice` takes of each axis. None if it goes backwards, or is not yet known."""
    shape = shape_of(node.args[0])
    try:
        axes, *bounds = ([int(n.value) for n in arg.fields] for arg in node.args[1:])
    except (AttributeError, TypeError):
        return None
    if not shape or any(step < 1 for steps in bounds[2:] for step in steps):
        return None
    taken = {axis % len(shape): slice(*each) for axis, *each in zip(axes, *bounds, strict=True)}
    return tuple(taken.get(axis, slice(None)) for axis in range(len(shape)))


def _first_channel(node: Node) -> int | None:
    """None unless the slice takes neighbouring channels, and all of every other axis."""
    before, after, taken = shape_of(node.args[0]) or (), shape_of(node.var) or (), slices(node)
    if not taken or before[:-1] != after[:-1]:
        return None
    first, _, step = taken[-1].indices(before[-1])
    return first if step == 1 else None


def _cut(pieces: list[Piece], first: int, size: int) -> list[Piece]:
    kept = []
    for piece in pieces:
        start, end = max(first, 0), min(first + size, piece.size)
        if start < end:
            kept.append(replace(piece, first=piece.first + start, size=end - start))
        first -= piece.size
    return kept
