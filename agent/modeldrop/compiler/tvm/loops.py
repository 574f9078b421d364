"""Shorthand for writing TIR statements."""

from collections.abc import Callable, Iterable
from typing import Any

from tvm import tirx


def index(value: Any) -> Any:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def like(value: Any, number: float) -> Any:
    """`number`, with the type and lanes of `value`."""
    scalar, _, lanes = str(value.ty.dtype).partition("x")
    return spread(
        tirx.const(number if scalar == "float32" else int(number), scalar), int(lanes or 1)
    )


def cast(value: Any, scalar: str) -> Any:
    _, x, lanes = str(value.ty.dtype).partition("x")
    return value.astype(f"{scalar}{x}{lanes}")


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


def bind(statements: list[Any], name: str, value: Any) -> Any:
    """Name `value`, by adding to `statements`, so that it is computed once."""
    if isinstance(value, int):
        return value
    var = tirx.Var(name, value.ty)
    statements.append(tirx.Bind(var, value))
    return var


def local(statements: list[Any], name: str, size: int, lanes: int) -> Any:
    """Vectors on the stack. LLVM keeps them in registers if every index is a constant."""
    buffer = tirx.decl_buffer((size,), f"float32x{lanes}", name, scope="local", layout=None)
    # Unmarked, anything over 1 KiB would come from the heap.
    statements.append(tirx.AllocBuffer(buffer, {"disable_lower_builtin": index(1)}))
    return buffer


def load(buffer: Any, start: Any, lanes: int = 1) -> Any:
    return tirx.BufferLoad(buffer, [_span(start, lanes)])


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
    # A shuffle may not give more lanes than it takes.
    copies = [vector] * -(-wanted // lanes)
    return tirx.Shuffle(copies, [index(min(lane // each, lanes - 1)) for lane in range(wanted)])


def _span(start: Any, lanes: int) -> Any:
    return tirx.Ramp(index(start), index(1), lanes) if lanes > 1 else index(start)
