"""A 1080p JPEG to its label."""

import json
from functools import partial

from benchmarks import contenders
from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import Rig
from benchmarks.specimens import LARGEST, apart, camera_frame
from benchmarks.timing import interleave

_SLICE_S = 0.5
_SCRIPT = "script on Pillow and LiteRT"


def run(rig: Rig) -> None:
    model = rig.corpus_file(f"models/{LARGEST}.tflite")
    labels = rig.corpus_file("labels/imagenet_labels.txt")
    frame = apart(camera_frame, rig.corpus_file("inputs/parrot.jpg"))
    rig.report.heading(f"A 1080p JPEG of {len(frame) >> 10} KiB, {LARGEST}")
    device = Device(rig)
    device.push(model, LARGEST, "--labels", labels)
    jobs = {
        "modeldrop": Job(device.name, LARGEST, frame),
        _SCRIPT: contenders.picture_script(rig, model, labels, frame).job,
    }
    ours, theirs = (rig.load.ask(job).payload for job in jobs.values())
    if {json.loads(ours)["predictions"][0]["label"], theirs.decode()} != {"macaw"}:
        raise SystemExit(f"both should answer macaw, and they answer {ours!r} and {theirs!r}")
    timers = {name: partial(rig.load.round_trip_ms, job, _SLICE_S) for name, job in jobs.items()}
    ms = interleave(timers, rig.options.rounds)
    rig.report.note(f"modeldrop chose {device.plan(LARGEST)}")
    rig.report.side_by_side(ms, "ms")
    speed_up = ratios(ms[_SCRIPT], ms["modeldrop"])
    rig.report.figure("script / modeldrop", speed_up, "x", Goal("at least", 2))
