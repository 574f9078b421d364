"""From the start of the process to its first answer, with the model already stored."""

from benchmarks.device import Device
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import SMALLEST


def run(rig: Rig) -> None:
    for specimen in rig.specimens(SMALLEST):
        rig.report.heading(f"Start, {specimen.name}")
        with rig.scope():
            device = Device(rig)
            job = device.serve(specimen)
            seconds = [device.time_restart([job]) for _ in range(rig.options.rounds)]
        rig.report.figure("start to first answer", seconds, "s", Goal("under", 1.5))
