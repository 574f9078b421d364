"""exp, tanh, erf and the logistic function as plain arithmetic, which fills whole vectors.

LLVM would call libm once for each lane. These are good to about one part in a million.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from modeldrop.compiler.tvm.loops import bind, like, sequence

_LN2_HIGH = 0.693359375  # Few enough bits that a multiple of it is exact.
# Adding 1.5 * 2**23 rounds a float to a whole number, and leaves that in its lowest bits.
_ROUNDER = 1.5 * 2**23
_EXPONENT_BIAS = 127
_EXP_UNDERFLOWS, _EXP_OVERFLOWS = -86.5, 89.0
# Fitted for the least relative error, 9e-08, where |x| <= log(2) / 2.
_EXP_TERMS = (1, 0.999999707, 0.499991487, 0.166676372, 0.0418980451, 0.0082902934)
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)

Keep = Callable[[Any], Any]
"""Computes a value once, in a statement of its own: TVM's code generator fails on nested Lets."""


def inline_maths(function: Any) -> Any:
    body = tvm_ffi.structural_map(function.body, ((tirx.BufferStore, tirx.Bind), _write_out))
    return function.with_body(body)


def _write_out(statement: Any) -> Any:
    calls = _within(statement.value, tvm.ir.Call)
    if not any(map(_formula, calls)):
        return statement
    # What stands under a condition cannot be computed ahead of it.
    scopes = [call for call in calls if _name(call).endswith("if_then_else")]
    scopes += _within(statement.value, tirx.Let)
    if any(_formula(call) for scope in scopes for call in _within(scope, tvm.ir.Call)):
        return statement
    before: list[Any] = []
    keep = partial(bind, before, "t")

    def replace(call: Any) -> Any:
        formula = _formula(call)
        return formula(keep, keep(call.args[0])) if formula else call

    value = tvm_ffi.structural_map(statement.value, (tvm.ir.Call, replace))
    if isinstance(statement, tirx.Bind):
        return sequence([*before, tirx.Bind(statement.var, value)])
    return sequence([*before, tirx.BufferStore(statement.buffer, value, statement.indices)])


def _within(expression: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(expression, (kind, found.append))
    return found


def _name(call: Any) -> str:
    return str(call.op.name) if isinstance(call.op, tvm.ir.Op) else ""


def _formula(call: Any) -> Callable[[Keep, Any], Any] | None:
    formula = _FORMULAS.get(_name(call))
    return formula if formula and str(call.ty.dtype).startswith("float32") else None


def _polynomial(x: Any, terms: Sequence[float]) -> Any:
    total = like(x, terms[-1])
    for term in reversed(terms[:-1]):
        total = total * x + like(x, term)
    return total


def _bounded(keep: Keep, x: Any, low: float, high: float) -> Any:
    """Each comparison is false for NaN, which so passes through."""
    x = keep(tirx.Select(like(x, low) > x, like(x, low), x))
    return keep(tirx.Select(like(x, high) < x, like(x, high), x))


def _exp_parts(keep: Keep, x: Any, halved: bool = False) -> tuple[Any, Any]:
    """exp(r) and 2**n, whose product is exp(x), with r small. 2**n must fit a float."""
    floats = str(x.ty.dtype)
    rounded = keep(x * like(x, 1 / math.log(2)) + like(x, _ROUNDER + _EXPONENT_BIAS - halved))
    whole = keep(rounded - like(x, _ROUNDER + _EXPONENT_BIAS - halved))
    r = keep(whole * like(x, -_LN2_HIGH) + x)
    r = keep(whole * like(x, _LN2_HIGH - math.log(2)) + r)
    bits = tirx.reinterpret(floats.replace("float", "uint"), rounded)
    series = _polynomial(r, [term * (1 + halved) for term in _EXP_TERMS])
    return series, tirx.reinterpret(floats, bits << like(bits, 23))


def _exp(keep: Keep, x: Any) -> Any:
    # n reaches 128, which no exponent holds, so the series carries one factor of 2.
    series, power = _exp_parts(keep, _bounded(keep, x, _EXP_UNDERFLOWS, _EXP_OVERFLOWS), True)
    return keep(tirx.Select(x < like(x, _EXP_UNDERFLOWS), like(x, 0), series * power))


def _logistic(keep: Keep, x: Any) -> Any:
    """It ends at 3e-38, not at 0."""
    y = _bounded(keep, keep(x * like(x, -1)), _EXP_UNDERFLOWS, -_EXP_UNDERFLOWS)
    series, power = _exp_parts(keep, y)
    return like(x, 1) / (series * power + like(x, 1))


def _tanh(keep: Keep, x: Any) -> Any:
    square = keep(x * x)
    far = like(x, 1) - like(x, 2) / (like(x, 1) + _exp(keep, keep(x + x)))
    # Near zero that difference would lose its digits.
    near = x * _polynomial(square, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return tirx.Select(square < like(x, 0.09), near, far)


def _erf(keep: Keep, x: Any) -> Any:
    square, sign = keep(x * x), keep(tirx.Select(x < like(x, 0), like(x, -1), like(x, 1)))
    t = keep(like(x, 1) / (like(x, 1) + x * sign * like(x, _ERF_SCALE)))
    far = sign * (like(x, 1) - _polynomial(t, _ERF_TERMS) * _exp(keep, keep(square * like(x, -1))))
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(6)]
    return tirx.Select(square < like(x, 0.25), x * _polynomial(square, terms), far)


_FORMULAS = {"tirx.exp": _exp, "tirx.sigmoid": _logistic, "tirx.tanh": _tanh, "tirx.erf": _erf}
