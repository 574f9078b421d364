"""Time and memory for a sound, and for one that is ten times as long."""

import io
import json
import wave
from functools import partial
from pathlib import Path

from benchmarks import footprint
from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import SCRIPTS, Rig
from benchmarks.timing import interleave

_FACTOR = 10
_REPEATS = 2
# The allocator and the socket's buffers round up.
_SLACK_MIB = 2


def run(rig: Rig) -> None:
    exports = rig.options.corpus.parent / "exports"
    recipe, labels = (
        SCRIPTS.parent / "configs/recipes/yamnet.toml",
        exports / "yamnet_class_map.csv",
    )
    device = Device(rig)
    device.push(exports / "yamnet.tflite", "yamnet", "--recipe", recipe, "--labels", labels)
    speech = exports / "speech_after_silence.wav"
    window, short, long = (
        Job(device.name, "yamnet", _repeated(speech, times))
        for times in (0.09, _REPEATS, _REPEATS * _FACTOR)
    )
    rig.report.heading(f"Sound, YAMNet on {10 * _REPEATS} s of speech and ten times that")

    def seconds(job: Job) -> float:
        answer = rig.load.ask(job)
        result = json.loads(answer.payload)
        heard_s = result["segments"][-1]["end"]
        if result["predictions"][0]["label"] != "Speech" or heard_s != len(job.payload[44:]) / 32e3:
            raise SystemExit(f"YAMNet heard {heard_s} s, and {result['predictions']}")
        return answer.arrived - answer.sent

    timers = {"round trip": partial(seconds, short), "ten times the sound": partial(seconds, long)}
    times = interleave(timers, rig.options.rounds)
    rig.report.side_by_side(times, "s")
    growth = ratios(times["ten times the sound"], times["round trip"])
    rig.report.figure("long / short", growth, "x", Goal("at most", 12))

    one, whole = (_worker_peak_mib(rig, device, window, job) for job in (window, long))
    job_mib = len(long.payload) / 2**20
    rig.report.side_by_side({"the long job": [job_mib]}, "MiB")
    rig.report.side_by_side(
        {"worker's peak RSS, one window": [one], "the long job's": [whole]}, "MiB"
    )
    beyond = [whole - one - job_mib]
    rig.report.figure("beyond the job and one window", beyond, "MiB", Goal("at most", _SLACK_MIB))


def _worker_peak_mib(rig: Rig, device: Device, first: Job, job: Job) -> float:
    """On a new worker, so that no buffer is left from a longer job."""
    device.stop()
    device.start()
    rig.load.ask(first)
    rig.load.wait(device.has_no_spare_workers, "its worker")
    workers = device.processes()[1:]
    footprint.reset_peak(workers)
    rig.load.ask(job)
    return footprint.peak_rss(workers)


def _repeated(path: Path, times: float) -> bytes:
    stream = io.BytesIO()
    with wave.open(str(path)) as source, wave.open(stream, "wb") as copy:
        copy.setparams(source.getparams())
        samples = source.readframes(source.getnframes())
        copy.writeframes((samples * int(times + 1))[: int(len(samples) * times) // 2 * 2])
    return stream.getvalue()
