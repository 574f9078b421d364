"""bench"""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from modeldrop.cli.options import Json, grouped
from modeldrop.cli.release_options import Preparation
from modeldrop.cli.terminal import emit_json, say, table, warn
from modeldrop.config.settings import Config
from modeldrop.protocol.text import printable

if TYPE_CHECKING:
    from modeldrop.compiler.profiling import Profile
    from modeldrop.tools.bench import Race

_DEVICE_BUDGET_S: float = Config.model_fields["tuning_s"].default
_PROFILE_S = 3.0
_CHOICE = ("variant", "threads", "workers")


class Objective(StrEnum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


@grouped
def bench(
    *,
    models: Annotated[
        list[Path], Argument(metavar="MODEL...", help="Several files are variants of one model.")
    ],
    objective: Annotated[Objective, Option(help="What to tune for.")] = Objective.LATENCY,
    cpus: Annotated[
        int | None, Option(min=1, metavar="N", help="Use no more CPUs than this.")
    ] = None,
    seconds: Annotated[
        float | None,
        Option(min=0.1, metavar="S", help=f"The time to spend. [default: {_DEVICE_BUDGET_S:g}]"),
    ] = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Time every variant on every number of threads.")
    ] = False,
    optimize: Annotated[
        bool, Option("--optimize", help="Also compile it for the other runtimes installed here.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Show the time of each kernel of its TVM variant instead.")
    ] = False,
    preparation: Preparation,
    json: Json = False,
) -> None:
    """Time runtimes, threads and workers here, as a device would, and show which it would take."""
    if exhaustive and seconds is not None:
        raise BadParameter("--exhaustive takes as long as it needs", param_hint="--seconds")
    from modeldrop.fleet.release.build import ReleaseInputs
    from modeldrop.pool.machine import Machine
    from modeldrop.tools.bench import profile_kernels, race

    machine = Machine.detect(cpus)
    inputs = ReleaseInputs(models, optimize=optimize, **preparation.arguments())
    if profile:
        if exhaustive:
            raise BadParameter("--profile runs no race", param_hint="--exhaustive")
        threads = machine.cpus if cpus else 1
        _show_profile(profile_kernels(inputs, threads, seconds or _PROFILE_S, warn), json)
        return
    result = asyncio.run(
        race(
            inputs,
            machine,
            objective=objective.value,
            budget_s=None if exhaustive else seconds or _DEVICE_BUDGET_S,
            notify=lambda notice: warn(notice.text),
        )
    )
    if json:
        emit_json(
            {
                "objective": objective.value,
                "cpus": machine.cpus,
                "basis": "measured" if result.uncontended else "provisional",
                "timings": [timing.model_dump() for timing in result.timings],
                "choice": {key: getattr(result.choice, key) for key in _CHOICE},
                "dropped": result.dropped,
            }
        )
    else:
        _show(result)
        say(f"\n* A device would take this for {objective.value}, on {machine.cpus} CPU(s).")
    if not result.uncontended:
        warn("Other programs took the CPU, so these timings are not to be trusted.", "yellow")


def _show(result: "Race") -> None:
    table(
        ["", "variant", "runtime", "threads", "workers", "latency ms", "jobs/s"],
        [
            [
                "*" if (t.variant, t.threads, t.workers) == result.choice[:3] else "",
                *(t.variant, t.runtime, t.threads, t.workers),
                *(f"{t.latency_ms:.4f}", f"{t.jobs_per_s:.1f}"),
            ]
            for t in sorted(result.timings, key=lambda t: (t.variant, t.workers, t.threads))
        ],
    )
    for variant, why in result.dropped.items():
        say(printable(f"{variant} is out: {why}"))


def _show_profile(profile: "Profile", json: bool) -> None:
    if json:
        emit_json(profile._asdict() | {"kernels": [each._asdict() for each in profile.kernels]})
        return
    total = sum(kernel.ms for kernel in profile.kernels)
    table(
        ["ms", "share", "calls", "kernel", "first input", "output"],
        [
            [f"{k.ms:.3f}", f"{k.ms / total:.1%}", k.calls, k.name, list(k.input), list(k.output)]
            for k in profile.kernels
        ],
    )
    say(
        f"\nThe kernels sum to {total:.3f} ms. Untimed, an inference takes "
        f"{profile.inference_ms:.3f} ms on {profile.threads} thread(s)."
    )
