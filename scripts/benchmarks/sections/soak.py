"""Growth of memory and open files over many jobs and swaps.

A swap ends a worker, and with it any leak. So the swaps come first, and the last worker then serves
at least half of the jobs.
"""

from pathlib import Path

from benchmarks import footprint
from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import SMALLEST, Specimen

_JOBS_PER_SWAP = 5000
_WARM_UP_SWAPS = 2
_READINGS = 5


def run(rig: Rig) -> None:
    for specimen in rig.specimens(SMALLEST):
        with rig.scope():
            _measure(rig, specimen)


def _measure(rig: Rig, specimen: Specimen) -> None:
    swaps = max(1, rig.options.jobs // _JOBS_PER_SWAP)
    versions = rig.versions(specimen, _WARM_UP_SWAPS + swaps)
    rig.report.heading(f"Soak, {specimen.name}")
    device = Device(rig)
    job = device.serve(specimen)
    processes = len(device.processes())

    def reading() -> tuple[float, int]:
        # Tuning begins when the load ends. It has workers of its own, and may replace the last one.
        device.settle(job.model)
        rig.load.wait(lambda: len(device.processes()) == processes, "the spare workers to end")
        family = device.processes()
        if len(family) != processes:
            raise SystemExit(f"cannot compare {len(family)} processes with the first {processes}")
        return footprint.pss_alone(family), sum(process.num_fds() for process in family)

    for path in versions[:_WARM_UP_SWAPS]:
        _swap(rig, device, job, path)
    rig.load.flood(job, lambda count: count >= _JOBS_PER_SWAP)
    memory, files = reading()
    jobs = sum(_swap(rig, device, job, path) for path in versions[_WARM_UP_SWAPS:])
    share = max(rig.options.jobs - jobs, rig.options.jobs // 2) // _READINGS + 1
    growth = []
    for _ in range(_READINGS):
        jobs += rig.load.flood(job, lambda count: count >= share)
        growth.append(reading()[0] - memory)
    rig.report.note(f"{jobs} jobs and {swaps} swaps; every job was answered, and none failed")
    rig.report.figure("memory after the warm-up", [memory], "MiB")
    rig.report.figure("growth of memory", growth, "MiB", Goal("under", 5), value=growth[-1])
    rig.report.figure("growth of open files", [reading()[1] - files], "", Goal("at most", 0))


def _swap(rig: Rig, device: Device, job: Job, path: Path) -> int:
    """Push under full load, and return the number of jobs served meanwhile."""
    with rig.scope():
        push = device.begin_push(path, job.model, "--version", path.stem)
        jobs = rig.load.flood(job, lambda _: push.poll() is not None)
        rig.finish(push)
    if not rig.load.ask(job).is_from(path.stem):
        raise SystemExit(f"{path.stem} was pushed, and another version answers")
    return jobs
