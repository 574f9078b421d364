"""From a source model to variant files: convert, check against the source, and only then write."""

import importlib.metadata
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from modeldrop import system
from modeldrop.compiler import agreement, cache, converters
from modeldrop.compiler.converters import Kernel
from modeldrop.compiler.importers import IMPORTED, interface_obstacles
from modeldrop.compiler.inspection import Report, inspect
from modeldrop.compiler.isolation import Stopped, isolated
from modeldrop.compiler.shapes import open_inputs
from modeldrop.compiler.tvm import targets
from modeldrop.compiler.tvm.batches import static_shape
from modeldrop.compiler.tvm.refusal import REFUSAL
from modeldrop.compiler.tvm.targets import Target
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.release import Platform
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes.base import Source
from modeldrop.runtimes.tvm_library import this_cpu

_COMPILERS = {name: runtime.compiler for name, runtime in RUNTIMES.items() if runtime.compiler}
_STEP_TIMEOUT_S = 1800.0
Say = Callable[[str], None]


@dataclass(frozen=True)
class Compiled:
    report: Report
    """Of the file that was written."""
    kernels: tuple[Kernel, ...]
    """TVM's only."""
    inputs_checked: int
    unchecked: str | None
    """Why the variant was not compared with its source."""
    seconds: float
    """What compiling and checking took, when they were done."""
    cached: bool


def compile_model(
    model: Path,
    to: str,
    out: Path,
    *,
    target: str | Target = "native",
    progress: Say = lambda _: None,
    afresh: bool = False,
    with_source: bool = False,
    only_to_win: bool = False,
) -> Compiled:
    """`target` is for TVM; an MNN file runs on any CPU. A failure leaves `out` as it was.

    `afresh` passes over the cache, and `with_source` fills in the kernels' source. `only_to_win`
    gives up early on a variant that has just failed, or that no device would choose.
    """
    source = inspect(model)
    _check_source(source, to)
    if out.is_dir():
        raise Rejected(Code.CONFLICT, f"{out} is a folder: name the file to write")
    if out.exists() and out.samefile(model):
        raise Rejected(Code.CONFLICT, f"{out} is the source model: name another file to write")
    cpu = None
    if to == "tvm":
        cpu = targets.resolve(target) if isinstance(target, str) else target
        cpu.linker()
    try:
        entry = cache.Entry(source, to, cpu)
        with tempfile.TemporaryDirectory(prefix=".modeldrop-", dir=out.parent) as folder:
            draft = Path(folder, "variant").absolute()
            facts = None if afresh or with_source else entry.fetch(draft)
            cached = facts is not None
            if facts is None:
                if only_to_win and (failure := entry.failure()):
                    again = f"compile --to {to}" + (f" --target {cpu.name}" if cpu else "")
                    message = f"{failure} (remembered: `{again}` tries again)"
                    raise Rejected(Code.COMPILE_FAILED, message)
                try:
                    facts = _build(source, cpu, draft, progress, with_source, only_to_win)
                except Stopped:
                    raise
                except Rejected as error:
                    entry.store_failure(error.message)
                    raise
                entry.store(draft, facts)
            draft.replace(out)
    except OSError as error:
        raise Unavailable(Code.DISK_ERROR, f"cannot write {out}: {error.strerror}") from None
    kernels = tuple(Kernel(name, tuple(ops), text) for name, ops, text in facts["kernels"])
    checks = facts["inputs_checked"], facts["unchecked"]
    return Compiled(inspect(out), kernels, *checks, facts["seconds"], cached)


def optimize(
    model: Path,
    platforms: Sequence[Platform],
    folder: Path,
    note: Say,
    progress: Say = lambda _: None,
    runtimes: Sequence[str] = tuple(_COMPILERS),
) -> list[Path]:
    """Build each distinct variant that could win on one of `platforms`, with a `note` for each."""
    source = inspect(model)
    source.check()
    if source.runtime not in IMPORTED:
        note(f"no variants: {model.name} is compiled already")
        return []
    built, refused = [], set()
    for to, target in dict.fromkeys(_wanted(platforms, runtimes, note)):
        if to in refused:
            continue
        label = RUNTIMES[to].title + (f" for {target.name}" if target else "")
        out = folder / (f"{target.name}.{to}" if target else f"model.{to}")
        try:
            # An ONNX operator that a converter lacks may yet be folded away. TFLite's seldom are.
            if to == "mnn" and source.runtime == "litert" and source.obstacles[to]:
                raise Rejected(Code.COMPILE_FAILED, "; ".join(source.obstacles[to]))
            compiled = compile_model(
                model,
                to,
                out,
                target=target or "native",
                progress=partial(_labelled, progress, label),
                only_to_win=True,
            )
        except Stopped:
            raise
        except ModeldropError as error:
            if error.message.startswith(REFUSAL):
                refused.add(to)
                label = RUNTIMES[to].title
            note(f"going on without {label}: {error}")
            continue
        done = f"took {label} from the cache" if compiled.cached else f"built {label}"
        note(done + (f", unchecked: {compiled.unchecked}" if compiled.unchecked else ""))
        built.append(out)
    return built


def _labelled(progress: Say, label: str, text: str) -> None:
    progress(f"{label}: {text}")


def _wanted(
    platforms: Sequence[Platform], runtimes: Sequence[str], note: Say
) -> Iterator[tuple[str, Target | None]]:
    skipped: dict[str, None] = {}
    for to in runtimes:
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
    if to == "tvm":
        for spec in open_inputs(source):
            static_shape(spec)
    _require(to)


def _build(
    source: Report,
    target: Target | None,
    draft: Path,
    progress: Say,
    with_source: bool,
    only_to_win: bool,
) -> dict[str, Any]:
    """For TVM if there is a target, and else for MNN. Returns fields of `Compiled`."""
    model, began = source.path.absolute(), time.monotonic()
    if target:
        to, subject = "tvm", "TVM's compiler"
        call = partial(converters.to_tvm, model, target, draft, with_source, only_to_win)
    else:
        to, subject = "mnn", "MNN's converter"
        call = partial(converters.to_mnn, model, source, draft)
    try:
        kernels = isolated(subject, Code.COMPILE_FAILED, _STEP_TIMEOUT_S, call, progress)
    except Stopped:
        raise
    except Rejected as error:
        # A converter stops at the first operator that it lacks, or crashes without naming it.
        message = "; ".join([error.message.rstrip("."), *source.obstacles[to]])
        raise Rejected(Code.COMPILE_FAILED, message) from None
    inputs_checked, unchecked = _check(source, draft, progress)
    return {
        "kernels": kernels,
        "inputs_checked": inputs_checked,
        "unchecked": unchecked,
        "seconds": round(time.monotonic() - began, 1),
    }


def _check(source: Report, draft: Path, progress: Say) -> tuple[int, str | None]:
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
        subject = f"the check on {title}"
        count = isolated(subject, Code.COMPILE_FAILED, _STEP_TIMEOUT_S, call, progress)
    except Unavailable as error:
        return 0, error.message
    return count, None if count else "the source model gives no stable numbers for made-up inputs"
