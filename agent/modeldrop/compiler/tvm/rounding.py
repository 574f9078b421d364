"""From floats to the nearest bytes, with what is out of range at their limits."""

from typing import Any

from tvm import tirx

from modeldrop.compiler.tvm.loops import bind, cast, index, intrinsic, lanes_of, like, pick
from modeldrop.compiler.tvm.targets import Target


def rounded(statements: list[Any], steps: Any, zero_point: int, dtype: str, target: Target) -> Any:
    """`steps` rounded, plus `zero_point`, as int8 or uint8. Adds to `statements`."""
    lanes = lanes_of(steps)
    if target.arch == "aarch64" and lanes % 8 == 0:
        steps = bind(statements, "steps", steps)
        return _joined([_on_arm(steps, first, zero_point, dtype) for first in range(0, lanes, 8)])
    low, high = (int(limit(dtype).value) - zero_point for limit in (tirx.min_value, tirx.max_value))
    # x86 turns whatever is out of range into the lowest number, which suits only that end.
    steps = tirx.Min(steps, like(steps, 2**30))
    whole = intrinsic("lrint", cast(steps, "int32").ty.dtype, steps)
    whole = tirx.Min(tirx.Max(whole, like(whole, low)), like(whole, high))
    return cast(whole + like(whole, zero_point), dtype)


def _on_arm(steps: Any, first: int, zero_point: int, dtype: str) -> Any:
    """Eight lanes, by instructions that saturate. LLVM's own choice takes three times as many."""
    fours = (pick(steps, range(at, at + 4)) for at in (first, first + 4))
    words = (intrinsic("aarch64.neon.fcvtns", "int32x4", four) for four in fours)
    halves = _joined([intrinsic("aarch64.neon.sqxtn", "int16x4", each) for each in words])
    if zero_point:
        halves = intrinsic("aarch64.neon.sqadd", "int16x8", halves, like(halves, zero_point))
    name = "sqxtn" if dtype == "int8" else "sqxtun"
    return intrinsic(f"aarch64.neon.{name}", f"{dtype}x8", halves)


def _joined(vectors: list[Any]) -> Any:
    lanes = sum(map(lanes_of, vectors))
    return tirx.Shuffle(vectors, [*map(index, range(lanes))]) if vectors[1:] else vectors[0]
