"""Bring an imported graph into the form that the kernels expect: NHWC, with constants folded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from modeldrop.compiler.tvm.graph import Node, constant_of, dtype_of, ints, rewrite, shape_of
from modeldrop.compiler.tvm.indexes import bound_indexes
from modeldrop.compiler.tvm.layout import channels_last, sink_transposes
from modeldrop.compiler.tvm.recast import recast
from modeldrop.runtimes.base import Array


def simplify(module: Any) -> Any:
    module = _tidy(relax.transform.DecomposeOpsForInference()(module))
    module = _tidy(rewrite(module, _absorb_padding))
    module = channels_last(module)
    for step in (_fold, recast, sink_transposes, _fold, _merge_reshapes, bound_indexes):
        module = rewrite(_tidy(module), step)
    module = _tidy(module)
    module = relax.transform.FoldConstant()(module)
    return _tidy(relax.transform.EliminateCommonSubexpr(call_only=True)(module))


def _tidy(module: Any) -> Any:
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))


def _dequantize(node: Node, data: Array, scale: Array, zero_point: Array) -> Array:
    shape = [-1 if axis == node.attrs.axis % data.ndim else 1 for axis in range(data.ndim)]
    result: Array = (data.astype(np.int64) - zero_point.reshape(shape)) * scale.reshape(shape)
    return result


# TVM's own folding compiles a kernel for each operator that it folds. These come once or twice a
# layer, so numpy does them first.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: a + b,
    "subtract": lambda _, a, b: a - b,
    "multiply": lambda _, a, b: a * b,
    "sqrt": lambda _, a: np.sqrt(a),
    "astype": lambda _, a: a,
    "reshape": lambda _, a: a,
    "expand_dims": lambda _, a: a,
    "squeeze": lambda _, a: a,
    "permute_dims": lambda node, a: a.transpose(ints(node.attrs.axes) if node.attrs.axes else None),
    "dequantize": _dequantize,
}


def _fold(nodes: list[Node]) -> list[Node]:
    known: dict[Any, Array] = {}
    for node in nodes:
        shape = shape_of(node.var)
        if node.op not in _FOLDS or shape is None:
            continue
        tensors = [arg for arg in node.args if isinstance(arg.ty, relax.TensorType)]
        if all(isinstance(arg, tvm.ir.GenericConst) or arg in known for arg in tensors):
            arrays = [known[arg] if arg in known else constant_of(arg) for arg in tensors]
            result = np.asarray(_FOLDS[node.op](node, *arrays)).astype(dtype_of(node.var))
            known[node.var] = result.reshape(shape)
            node.value = relax.const(known[node.var].copy(), dtype_of(node.var))
    return nodes


def _merge_reshapes(nodes: list[Node]) -> list[Node]:
    """One reshape is a view, but TVM would fuse two into a copy."""
    origins: dict[Any, Any] = {}
    for node in nodes:
        shape = shape_of(node.var)
        if shape is None:
            continue
        is_reshape = node.op in ("reshape", "squeeze", "expand_dims", "flatten")
        if node.op == "permute_dims" and node.attrs.axes:
            moved = [axis for axis, n in zip(ints(node.attrs.axes), shape, strict=True) if n > 1]
            is_reshape = moved == sorted(moved) and min(moved, default=0) >= 0
        if is_reshape:
            origin = origins[node.var] = origins.get(node.args[0], node.args[0])
            call = relax.BlockBuilder().normalize(relax.op.reshape(origin, shape))
            node.value = origin if shape_of(origin) == shape else call
    return nodes


def _absorb_padding(nodes: list[Node]) -> list[Node]:
    """A convolution skips its own padding for nothing, where a separate PAD copies the tensor."""
    makers = {node.var: node for node in nodes}
    for node in nodes:
        pad = makers.get(node.args[0]) if node.op == "nn.conv2d" else None
        if not pad or pad.op != "nn.pad" or pad.attrs.pad_mode != "constant" or pad.attrs.pad_value:
            continue
        conv, widths = node.attrs, ints(pad.attrs.pad_width)
        before = dict(zip(conv.data_layout, widths[::2], strict=True))
        after = dict(zip(conv.data_layout, widths[1::2], strict=True))
        extra = (before["H"], before["W"], after["H"], after["W"])
        if min(widths) >= 0 and sum(extra) == sum(widths):
            call = relax.op.nn.conv2d(
                pad.args[0],
                node.args[1],
                strides=ints(conv.strides),
                padding=tuple(a + b for a, b in zip(ints(conv.padding), extra, strict=True)),
                dilation=ints(conv.dilation),
                groups=conv.groups,
                data_layout=conv.data_layout,
                kernel_layout=conv.kernel_layout,
                out_layout=conv.out_layout,
            )
            node.value = relax.BlockBuilder().normalize(call)
    return nodes
