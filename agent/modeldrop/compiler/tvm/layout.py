"""Put channels last, where tiles want them, with as few transposes as will do."""

import math
from typing import Any

import tvm
from tvm import relax

from modeldrop.compiler.tvm import elementwise
from modeldrop.compiler.tvm.graph import Node, Shape, emit, ints, rewrite, shape_of


def channels_last(module: Any) -> Any:
    nodes = [Node(b.var, b.value) for block in module["main"].body.blocks for b in block.bindings]
    if all(node.attrs.data_layout == "NHWC" for node in nodes if node.op == "nn.conv2d"):
        return module
    try:
        return relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(module)
    except tvm.error.InternalError:
        # The conversion fails on some operators after a convolution, such as stack and dropout.
        return rewrite(module, _between_transposes)


def _between_transposes(nodes: list[Node]) -> list[Node]:
    result: list[Node] = []
    for node in nodes:
        if node.op == "nn.conv2d" and node.attrs.data_layout == "NCHW":
            attrs = node.attrs
            conv = relax.op.nn.conv2d(
                emit(result, relax.op.permute_dims(node.args[0], (0, 2, 3, 1))),
                node.args[1],
                *map(ints, (attrs.strides, attrs.padding, attrs.dilation)),
                groups=attrs.groups,
                data_layout="NHWC",
                kernel_layout=attrs.kernel_layout,
            )
            node.value = emit(result, relax.op.permute_dims(emit(result, conv), (0, 3, 1, 2)))
        result.append(node)
    return result


def sink_transposes(nodes: list[Node]) -> list[Node]:
    """Move each transpose past the elementwise operators after it, until it meets its inverse.

    TVM's conversion goes back to the old layout around every operator that it has no rule for.
    """
    result: list[Node] = []
    transposed: dict[Any, tuple[Any, Shape]] = {}
    for node in nodes:
        found = None
        if node.op == "permute_dims" and node.attrs.axes:
            axes = ints(node.attrs.axes)
            origin, earlier = transposed.get(node.args[0], (node.args[0], tuple(range(len(axes)))))
            found = origin, tuple(earlier[axis] for axis in axes)
        elif elementwise.is_fusable(node):
            found = _before_transpose(node, transposed, result)
        if found:
            origin, axes = found
            if list(axes) == sorted(axes):
                node.value = origin
            else:
                transposed[node.var] = found
                node.value = relax.BlockBuilder().normalize(relax.op.permute_dims(origin, axes))
        result.append(node)
    return result


def _before_transpose(
    node: Node, transposed: dict[Any, tuple[Any, Shape]], result: list[Node]
) -> tuple[Any, Shape] | None:
    """The same operator on what its operands were, if all the large ones share one transpose."""
    shape, operands = shape_of(node.var) or (), elementwise.operands(node)
    large = [arg for arg in operands if shape_of(arg) == shape and isinstance(arg, relax.Var)]
    orders = {transposed[arg][1] if arg in transposed else () for arg in large}
    if len(orders) != 1 or () in orders:
        return None
    (axes,) = orders

    def undone(arg: Any) -> Any:
        sizes = shape_of(arg) or ()
        if arg in transposed and transposed[arg][1] == axes:
            return transposed[arg][0]
        if math.prod(sizes) == 1:
            return arg
        ranked = emit(result, relax.op.reshape(arg, (1,) * (len(axes) - len(sizes)) + sizes))
        return emit(result, relax.op.permute_dims(ranked, [*map(axes.index, range(len(axes)))]))

    arguments = [*map(undone, operands), *node.args[len(operands) :]]
    return emit(result, relax.Call(node.value.op, arguments, node.attrs)), axes
