"""Runs one or two models over a data set, and scores their answers."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from modeldrop.fleet.inference.files import items_in
from modeldrop.fleet.local import metrics
from modeldrop.fleet.local.datasets import Class, Dataset, Truth
from modeldrop.fleet.local.model import LocalModel
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.text import printable
from modeldrop.worker.checks.compare import results_agree

Response = dict[str, Any]

# Average precision needs the doubtful boxes too. Two models are compared without them.
_EVERY_BOX = {"threshold": "0.001", "top_k": "300"}
_COMPARED_SCORE = 0.25


class _Scorer:
    """Collects one model's answers. A file that fails counts as one with no answer."""

    def __init__(self, model: LocalModel, data: Dataset) -> None:
        self._model, self._data = model, data
        classes = dict.fromkeys(truth.name for truths in data.files.values() for truth in truths)
        self._indexes = {name: _indexes(name, model.labels, data) for name in classes}
        self._names = {name: _shown(name, model.labels) for name in classes}
        self._by_index = {i: self._names[n] for n, found in self._indexes.items() for i in found}
        self._by_label = {_key(str(name)): shown for name, shown in self._names.items()}
        self._pairs: list[tuple[str, str | None]] = []
        self._boxes = metrics.AveragePrecision()
        self.errors: list[dict[str, str]] = []
        self.notes: list[str] = []
        self._check_classes()

    def _check_classes(self) -> None:
        unknown = [str(name) for name, found in self._indexes.items() if not found]
        # The user's code may answer with any label.
        if not unknown or ("code" in self._model.recipe and not self._model.labels):
            return
        listed, labels = ", ".join(unknown[:10]), [n for n in self._model.labels or () if n]
        if self._data.kind == "boxes" and len(unknown) < len(self._indexes):
            self.notes.append(printable(f"the model has no class {listed}, so it scores 0 there"))
            return
        cure = f"its classes are {', '.join(labels[:10])}" + ", ..." * (len(labels) > 10)
        message = f"the model has no class {listed}: {cure if labels else 'give --labels'}"
        raise Rejected(Code.BAD_INPUT, printable(message))

    async def add(self, path: Path, truths: Sequence[Truth]) -> Response | None:
        boxes, response = self._data.kind == "boxes", None
        try:
            for item in items_in(path):
                result = await self._model.answer(
                    path.name, item.payload, _EVERY_BOX if boxes else {}
                )
                response = result.response
        except ModeldropError as error:
            self.errors.append({"file": str(path), "code": error.code, "error": error.message})
        if self._data.kind == "unlabelled":
            return response
        if response and "predictions" not in response:
            raise Rejected(
                Code.BAD_RECIPE, "the model gives no predictions: give --labels or --recipe"
            )
        predictions = response["predictions"] if response else []
        truths = [truth._replace(name=self._names[truth.name]) for truth in truths]
        if not boxes:
            answer = self._name(predictions[0]) if predictions else None
            self._pairs.append((str(truths[0].name), answer))
        elif all("box" in each for each in predictions):
            self._boxes.add(truths, list(map(self._detection, predictions)))
        else:
            raise Rejected(Code.BAD_RECIPE, "the data has boxes, and the model's answers have none")
        return response

    def _name(self, prediction: dict[str, Any]) -> str:
        label, index = prediction["label"], prediction["index"]
        known = self._by_index.get(index) or self._by_label.get(_key(label or ""))
        return known or str(label or f"class {index}")

    def _detection(self, prediction: dict[str, Any]) -> metrics.Detection:
        box = prediction["box"]
        corners = box["xmin"], box["ymin"], box["xmax"], box["ymax"]
        return metrics.Detection(self._name(prediction), prediction["score"] or 0, corners)

    def summary(self) -> dict[str, Any]:
        if len(self.errors) == len(self._data.files):
            first = self.errors[0]
            raise Rejected(
                first["code"], printable(f"every file failed: {first['file']}: {first['error']}")
            )
        scores: dict[str, Any] = {}
        if self._data.kind != "unlabelled":
            boxes = self._data.kind == "boxes"
            scores = self._boxes.summary() if boxes else metrics.classification(self._pairs)
        return {"files": len(self._data.files), **scores, "errors": self.errors}


async def evaluate(
    data: Dataset,
    model: LocalModel,
    against: LocalModel | None,
    note: Callable[[str], None],
    advance: Callable[[], None],
) -> dict[str, Any]:
    """The first model's scores and, with a second, that one's under `against` and `differences`."""
    if not data.files:
        raise Rejected(Code.NOT_FOUND, "the data holds no pictures, sounds or other jobs")
    if data.kind == "unlabelled" and against is None:
        raise Rejected(
            Code.BAD_INPUT,
            "the data has no right answers: give a folder with a folder for each class, YOLO or "
            "COCO annotations, or --against another model",
        )
    if data.kind == "boxes" and all(t.crowd for truths in data.files.values() for t in truths):
        raise Rejected(Code.BAD_INPUT, "the annotations hold no boxes")
    scorers = [_Scorer(each, data) for each in (model, against) if each]
    for text in dict.fromkeys([*data.notes, *(n for scorer in scorers for n in scorer.notes)]):
        note(text)
    differences = []
    for path, truths in data.files.items():
        responses = [await scorer.add(path, truths) for scorer in scorers]
        if against:
            least = _COMPARED_SCORE if data.kind == "boxes" else None
            ours, theirs = (_likely(response, least) for response in responses)
            if not _agree(ours, theirs):
                shown = [(each or {}).get("predictions", [])[:5] for each in (ours, theirs)]
                differences.append(
                    {"file": str(path), "predictions": shown[0], "against": shown[1]}
                )
        advance()
    report = scorers[0].summary()
    if against:
        report |= {"against": scorers[1].summary(), "differences": differences}
    return report


def _likely(response: Response | None, least: float | None) -> Response | None:
    if response is None or least is None:
        return response
    return response | {
        "predictions": [p for p in response["predictions"] if (p["score"] or 0) >= least]
    }


def _agree(ours: Response | None, theirs: Response | None) -> bool:
    """By the rule of a device's shadow gate."""
    if ours is None or theirs is None:
        return ours is theirs
    if any("data" not in output for output in ours["outputs"] + theirs["outputs"]):
        raise Rejected(Code.BAD_INPUT, "eval cannot compare a job that asks for binary outputs")
    return results_agree(json.dumps(ours).encode(), 0, json.dumps(theirs).encode(), 0)


def _key(name: str) -> str:
    """A folder's name has another case, underscores, or macOS's decomposed accents."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _indexes(name: Class, labels: Sequence[str | None] | None, data: Dataset) -> list[int]:
    """The model's classes that the data's class stands for: by label, synonym or number."""
    if isinstance(name, str):
        key, named = _key(name), [(i, label) for i, label in enumerate(labels or ()) if label]
        found = [i for i, label in named if label == name]
        found = found or [i for i, label in named if _key(label) == key]
        found = found or [i for i, label in named if key in map(_key, label.split(","))]
        if found:
            return found
        if not labels and name in data.numbers:
            return [data.numbers[name]]
        if not name.isdecimal():
            return []
    return [int(name)] if not labels or int(name) < len(labels) else []


def _shown(name: Class, labels: Sequence[str | None] | None) -> str:
    if isinstance(name, str):
        return name
    return (labels[name] if labels and name < len(labels) else None) or str(name)
