"""The elementwise end of a kernel: from a vector of sums to the vector that is stored."""

import math
from typing import Any

from tvm import tirx

from modeldrop.compiler.tvm import elementwise, tables
from modeldrop.compiler.tvm.graph import Node, Shape, constant_of, dtype_of, shape_of
from modeldrop.compiler.tvm.loops import bind, cast, like, load, sequence, spread, store
from modeldrop.compiler.tvm.pieces import Makers, Piece, quantisation, single
from modeldrop.compiler.tvm.rounding import rounded
from modeldrop.compiler.tvm.targets import Target


class Tail:
    def __init__(self, chain: list[Node], makers: Makers, target: Target) -> None:
        self._head, *self._nodes = chain
        self._target = target
        self._channels = (shape_of(self._head.var) or ())[-1]
        self._scalars: dict[Any, Any] = {}
        self._pieces: dict[Any, Piece] = {}
        inner = {node.var for node in chain}
        read = (arg for node in self._nodes for arg in elementwise.operands(node))
        for operand in dict.fromkeys(arg for arg in read if arg not in inner):
            constant = constant_of(operand)
            if constant is not None and constant.size == 1:
                self._scalars[operand] = tirx.const(constant.item(), dtype_of(operand))
            else:
                self._pieces[operand] = single(operand, makers)
        self.operands = [piece.tensor for piece in self._pieces.values()]
        """The tensors that it reads besides the sums."""

    @property
    def is_short(self) -> bool:
        """Whether a copy for each register of a tile is affordable."""
        ops = [node.op for node in self._nodes if node.op != "reshape"]
        return len(ops) <= 4 and elementwise.ONE_INSTRUCTION.issuperset(ops)

    @property
    def widest(self) -> int:
        """The most lanes to finish at once. Four vectors of sums make one of bytes."""
        return 4 * self._target.lanes

    def finish(
        self, sums: Any, lanes: int, pixel: Any, channel: Any, buffers: list[Any], out: Any
    ) -> Any:
        """`buffers` hold the operands, flat. `pixel` counts along all axes but the last."""
        statements: list[Any] = []
        values = {operand: spread(scalar, lanes) for operand, scalar in self._scalars.items()}
        stored = dict(zip(self._pieces, buffers, strict=True))

        def read(operand: Any, full: Shape) -> Any:
            if operand in values:
                return values[operand]
            piece, shape = self._pieces[operand], (1,) * len(full) + (shape_of(operand) or ())
            start = _row(shape[-len(full) : -1], full[:-1], pixel) * piece.depth + piece.first
            if shape[-1] == 1:
                value = spread(load(stored[operand], start), lanes)
            else:
                value = load(stored[operand], start + channel, lanes)
            return real(piece, value)

        value = values[self._head.var] = bind(statements, "sum", sums)
        for node in self._nodes:
            # A value that follows from operands alone may be smaller than the sums.
            full = max(shape_of(node.var) or (), shape_of(self._head.var) or (), key=math.prod)
            if tables.is_lookup(node):
                table, x = node.args
                result = tables.look_up(statements, stored[table], read(x, full), self._target)
            elif node.op == "quantize" and (found := quantisation(node)):
                x, (scale, zero_point) = read(node.args[0], full), found
                steps, dtype = x * like(x, 1 / scale), dtype_of(node.var)
                result = rounded(statements, steps, zero_point, dtype, self._target)
            else:
                result = elementwise.apply(
                    node, [read(a, full) for a in elementwise.operands(node)]
                )
            value = values[node.var] = bind(statements, node.op.removeprefix("nn."), result)
        return sequence([*statements, store(out, pixel * self._channels + channel, value, lanes)])


def real(piece: Piece, stored: Any) -> Any:
    """What values loaded from `piece` stand for."""
    if piece.scale is None:
        return stored
    whole = cast(stored, "int32")
    value = cast(whole - like(whole, piece.zero_point), "float32")
    return value * like(value, piece.scale)


def _row(leading: Shape, full: Shape, pixel: Any) -> Any:
    """The row of a broadcast operand that serves `pixel`."""
    if leading == full:
        return pixel
    return sum(
        pixel // math.prod(full[axis + 1 :]) % size * math.prod(leading[axis + 1 :])
        for axis, size in enumerate(leading)
        if size > 1
    )
