"""What all tasks share. A task turns a model's outputs into the answer that its recipe names."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import Array, Signature, TensorSpec
from modeldrop.worker.decode.image import Geometry, Placement
from modeldrop.worker.tensors import described

Prediction = dict[str, Any]
Labels = Sequence[str | None] | None
_LIKELY_OFFSET = 3
# A quantised output that also holds coordinates can round a score of 1 up by a few steps.
ROUNDING = 0.05


def misfit(message: str) -> Rejected:
    return Rejected(Code.BAD_RECIPE, message)


class LabelCountError(Rejected):
    """`push` knows how the labels were written, and may do better than this message."""

    classes: int


class Task(ABC):
    """A subclass checks at load that the model fits, and then reads one item at a time."""

    default_top_k = 5
    default_threshold = -math.inf

    def __init__(
        self, recipe: Recipe, labels: Labels, signature: Signature, geometry: Geometry | None
    ) -> None:
        self.geometry = geometry
        self.recipe, self.labels, self.signature = recipe, labels, signature
        self.top_k = recipe.top_k or self.default_top_k
        self.threshold = self.default_threshold if recipe.threshold is None else recipe.threshold
        self.wanted: Array | None = None
        """The indexes of the only classes to report, or None for all."""

    @property
    def class_count(self) -> int | None:
        """What the labels or the recipe say, whatever the model has."""
        return len(self.labels) if self.labels else self.recipe.classes

    def narrowed(
        self, top_k: int | None, threshold: float | None, classes: Collection[int] | None
    ) -> Self:
        """A copy with one job's own choices. None keeps the release's."""
        task = copy.copy(self)
        task.top_k = top_k or self.top_k
        task.threshold = self.threshold if threshold is None else threshold
        task.wanted = None if classes is None else np.array(sorted(classes), np.intp)
        return task

    @abstractmethod
    def fit(self, outputs: Mapping[str, Array]) -> None:
        """Raises BAD_RECIPE. `outputs` are from a trial run, and tell the dynamic shapes."""

    @abstractmethod
    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        """The fields that one item adds to a result: `predictions`, and perhaps more."""

    def output(self, name: str | None = None) -> TensorSpec:
        name, specs = name or self.recipe.output, self.signature.outputs
        chosen = [spec for spec in specs if name in (None, spec.name)]
        if len(chosen) != 1:
            problem = f"the model has no output {name}" if name else "the model has several outputs"
            raise misfit(
                f"{problem}: set output in the recipe to one of {', '.join(map(described, specs))}"
            )
        if chosen[0].datatype == "BYTES":
            raise misfit(f"output {described(chosen[0])} holds text, which no task reads")
        return chosen[0]

    def check_labels(self, classes: int | None) -> None:
        if self.labels is None or classes is None or len(self.labels) == classes:
            return
        offset = self.recipe.label_offset
        given = len(self.labels) - offset
        fitting = classes - given
        if not fitting:
            cure = f"they fit with --label-offset 0, not {offset}"
        elif abs(fitting) > _LIKELY_OFFSET:
            cure = "check that they are this model's. --label-offset only shifts them"
        else:
            case = f"the first names class {fitting}"
            if fitting < 0:
                case = f"class 0 is label number {1 - fitting}"
            cure = f"if {case}, use --label-offset {fitting}; otherwise mend the label file"
        message = f"there are {given} labels and the model has {classes} classes: {cure}"
        error = LabelCountError(Code.BAD_RECIPE, message)
        error.classes = classes
        raise error

    def best(self, scores: Array) -> list[int]:
        """The classes to report, best first, given a score for each class."""
        order = (-scores).argsort(kind="stable")
        if self.wanted is not None:
            order = order[np.isin(order, self.wanted)]
        return [i for i in order[: self.top_k].tolist() if scores[i] >= self.threshold]

    def prediction(self, index: int, score: float) -> Prediction:
        if self.labels and not 0 <= index < len(self.labels):
            raise Rejected(
                Code.INFERENCE_FAILED,
                f"the model gave class {index}, and its labels name classes 0 to "
                f"{len(self.labels) - 1}: check that they are this model's",
            )
        label = self.labels[index] if self.labels else None
        return {"label": label, "index": index, "score": round(score, 6)}


def sigmoid(values: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-values)))


def softmax(values: Array) -> Array:
    """Along the last axis."""
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def probabilities(scores: Array, spec: TensorSpec, advice: str, slack: float = ROUNDING) -> Array:
    """The scores, held to 0..1. One that is further out than `slack` shows a misread output."""
    low, high = float(scores.min(initial=0)), float(scores.max(initial=1))
    if low < -slack or high > 1 + slack:
        raise Rejected(
            Code.INFERENCE_FAILED,
            f"output {described(spec)} gives the score {high if high > 1 + slack else low:.4g}, "
            f"and scores are from 0 to 1: {advice}",
        )
    return scores.clip(0, 1) if low < 0 or high > 1 else scores
