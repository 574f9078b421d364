"""A 1080p JPEG to its boxes. Ours includes the broker both ways, and Ultralytics' is a call."""

import json

from benchmarks import contenders, footprint
from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import Rig
from benchmarks.specimens import apart, camera_frame
from benchmarks.timing import interleave

_MODEL = "yolov8n_int8"
_SLICE_S = 1.0
_RIVAL = "Ultralytics' predict"


def run(rig: Rig) -> None:
    model = rig.corpus_file(f"../exports/{_MODEL}.tflite")
    frame = apart(camera_frame, rig.corpus_file("../exports/pets.jpg"))
    (picture := rig.folder / "frame.jpg").write_bytes(frame)
    rig.report.heading(f"A 1080p JPEG of {len(frame) >> 10} KiB, {_MODEL}")
    device = Device(rig)
    device.push(model, _MODEL)
    job = Job(device.name, _MODEL, frame)
    threads = device.serving(_MODEL)["threads"]
    rival, process, theirs = contenders.ultralytics(rig, model, picture, threads)
    found = json.loads(rig.load.ask(job).payload)["predictions"]
    ours = [each["label"] for each in found if each["score"] > 0.5]
    if not ours or sorted(ours) != sorted(theirs):
        raise SystemExit(f"both should find the same, and they find {ours} and {theirs}")
    timers = {
        "modeldrop": lambda: rig.load.round_trip_ms(job, _SLICE_S),
        _RIVAL: lambda: rival.time(_SLICE_S).median_ms,
    }
    ms = interleave(timers, rig.options.rounds)
    rig.report.note(f"modeldrop chose {device.plan(_MODEL)}, and Ultralytics got as many threads")
    rig.report.side_by_side(ms, "ms")
    speed_up = ratios(ms[_RIVAL], ms["modeldrop"])
    rig.report.figure("Ultralytics / modeldrop", speed_up, "x", Goal("at least", 1.3))
    both, alone = footprint.pss_alone(device.processes()), footprint.pss_alone([process])
    rig.report.side_by_side({"daemon and worker": [both], _RIVAL: [alone]}, "MiB")
    rig.report.figure("its memory / ours", [alone / both], "x", Goal("at least", 3))
