"""Records samples for every corpus model, and checks them on other kernels and on damaged weights.

    PYTHONPATH=tests python tests/worker/checks/calibration.py [PYTHON]...

Each PYTHON runs the workers of one more device: tflite-runtime, say, or a wrapper around qemu.
It exits with 1 if a healthy model is refused.
"""

import asyncio
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from modeldrop.fleet.release.recipe import prepare
from modeldrop.fleet.release.samples import make_samples
from modeldrop.protocol.errors import Rejected
from rigs import models
from rigs.corpus import CORPUS
from rigs.worker import RunningWorker, load_of

PHOTOS = ["parrot.jpg", "cat.bmp", "grace_hopper.bmp", "hot_dog.jpg"]
# By a part of the model's name: real samples, the label file, and --std.
REAL = {
    "ssd": (["cat.bmp", "grace_hopper.bmp"], "coco_labels.txt", None),
    "mobilenet": (PHOTOS, None, None),
    "deeplab": (["bird_segmentation.bmp"], "pascal_voc_segmentation_labels.txt", None),
    "movenet": (["squat.bmp"], None, None),
    "vww": (PHOTOS[2:], None, [255]),
    "resnet": (PHOTOS[:2], None, [1]),
    "ultraface": (PHOTOS[2:], None, [128]),
    "mnist": (["mnist_sample7.png"], None, [255]),
}


def wake_word(folder):
    """A stateful model's real sample: a clip, as the steps of a sequence."""
    steps = np.load(CORPUS / "inputs/wake_features.npz")["okay_nabu_2"].reshape(-1, 3, 40)
    job = {"inputs": [{"datatype": "FP32", "data": steps.tolist()}]}
    (folder / "clip.json").write_text(json.dumps(job | {"parameters": {"sequence_id": 1}}))
    return folder / "clip.json"


def refusals(load, python, samples, folder):
    with RunningWorker(load, python) as worker:
        return [worker.refusal(sample, folder) for sample in samples]


def calibrate(model, pythons, folder, counts):
    files, labels, std = next((v for k, v in REAL.items() if k in model.name), ([], None, None))
    ready = prepare(model, labels=labels and CORPUS / "labels" / labels, mean=std and [0], std=std)
    (folder / "labels").write_text(json.dumps(ready.labels))
    load = load_of(model, ready.recipe, ready.labels and folder / "labels")
    made = asyncio.run(make_samples(load, []))
    given = [(CORPUS / "inputs" / name, None) for name in files]
    if "okay_nabu" in model.name:
        given = [(wake_word(folder), None)]
    real = asyncio.run(make_samples(load, given)).samples if given else []
    samples = made.samples + real
    allowed = [[o.get("distance") for o in s.tolerance["outputs"].values()] for s in samples]
    print(model.stem, allowed, *made.notes, flush=True)
    for python in pythons:
        for sample, why in zip(samples, refusals(load, python, samples, folder), strict=True):
            counts["healthy", python, "refused" if why else "passed"] += 1
            if why:
                print(f"  REFUSED on {python}, {sample.name}: {why}")
    for how in models.DAMAGE:
        if damaged := models.damaged(model, folder / "damaged", how):
            whys = refusals(
                load | {"files": {"model": str(damaged)}}, sys.executable, samples, folder
            )
            seeded = len(made.samples)
            for kind, some in (("seeded", whys[:seeded]), ("real", whys[seeded:])):
                if some:
                    counts[how, kind, "refused" if any(some) else "passed"] += 1
                    if not any(some):
                        print(f"  {kind} samples miss damage to {how}")


def main(pythons):
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for model in sorted(CORPUS.glob("models/*.tflite")):
            try:
                calibrate(model, pythons, Path(folder), counts)
            except Rejected as error:
                print(model.stem, error.code, error)
    for key, count in sorted(counts.items()):
        print(*key, count)
    return any(key[0] == "healthy" and key[2] == "refused" for key in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [sys.executable]))
