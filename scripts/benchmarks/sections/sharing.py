"""Two busy models that may borrow each other's cores, against a fixed division of the cores."""

from functools import partial

from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import CPUS, Rig
from benchmarks.specimens import LARGEST
from benchmarks.timing import interleave

_SLICE_S = 1.5
_MODELS = ("a", "b")


def run(rig: Rig) -> None:
    config = rig.folder / "divided.toml"
    config.write_text("".join(f"[model.{m}]\nthreads = {max(1, CPUS // 2)}\n" for m in _MODELS))
    for specimen in rig.specimens(LARGEST):
        with rig.scope():
            lending, divided = Device(rig), Device(rig, "--config", str(config))
            jobs = {
                "lending": [lending.serve(specimen, model) for model in _MODELS],
                "divided": [divided.serve(specimen, model) for model in _MODELS],
            }
            for window in (1, 4):
                rig.report.heading(f"Two busy {specimen.name}, each with {window} in flight")
                rig.report.note(f"modeldrop chose {lending.plan(_MODELS[0])}")
                timers = {name: partial(_slower, rig, each, window) for name, each in jobs.items()}
                rates = interleave(timers, rig.options.rounds)
                rig.report.side_by_side(rates, "jobs/s")
                share = ratios(rates["lending"], rates["divided"])
                rig.report.figure("lending / divided", share, "x", Goal("at least", 0.9))


def _slower(rig: Rig, jobs: list[Job], window: int) -> float:
    """The rate of the model that fares worse, so that one that is starved shows."""
    return min(rig.load.counts_per_s(jobs, _SLICE_S, window))
