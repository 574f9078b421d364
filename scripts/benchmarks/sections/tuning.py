"""The plan that a real device chooses, against a sweep that shares no code with its tuner."""

import statistics
from functools import partial

from benchmarks import contenders
from benchmarks.device import Device
from benchmarks.report import Goal, ratios
from benchmarks.rig import CPUS, Rig
from benchmarks.specimens import SPEED_SET, Specimen
from benchmarks.timing import interleave

_SLICE_S = 0.1


def run(rig: Rig) -> None:
    for specimen in rig.specimens(*SPEED_SET):
        rig.report.heading(f"Tuning, {specimen.name}")
        chosen = {goal: _choice(rig, specimen, goal) for goal in ("latency", "throughput")}
        with rig.scope():
            rates = _sweep(rig, specimen)
        rig.report.side_by_side({_words(plan): rates[plan] for plan in rates}, "jobs/s")
        for objective, plan in chosen.items():
            rivals = [p for p in rates if objective == "throughput" or p[1] == 1]
            best = max(rivals, key=lambda p: statistics.median(rates[p]))
            rig.report.figure(
                f"best / choice for {objective} ({_words(plan)})",
                ratios(rates[best], rates[plan]),
                "x",
                Goal("at most", 1.1),
            )


def _choice(rig: Rig, specimen: Specimen, objective: str) -> tuple[int, int]:
    with rig.scope():
        device = Device(rig, "--objective", objective)
        device.serve(specimen)
        serving = device.serving(specimen.name)
    return serving["threads"], serving["workers"]


def _sweep(rig: Rig, specimen: Specimen) -> dict[tuple[int, int], list[float]]:
    """By threads and instances, for all that fit the CPUs."""
    timers = {}
    for threads in range(1, CPUS + 1):
        probes = [
            contenders.bare(rig, specimen, contenders.LITERT, threads)
            for _ in range(CPUS // threads)
        ]
        for count in range(1, len(probes) + 1):
            timers[threads, count] = partial(contenders.total_per_s, probes[:count], _SLICE_S)
    return interleave(timers, rig.options.rounds)


def _words(plan: tuple[int, int]) -> str:
    return f"{plan[1]} x {plan[0]} thread(s)"
