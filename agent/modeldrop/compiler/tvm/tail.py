"""The elementwise end of a kernel: from a vector of sums to the vector that is stored."""

import math
from typing import Any

from tvm import tirx

from modeldrop.compiler.tvm import elementwise
from modeldrop.compiler.tvm.graph import Node, Shape, constant_of, dtype_of, shape_of
from modeldrop.compiler.tvm.loops import bind, load, sequence, spread, store


class Tail:
    def __init__(self, chain: list[Node]) -> None:
        self._head, *self._nodes = chain
        self._channels = (shape_of(self._head.var) or ())[-1]
        self._scalars: dict[Any, Any] = {}
        self.operands: list[Any] = []
        """The tensors that it reads besides the sums."""
        inner = {node.var for node in chain}
        read = (arg for node in self._nodes for arg in elementwise.operands(node))
        for operand in dict.fromkeys(arg for arg in read if arg not in inner):
            constant = constant_of(operand)
            if constant is not None and constant.size == 1:
                self._scalars[operand] = tirx.const(constant.item(), dtype_of(operand))
            else:
                self.operands.append(operand)

    @property
    def is_short(self) -> bool:
        """Whether a copy for each register of a tile is affordable."""
        ops = [node.op for node in self._nodes if node.op != "reshape"]
        return len(ops) <= 4 and elementwise.ONE_INSTRUCTION.issuperset(ops)

    def finish(
        self, sums: Any, lanes: int, pixel: Any, channel: Any, buffers: list[Any], out: Any
    ) -> Any:
        """`buffers` hold the operands, flat. `pixel` counts along all axes but the last."""
        statements: list[Any] = []
        values = {operand: spread(scalar, lanes) for operand, scalar in self._scalars.items()}
        stored = dict(zip(self.operands, buffers, strict=True))

        def read(operand: Any, full: Shape) -> Any:
            if operand in values:
                return values[operand]
            shape = (1,) * len(full) + (shape_of(operand) or ())
            start = _row(shape[-len(full) : -1], full[:-1], pixel)
            if shape[-1] == 1:
                return spread(load(stored[operand], start), lanes)
            return load(stored[operand], start * shape[-1] + channel, lanes)

        value = values[self._head.var] = bind(statements, "sum", sums)
        for node in self._nodes:
            operands = [read(arg, shape_of(node.var) or ()) for arg in elementwise.operands(node)]
            result = elementwise.apply(node, operands)
            value = values[node.var] = bind(statements, node.op.removeprefix("nn."), result)
        return sequence([*statements, store(out, pixel * self._channels + channel, value, lanes)])


def _row(leading: Shape, full: Shape, pixel: Any) -> Any:
    """The row of a broadcast operand that serves `pixel`."""
    if leading == full:
        return pixel
    return sum(
        pixel // math.prod(full[axis + 1 :]) % size * math.prod(leading[axis + 1 :])
        for axis, size in enumerate(leading)
        if size > 1
    )
