"""A device's race between variants, threads and workers, run here with no broker."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from modeldrop.compiler.driver import compile_model
from modeldrop.compiler.profiling import Profile, profile
from modeldrop.compiler.shapes import fix
from modeldrop.fleet.progress import Notify
from modeldrop.fleet.release.build import BuiltRelease, ReleaseInputs, pack, read_inputs
from modeldrop.fleet.release.variants import recipe_shapes
from modeldrop.pool.allocation import Demand, Plan
from modeldrop.pool.benchmark import Tuner
from modeldrop.pool.machine import Machine
from modeldrop.pool.process import Worker
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.interface import interface_change
from modeldrop.protocol.release import File
from modeldrop.protocol.status import Timing
from modeldrop.runtimes.base import Source
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Kind

_CHECK_TIMEOUT_S = 120.0
_SWEEP_BUDGET_S = 3600.0


@dataclass(frozen=True)
class Race:
    timings: tuple[Timing, ...]
    choice: Plan
    dropped: dict[str, str]
    """Why each variant that is out of the race is out."""
    uncontended: bool
    """False if other programs took the CPU, in which case a device would time it again."""


async def race(
    inputs: ReleaseInputs,
    machine: Machine,
    *,
    objective: str,
    budget_s: float | None,
    notify: Notify,
) -> Race:
    """With no budget, every variant is timed on every number of threads."""
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as folder:
        built = await pack(inputs, "bench", [machine.platform], Path(folder), notify)
        checks = _checks(built, Path(folder))
        loads, dropped = await _usable_variants(built, machine, checks)
        if not loads:
            raise Rejected(Code.BAD_MODEL, _reasons(dropped))
        stateful = bool(built.interface and built.interface["stateful"])
        tuner = Tuner(
            loads,
            machine,
            sample=checks[0]["sample"] if checks else None,
            objective=objective,
            max_workers=1 if stateful else machine.cpus,
            budget_s=budget_s or _SWEEP_BUDGET_S,
            exhaustive=budget_s is None,
        )
        findings = await tuner.run()
    timings, dropped = tuple(findings.timings.values()), dropped | findings.failed
    if not timings and findings.failed:
        raise Rejected(Code.BAD_MODEL, _reasons(dropped))
    if not timings:
        raise Unavailable(
            Code.TIMEOUT, f"nothing was timed in {tuner.budget_s:g} s: allow more with --seconds"
        )
    runnable = tuple(name for name in loads if name not in dropped)
    choice, _ = Demand(runnable, timings, objective).best(machine.cpus)
    return Race(timings, choice, dropped, findings.uncontended)


def profile_kernels(
    inputs: ReleaseInputs, threads: int, seconds: float, note: Callable[[str], None]
) -> Profile:
    """Of the first TVM library among the models. If there is none, the source is compiled."""
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as folder:
        reports, draft = read_inputs(inputs, Path(folder))
        library = next((report.path for report in reports if report.runtime == "tvm"), None)
        if library is None:
            library = Path(folder, "model.tvm")
            note(f"compiling {reports[0].path.name} for TVM")
            source = fix(reports[0], recipe_shapes(reports[0], draft.recipe), Path(folder))
            compile_model(source.path, "tvm", library, progress=note)
        files = {"model": library} | ({"params": inputs.params} if inputs.params else {})
        paths = {role: str(path.absolute()) for role, path in files.items()}
        return profile(Source("tvm", paths, draft.recipe), threads, seconds)


def _checks(built: BuiltRelease, scratch: Path) -> list[ipc.Check]:
    def path(file: File) -> str:
        source = built.chunks.whole[file.sha256]
        if isinstance(source, Path):
            return str(source.absolute())
        (scratch / file.sha256).write_bytes(source)
        return str(scratch / file.sha256)

    return [
        ipc.Check(
            sample=path(sample.job),
            label=sample.label,
            reference=path(sample.reference) if sample.reference else None,
            tolerance=sample.tolerance,
        )
        for sample in built.release.samples
    ]


async def _usable_variants(
    built: BuiltRelease, machine: Machine, checks: list[ipc.Check]
) -> tuple[dict[str, ipc.Load], dict[str, str]]:
    """The variants that run here and answer as the first does, and why the others are out."""
    dropped: dict[str, str] = {}
    for variant in built.release.variants:
        why = variant.obstacle(machine.platform) or await _check_variant(
            built, variant.name, checks
        )
        if why:
            dropped[variant.name] = why
    return {name: load for name, load in built.loads.items() if name not in dropped}, dropped


async def _check_variant(built: BuiltRelease, variant: str, checks: list[ipc.Check]) -> str | None:
    worker = None
    try:
        worker = await Worker.start(built.loads[variant])
        if built.interface and (change := interface_change(built.interface, worker.loaded)):
            return f"clients would notice it: {change}"
        for check in checks:
            await worker.call(Kind.CHECK, check, timeout_s=_CHECK_TIMEOUT_S)
    except ModeldropError as error:
        return str(error)
    finally:
        if worker:
            await worker.stop()
    return None


def _reasons(dropped: dict[str, str]) -> str:
    return "\n".join(["no variant runs here:", *(f"{n}: {why}" for n, why in dropped.items())])
