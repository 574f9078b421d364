"""The CPUs that a library can be built for, and what each offers to the schedules."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace

from modeldrop import system
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.release import Platform
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes.tvm_library import this_cpu

_V2 = ("cx16", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": ()}
# No level has the instructions for 8-bit layers. These add them to one, by LLVM's names.
_X86_EXTENDED = {
    "x86-64-v4-vnni-vbmi": ("x86-64-v4", ("avx512vnni", "avx512vbmi")),
    "x86-64-v4-vnni": ("x86-64-v4", ("avx512vnni",)),
    "x86-64-v3-vnni": ("x86-64-v3", ("avxvnni",)),
}
_ARMV8 = ("asimd", "fp")
_ARMV8_2 = (*_ARMV8, "asimddp", "asimdhp", "asimdrdm", "fphp")
# Each with its part number in /proc/cpuinfo. Of a chip's two kinds of core, the big one is first.
_ARM_CORES = {
    "cortex-a78": ("0xd41", _ARMV8_2),
    "cortex-a76": ("0xd0b", _ARMV8_2),
    "cortex-a73": ("0xd09", _ARMV8),
    "cortex-a72": ("0xd08", _ARMV8),
    "cortex-a57": ("0xd07", _ARMV8),
    "cortex-a55": ("0xd05", _ARMV8_2),
    "cortex-a53": ("0xd03", _ARMV8),
}
BOARDS = {
    "rpi-zero2": "cortex-a53",
    "rpi3": "cortex-a53",
    "rpi4": "cortex-a72",
    "rpi5": "cortex-a76",
    "imx8m": "cortex-a53",
    "imx93": "cortex-a55",
    "jetson-nano": "cortex-a57",
    "jetson-orin": "cortex-a78",
    "rk3399": "cortex-a72",
    "rk3566": "cortex-a55",
    "rk3588": "cortex-a76",
}
# The features that LLVM may use unasked in numerical code, by its names and then the kernel's.
_CPUINFO_NAMES = {
    "x86_64": {name: name for name in (*_V4, "fma4", "xop", "tbm", "sse4a", "gfni", "avx512vbmi")}
    | {
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
        "avx512vnni": "avx512_vnni",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512bitalg": "avx512_bitalg",
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avx512bf16": "avx512_bf16",
        "avx512fp16": "avx512_fp16",
    },
    "aarch64": {name: name for name in ("sve", "sve2", "i8mm", "bf16", "sha3")}
    | {
        "neon": "asimd",
        "fp-armv8": "fp",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "rdm": "asimdrdm",
    },
}


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    cpu: str
    """As LLVM names it."""
    features: tuple[str, ...]
    """What the code may use, as /proc/cpuinfo spells them."""
    extras: tuple[str, ...] = ()
    """Those of the features that `cpu` does not imply, as LLVM names them."""

    @property
    def triple(self) -> str:
        return f"{self.arch}-linux-gnu"

    @property
    def lanes(self) -> int:
        """How many 32-bit floats fill a vector register."""
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.arch == "aarch64" or "avx512f" in self.features else 16

    @property
    def is_in_order(self) -> bool:
        return self.cpu in ("cortex-a35", "cortex-a53", "cortex-a55", "cortex-a510", "cortex-a520")

    def linker(self) -> str:
        """Raises Rejected(COMPILE_FAILED), with the package to install."""
        if self.arch == this_cpu()[0]:
            program, package = "gcc", "gcc"
        else:
            program, package = f"{self.triple}-gcc", f"gcc-{self.triple.replace('_', '-')}"
        found = shutil.which(program)
        if found is None:
            remedy = f"apt install {package}" if system.IS_LINUX else "install that cross-compiler"
            raise Rejected(
                Code.COMPILE_FAILED, f"linking for {self.name} needs {program}: {remedy}"
            )
        return found


def resolve(name: str) -> Target:
    """`native`, a board or an LLVM CPU name. Raises Rejected if unknown or without its linker."""
    cpu = BOARDS.get(name, name)
    if name == "native":
        if not system.IS_LINUX:
            raise Rejected(
                Code.COMPILE_FAILED,
                f"a TVM variant is a Linux library, and this is {system.name()}: "
                "name the board with --target",
            )
        arch, features = this_cpu()
        target = _best(arch, features, "")
    elif cpu in _ARM_CORES:
        target = replace(_target("aarch64", cpu, _ARM_CORES[cpu][1]), name=name)
    elif cpu in _X86_LEVELS or cpu in _X86_EXTENDED:
        target = _x86(cpu)
    elif name == "aarch64":
        target = _best(name, _ARMV8, "")
    else:
        target = _ask_llvm(name)
    target.linker()
    return target


def for_platform(platform: Platform) -> Target:
    """Devices that can share a library get equal targets. `resolve(target.name)` gives it again."""
    return _best(platform.arch, platform.cpu_features, platform.cpu_model)


def _best(arch: str, features: Collection[str], model: str) -> Target:
    # The features decide, not the model: a hypervisor may hide some of what the core has.
    if arch == "x86_64":
        choices = map(_x86, (*_X86_EXTENDED, *_X86_LEVELS))
        return next(target for target in choices if set(target.features) <= set(features))
    if arch == "aarch64":
        for cpu, (part, needed) in _ARM_CORES.items():
            if (part in model or cpu in model.lower()) and set(needed) <= set(features):
                return _target(arch, cpu, needed)
        return Target(arch, arch, "generic", _ARMV8)
    raise Rejected(Code.COMPILE_FAILED, f"TVM runs on x86_64 and aarch64, not on {arch}")


def _x86(name: str) -> Target:
    level, extras = _X86_EXTENDED.get(name, (name, ()))
    features = (*_X86_LEVELS[level], *(_CPUINFO_NAMES["x86_64"][extra] for extra in extras))
    return Target(name, "x86_64", level, tuple(sorted(features)), extras)


def _target(arch: str, cpu: str, features: Collection[str]) -> Target:
    return Target(cpu, arch, cpu, tuple(sorted(features)))


def _ask_llvm(cpu: str) -> Target:
    try:
        import tvm
    except ImportError as error:
        raise Unavailable(
            Code.RUNTIME_MISSING, f"TVM cannot be imported ({error}): {RUNTIMES['tvm'].install}"
        ) from error
    for arch, spelling in _CPUINFO_NAMES.items():
        options = {"kind": "llvm", "mtriple": f"{arch}-linux-gnu"}
        if cpu in map(str, tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(options))):
            offered = tvm.target.codegen.llvm_get_cpu_features(
                tvm.target.Target({**options, "mcpu": cpu})
            )
            return _target(arch, cpu, {spelling[f] for f in map(str, offered) if f in spelling})
    raise Rejected(
        Code.COMPILE_FAILED,
        f"there is no target named {cpu}: give native, a board ({', '.join(BOARDS)}), "
        "or LLVM's name for an x86-64 or 64-bit ARM CPU, such as x86-64-v3 or cortex-a72",
    )
