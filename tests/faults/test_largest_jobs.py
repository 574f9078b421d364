"""The costliest jobs that the default limits allow, on a board with 512 MiB.

The daemon is shown a /proc/meminfo of that size, which it reads as it does a cgroup's limit. The
cap is held against the sum of its own and its worker's peak resident memory, which is more than a
cgroup would charge. The time is their CPU time, which a busy machine does not stretch.
"""

import base64
import io
import os
import time
import wave

import numpy as np
import psutil
import pytest
from PIL import Image

from rigs import memory, models
from rigs.load import npy
from rigs.memory import MIB
from rigs.pictures import saved

CAP_BYTES, MOST_S = 512 * MIB, 2.0
JOB_BYTES = 16 * MIB - 1024


def repeated(item, count=None):
    return b"[" + b",".join([item] * (count or JOB_BYTES // (len(item) + 1))) + b"]"


def npz(array):
    stream = io.BytesIO()
    np.savez_compressed(stream, x=array)
    return stream.getvalue()


def picture(mode, size, kind, **options):
    return lambda: saved(Image.new(mode, size), kind, **options)


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture("RGB", SQUARE, kind, exif=exif)


def sound(rate, width):
    stream = io.BytesIO()
    with wave.open(stream, "wb") as file:
        file.setparams((1, width, rate, 0, "NONE", ""))
        file.writeframes(bytes(JOB_BYTES))
    return stream.getvalue()


SQUARE = (7071, 7071)
TENSORS = {
    "json of 8M numbers": lambda: repeated(b"0"),
    "json of 4M numbers": lambda: repeated(b"0.5", 4_000_000),
    "json of 2M lists": lambda: repeated(b"[0.5]", 2_000_000),
    "json of 1.5M lists": lambda: repeated(b"[0.5]", 1_500_000),
    "json of objects": lambda: repeated(b'{"a":0.5}', 950_000),
    "json of empty objects": lambda: repeated(b"{}"),
    "json of strings": lambda: repeated(b'"ab"'),
    "npy of 16 MiB": lambda: npy(np.zeros(JOB_BYTES // 4, "f4")),
    "npy of halves": lambda: npy(np.zeros(JOB_BYTES // 2, "f2")),
    "npz of 64 MiB": lambda: npz(np.zeros(16 * MIB, "f4")),
    "npz of 128 MiB": lambda: npz(np.zeros(32 * MIB, "f4")),
    "npz of 255 MiB": lambda: npz(np.zeros(255 * MIB // 4, "f4")),
    "npz of 255 MiB of doubles": lambda: npz(np.zeros(255 * MIB // 8, "f8")),
    "npz of 127 MiB of halves": lambda: npz(np.zeros(127 * MIB // 2, "f2")),
}
PICTURES = {
    **{f"png {mode}": picture(mode, SQUARE, "PNG") for mode in ("L", "P", "RGB", "RGBA", "I;16")},
    "png of one column": picture("L", (1, 49_000_000), "PNG"),
    "png of one row": picture("L", (49_000_000, 1), "PNG"),
    "png to rotate": rotated("PNG"),
    "png in base64": lambda: base64.b64encode(picture("RGB", SQUARE, "PNG")()),
    "jpeg": picture("RGB", SQUARE, "JPEG"),
    "jpeg to rotate": rotated("JPEG"),
    "jpeg progressive": picture("RGB", SQUARE, "JPEG", progressive=True, subsampling=0),
    "jpeg cmyk progressive": picture("CMYK", SQUARE, "JPEG", progressive=True),
    "webp": picture("RGB", SQUARE, "WEBP", method=0),
    "webp lossless": picture("RGBA", SQUARE, "WEBP", lossless=True, method=0),
    "bmp of bits": picture("1", SQUARE, "BMP"),
}
SOUNDS = {
    "wav of 16 bits": lambda: sound(16_000, 2),
    "wav to resample down": lambda: sound(44_100, 2),
    "wav to resample up": lambda: sound(8_000, 1),
}
ANSWER = {"y": [[0.25, 0.75]]}
KINDS = {
    "tensors": (TENSORS, lambda path: models.identity(path, [-1]), None),
    "pictures": (PICTURES, lambda path: models.fixed(path, [1, 224, 224, 3], ANSWER), None),
    "sounds": (
        SOUNDS,
        lambda path: models.fixed(path, [1, 16_000], ANSWER, "float32"),
        "[sound]\nrate = 16000",
    ),
}


@pytest.fixture
def pi(fleet):
    if os.geteuid():
        pytest.skip("only root can show a daemon another /proc/meminfo")
    meminfo = fleet.folder / "meminfo"
    meminfo.write_text(f"MemTotal: {CAP_BYTES >> 10} kB\nMemAvailable: {CAP_BYTES >> 11} kB\n")
    mount = 'mount --bind "$0" /proc/meminfo && exec "$@"'
    return fleet.daemon(wrapper=["unshare", "--mount", "sh", "-c", mount, meminfo])


def test_job_that_cannot_fit_the_device_is_too_large_and_the_worker_lives(fleet, pi):
    fleet.push(KINDS["pictures"][1](fleet.folder / "m"))
    (worker,) = pi.workers()
    # A small file whose decoder takes over 700 MiB.
    answer = pi.ask("m", PICTURES["webp lossless"]())
    assert answer.get("code") == "too_large" and "memory" in answer["error"], answer
    small = picture("RGB", (640, 480), "WEBP")()
    assert "code" not in pi.ask("m", small) and worker.is_running()
    assert pi.ask("m", small[:40])["code"] == "bad_input"


@pytest.mark.skipif("not config.getoption('full')", reason="it takes a minute: run scripts/faults")
@pytest.mark.parametrize("kind", KINDS)
def test_job_inside_the_limits_is_served_or_refused_by_name_within_the_cap(fleet, pi, kind, tally):
    (jobs, model, recipe), over = KINDS[kind], []
    (fleet.folder / "recipe.toml").write_text(recipe or "")
    fleet.push(model(fleet.folder / "m"), recipe=recipe and fleet.folder / "recipe.toml")
    for name, make in jobs.items():
        payload, processes = make(), [psutil.Process(pi.process.pid), *pi.until(pi.workers)]
        assert len(payload) <= 16 * MIB
        for process in processes:
            memory.reset_peak(process.pid)
        began, used_s = time.monotonic(), -sum(sum(p.cpu_times()[:2]) for p in processes)
        answer = pi.ask("m", payload)
        outcome, wall_s = answer.get("code", "served"), time.monotonic() - began
        malformed = ["bad_input"] if name in ("json of strings", "json of objects") else []
        if outcome not in ("served", "too_large", "result_too_large", *malformed):
            over.append(answer)
        assert all(process.is_running() for process in processes), answer
        used_s += sum(sum(p.cpu_times()[:2]) for p in processes)
        peak = sum(memory.peak(process.pid) for process in processes)
        tally(**{name: outcome}, mib=peak // MIB, cpu_s=f"{used_s:.2f}", wall_s=f"{wall_s:.2f}")
        if peak > CAP_BYTES or used_s > MOST_S:
            over.append(name)
        fleet.wire.messages.clear()
    assert not over
