"""TVM's ONNX front end, with other rules where it would fail or give slow kernels."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from modeldrop.compiler.importers import ADDED_TO_TVM
from modeldrop.compiler.tvm import routines
from modeldrop.compiler.tvm.graph import constant_of, dtype_of, require_sizes, shape_of
from modeldrop.compiler.tvm.recast import contracted
from modeldrop.compiler.tvm.refusal import refusing

# Without a rule, TVM would go back to channels-first around each of these, and stay there.
for _name in ("relax.clip", "relax.quantize", "relax.dequantize"):
    if not tvm.ir.Op.get(_name).get_attr("FRelaxInferLayout"):
        _rule = tvm.ir.Op.get("relax.nn.relu").get_attr("FRelaxInferLayout")
        tvm.ir.Op.get(_name).set_attr("FRelaxInferLayout", _rule)


class Importer(ONNXGraphImporter):  # type: ignore[misc]
    """Names the operator that fails. A rule that returns None leaves it to the front end."""

    def _check_for_unsupported_ops(self, graph: Any) -> None:
        nodes = [node for node in graph.node if node.op_type not in ADDED_TO_TVM["onnx"]]
        super()._check_for_unsupported_ops(type(graph)(node=nodes))

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        rules: dict[str, Callable[[Any, Any], Any]] = {
            "Clip": self._clip,
            "ConvInteger": partial(self._on_integers, "Conv"),
            "ConvTranspose": self._conv_transpose,
            "DequantizeLinear": partial(self._rescale, "DequantizeLinear"),
            "Einsum": self._einsum,
            "LayerNormalization": self._layer_norm,
            "LpNormalization": self._unit_length,
            "MatMulInteger": partial(self._on_integers, "MatMul"),
            "Max": partial(self._pairwise, relax.op.maximum),
            "Min": partial(self._pairwise, relax.op.minimum),
            "Pad": self._pad,
            "QuantizeLinear": partial(self._rescale, "QuantizeLinear"),
            "Resize": self._resize,
            "Sum": partial(self._pairwise, relax.op.add),
            "TopK": self._top_k,
        }
        with refusing(f"the operator {op_name}"):
            result = rules[op_name](inputs, attrs) if op_name in rules else None
            if result is None:
                result = super()._convert_operator(op_name, inputs, attrs, opset)
            is_value = isinstance(result, relax.Expr)
            return require_sizes(self.bb.normalize(result)) if is_value else result

    def _clip(self, inputs: Any, attrs: Any) -> Any:
        """The front end writes kernels of its own, which nothing could then fuse."""
        bounds = []
        for index, name, unbounded in ((1, "min", -math.inf), (2, "max", math.inf)):
            if (given := _setting(inputs[index], attrs.get(name, unbounded))) is None:
                return None
            bounds.append(float(given[0]))
        if dtype_of(inputs[0]) != "float32" or bounds[0] > bounds[1]:
            return None
        return relax.op.clip(inputs[0], *bounds)

    def _rescale(self, operator: str, inputs: Any, attrs: Any) -> Any:
        """As TFLite's operators arrive: what all channels share is a scalar, and the zero point
        is an int32.
        """
        call = super()._convert_operator(operator, inputs, attrs, self.opset)
        value, *settings = call.args
        scale, zero_point = map(constant_of, settings)
        if constant_of(value) is None and any(math.prod(shape_of(s) or ()) > 1 for s in settings):
            # A reshape has its operand in the file's layout, to which the axis refers.
            value = relax.op.reshape(value, shape_of(value))
        if scale is not None and zero_point is not None:
            scale, zero_point = (
                each.flat[0] if (each == each.flat[0]).all() else each
                for each in (scale, zero_point)
            )
            settings = [relax.const(scale, dtype_of(settings[0])), relax.const(zero_point, "int32")]
        return relax.Call(call.op, [value, *settings], call.attrs)

    def _conv_transpose(self, inputs: Any, attrs: Any) -> Any:
        """The front end overlooks `output_shape`."""
        result = super()._convert_operator("ConvTranspose", inputs, attrs, self.opset)
        stated = tuple(attrs.get("output_shape", ()))
        if stated and (shape_of(result) or ())[-len(stated) :] != stated:
            raise ValueError("its padding must be given, and not follow from output_shape")
        return result

    def _resize(self, _: Any, attrs: Any) -> None:
        """The front end overlooks `antialias`."""
        if attrs.get("antialias"):
            raise ValueError("it has no kernel for antialias")

    def _layer_norm(self, inputs: Any, attrs: Any) -> Any:
        """The front end gives zeros for the optional mean and inverse deviation."""
        if attrs["tvm_custom"]["num_outputs"] == 1:
            return None
        x, rank = inputs[0], inputs[0].ty.ndim
        axes = list(range(attrs.get("axis", -1) % rank, rank))
        least = relax.const(attrs.get("epsilon", 1e-5), dtype_of(x))
        inverse = relax.op.rsqrt(relax.op.add(relax.op.variance(x, axes, keepdims=True), least))
        normal = super()._convert_operator("LayerNormalization", inputs, attrs, self.opset)[0]
        return relax.Tuple([normal, relax.op.mean(x, axes, keepdims=True), inverse])

    def _unit_length(self, inputs: Any, attrs: Any) -> Any:
        x, is_euclidean = inputs[0], attrs.get("p", 2) == 2
        parts = relax.op.square(x) if is_euclidean else relax.op.abs(x)
        total = relax.op.sum(parts, attrs.get("axis", -1), keepdims=True)
        least = relax.const(np.finfo(dtype_of(x)).tiny, dtype_of(x))  # Zeros stay zeros.
        length = relax.op.sqrt(total) if is_euclidean else total
        return relax.op.divide(x, relax.op.maximum(length, least))

    def _pairwise(self, operator: Callable[[Any, Any], Any], inputs: Any, _: Any) -> Any:
        """The front end would stack the operands, and reduce the stack."""
        floats = all(shape_of(x) is not None and dtype_of(x) == "float32" for x in inputs)
        return reduce(operator, inputs) if floats else None

    def _pad(self, inputs: Any, attrs: Any) -> Any:
        """As the front end's own kernel, it could not be merged into the convolution after it."""
        widths = _setting(inputs[1], attrs.get("pads"))
        fill = _setting(inputs[2], attrs.get("value", 0))
        is_plain = attrs.get("mode", b"constant") == b"constant" and inputs[3] is None
        if not is_plain or widths is None or fill is None or min(widths) < 0:
            return None
        pairs = zip(widths[: len(widths) // 2], widths[len(widths) // 2 :], strict=True)
        return relax.op.nn.pad(inputs[0], list(chain(*pairs)), pad_value=float(fill[0]))

    def _top_k(self, inputs: Any, attrs: Any) -> Any:
        if (k := _setting(inputs[1], attrs.get("k"))) is None:
            raise ValueError("the size of its result depends on the data")
        axis, largest = attrs.get("axis", -1), bool(attrs.get("largest", 1))
        return relax.Tuple(routines.top_k(self.bb, inputs[0], k[0], axis, largest))

    def _on_integers(self, operator: str, inputs: Any, attrs: Any) -> Any:
        """Dynamic quantisation. In float the product gets tiles, and is exact up to 2**24."""
        operands = []
        for nth, (value, zero_point) in enumerate(((inputs[0], inputs[2]), (inputs[1], inputs[3]))):
            value = relax.op.astype(value, "float32")
            if zero_point is not None:
                zero_point = self.bb.normalize(relax.op.astype(zero_point, "float32"))
                # A zero point for each output channel or row lies along the first axis.
                if shape_of(zero_point) and (operator, nth) in (("Conv", 1), ("MatMul", 0)):
                    rest = len(shape_of(inputs[1]) or ()) - 1 if operator == "Conv" else 1
                    zero_point = relax.op.reshape(zero_point, (-1, *[1] * rest))
                value = relax.op.subtract(value, zero_point)
            operands.append(self.bb.normalize(value))
        product = self._convert_operator(operator, type(inputs)([*operands]), attrs, self.opset)
        return relax.op.astype(product, "int32")

    def _einsum(self, inputs: Any, attrs: Any) -> Any:
        """A product of two tensors becomes a matrix product, which gets tiles."""
        terms, arrow, out = attrs["equation"].decode().replace(" ", "").partition("->")
        if len(inputs) != 2 or not arrow or "." in terms:
            return None
        (left, right), sizes = terms.split(","), dict[str, int]()
        for term, value in zip((left, right), inputs, strict=True):
            for axis, size in zip(term, shape_of(value) or (), strict=True):
                if term.count(axis) > 1 or sizes.setdefault(axis, size) != size:
                    return None
        if not set(left) ^ set(right) <= set(out):
            return None
        return contracted(inputs[0], left, inputs[1], right, out, self.bb.normalize)


def _setting(operand: Any, attribute: Any) -> list[Any] | None:
    """What later opsets give as an operand and earlier ones as an attribute. None if computed."""
    value = attribute if operand is None else constant_of(operand)
    return None if value is None else list(np.ravel(value).tolist())
