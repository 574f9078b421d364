"""What each exporter's comparison needs: pictures, modeldrop's answers, and a verdict."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
CORPUS = Path(os.environ.get("CORPUS_DIR", ROOT.parent / "shared" / "corpus"))
Result = dict[str, Any]


class Verdict(NamedTuple):
    model: str
    same: bool
    detail: str


def photographs() -> list[Path]:
    names = "bird_segmentation.bmp cat.bmp grace_hopper.bmp hot_dog.jpg parrot.jpg squat.bmp"
    return [*(CORPUS / "inputs" / n for n in names.split()), CORPUS.parent / "exports/pets.jpg"]


def predict(model: Path | str, files: Sequence[Path], *options: Path | str) -> list[Result]:
    """Runs the command as a user would, in modeldrop's own environment."""
    command = [ROOT / ".venv-dev/bin/modeldrop", "predict", model, *files, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"modeldrop predict {model} failed:\n{done.stdout}{done.stderr}")
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == len(files), done.stdout
    return results


def top_classes(model: str, ours: Sequence[Result], theirs: Sequence[Any]) -> Verdict:
    """`theirs` holds a probability for each class, for each picture."""
    best = [result["predictions"][0] for result in ours]
    pairs = list(zip(best, theirs, strict=True))
    agreed = sum(each["index"] == int(scores.argmax()) for each, scores in pairs)
    apart = max(abs(each["score"] - float(scores[each["index"]])) for each, scores in pairs)
    detail = f"top class on {agreed} of {len(pairs)} pictures, scores within {apart:.4f}"
    return Verdict(model, agreed == len(pairs) and apart < 0.05, detail)


def iou(one: Sequence[float], other: Sequence[float]) -> float:
    wide = max(min(one[2], other[2]) - max(one[0], other[0]), 0)
    high = max(min(one[3], other[3]) - max(one[1], other[1]), 0)
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    return wide * high / max(areas - wide * high, 1e-12)


def box_of(prediction: Result) -> list[float]:
    return [prediction["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")]
