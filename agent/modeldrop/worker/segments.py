"""The answer for a sound: one for each window or frame, and one that combines them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import Array, Signature, Tensors
from modeldrop.worker import tasks
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.decode.windows import Window
from modeldrop.worker.tasks.base import Labels, Prediction, Task
from modeldrop.worker.tasks.classification import Classification


class FrameClassification(Classification):
    """A classifier of sound, which may give a row of scores for each frame of its input."""

    def fit(self, outputs: Mapping[str, Array]) -> None:
        spec = self.output()
        self._name, trial = spec.name, outputs[spec.name]
        self._classes_first = _classes_come_first(trial, self.labels)
        first = _first_frame(trial, self.labels)
        self._width = first.size
        super().fit({**outputs, spec.name: first})

    def by_frame(self, outputs: Tensors) -> list[Array]:
        array = outputs[self._name]
        if array.size % self._width:
            raise Rejected(
                Code.INFERENCE_FAILED,
                f"output {self._name} has the shape {list(array.shape)}, which is not frames of "
                f"{self._width} scores",
            )
        rows = (array.swapaxes(-1, -2) if self._classes_first else array).reshape(-1, self._width)
        return [self.scores(row) for row in rows]

    def ranked(self, scores: Array) -> list[Prediction]:
        return [self.prediction(index, float(scores[index])) for index in self.best(scores)]

    def read(self, inputs: Tensors, outputs: Tensors, placement: Placement) -> dict[str, Any]:
        frames = self.by_frame(outputs)
        combine = np.max if self.recipe.sound and self.recipe.sound.combine == "max" else np.mean
        return {"predictions": self.ranked(combine(frames, axis=0)) if frames else []}


def make_sound_task(
    recipe: Recipe, labels: Labels, signature: Signature, outputs: Tensors
) -> Task | None:
    """As `tasks.make_task`, for a model that may give scores by frame."""
    if recipe.task not in (None, "classification"):
        return tasks.make_task(recipe, labels, signature, None, outputs)
    frame = {name: _first_frame(array, labels) for name, array in outputs.items()}
    task = tasks.make_task(recipe, labels, signature, None, frame)
    if type(task) is Classification:
        task = FrameClassification(task.recipe, labels, signature, None)
        task.fit(outputs)
    return task


def _classes_come_first(array: Array, labels: Labels) -> bool:
    return (
        labels is not None and array.ndim > 1 and array.shape[-2] == len(labels) != array.shape[-1]
    )


def _first_frame(array: Array, labels: Labels) -> Array:
    if array.ndim < 2:
        return array
    if _classes_come_first(array, labels):
        array = array.swapaxes(-1, -2)
    elif array.shape[-1] == 1 and len(labels or ()) != 2:
        return array
    rows = array.reshape(-1, array.shape[-1]) if array.size else np.zeros((1, array.shape[-1]))
    return rows[:1]


class Segments:
    """Collects the answers to a sound's windows. It keeps them as JSON, which is compact."""

    def __init__(self, combine: str, limit_bytes: int) -> None:
        self._takes_max, self._limit_bytes = combine == "max", limit_bytes
        self._json, self.count = bytearray(), 0
        self._total: Array | None = None
        self._weight = 0.0
        self._by_class: dict[Any, Prediction] = {}

    def add_scores(self, window: Window, task: FrameClassification, outputs: Tensors) -> None:
        """A window's frames are taken to share its time equally."""
        frames = task.by_frame(outputs)
        edges = np.linspace(window.start_s, window.end_s, len(frames) + 1).tolist()
        for at, scores in enumerate(frames):
            self._append(edges[at], edges[at + 1], {"predictions": task.ranked(scores)})
            self._combine(scores, window.weight)

    def add(self, window: Window, answer: dict[str, Any]) -> None:
        self._append(window.start_s, window.end_s, answer)
        if "embedding" in answer:
            self._combine(answer["embedding"], window.weight)
        for each in answer["predictions"]:
            best = self._by_class.setdefault((each["label"], each["index"]), each)
            if (each["score"] or 0) > (best["score"] or 0):
                self._by_class[each["label"], each["index"]] = each

    def answer(self, task: Task | None) -> dict[str, Any]:
        """Other tasks than classification, and the user's code, give each class at its best."""
        found = sorted(self._by_class.values(), key=lambda each: -(each["score"] or 0))
        answer: dict[str, Any] = {"predictions": found[: task.top_k if task else None]}
        if self._total is not None:
            whole = self._total if self._takes_max else self._total / self._weight
            if isinstance(task, FrameClassification):
                answer["predictions"] = task.ranked(whole)
            else:
                length = np.linalg.norm(whole) if task and task.recipe.normalize else 1
                answer["embedding"] = (whole / (length or 1)).astype(np.float32)
        return answer | {
            "segments": orjson.Fragment(b"".join([b"[", memoryview(self._json)[1:], b"]"]))
        }

    def _combine(self, values: Array, weight: float) -> None:
        takes_max = self._takes_max
        values = values.astype(np.float64) * (1 if takes_max else weight)
        self._weight += weight
        if self._total is None or self._total.shape != values.shape:
            self._total, self._weight = values, weight
        else:
            self._total = np.maximum(self._total, values) if takes_max else self._total + values

    def _append(self, start_s: float, end_s: float, answer: dict[str, Any]) -> None:
        self.count += 1
        segment = {"start": round(start_s, 6), "end": round(end_s, 6), **answer}
        self._json += b"," + orjson.dumps(segment, option=orjson.OPT_SERIALIZE_NUMPY)
        if len(self._json) > self._limit_bytes:
            raise Rejected(
                Code.RESULT_TOO_LARGE,
                f"the segments of the first {end_s:.0f} s already take {len(self._json)} bytes: "
                "set top_k or threshold, or send the sound in parts",
            )
