"""The median round trip of one job at a time."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import LITERT, RUNTIMES, Probe
from benchmarks.device import Device
from benchmarks.environments import HAS_MLSERVER
from benchmarks.report import Goal, ratios
from benchmarks.rig import CPUS, Rig
from benchmarks.specimens import LARGEST, SMALLEST, SPEED_SET, Specimen
from benchmarks.timing import interleave

_SLICE_S, _BARE_SLICE_S = 0.04, 0.015
_SLICES_PER_ROUND = 3
"""Where the scheduler puts each process changes a round trip, so many short slices are best."""
_SMALL_MS, _LARGE_MS = 1.0, 5.0
_CROWDED = "modeldrop beside three idle models"


def run(rig: Rig) -> None:
    for specimen in rig.specimens(*SPEED_SET):
        with rig.scope():
            _measure(rig, specimen)


def _median_ms(probe: Probe, seconds: float) -> float:
    return probe.time(seconds).median_ms


def _measure(rig: Rig, specimen: Specimen) -> None:
    report, device = rig.report, Device(rig)
    report.heading(f"Round trip, {specimen.name}")
    jobs = {"modeldrop": device.serve(specimen), "MQTT echo": contenders.echo(rig, specimen).job}
    crowded, idle = Device(rig), rig.specimen(SMALLEST)
    for number in range(3):
        crowded.serve(idle, f"idle-{number}")
    jobs[_CROWDED] = crowded.serve(specimen)
    for runtime in RUNTIMES:
        jobs[f"script on {runtime}"] = contenders.tensor_script(rig, specimen, runtime).job
    timers: dict[str, Callable[[], float]] = {
        name: partial(rig.load.round_trip_ms, job, _SLICE_S) for name, job in jobs.items()
    }
    if HAS_MLSERVER:
        timers["MLServer"] = partial(_median_ms, contenders.mlserver(rig, specimen)[0], _SLICE_S)
    bare = {
        f"bare {runtime}, {threads} thread(s)": partial(
            _median_ms, contenders.bare(rig, specimen, runtime, threads), _BARE_SLICE_S
        )
        for runtime in RUNTIMES
        for threads in range(1, CPUS + 1)
    }
    # A first look, so that no time goes on a runtime that is hopeless on this model.
    first = {name: timer() for name, timer in bare.items()}
    small = first[f"bare {LITERT}, 1 thread(s)"] < _SMALL_MS
    bare = {name: bare[name] for name, ms in first.items() if ms < 3 * min(first.values())}

    ms = interleave(timers | bare, _SLICES_PER_ROUND * rig.options.rounds)
    best = min(bare, key=lambda name: statistics.median(ms[name]))
    limit = [echo + inference for echo, inference in zip(ms["MQTT echo"], ms[best], strict=True)]
    report.note(f"modeldrop chose {device.plan(specimen.name)}")
    report.note(f"beside three idle models, {crowded.plan(specimen.name)}")
    report.side_by_side({name: ms[name] for name in [*timers, *bare]}, "ms")
    report.figure(f"limit: echo + {best}", limit, "ms")
    report.figure(
        "modeldrop / limit",
        ratios(ms["modeldrop"], limit),
        "x",
        Goal("at most", 1.5),
        Goal("at most", 1.2),
    )
    is_large = statistics.median(ms[best]) >= _LARGE_MS or specimen.name == LARGEST
    bound = 1.1 if is_large else {"vww_int8": 1.35}.get(specimen.name)
    goals = [Goal("at most", bound)] if bound else []
    report.figure(f"{_CROWDED} / limit", ratios(ms[_CROWDED], limit), "x", *goals)
    if HAS_MLSERVER:
        goals = [Goal("at most", 0.4)] if small else []
        report.figure("modeldrop / MLServer", ratios(ms["modeldrop"], ms["MLServer"]), "x", *goals)
