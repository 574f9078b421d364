"""From a source model to variant files: convert, check against the source, and only then write."""

import importlib.metadata
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from modeldrop import system
from modeldrop.compiler import agreement, converters
from modeldrop.compiler.converters import Kernel
from modeldrop.compiler.importers import IMPORTED, interface_obstacles
from modeldrop.compiler.inspection import Report, inspect
from modeldrop.compiler.isolation import isolated
from modeldrop.compiler.tvm import targets
from modeldrop.compiler.tvm.targets import Target
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.release import Platform
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes.base import Source
from modeldrop.runtimes.tvm_library import this_cpu

_COMPILERS = {name: runtime.compiler for name, runtime in RUNTIMES.items() if runtime.compiler}
_STEP_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Compiled:
    report: Report
    """Of the file that was written."""
    kernels: tuple[Kernel, ...]
    """TVM's only."""
    inputs_checked: int
    unchecked: str | None
    """Why the variant was not compared with its source."""


def compile_model(model: Path, to: str, out: Path, *, target: str | Target = "native") -> Compiled:
    """`target` is for TVM; an MNN file runs on any CPU. A failure leaves `out` as it was."""
    source = inspect(model)
    _check_source(source, to)
    if out.is_dir():
        raise Rejected(Code.CONFLICT, f"{out} is a folder: name the file to write")
    if out.exists() and out.samefile(model):
        raise Rejected(Code.CONFLICT, f"{out} is the source model: name another file to write")
    if to == "tvm" and isinstance(target, str):
        target = targets.resolve(target)
    try:
        with tempfile.TemporaryDirectory(prefix=".modeldrop-", dir=out.parent) as folder:
            draft = Path(folder, "variant").absolute()
            kernels = _convert(source, to, target, draft)
            inputs_checked, unchecked = _check(source, draft)
            draft.replace(out)
    except OSError as error:
        raise Unavailable(Code.DISK_ERROR, f"cannot write {out}: {error.strerror}") from None
    return Compiled(inspect(out), tuple(kernels), inputs_checked, unchecked)


def optimize(
    model: Path, platforms: Sequence[Platform], folder: Path, note: Callable[[str], None]
) -> list[Path]:
    """Build each distinct variant that one of `platforms` can run. `note` is called for each."""
    source = inspect(model)
    source.check()
    if source.runtime not in IMPORTED:
        note(f"no variants: {model.name} is compiled already")
        return []
    built = []
    for to, target in dict.fromkeys(_wanted(platforms, note)):
        label = RUNTIMES[to].title + (f" for {target.name}" if target else "")
        out = folder / (f"{target.name}.{to}" if target else f"model.{to}")
        try:
            compiled = compile_model(model, to, out, target=target or "native")
        except ModeldropError as error:
            note(f"going on without {label}: {error}")
            continue
        note(
            f"built {label}" + (f", unchecked: {compiled.unchecked}" if compiled.unchecked else "")
        )
        built.append(out)
    return built


def _wanted(
    platforms: Sequence[Platform], note: Callable[[str], None]
) -> Iterator[tuple[str, Target | None]]:
    skipped: dict[str, None] = {}
    for to in _COMPILERS:
        able = [platform for platform in platforms if to in platform.runtimes]
        if not able:
            skipped[f"{RUNTIMES[to].title}: no device has it ({RUNTIMES[to].install})"] = None
        for platform in able:
            try:
                yield to, _target_for(platform) if to == "tvm" else None
            except ModeldropError as error:
                skipped[f"TVM for {platform.arch}: {error}"] = None
    for reason in skipped:
        note(f"going on without {reason}")


def _target_for(platform: Platform) -> Target:
    _require("tvm")
    ours, theirs = importlib.metadata.version("apache-tvm"), platform.runtimes["tvm"]
    if ours.split(".")[:2] != theirs.split(".")[:2]:
        raise Rejected(Code.COMPILE_FAILED, f"a device has TVM {theirs}, and this machine {ours}")
    return targets.for_platform(platform)


def _require(to: str) -> None:
    runtime, (runtime_module, compiler_module) = RUNTIMES[to], _COMPILERS[to]
    if importlib.util.find_spec(runtime_module) is None:
        raise Unavailable(
            Code.RUNTIME_MISSING, f"{runtime.title} is not installed here: {runtime.install}"
        )
    # The Debian package leaves the compilers out. Of TVM's, an empty folder remains.
    compiler = importlib.util.find_spec(compiler_module)
    if compiler is None or compiler.origin is None:
        raise Unavailable(
            Code.RUNTIME_MISSING,
            f"only the runtime of {runtime.title} is installed here: "
            f"compile on a workstation, with {runtime.install}",
        )


def _check_source(source: Report, to: str) -> None:
    if to not in _COMPILERS:
        raise Rejected(
            Code.UNSUPPORTED, f"a model compiles to {' or '.join(_COMPILERS)}, not to {to}"
        )
    if source.runtime not in IMPORTED:
        raise Rejected(
            Code.BAD_MODEL,
            f"{source.path} is compiled for {RUNTIMES[source.runtime].title} already: "
            "give the TFLite or ONNX model",
        )
    source.check()
    if causes := interface_obstacles(source.description, to):
        raise Rejected(
            Code.COMPILE_FAILED,
            f"{source.path} cannot be compiled for {RUNTIMES[to].title}: {'; '.join(causes)}",
        )
    _require(to)


def _convert(source: Report, to: str, target: str | Target, draft: Path) -> list[Kernel]:
    model = source.path.absolute()
    if to == "tvm":
        assert isinstance(target, Target)
        subject, call = "TVM's compiler", partial(converters.to_tvm, model, target, draft)
    else:
        subject, call = "MNN's converter", partial(converters.to_mnn, model, source, draft)
    try:
        return isolated(subject, Code.COMPILE_FAILED, _STEP_TIMEOUT_S, call)
    except Rejected as error:
        # A converter stops at the first operator that it lacks, or crashes without naming it.
        message = "; ".join([error.message.rstrip("."), *source.obstacles[to]])
        raise Rejected(Code.COMPILE_FAILED, message) from None


def _check(source: Report, draft: Path) -> tuple[int, str | None]:
    try:
        variant = inspect(draft)
    except Rejected:
        raise Rejected(Code.COMPILE_FAILED, "the converter wrote a file that is no model") from None
    title, needs = RUNTIMES[variant.runtime].title, variant.needs
    if causes := variant.obstacles[variant.runtime]:
        raise Rejected(Code.COMPILE_FAILED, f"{title} cannot run the result: {'; '.join(causes)}")
    arch, features = this_cpu()
    if needs.arch and not system.IS_LINUX:
        return 0, f"{system.name()} cannot run a Linux library"
    if needs.arch not in (None, arch):
        return 0, f"this machine cannot run {needs.arch} code"
    if missing := sorted(set(needs.cpu_features) - features):
        return 0, f"this CPU lacks {', '.join(missing)}"
    files = Source(variant.runtime, {"model": str(draft)})
    call = partial(agreement.compare, source.path.absolute(), source, files)
    try:
        count = isolated(f"the check on {title}", Code.COMPILE_FAILED, _STEP_TIMEOUT_S, call)
    except Unavailable as error:
        return 0, error.message
    return count, None if count else "the source model gives no stable numbers for made-up inputs"
