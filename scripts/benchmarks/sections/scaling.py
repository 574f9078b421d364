"""Time and memory at ten times the job size, and at ten times the models."""

from collections.abc import Mapping, Sequence
from functools import partial

from benchmarks import footprint
from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import Rig
from benchmarks.specimens import SMALLEST, Specimen, apart, examine, write_abs_model
from benchmarks.timing import interleave

_FACTOR = 10
_VALUES = 64 * 1024
_SLICE_S = 0.2


def run(rig: Rig) -> None:
    with rig.scope():
        _job_size(rig)
    for specimen in rig.specimens(SMALLEST):
        with rig.scope():
            _model_count(rig, specimen)


def _job_size(rig: Rig) -> None:
    devices, specimens = {}, {}
    for scale in (1, _FACTOR):
        path = rig.folder / f"abs-{scale}.tflite"
        apart(write_abs_model, path, (1, scale * _VALUES))
        devices[scale], specimens[scale] = Device(rig), apart(examine, path)
        devices[scale].serve(specimens[scale], "abs")
    for form, encode in (("binary", Specimen.binary_job), ("JSON", Specimen.json_job)):
        rig.report.heading(
            f"Scaling, {form} jobs and results of {_VALUES} floats and ten times that"
        )
        jobs = {n: Job(device.name, "abs", encode(specimens[n])) for n, device in devices.items()}
        peaks = {n: [_peak_growth(rig, device, jobs[n])] for n, device in devices.items()}
        _compare(rig, "round trip", _round_trips(rig, jobs), "ms")
        _compare(rig, "peak RSS above that at rest", peaks, "MiB")


def _peak_growth(rig: Rig, device: Device, job: Job) -> float:
    """On a new daemon, so that no buffer is left from an earlier job."""
    device.stop()
    device.start()
    rig.load.wait(device.has_no_spare_workers, "its worker")
    rig.load.pause(1.5)
    family = device.processes()
    footprint.reset_peak(family)
    at_rest = footprint.peak_rss(family)
    rig.load.round_trip_ms(job, _SLICE_S)
    return footprint.peak_rss(family) - at_rest


def _model_count(rig: Rig, specimen: Specimen) -> None:
    rig.report.heading(f"Scaling, one {specimen.name} and ten on a device")
    devices = {count: Device(rig) for count in (1, _FACTOR)}
    jobs = {
        count: [device.serve(specimen, f"model-{n}") for n in range(count)]
        for count, device in devices.items()
    }
    _compare(rig, "round trip", _round_trips(rig, {n: each[0] for n, each in jobs.items()}), "ms")
    memory = {n: [footprint.pss_alone(device.processes())] for n, device in devices.items()}
    _compare(rig, "memory", memory, "MiB", goal=1.9)
    restarts = {n: partial(device.time_restart, jobs[n]) for n, device in devices.items()}
    _compare(rig, "start to every answer", interleave(restarts, rig.options.rounds), "s")


def _round_trips(rig: Rig, jobs: Mapping[int, Job]) -> dict[int, list[float]]:
    timers = {n: partial(rig.load.round_trip_ms, job, _SLICE_S) for n, job in jobs.items()}
    return interleave(timers, rig.options.rounds)


def _compare(
    rig: Rig, what: str, samples: Mapping[int, Sequence[float]], unit: str, goal: float = _FACTOR
) -> None:
    rig.report.side_by_side({f"{what}, at {n}": each for n, each in samples.items()}, unit)
    growth = ratios(samples[_FACTOR], samples[1])
    rig.report.figure(f"{what}, {_FACTOR} / 1", growth, "x", Goal("at most", goal))
