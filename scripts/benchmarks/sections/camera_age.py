"""Whether results fall behind a camera over ten minutes.

The device's own `age_ms` cannot see frames that wait in a socket. So a second model on the same
source returns its picture, which shows the frame's number, and the subscriber's clock judges it.
"""

import itertools
import json
import statistics
from collections.abc import Sequence

from benchmarks import camera, footprint
from benchmarks.load import Answer
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import apart, write_abs_model

_MINUTES = 10
_LOOP_S = camera.LOOP_FRAMES / camera.FPS
_ONE_FRAME = Goal("at most", 1000 / camera.FPS)


def run(rig: Rig) -> None:
    report, clock = rig.report, rig.folder / "clock.tflite"
    report.heading(f"The age of a camera's results, over {_MINUTES} minutes")
    url, device = camera.serve_clip(rig, 60 * (_MINUTES + 1)), camera.with_detector(rig)
    apart(write_abs_model, clock, camera.CLOCK_SHAPE)
    device.push(clock, "clock", "--mean", 0, "--std", 1)
    device.stop()
    camera.start_streams(rig, device, url, {"detector": camera.DETECTOR_FPS, "clock": 1})
    with (
        rig.load.watching(camera.results_topic(device.name)) as boxes,
        rig.load.watching(camera.results_topic(device.name, "clock")) as clocks,
    ):
        rig.load.wait(lambda: boxes and clocks, "the first results")
        memory = []
        for _ in range(_MINUTES):
            rig.load.pause(60)
            memory.append(footprint.pss_alone(device.processes()))
    times = [json.loads(result.payload)["parameters"] for result in boxes]
    inside = _by_minute(boxes, [each["queue_ms"] + each["infer_ms"] for each in times])
    whole = _by_minute(clocks, _delays_ms(clocks))
    report.figure("detector, a frame's arrival to its boxes, by minute", inside, "ms")
    report.figure("  last minute less first", [inside[-1] - inside[0]], "ms", _ONE_FRAME)
    growth = [minute - whole[0] for minute in whole]
    name = "camera to subscriber, last minute less first"
    report.figure(name, growth, "ms", _ONE_FRAME, value=growth[-1])
    gap_s = max(b.arrived - a.arrived for a, b in itertools.pairwise(boxes))
    report.figure("longest gap between results", [gap_s], "s", Goal("at most", 1))
    report.figure("results", [len(boxes) / (boxes[-1].arrived - boxes[0].arrived)], "/s")
    report.figure("memory, last minute less first", [memory[-1] - memory[0]], "MiB")
    restarts = rig.load.report(device.name, "health")["sources"]["door"]["restarts"]
    report.figure("restarts of the reader", [restarts], "", Goal("at most", 0))


def _delays_ms(results: Sequence[Answer]) -> list[float]:
    """Each result's age, less that of the first. The frames' numbers repeat with each loop."""
    offsets = [r.arrived - camera.frame_number(json.loads(r.payload)) / camera.FPS for r in results]
    steps = ((b - a + _LOOP_S / 2) % _LOOP_S - _LOOP_S / 2 for a, b in itertools.pairwise(offsets))
    return [1000 * delay_s for delay_s in itertools.accumulate(steps, initial=0.0)]


def _by_minute(results: Sequence[Answer], values: Sequence[float]) -> list[float]:
    minutes = [(result.arrived - results[0].arrived) // 60 for result in results]
    return [
        statistics.median(v for at, v in zip(minutes, values, strict=True) if at == minute)
        for minute in range(_MINUTES)
    ]
