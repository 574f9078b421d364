"""The p99 of jobs at half load, while a new version arrives and while it is tuned."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.device import Device
from benchmarks.load import Answer, Job
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import LARGEST, Specimen

_STEADY_S, _CAPACITY_S = 2.0, 0.4
_PATIENCE_S = 45.0
_BETWEEN_TRIALS_S = 0.5

Rounds = list[list[Answer]]


def run(rig: Rig) -> None:
    for specimen in rig.specimens(LARGEST):
        with rig.scope():
            _measure(rig, specimen)


def _measure(rig: Rig, specimen: Specimen) -> None:
    rig.report.heading(f"Swap, {specimen.name}")
    device, load = Device(rig), rig.load
    job = device.serve(specimen)
    versions = rig.versions(specimen, rig.options.rounds)
    deployments = {path.stem: _stage(rig, device, job, path) for path in versions}
    rate = statistics.median(load.jobs_per_s(job, _CAPACITY_S) for _ in versions) / 2
    rig.report.note(f"half load is {rate:.0f} jobs/s, on {device.plan(job.model)}")
    steady, updating = [], []
    for version, deploy in deployments.items():
        steady.append(load.pace(job, rate, lambda got: len(got) >= rate * _STEADY_S))
        deploy()
        updating.append(_during_update(rig, device, job, version, rate))
    tuning = [] if device.is_tuned(job.model) else _during_tuning(rig, device, job, rate)

    _show(rig, "steady", steady)
    _compare(rig, "updating", updating, steady)
    if tuning:
        _compare(rig, "tuning later", [tuning], steady)
    elif not device.is_tuned(job.model):
        rig.report.note(f"it put off its tuning for all of {_PATIENCE_S:g} s under load")


def _stage(rig: Rig, device: Device, job: Job, path: Path) -> Callable[[], None]:
    """Do the operator's work beforehand, since it would not take a board's CPU.

    `push` runs under another prefix. Its blobs are copied over at once, and its deployment when
    the function that this returns is called.
    """
    prefix, config = rig.name("staging"), rig.folder / "staging.toml"
    config.write_text(f'prefix = "{prefix}"')
    rig.load.subscribe(f"{prefix}/#")
    options = "--version", path.stem, "--no-wait", "--config", config
    rig.finish(device.begin_push(path, job.model, *options))
    desired = f"/devices/{device.name}/desired/{job.model}"
    rig.load.wait(lambda: prefix + desired in rig.load.retained, "the staged deployment")

    def copy(rest: str) -> None:
        rig.load.retain(f"modeldrop{rest}", rig.load.retained.pop(prefix + rest))

    for topic in [t for t in rig.load.retained if t.startswith(f"{prefix}/blobs/")]:
        copy(topic.removeprefix(prefix))
    return partial(copy, desired)


def _during_update(rig: Rig, device: Device, job: Job, version: str, rate: float) -> list[Answer]:
    """Until the new version answers and the old workers are gone."""
    deadline = time.perf_counter() + _PATIENCE_S

    def swapped(answers: list[Answer]) -> bool:
        if time.perf_counter() > deadline:
            raise SystemExit(f"{version} was not swapped in")
        return bool(answers) and answers[-1].is_from(version) and device.has_no_spare_workers()

    return rig.load.pace(job, rate, swapped)


def _during_tuning(rig: Rig, device: Device, job: Job, rate: float) -> list[Answer]:
    """A busy device tunes some time after the swap. These are the jobs due during its first try."""
    deadline = time.perf_counter() + _PATIENCE_S
    seen: list[float] = []

    def over(_: list[Answer]) -> bool:
        now = time.perf_counter()
        if not device.has_no_spare_workers():
            seen.append(now)
        return now > (seen[-1] + _BETWEEN_TRIALS_S if seen else deadline)

    answers = rig.load.pace(job, rate, over)
    return [answer for answer in answers if seen and seen[0] <= answer.sent <= seen[-1]]


def _show(rig: Rig, phase: str, rounds: Rounds) -> None:
    name = f"p99 of {sum(map(len, rounds))} jobs, {phase}"
    rig.report.figure(name, [_p99_ms([one]) for one in rounds], "ms", value=_p99_ms(rounds))


def _compare(rig: Rig, phase: str, rounds: Rounds, steady: Rounds) -> None:
    """One round has too few jobs for a p99, so the figure is that of all rounds together."""
    _show(rig, phase, rounds)
    each = [_p99_ms([one]) / _p99_ms(steady) for one in rounds]
    value = _p99_ms(rounds) / _p99_ms(steady)
    rig.report.figure(f"p99 {phase} / steady", each, "x", Goal("at most", 2), value=value)


def _p99_ms(rounds: Rounds) -> float:
    spans = sorted(answer.arrived - answer.sent for one in rounds for answer in one)
    return 1000 * spans[math.ceil(0.99 * len(spans)) - 1]
