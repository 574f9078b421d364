"""Jobs a second, with 16 in flight."""

from collections.abc import Callable
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import LITERT, RUNTIMES, TFLITE
from benchmarks.device import Device
from benchmarks.report import Goal, ratios
from benchmarks.rig import CPUS, Rig
from benchmarks.specimens import LARGEST, SMALLEST, SPEED_SET, Specimen
from benchmarks.timing import interleave

_SLICE_S = 0.5
_BARE = "one bare interpreter per core"
_ON_LITERT, _ON_TFLITE = f"script on {LITERT}", f"script on {TFLITE}"
_GOALS = {
    (SMALLEST, _ON_LITERT): 1.0,
    (SPEED_SET[-2], _BARE): 0.8,
    (LARGEST, _BARE): 0.8,
    (LARGEST, _ON_LITERT): 1.3,
    (LARGEST, _ON_TFLITE): 8.0,
}


def run(rig: Rig) -> None:
    for specimen in rig.specimens(*dict.fromkeys(model for model, _ in _GOALS)):
        with rig.scope():
            _measure(rig, specimen)


def _measure(rig: Rig, specimen: Specimen) -> None:
    report, device = rig.report, Device(rig, "--objective", "throughput")
    report.heading(f"Throughput, {specimen.name}")
    jobs = {"modeldrop": device.serve(specimen)}
    for runtime in RUNTIMES:
        jobs[f"script on {runtime}"] = contenders.tensor_script(rig, specimen, runtime).job
    timers: dict[str, Callable[[], float]] = {
        name: partial(rig.load.jobs_per_s, job, _SLICE_S) for name, job in jobs.items()
    }
    interpreters = [contenders.bare(rig, specimen, LITERT, 1) for _ in range(CPUS)]
    timers[_BARE] = partial(contenders.total_per_s, interpreters, _SLICE_S)
    rates = interleave(timers, rig.options.rounds)
    report.note(f"modeldrop chose {device.plan(specimen.name)}")
    report.side_by_side(rates, "jobs/s")
    for rival in list(rates)[1:]:
        bound = _GOALS.get((specimen.name, rival))
        goals = [Goal("at least", bound)] if bound else []
        report.figure(f"modeldrop / {rival}", ratios(rates["modeldrop"], rates[rival]), "x", *goals)
