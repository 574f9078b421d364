"""What an update costs: the jobs that are served meanwhile, and the wait for the new version."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.device import Device
from benchmarks.load import Answer, Job
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import LARGEST, apart, retrain

_MODEL_BYTES = 4 << 20
_STEADY_S, _CAPACITY_S = 2.0, 1.5
_PATIENCE_S = 60.0


def run(rig: Rig) -> None:
    rounds = rig.options.rounds
    for specimen in rig.specimens(LARGEST):
        rig.report.heading(f"Swap, {specimen.name}, padded to {_MODEL_BYTES >> 20} MiB")
        versions = [rig.folder / f"{rig.name('v')}.tflite" for _ in range(2 * rounds)]
        apart(retrain, specimen.path, versions, _MODEL_BYTES)
        with rig.scope():
            device = Device(rig)
            job = device.serve(specimen)
            seconds = [_push_to_answer(rig, device, job, path) for path in versions[:rounds]]
            rig.report.figure("push to first answer", seconds, "s", Goal("under", 3))
            _under_load(rig, device, job, versions[rounds:])


def _push_to_answer(rig: Rig, device: Device, job: Job, path: Path) -> float:
    """No job is sent until the swap, since a busy device would put off its tuning."""
    began = time.perf_counter()
    push = device.begin_push(path, job.model, "--version", path.stem)
    rig.load.wait(lambda: device.serving(job.model).get("version") == path.stem, path.stem)
    answer = rig.load.ask(job)
    if not answer.is_from(path.stem):
        raise SystemExit(f"the device said that it served {path.stem}, and another answered")
    rig.finish(push)
    device.settle(job.model)
    return answer.arrived - began


def _under_load(rig: Rig, device: Device, job: Job, versions: list[Path]) -> None:
    rate = rig.load.jobs_per_s(job, _CAPACITY_S) / 2
    steady, swapping = [], []
    for path in versions:
        steady.append(_ms(rig.load.pace(job, rate, lambda got: len(got) >= rate * _STEADY_S)))
        swapping.append(_ms(_during_update(rig, device, job, path, rate)))
    pooled = [[ms for one in phase for ms in one] for phase in (steady, swapping)]
    rig.report.note(f"half load is {rate:.0f} jobs/s; it ends on {device.plan(job.model)}")
    for name, phase, every in zip(("steady", "updating"), (steady, swapping), pooled, strict=True):
        each = [_p99(one) for one in phase]
        rig.report.figure(f"p99 of {len(every)} jobs, {name}", each, "ms", value=_p99(every))
    rig.report.figure(
        "p99 updating / steady",
        [_p99(during) / _p99(before) for before, during in zip(steady, swapping, strict=True)],
        "x",
        Goal("at most", 2),
        value=_p99(pooled[1]) / _p99(pooled[0]),
    )


def _during_update(rig: Rig, device: Device, job: Job, path: Path, rate: float) -> list[Answer]:
    """From the deployment's arrival until the new version answers and the old workers are gone."""
    # An operator's machine is not the board, so `push` gets only the CPU that is left over.
    options = "--version", path.stem, "--no-wait"
    push = device.begin_push(path, job.model, *options, wrapper=("nice", "-n", "19"))
    deadline = time.perf_counter() + _PATIENCE_S

    def swapped(answers: list[Answer]) -> bool:
        if push.poll() or time.perf_counter() > deadline:
            raise SystemExit(f"{path.stem} was not swapped in")
        return bool(answers) and answers[-1].is_from(path.stem) and device.has_no_spare_workers()

    answers = rig.load.pace(job, rate, swapped)
    rig.finish(push)
    published, _ = rig.load.retained[f"modeldrop/devices/{device.name}/desired/{job.model}"]
    return [answer for answer in answers if answer.sent >= published]


def _ms(answers: Iterable[Answer]) -> list[float]:
    return [1000 * (answer.arrived - answer.sent) for answer in answers]


def _p99(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]
