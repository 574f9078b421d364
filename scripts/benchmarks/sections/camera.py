"""The CPU time from an RTSP camera to a detector's boxes, and what a device with no source pays."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks import camera, footprint
from benchmarks.device import Device
from benchmarks.environments import python_for
from benchmarks.report import Goal, ratios
from benchmarks.rig import Rig
from benchmarks.timing import interleave

_WARM_UP_RESULTS = 10
_RESULTS = 2 * camera.LOOP_FRAMES * camera.DETECTOR_FPS // camera.FPS
_B_FRAMES = {"with B-frames, as x264 makes it": 3, "with none, as most cameras send it": 0}
_OURS, _OPTIMIZED = "modeldrop", "modeldrop --optimize"
_USUAL, _CAREFUL = "OpenCV loop", "loop with grab and retrieve"


class _Turn(NamedTuple):
    cpu_ms: float
    """For each result, so that a contender which falls behind does not seem cheaper."""
    per_s: float
    mib: float


def run(rig: Rig) -> None:
    report, device = rig.report, camera.with_detector(rig)
    plan, family = device.plan("detector"), device.processes()
    report.heading("A device with no source")
    codecs = {m.path for process in family for m in process.memory_maps() if "/av." in m.path}
    report.figure("processes", [len(family)], "", Goal("at most", 2))
    report.figure("libraries of PyAV", [len(codecs)], "", Goal("at most", 0))
    device.stop()
    devices = {_OURS: device, _OPTIMIZED: camera.with_detector(rig, "--optimize")}
    variant = devices[_OPTIMIZED].serving("detector")["variant"]
    plan += f"; with --optimize {variant}, {devices[_OPTIMIZED].plan('detector')}"
    devices[_OPTIMIZED].stop()
    for kind, b_frames in _B_FRAMES.items():
        report.heading(f"1080p H.264 {kind}, at {camera.FPS} fps, an SSD at {camera.DETECTOR_FPS}")
        report.note(f"modeldrop chose {plan}")
        with rig.scope():
            _compare(rig, devices, camera.serve_clip(rig, 90, b_frames))


def _compare(rig: Rig, devices: dict[str, Device], url: str) -> None:
    contenders = {
        **{name: partial(_ours, rig, device, url) for name, device in devices.items()},
        _USUAL: partial(_loop, rig, url, "read"),
        _CAREFUL: partial(_loop, rig, url, "grab"),
    }
    report, turns = rig.report, interleave(contenders, rig.options.rounds)
    cpu_ms = {name: [turn.cpu_ms for turn in each] for name, each in turns.items()}
    for name, each in turns.items():
        same_rate = Goal("at least", 0.95 * camera.DETECTOR_FPS)
        report.figure(f"{name}: CPU for a result", cpu_ms[name], "ms")
        report.figure("  results", [turn.per_s for turn in each], "/s", same_rate)
        report.figure("  memory", [turn.mib for turn in each], "MiB")
    for ours in devices:
        for name, goals in ((_USUAL, [Goal("at most", 0.7)]), (_CAREFUL, [])):
            report.figure(f"{ours} / {name}", ratios(cpu_ms[ours], cpu_ms[name]), "x", *goals)


def _ours(rig: Rig, device: Device, url: str) -> _Turn:
    with rig.scope():
        camera.start_streams(rig, device, url, {"detector": camera.DETECTOR_FPS})
        return _measure(rig, device.name, device.processes)


def _loop(rig: Rig, url: str, call: str) -> _Turn:
    name, files = rig.name("loop"), map(rig.corpus_file, (camera.DETECTOR, camera.LABELS))
    arguments = rig.port, camera.results_topic(name), url, *files, camera.DETECTOR_FPS, call
    command = [python_for("opencv"), "-P", "-m", "benchmarks.rivals.camera_loop", *arguments]
    with rig.scope():
        loop = psutil.Process(rig.start("loop", command, rival=True).pid)
        return _measure(rig, name, lambda: [loop])


def _measure(rig: Rig, name: str, family: Callable[[], list[psutil.Process]]) -> _Turn:
    with rig.load.watching(camera.results_topic(name)) as results:
        rig.load.wait(lambda: len(results) >= _WARM_UP_RESULTS, name)
        processes, enough = family(), len(results) + _RESULTS
        began, cpu_s = time.perf_counter(), footprint.cpu_s(processes)
        rig.load.wait(lambda: len(results) >= enough, name, step_s=1.0)
        cpu_s, took_s = footprint.cpu_s(processes) - cpu_s, time.perf_counter() - began
    for result in results:
        camera.check_person(result.payload)
    return _Turn(1000 * cpu_s / _RESULTS, _RESULTS / took_s, footprint.pss_alone(processes))
