"""The elementwise operators that a tile can apply to its sums before it stores them."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from modeldrop.compiler.tvm.graph import Node, dtype_of, shape_of
from modeldrop.compiler.tvm.loops import cast, like

_TYPES = {"float32", "int8", "uint8", "int16", "int32"}


def _clamp(value: Any, low: float, high: float) -> Any:
    return tirx.Min(tirx.Max(value, like(value, low)), like(value, high))


def _gelu(_: Node, x: Any) -> Any:
    return x * like(x, 0.5) * (like(x, 1) + tirx.erf(x * like(x, math.sqrt(0.5))))


def _gelu_tanh(_: Node, x: Any) -> Any:
    inner = x * like(x, math.sqrt(2 / math.pi)) * (like(x, 1) + x * x * like(x, 0.044715))
    return x * like(x, 0.5) * (like(x, 1) + tirx.tanh(inner))


def _clip(node: Node, x: Any) -> Any:
    low, high = (float(bound.value) for bound in node.args[1:])
    return _clamp(x, low, high)


def _quantize(node: Node, x: Any, scale: Any, zero_point: Any) -> Any:
    dtype = dtype_of(node.var)
    steps = tirx.nearbyint(x / scale) + cast(zero_point, "float32")
    bounded = _clamp(steps, tirx.min_value(dtype).value, tirx.max_value(dtype).value)
    return cast(cast(bounded, "int32"), dtype)


def _dequantize(_: Node, x: Any, scale: Any, zero_point: Any) -> Any:
    return cast(cast(x, "int32") - cast(zero_point, "int32"), "float32") * scale


def _unary(name: str) -> Callable[..., Any]:
    return lambda _, x: getattr(tirx, name)(x)


_FLOAT: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: a + b,
    "subtract": lambda _, a, b: a - b,
    "multiply": lambda _, a, b: a * b,
    "divide": lambda _, a, b: a / b,
    "maximum": lambda _, a, b: tirx.Max(a, b),
    "minimum": lambda _, a, b: tirx.Min(a, b),
    "power": lambda _, a, b: tirx.power(a, b),
    "negative": lambda _, x: x * like(x, -1),
    "square": lambda _, x: x * x,
    "rsqrt": lambda _, x: like(x, 1) / tirx.sqrt(x),
    "nn.silu": lambda _, x: x * tirx.sigmoid(x),
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.relu": lambda _, x: tirx.Max(x, like(x, 0)),
    "nn.relu6": lambda _, x: _clamp(x, 0, 6),
    "nn.leakyrelu": lambda node, x: (
        tirx.Min(x, like(x, 0)) * like(x, node.attrs.alpha) + tirx.Max(x, like(x, 0))
    ),
    **{name: _unary(name) for name in ("abs", "ceil", "floor", "sqrt", "sin", "cos", "log")},
    **{name: _unary(name) for name in ("exp", "erf", "sigmoid", "tanh")},
}
_MIXED: dict[str, Callable[..., Any]] = {
    "clip": _clip,
    "quantize": _quantize,
    "dequantize": _dequantize,
}
ONE_INSTRUCTION = {"add", "subtract", "multiply", "maximum", "minimum", "nn.relu", "clip"}


def operands(node: Node) -> list[Any]:
    return node.args[:1] if node.op in ("clip", "reshape") else node.args


def is_fusable(node: Node) -> bool:
    if node.op not in _FLOAT and node.op not in _MIXED:
        return False
    tensors = [node.var, *operands(node)]
    if any(shape_of(tensor) is None for tensor in tensors):
        return False
    types = {dtype_of(tensor) for tensor in tensors}
    if node.op in _FLOAT:
        return types == {"float32"}
    if node.op == "clip":
        bounds = node.args[1:]
        return types <= _TYPES and all(
            isinstance(bound, tvm.tirx.FloatImm | tvm.tirx.IntImm) for bound in bounds
        )
    # Scales by channel lie along an axis of their own choice, not where broadcasting puts them.
    return types <= _TYPES and all(shape_of(arg) in ((), (1,)) for arg in node.args[1:])


def apply(node: Node, values: list[Any]) -> Any:
    if node.op == "reshape":
        return values[0]
    return (_FLOAT.get(node.op) or _MIXED[node.op])(node, *values)
