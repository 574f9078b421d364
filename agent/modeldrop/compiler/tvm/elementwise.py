"""The elementwise operators that a tile can apply to its sums before it stores them."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from modeldrop.compiler.tvm.graph import Node, dtype_of, shape_of

_TYPES = {"float32", "int8", "uint8", "int16", "int32"}
_LN2_HIGH = 0.693359375  # Few enough bits that a multiple of it is exact.


def like(value: Any, number: float) -> Any:
    """`number`, with the type and lanes of `value`."""
    scalar, _, lanes = str(value.ty.dtype).partition("x")
    constant = tirx.const(number if scalar == "float32" else int(number), scalar)
    return tirx.Broadcast(constant, int(lanes)) if lanes else constant


def _cast(value: Any, scalar: str) -> Any:
    _, x, lanes = str(value.ty.dtype).partition("x")
    return value.astype(f"{scalar}{x}{lanes}")


def _clamp(value: Any, low: float, high: float) -> Any:
    return tirx.Min(tirx.Max(value, like(value, low)), like(value, high))


def _let(value: Any, body: Callable[[Any], Any]) -> Any:
    var = tirx.Var("t", value.ty)
    return tirx.Let(var, value, body(var))


def _logistic(x: Any) -> Any:
    """LLVM would call libm's exp once for each lane. This is 2**n * exp(r), with r small."""

    def series(r: Any) -> Any:
        total = like(r, 1 / math.factorial(7))
        for power in range(6, -1, -1):
            total = total * r + like(r, 1 / math.factorial(power))
        return total

    def exp(y: Any, n: Any) -> Any:
        rest = _let(n * like(n, -_LN2_HIGH) + y, lambda r: n * like(n, _LN2_HIGH - math.log(2)) + r)
        biased = _cast(n + like(n, 127), "int32")
        return _let(rest, series) * tirx.reinterpret(str(n.ty.dtype), biased << like(biased, 23))

    def power(y: Any) -> Any:
        return _let(tirx.nearbyint(y * like(y, 1 / math.log(2))), lambda n: exp(y, n))

    return like(x, 1) / (like(x, 1) + _let(_clamp(x * like(x, -1), -87, 87), power))


def _clip(node: Node, x: Any) -> Any:
    low, high = (float(bound.value) for bound in node.args[1:])
    return _clamp(x, low, high)


def _quantize(node: Node, x: Any, scale: Any, zero_point: Any) -> Any:
    dtype = dtype_of(node.var)
    steps = tirx.nearbyint(x / scale) + _cast(zero_point, "float32")
    bounded = _clamp(steps, tirx.min_value(dtype).value, tirx.max_value(dtype).value)
    return _cast(_cast(bounded, "int32"), dtype)


def _dequantize(_: Node, x: Any, scale: Any, zero_point: Any) -> Any:
    return _cast(_cast(x, "int32") - _cast(zero_point, "int32"), "float32") * scale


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
    "sigmoid": lambda _, x: _logistic(x),
    "nn.silu": lambda _, x: x * _logistic(x),
    "nn.relu": lambda _, x: tirx.Max(x, like(x, 0)),
    "nn.relu6": lambda _, x: _clamp(x, 0, 6),
    "nn.leakyrelu": lambda node, x: (
        tirx.Min(x, like(x, 0)) * like(x, node.attrs.alpha) + tirx.Max(x, like(x, 0))
    ),
    **{
        name: _unary(name)
        for name in ("abs", "ceil", "cos", "exp", "floor", "log", "sin", "sqrt", "tanh")
    },
}
_MIXED: dict[str, Callable[..., Any]] = {
    "clip": _clip,
    "quantize": _quantize,
    "dequantize": _dequantize,
}
ONE_INSTRUCTION = {"add", "subtract", "multiply", "maximum", "minimum", "nn.relu", "clip"}


def operands(node: Node) -> list[Any]:
    return node.args[:1] if node.op == "clip" else node.args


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
    return (_FLOAT.get(node.op) or _MIXED[node.op])(node, *values)
