"""The CPU time of a device that serves a model and gets no jobs."""

from benchmarks.device import Device
from benchmarks.footprint import cpu_s
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import SMALLEST

_WINDOWS = 2


def run(rig: Rig) -> None:
    for specimen in rig.specimens(SMALLEST):
        rig.report.heading(f"Idle, {specimen.name}")
        with rig.scope():
            device = Device(rig)
            device.serve(specimen)
            # Each window holds one health report, and all else that comes round as often.
            window_s = rig.load.report(device.name, "health")["interval_s"]
            shares = []
            for _ in range(_WINDOWS):
                before = cpu_s(device.processes())
                rig.load.pause(window_s)
                shares.append(100 * (cpu_s(device.processes()) - before) / window_s)
        name = f"share of a core, in {_WINDOWS} windows of {window_s:g} s"
        rig.report.figure(name, shares, "%", Goal("under", 0.3))
