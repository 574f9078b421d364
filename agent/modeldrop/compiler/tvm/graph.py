"""A plain view of a Relax function's bindings, for the passes that rewrite them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from modeldrop.runtimes.base import Array

Shape = tuple[int, ...]
BYTES = ("int8", "uint8")
DYNAMIC_RANGE = "dynamic_range"
"""A module has this attribute if its source quantises the float inputs of 8-bit layers."""


@dataclass(eq=False)
class Node:
    var: Any
    value: Any

    @property
    def op(self) -> str:
        """Such as "nn.conv2d". Empty unless the value is a call to an operator."""
        is_operator = isinstance(self.value, relax.Call) and isinstance(self.value.op, tvm.ir.Op)
        return str(self.value.op.name).removeprefix("relax.") if is_operator else ""

    @property
    def args(self) -> list[Any]:
        return list(self.value.args)

    @property
    def attrs(self) -> Any:
        return self.value.attrs


def rewrite(module: Any, change: Callable[[list[Node]], list[Node]]) -> Any:
    """Apply `change` to each dataflow block of `main`. Each variable must keep its type."""
    main = module["main"]
    blocks = []
    for block in main.body.blocks:
        bindings = list(block.bindings)
        if isinstance(block, relax.DataflowBlock) and all(
            isinstance(binding, relax.VarBinding) for binding in bindings
        ):
            nodes = change([Node(binding.var, binding.value) for binding in bindings])
            block = relax.DataflowBlock([relax.VarBinding(node.var, node.value) for node in nodes])
        blocks.append(block)
    body = relax.SeqExpr(blocks, main.body.body)
    module["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return module


def tidy(module: Any) -> Any:
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))


def emit(nodes: list[Node], call: Any) -> Any:
    """Add `call` to `nodes`, and return its variable."""
    value = relax.BlockBuilder().normalize(call)
    nodes.append(Node(relax.DataflowVar("step", value.ty), value))
    return nodes[-1].var


def readers(nodes: list[Node]) -> dict[Any, set[Node]]:
    found: dict[Any, set[Node]] = {node.var: set() for node in nodes}
    for node in nodes:
        for var in relax.analysis.free_vars(node.value):
            found.setdefault(var, set()).add(node)
    return found


def shape_of(value: Any) -> Shape | None:
    """None unless `value` is a tensor whose sizes are all known."""
    if not isinstance(value.ty, relax.TensorType) or not isinstance(
        value.ty.shape, relax.ShapeExpr
    ):
        return None
    sizes = list(value.ty.shape.values)
    return ints(sizes) if all(isinstance(size, tvm.tirx.IntImm) for size in sizes) else None


def require_sizes(value: Any) -> Any:
    """For importers, which know the operator's name. Later steps would fail without one."""
    types = value.ty.fields if isinstance(value.ty, relax.TupleType) else [value.ty]
    tensors = (relax.Var("result", each) for each in types if isinstance(each, relax.TensorType))
    if any(shape_of(tensor) is None for tensor in tensors):
        raise ValueError("the size of its result is not known until the model runs")
    return value


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype)


def constant_of(value: Any) -> Array | None:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None


def ints(values: Any) -> Shape:
    return tuple(int(value) for value in values)
