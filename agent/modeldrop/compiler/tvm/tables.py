"""A chain of operators from one byte to another, such as a quantised SiLU, has only 256 cases.

They are computed here, and the kernel looks them up.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, tirx

from modeldrop.compiler.tvm import elementwise
from modeldrop.compiler.tvm.graph import BYTES, Node, constant_of, dtype_of, emit, shape_of
from modeldrop.compiler.tvm.loops import (
    bind,
    cast,
    function,
    intrinsic,
    lanes_of,
    like,
    load,
    pick,
    resize,
    same_bits,
    sequence,
    span,
    store,
)
from modeldrop.compiler.tvm.targets import Target
from modeldrop.runtimes.base import Array

_PARALLEL_BYTES = 64 * 1024


def _quantize(node: Node, x: Array, scale: Array, zero_point: Array) -> Array:
    limits = np.iinfo(dtype_of(node.var))
    result: Array = np.clip(np.nan_to_num(np.rint(x / scale) + zero_point), limits.min, limits.max)
    return result


# These alone take fewer instructions than a look-up.
_CHEAP: dict[str, Callable[..., Any]] = {
    "quantize": _quantize,
    "dequantize": lambda _, x, scale, zero: (x.astype(np.int32) - zero).astype(np.float32) * scale,
    "clip": lambda node, x: x.clip(*(float(bound.value) for bound in node.args[1:])),
}
_FORMULAS: dict[str, Callable[..., Any]] = _CHEAP | {
    "add": lambda _, a, b: a + b,
    "subtract": lambda _, a, b: a - b,
    "multiply": lambda _, a, b: a * b,
    "divide": lambda _, a, b: a / b,
    "maximum": lambda _, a, b: np.maximum(a, b),
    "minimum": lambda _, a, b: np.minimum(a, b),
    "exp": lambda _, x: np.exp(x),
    "tanh": lambda _, x: np.tanh(x),
    "erf": lambda _, x: np.vectorize(math.erf)(x),
    "sigmoid": lambda _, x: 1 / (1 + np.exp(-x)),
    "nn.relu": lambda _, x: np.maximum(x, 0),
    "nn.leakyrelu": lambda node, x: np.where(x < 0, x * np.float32(node.attrs.alpha), x),
}


class _Cases(NamedTuple):
    """A tensor's value for each bit pattern of the byte that it follows from."""

    origin: Any
    values: Array
    is_cheap: bool


def tabulate(nodes: list[Node]) -> list[Node]:
    """Replace such chains with look-ups, and drop those that change no byte."""
    known: dict[Any, _Cases] = {}
    result: list[Node] = []
    for node in nodes:
        cases = _evaluate(node, known)
        if cases:
            known[node.var] = cases
        if cases and dtype_of(node.var) in BYTES:
            same_type = dtype_of(node.var) == dtype_of(cases.origin)
            if same_type and np.array_equal(cases.values, _every_byte(cases.origin)):
                node.value = cases.origin
            elif not cases.is_cheap:
                table = relax.const(cases.values, dtype_of(node.var))
                node.value = emit(result, relax.op.take(table, cases.origin, 0, mode="wrap"))
        result.append(node)
    return result


def _every_byte(tensor: Any) -> Array:
    return np.arange(256, dtype=np.uint8).view(dtype_of(tensor))


def _evaluate(node: Node, known: dict[Any, _Cases]) -> _Cases | None:
    if node.op not in _FORMULAS or not elementwise.is_fusable(node):
        return None
    arrays, computed = [], []
    for arg in elementwise.operands(node):
        constant = constant_of(arg)
        if constant is not None and constant.size == 1:
            arrays.append(constant.ravel())
        elif shape_of(arg) == shape_of(node.var) and (arg in known or dtype_of(arg) in BYTES):
            computed.append(known.get(arg) or _Cases(arg, _every_byte(arg), True))
            arrays.append(computed[-1].values)
        else:
            return None
    if len({each.origin for each in computed}) != 1 or not math.prod(shape_of(node.var) or (0,)):
        return None
    with np.errstate(all="ignore"):
        values = _FORMULAS[node.op](node, *arrays).astype(dtype_of(node.var))
    is_cheap = node.op in _CHEAP and all(each.is_cheap for each in computed)
    return _Cases(computed[0].origin, values, is_cheap)


def is_lookup(node: Node) -> bool:
    return (
        node.op == "take"
        and node.attrs.mode == "wrap"
        and shape_of(node.args[0]) == (256,)
        and {dtype_of(arg) for arg in node.args} <= set(BYTES)
    )


def look_up(statements: list[Any], table: Any, x: Any, target: Target) -> Any:
    """`x` has at most four times the target's lanes."""
    lanes = lanes_of(x)
    x = bind(statements, "byte", same_bits(x, "uint8"))
    if lanes > 1 and "avx512vbmi" in target.features:
        x = bind(statements, "bytes", resize(x, lanes, 64))
        quarters = [load(table, start, 64) for start in range(0, 256, 64)]
        low, high = (
            intrinsic("x86.avx512.vpermi2var.qi.512", first.ty.dtype, first, x, second)
            for first, second in (quarters[:2], quarters[2:])
        )
        return resize(tirx.Select(x < like(x, 128), low, high), 64, lanes)
    if lanes > 1 and target.arch == "aarch64":
        x = bind(statements, "bytes", resize(x, lanes, 16))
        found: list[Any] = []
        for start in range(0, 256, 64):
            rows = [load(table, start + row, 16) for row in range(0, 64, 16)]
            name = "aarch64.neon.tbx4" if found else "aarch64.neon.tbl4"
            found = [intrinsic(name, rows[0].ty.dtype, *found, *rows, x - like(x, start))]
        return resize(found[0], 16, lanes)
    if lanes == 1:
        return load(table, cast(x, "int32"))
    entries = [load(table, cast(pick(x, [lane]), "int32")) for lane in range(lanes)]
    return tirx.Shuffle(entries, [tirx.const(lane, "int32") for lane in range(lanes)])


def generate(node: Node, target: Target) -> Any:
    """The kernel for a look-up that follows no tile."""
    size = math.prod(shape_of(node.var) or ())

    def body(table: Any, source: Any, out: Any) -> Any:
        def convert(at: Any, lanes: int) -> Any:
            statements: list[Any] = []
            value = look_up(statements, table, load(source, at, lanes), target)
            return sequence([*statements, store(out, at, value, lanes)])

        return span(size, 4 * target.lanes, convert, parallel=size >= _PARALLEL_BYTES)

    return function([*node.args, node.var], body)
