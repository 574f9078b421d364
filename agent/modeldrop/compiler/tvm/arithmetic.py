"""The instructions with which a tile multiplies and sums: in float, or on 8-bit weights."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from modeldrop.compiler.tvm.loops import cast, intrinsic, lanes_of, like, pick, spread
from modeldrop.compiler.tvm.targets import Target


@dataclass(frozen=True)
class Arithmetic:
    """Multiply-adds in float32. Each subclass sums in 32-bit integers instead."""

    lanes: int
    registers: int
    reads: int = 1
    """How many input channels one load fetches."""
    offset: int = 0
    """What was taken off each weight to make it fit a signed byte."""

    sums: ClassVar[str] = "float32"
    inputs: ClassVar[str] = "float32"
    weights: ClassVar[str] = "float32"
    group: ClassVar[int] = 1
    """How many input channels one instruction adds to each lane."""
    possible_reads: ClassVar[tuple[int, ...]] = (1,)

    @property
    def sums_inputs(self) -> bool:
        """Whether each column needs one more sum, of its inputs times the offset."""
        return False

    def needed_registers(self, width: int, height: int) -> int:
        """For a convolution's tile of `width` columns by `height` vectors."""
        height += self.sums_inputs
        held = width if self.reads > self.group else 1
        return width * height + (1 if width == 1 else height) + held

    def weight(self, stored: Any) -> Any:
        return stored

    def broadcast(self, loaded: Any, nth: int, lanes: int) -> Any:
        """The `nth` group of the loaded input channels, in every lane."""
        return pick(loaded, [nth] * lanes) if self.reads > 1 else spread(loaded, lanes)

    def widen(self, loaded: Any, zero_point: int) -> Any:
        """A vector of channels, as depthwise and pooling layers sum them."""
        if str(loaded.ty.dtype).startswith("float"):
            return loaded
        whole = cast(loaded, "int32")
        return cast(whole - like(whole, zero_point), "float32")

    def multiply_add(self, sums: Any, x: Any, weight: Any) -> Any:
        return x * weight + sums


class _Bytes(Arithmetic):
    """Four products of bytes in each lane."""

    sums, weights, group = "int32", "int8", 4

    @property
    def sums_inputs(self) -> bool:
        return bool(self.offset)

    def broadcast(self, loaded: Any, nth: int, lanes: int) -> Any:
        return tirx.reinterpret(f"int8x{4 * lanes}", _word(loaded, self.reads // 4, nth, lanes))


class Vnni(_Bytes):
    inputs, possible_reads = "uint8", (4,)

    def multiply_add(self, sums: Any, x: Any, weight: Any) -> Any:
        name = f"x86.avx512.vpdpbusd.{32 * lanes_of(sums)}"
        return intrinsic(name, sums.ty.dtype, sums, x, weight)


class Sdot(_Bytes):
    inputs, possible_reads = "int8", (16, 8, 4)

    def multiply_add(self, sums: Any, x: Any, weight: Any) -> Any:
        return intrinsic("aarch64.neon.sdot", sums.ty.dtype, sums, weight, x)


class _Halfwords(Arithmetic):
    """Inputs come in 16 bits, less their zero point. Weights are widened as they are loaded."""

    sums, inputs, weights = "int32", "int16", "int8"

    def weight(self, stored: Any) -> Any:
        wide = cast(stored, "int16")
        return wide + like(wide, self.offset) if self.offset else wide


class Pmaddwd(_Halfwords):
    group, possible_reads = 2, (2,)

    def needed_registers(self, width: int, height: int) -> int:
        return super().needed_registers(width, height) + 1 + bool(self.offset)

    def broadcast(self, loaded: Any, nth: int, lanes: int) -> Any:
        return tirx.reinterpret(f"int16x{2 * lanes}", _word(loaded, 1, nth, lanes))

    def multiply_add(self, sums: Any, x: Any, weight: Any) -> Any:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes_of(sums)]
        return sums + intrinsic(f"x86.{name}", sums.ty.dtype, x, weight)


class Smlal(_Halfwords):
    """A vector has eight lanes: one register of weights, and two of sums."""

    possible_reads = (4,)

    def needed_registers(self, width: int, height: int) -> int:
        return width * height + (width + height + 3) // 2

    def widen(self, loaded: Any, zero_point: int) -> Any:
        wide = cast(loaded, "int16")
        return wide - like(wide, zero_point)

    def multiply_add(self, sums: Any, x: Any, weight: Any) -> Any:
        return sums + cast(weight, "int32") * cast(x, "int32")


def _word(loaded: Any, words: int, nth: int, lanes: int) -> Any:
    if words == 1:
        return spread(tirx.reinterpret("int32", loaded), lanes)
    return pick(tirx.reinterpret(f"int32x{words}", loaded), [nth] * lanes)


def _registers(target: Target) -> int:
    """For a core that runs in order, LLVM loads operands early, and needs registers for them."""
    return target.registers - 8 * target.is_in_order


def in_float(target: Target, *depths: int) -> Arithmetic:
    """`depths` are the lengths of a convolution's loops over its input channels."""
    # ARM multiplies by any lane of a register, so one load can serve four steps.
    by_lane = target.arch == "aarch64" and depths and all(depth % 4 == 0 for depth in depths)
    return Arithmetic(target.lanes, _registers(target), 4 if by_lane else 1)


def for_convolutions(target: Target) -> Arithmetic:
    """The target's best instruction for 8-bit weights."""
    features, registers = set(target.features), _registers(target)
    if target.arch == "aarch64":
        return Sdot(4, registers) if "asimddp" in features else Smlal(8, registers // 2)
    lanes = 16 if "avx512bw" in features else 8 if "avx2" in features else 4
    kind = Vnni if features & {"avx512_vnni", "avx_vnni"} else Pmaddwd
    return kind(lanes, registers)


def for_depthwise(target: Target) -> Arithmetic:
    """With no neighbouring channels to sum, x86's integer instructions do no more than float's."""
    return Smlal(8, _registers(target) // 2) if target.arch == "aarch64" else in_float(target)
