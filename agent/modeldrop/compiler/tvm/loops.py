"""Shorthand for writing TIR statements."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import s_tir, tirx

from modeldrop.compiler.tvm.graph import dtype_of, shape_of

_OPAQUE = 8  # TVM's mark for a function that its own fusion must leave alone.


def function(tensors: Sequence[Any], body: Callable[..., Any]) -> Any:
    """A kernel in its final form. `body` gets a flat buffer for each tensor."""
    params, flat, statements = [], [], []
    for nth, tensor in enumerate(tensors):
        name = "output" if nth == len(tensors) - 1 else "input"
        shape, dtype = shape_of(tensor) or (), dtype_of(tensor)
        sizes = [tirx.const(size, "int64") for size in shape]
        params.append(tirx.decl_buffer(sizes, dtype, f"{name}_tensor", layout=None))
        flat.append(tirx.decl_buffer((math.prod(shape),), dtype, name, layout=None))
        statements.append(tirx.DeclBuffer(flat[-1], data=params[-1].data))
    root = s_tir.SBlock([], [], [], "root", sequence([*statements, body(*flat)]))
    kernel = tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root))
    return kernel.with_attr({"tirx.noalias": True, "op_pattern": _OPAQUE, "s_tir": True})


def index(value: Any) -> Any:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def like(value: Any, number: float) -> Any:
    """`number`, with the type and lanes of `value`."""
    scalar, _, lanes = str(value.ty.dtype).partition("x")
    return spread(
        tirx.const(number if scalar == "float32" else int(number), scalar), int(lanes or 1)
    )


def lanes_of(value: Any) -> int:
    return int(str(value.ty.dtype).partition("x")[2] or 1)


def intrinsic(name: str, dtype: Any, *arguments: Any) -> Any:
    return tirx.call_llvm_pure_intrin(str(dtype), f"llvm.{name}", *arguments)


def cast(value: Any, scalar: str) -> Any:
    _, x, lanes = str(value.ty.dtype).partition("x")
    return value.astype(f"{scalar}{x}{lanes}")


def same_bits(value: Any, scalar: str) -> Any:
    _, x, lanes = str(value.ty.dtype).partition("x")
    return tirx.reinterpret(f"{scalar}{x}{lanes}", value)


def sequence(statements: Iterable[Any]) -> Any:
    flat = [
        inner
        for statement in statements
        for inner in (statement.seq if isinstance(statement, tirx.SeqStmt) else [statement])
    ]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(index(0))


def loop(name: str, count: Any, body: Callable[[Any], Any], *, parallel: bool = False) -> Any:
    if isinstance(count, int) and count == 1:
        return body(0)
    var = tirx.Var(name, "int32")
    kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
    return tirx.For(var, index(0), index(count), kind, body(var))


def span(size: int, lanes: int, body: Callable[[Any, int], Any], *, parallel: bool = False) -> Any:
    """`body(start, lanes)` for each whole vector of `size` elements, and for parts of the last."""
    count, start = size // lanes, size - size % lanes
    statements = []
    if count:
        statements.append(loop("part", count, lambda n: body(n * lanes, lanes), parallel=parallel))
    while start < size:
        part = 1 << (size - start).bit_length() - 1
        statements.append(body(start, part))
        start += part
    return sequence(statements)


def bind(statements: list[Any], name: str, value: Any) -> Any:
    """Name `value`, by adding to `statements`, so that it is computed once."""
    if isinstance(value, int):
        return value
    var = tirx.Var(name, value.ty)
    statements.append(tirx.Bind(var, value))
    return var


def local(statements: list[Any], name: str, size: int, lanes: int, scalar: str = "float32") -> Any:
    """Vectors on the stack. LLVM keeps them in registers if every index is a constant."""
    dtype = f"{scalar}x{lanes}" if lanes > 1 else scalar
    buffer = tirx.decl_buffer((size,), dtype, name, scope="local", layout=None)
    # Unmarked, anything over 1 KiB would come from the heap.
    statements.append(tirx.AllocBuffer(buffer, {"disable_lower_builtin": index(1)}))
    return buffer


def load(buffer: Any, start: Any, lanes: int = 1) -> Any:
    return tirx.BufferLoad(buffer, [_span(start, lanes)])


def prefetch(buffer: Any, at: Any) -> Any:
    """Into the second cache. An address beyond the buffer does no harm."""
    address = tirx.address_of(load(buffer, at))
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1))


def store(buffer: Any, start: Any, value: Any, lanes: int = 1) -> Any:
    return tirx.BufferStore(buffer, value, [_span(start, lanes)])


def spread(value: Any, lanes: int) -> Any:
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def resize(vector: Any, lanes: int, wanted: int, each: int = 1) -> Any:
    """`vector`'s lanes, `each` times apiece, cut short or with the last one repeated."""
    if lanes == wanted:
        return vector
    if lanes == 1:
        return spread(vector, wanted)
    return pick(vector, [min(lane // each, lanes - 1) for lane in range(wanted)])


def pick(vector: Any, lanes: Sequence[int]) -> Any:
    # A shuffle may not give more lanes than it takes.
    copies = [vector] * -(-len(lanes) // lanes_of(vector))
    return tirx.Shuffle(copies, [index(lane) for lane in lanes])


def fold(statements: list[Any], vector: Any, join: Callable[[Any, Any], Any]) -> Any:
    """Join all its lanes, of which it has a power of two."""
    value, count = bind(statements, "lanes", vector), lanes_of(vector)
    while count := count // 2:
        halves = (pick(value, range(first, first + count)) for first in (0, count))
        value = bind(statements, "lanes", join(*halves))
    return value


def _span(start: Any, lanes: int) -> Any:
    return tirx.Ramp(index(start), index(1), lanes) if lanes > 1 else index(start)
