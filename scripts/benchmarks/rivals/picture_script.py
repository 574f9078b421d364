"""The plain script for pictures: Pillow and LiteRT, from a JPEG to its label."""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.mqtt import serve
from benchmarks.rivals.interpreter import Model

port, device, path, label_file = sys.argv[1:]
model, labels = Model("ai_edge_litert", path), Path(label_file).read_bytes().splitlines()
_, height, width, _ = model.input["shape"]


def label(job: bytes) -> bytes:
    picture = Image.open(io.BytesIO(job)).convert("RGB")
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
    return labels[int(model.infer(pixels[None]).argmax())]


serve(int(port), device, label)
