"""What a detector head is, and the arithmetic of boxes that the heads share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.recipe import Detection
from modeldrop.runtimes.base import Array, TensorSpec
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import ROUNDING, Task, misfit, probabilities, sigmoid
from modeldrop.worker.tensors import dequantize, described

Size = tuple[int, int]
"""The width and height of the model's input, in pixels."""

_ADVICE = 'check detection.head or, if they are logits, set activation = "sigmoid"'


class Detections(NamedTuple):
    boxes: Array
    """Rows of xmin, ymin, xmax and ymax, in fractions of the model's input."""
    classes: Array
    scores: Array
    extras: Array | None = None
    """A row for each box, of whatever else the head needs to describe it."""

    def take(self, rows: Array) -> "Detections":
        extras = None if self.extras is None else self.extras[rows]
        return Detections(self.boxes[rows], self.classes[rows], self.scores[rows], extras)


class Head(ABC):
    default_threshold = 0.25
    needs_suppression = False
    """Whether the model gives several boxes for one object."""
    dropped_boxes_suppress = False
    """Whether a box that was suppressed still removes its own near copies ("fast NMS")."""
    picture: ClassVar[Mapping[str, Any]] = {}
    """How the family's own tools prepare a picture, where only one family has this head."""
    classes: int | None = None
    """How many there are, where the outputs' shapes show it."""

    def __init__(self, task: Task, outputs: Mapping[str, Array]) -> None:
        """Raises BAD_RECIPE if `outputs`, which are from a trial run, have other shapes."""
        self.task, self.settings = task, task.recipe.detection or Detection()
        self.size: Size | None = task.geometry and task.geometry[:2]
        self.fit(outputs)

    @abstractmethod
    def fit(self, outputs: Mapping[str, Array]) -> None: ...

    @abstractmethod
    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        """Those that score `threshold` or more, in any order."""

    @abstractmethod
    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        """Whether a model with this head could give these values. Only `push` asks."""

    def details(
        self,
        found: Detections,
        outputs: Mapping[str, Array],
        placement: Placement,
        size: Size | None,
    ) -> Iterable[dict[str, Any]]:
        """The fields that each prediction has besides its box."""
        return itertools.repeat({})

    def overlaps(self, found: Detections, one: int, others: Array) -> Array:
        return overlap(found.boxes[one], found.boxes[others])

    def refusal(self, expected: str) -> Rejected:
        gives = ", ".join(map(described, self.task.signature.outputs))
        return misfit(f"{expected}, and this model gives {gives}")

    def scores(self, stored: Array, spec: TensorSpec) -> Array:
        return self.checked(self.activated(real(stored, spec)), spec)

    def activated(self, values: Array) -> Array:
        return sigmoid(values) if self.task.recipe.activation == "sigmoid" else values

    def checked(self, scores: Array, spec: TensorSpec) -> Array:
        return probabilities(scores, spec, _ADVICE)

    def in_fractions(self, boxes: Array, are_pixels: bool, size: Size | None) -> Array:
        units = self.settings.box_units
        if size and (units == "pixels" if units else are_pixels):
            return np.asarray(boxes / np.array(size * 2, np.float32))
        return boxes


def real(stored: Array, spec: TensorSpec) -> Array:
    return dequantize(stored, spec).astype(np.float32, copy=False)


def are_pixels(coordinates: Array) -> bool:
    """TFLite exports mostly give fractions of the input, and ONNX exports pixels."""
    return bool(coordinates.max(initial=0) > 2)


def are_scores(values: Array) -> bool:
    return bool(values.min(initial=0) >= -ROUNDING and values.max(initial=0) <= 1 + ROUNDING)


def are_whole(values: Array) -> bool:
    """Whether they can be class indexes."""
    return bool(np.abs(values - np.rint(values)).max(initial=0) < 1e-6 and (values > -1.5).all())


def from_centres(boxes: Array) -> Array:
    """From rows of centre x, centre y, width and height to rows of corners."""
    centres, halves = boxes[:, :2], boxes[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves])


def overlap(box: Array, others: Array) -> Array:
    """Intersection over union, of boxes given as xmin, ymin, xmax, ymax."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    return np.asarray(shared / np.maximum(areas - shared, 1e-12))
