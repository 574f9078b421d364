"""The CPU time of a device that serves a model and gets no jobs."""

import time

from benchmarks.device import Device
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
                before = _cpu_s(device)
                rig.load.pause(window_s)
                shares.append(100 * (_cpu_s(device) - before) / window_s)
        name = f"share of a core, in {_WINDOWS} windows of {window_s:g} s"
        rig.report.figure(name, shares, "%", Goal("under", 0.3))


def _cpu_s(device: Device) -> float:
    """/proc counts in ticks of 10 ms, which is too coarse. This is clock_getcpuclockid(3)."""
    processes = device.processes()
    ended = processes[0].cpu_times()
    living = sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)
    return float(living + ended.children_user + ended.children_system)
