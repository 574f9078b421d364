"""Arrange a quantised graph so that its tensors stay in 8 bits from one kernel to the next."""

from typing import Any

import numpy as np
from tvm import relax

from modeldrop.compiler.tvm import arithmetic
from modeldrop.compiler.tvm.elementwise import is_fusable
from modeldrop.compiler.tvm.graph import BYTES, Node, dtype_of, emit, ints, rewrite, tidy
from modeldrop.compiler.tvm.pieces import joined, quantisation
from modeldrop.compiler.tvm.tables import is_lookup, tabulate
from modeldrop.compiler.tvm.targets import Target


def expose_padding(module: Any) -> Any:
    """Padding with the zero point is padding with 0.0, which the convolution after it absorbs."""

    def swap(nodes: list[Node]) -> list[Node]:
        makers = {node.var: node for node in nodes}
        convolved = {node.args[0] for node in nodes if node.op == "nn.conv2d"}
        result: list[Node] = []
        for node in nodes:
            found = node.op == "dequantize" and node.var in convolved and quantisation(node)
            pad = makers.get(node.args[0]) if found else None
            if found and pad and pad.op == "nn.pad" and pad.attrs.pad_mode == "constant":
                real = emit(result, _with_input(node, pad.args[0]))
                if pad.attrs.pad_value == found[1]:
                    node.value = emit(
                        result, relax.op.nn.pad(real, list(ints(pad.attrs.pad_width)))
                    )
            result.append(node)
        return result

    return rewrite(tidy(module), swap)


def keep_in_bytes(module: Any, target: Target) -> Any:
    wanted = arithmetic.for_convolutions(target).inputs
    module = tidy(rewrite(module, _move_bytes))
    module = tidy(rewrite(module, tabulate))
    if wanted in BYTES:
        module = tidy(rewrite(module, lambda nodes: _change_sign(nodes, wanted)))
    return module


def _with_input(node: Node, value: Any) -> Any:
    return relax.Call(node.value.op, [value, *node.args[1:]], node.attrs)


def _only_moves(node: Node) -> bool:
    if node.op == "image.resize2d":
        is_plain = node.attrs.coordinate_transformation_mode != "tf_crop_and_resize"
        return is_plain and node.attrs.method == "nearest_neighbor" and not _states_type(node)
    return node.op in ("reshape", "permute_dims", "strided_slice")


def _states_type(node: Node) -> bool:
    return str(node.attrs.out_dtype or "") not in ("", "void")


def _move_bytes(nodes: list[Node]) -> list[Node]:
    """Quantise before a concatenation, and dequantise after whatever only moves values."""
    result: list[Node] = []
    makers: dict[Any, Node] = {}
    for node in nodes:
        maker = makers.get(node.args[0]) if node.op and node.args else None
        if maker and maker.op == "concat" and node.op == "quantize" and quantisation(node):
            if parts := [emit(result, _with_input(node, part)) for part in joined(maker)]:
                node.value = _typed(relax.op.concat(parts, maker.attrs.axis))
        elif maker and maker.op == "dequantize" and quantisation(maker) and _only_moves(node):
            node.value = _typed(_with_input(maker, emit(result, _with_input(node, maker.args[0]))))
        makers[node.var] = node
        result.append(node)
    return result


def _typed(call: Any) -> Any:
    return relax.BlockBuilder().normalize(call)


def _change_sign(nodes: list[Node], wanted: str) -> list[Node]:
    """Give inner tensors the type that the dot product takes, by moving their zero points by 128.

    Each keeps a conversion to its old type, which is dropped unless something still reads it.
    """
    shift = 128 if wanted == "uint8" else -128
    (other,) = set(BYTES) - {wanted}
    result: list[Node] = []
    changed: dict[Any, Any] = {}

    def pair(scale: float, zero_point: int) -> tuple[Any, Any]:
        return relax.const(scale, "float32"), relax.const(zero_point, "int32")

    def in_wanted_type(node: Node) -> Any:
        if node.op == "quantize" and (found := quantisation(node)):
            return relax.op.quantize(node.args[0], *pair(found[0], found[1] + shift), -1, wanted)
        if is_lookup(node):
            table = (node.args[0].value.numpy().astype(int) + shift).astype(wanted)
            return relax.op.take(relax.const(table, wanted), node.args[1], 0, mode="wrap")
        if node.op == "concat" and joined(node) and all(map(changed.__contains__, joined(node))):
            return relax.op.concat([changed[part] for part in joined(node)], node.attrs.axis)
        if node.op == "clip" and node.args[0] in changed and is_fusable(node):
            bounds = (float(bound.value) + shift for bound in node.args[1:])
            return relax.op.clip(changed[node.args[0]], *bounds)
        if (_only_moves(node) or node.op == "nn.max_pool2d") and node.args[0] in changed:
            return _with_input(node, changed[node.args[0]])
        return None

    for node in nodes:
        if is_lookup(node) and node.args[1] in changed:
            table = relax.const(np.roll(node.args[0].value.numpy(), 128), dtype_of(node.var))
            node.value = _typed(relax.op.take(table, changed[node.args[1]], 0, mode="wrap"))
        if node.op == "dequantize" and node.args[0] in changed and (found := quantisation(node)):
            moved = pair(found[0], found[1] + shift)
            node.value = _typed(relax.op.dequantize(changed[node.args[0]], *moved))
        elif node.op and isinstance(node.var.ty, relax.TensorType) and dtype_of(node.var) == other:
            call = in_wanted_type(node)
            if call is not None:
                changed[node.var] = emit(result, call)
                real = emit(result, relax.op.dequantize(changed[node.var], *pair(1, shift)))
                node.value = _typed(relax.op.quantize(real, *pair(1, 0), -1, other))
        result.append(node)
    return result
