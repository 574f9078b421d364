"""From the start of `modeldrop push` to the first answer from the new version."""

import time
from pathlib import Path

from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import LARGEST

_MODEL_MIB = 4


def run(rig: Rig) -> None:
    for specimen in rig.specimens(LARGEST):
        rig.report.heading(f"Push, {specimen.name}, padded to {_MODEL_MIB} MiB")
        versions = rig.versions(specimen, rig.options.rounds, _MODEL_MIB << 20)
        with rig.scope():
            device = Device(rig)
            job = device.serve(specimen)
            seconds = [_push_to_answer(rig, device, job, path) for path in versions]
        rig.report.figure("push to first answer", seconds, "s", Goal("under", 3))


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
