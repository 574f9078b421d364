"""An IP camera on loopback: the tests' RTSP server, with a clip of 1080p H.264."""

import json
import math
from fractions import Fraction
from pathlib import Path
from typing import Any

from benchmarks.device import Device
from benchmarks.environments import install_rtsp_server
from benchmarks.mqtt import HOST
from benchmarks.rig import SCRIPTS, Rig, free_port
from benchmarks.specimens import apart

FPS, DETECTOR_FPS = 25, 5
DETECTOR = "models/ssd_mobilenet_v1_coco_uint8.tflite"
LABELS = "labels/ssdlite_labelmap.txt"
LOOP_FRAMES = 100
CLOCK_SHAPE = (1, 32, 32, 3)
_WIDTH, _HEIGHT, _BITS_PER_S, _KEYFRAME_EVERY = 1920, 1080, 4_000_000, 50
_CLOCK_BITS, _PAN_PIXELS = 8, 40
_LOGIN = "bench:bench"


def serve_clip(rig: Rig, seconds: float, b_frames: int = 0) -> str:
    """Returns the URL. Each client gets the clip from its start, for at least that long."""
    install_rtsp_server()
    clip, port = rig.folder / f"{rig.name('camera')}.mp4", free_port()
    apart(_write_clip, rig.corpus_file("inputs/grace_hopper.bmp"), clip, seconds, b_frames)
    program = SCRIPTS.parent / "tests/rigs/rtsp_server.py"
    command = ["/usr/bin/python3", "-I", program, port, _LOGIN, f"live={clip}"]
    server = rig.start("rtsp", command, rival=True)
    if not (server.stdout and server.stdout.readline()):
        raise SystemExit("the RTSP server did not start")
    return f"rtsp://{_LOGIN}@{HOST}:{port}/live"


def start_streams(rig: Rig, device: Device, url: str, rates: dict[str, int]) -> None:
    """Start a stopped device, with a stream for each model in `rates`."""
    table = '[[streams]]\nname = "door"\nsource = "{}"\nmodel = "{}"\nfps = {}\n'
    config = rig.folder / "camera.toml"
    config.write_text("".join(table.format(url, *rate) for rate in rates.items()))
    device.start("--config", str(config))


def with_detector(rig: Rig, *more: str) -> Device:
    device, recipe = Device(rig), SCRIPTS.parent / "configs/recipes/ssd.toml"
    options = ["--recipe", recipe, "--labels", rig.corpus_file(LABELS), *more]
    device.push(rig.corpus_file(DETECTOR), "detector", *options)
    return device


def results_topic(device: str, model: str = "detector") -> str:
    return f"modeldrop/devices/{device}/results/{model}/door"


def check_person(result: bytes) -> None:
    if "person" not in [each["label"] for each in json.loads(result)["predictions"]]:
        raise SystemExit(f"the person was not found: {result!r}")


def frame_number(result: dict[str, Any]) -> int:
    """Within the loop, from the output of a model that returns its picture in `CLOCK_SHAPE`."""
    pixels, (_, _, width, channels) = result["outputs"][0]["data"], CLOCK_SHAPE
    bar = width // _CLOCK_BITS
    centres = (channels * (width + bar * bit + bar // 2) for bit in range(_CLOCK_BITS))
    return sum((pixels[at] > 128) << bit for bit, at in enumerate(centres))


def _write_clip(photo: Path, path: Path, seconds: float, b_frames: int) -> None:
    """The photo sways under a sensor's noise. Bars along the top give the frame's number."""
    import av
    import numpy as np
    from PIL import Image, ImageOps

    wide = ImageOps.fit(Image.open(photo).convert("RGB"), (_WIDTH + 2 * _PAN_PIXELS, _HEIGHT))
    scene = np.asarray(wide).clip(0, 247)
    noise = np.random.default_rng(0).integers(9, size=(2 * _HEIGHT, _WIDTH, 1), dtype=np.uint8)
    options = {"preset": "veryfast", "g": str(_KEYFRAME_EVERY), "sc_threshold": "0"}
    options["bf"] = str(b_frames)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FPS, options=options)
        stream.width, stream.height, stream.bit_rate = _WIDTH, _HEIGHT, _BITS_PER_S
        stream.thread_type = "FRAME"
        packets = []
        for number in range(LOOP_FRAMES):
            left = round(_PAN_PIXELS * (1 + math.sin(2 * math.pi * number / LOOP_FRAMES)))
            top = number * 389 % _HEIGHT
            pixels = scene[:, left : left + _WIDTH] + noise[top : top + _HEIGHT]
            for bit, bar in enumerate(np.hsplit(pixels[: _HEIGHT // 10], _CLOCK_BITS)):
                bar[:] = 255 * (number >> bit & 1)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, FPS)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        times = [(packet.pts, packet.dts) for packet in packets]
        for number in range(int(seconds * FPS)):
            place = number % LOOP_FRAMES
            original = packets[place]
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, FPS), 1
            packet.pts, packet.dts = (number - place + time for time in times[place])
            packet.is_keyframe = original.is_keyframe
            file.mux(packet)
