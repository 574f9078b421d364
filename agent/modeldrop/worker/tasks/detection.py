"""Boxes from an SSD's post-processed outputs, and from the raw heads of YOLOv5 and YOLOv8."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.protocol.recipe import Detection
from modeldrop.runtimes.base import Array, TensorSpec
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task, misfit, sigmoid
from modeldrop.worker.tensors import dequantize, described

# Suppression compares each kept box with all the rest.
_MAX_CANDIDATES = 3000


def has_ssd_head(outputs: Mapping[str, Array]) -> bool:
    """A count, a class and a score for each detection, and the boxes."""
    shapes = sorted((array.shape for array in outputs.values()), key=len)
    return len(shapes) == 4 and shapes == [(1,), shapes[1], shapes[1], (*shapes[1], 4)]


def overlap(box: Array, others: Array) -> Array:
    """Intersection over union, of boxes given as xmin, ymin, xmax, ymax."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    return np.asarray(shared / np.maximum(areas - shared, 1e-12))


class _Detector(Task):
    default_top_k = 100

    @property
    def settings(self) -> Detection:
        return self.recipe.detection or Detection()

    def report(
        self, boxes: Array, classes: Array, scores: Array, placement: Placement
    ) -> dict[str, Any]:
        predictions = []
        for box, index, score in zip(
            boxes.tolist(), classes.tolist(), scores.tolist(), strict=True
        ):
            (xmin, ymin), (xmax, ymax) = placement.point(*box[:2]), placement.point(*box[2:])
            # A box that lies wholly in a letterbox's border has no area left.
            if xmax > xmin and ymax > ymin:
                corners = {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax}
                predictions.append(self.prediction(int(index), score) | {"box": corners})
        return {"predictions": predictions}

    def in_fractions(self, boxes: Array, are_pixels: bool) -> Array:
        units = self.settings.box_units
        if self.geometry and (units == "pixels" if units else are_pixels):
            return np.asarray(boxes / np.array(self.geometry[:2] * 2, np.float32))
        return boxes


class SsdDetection(_Detector):
    default_threshold = 0.5

    def fit(self, outputs: Mapping[str, Array]) -> None:
        specs, settings = self.signature.outputs, self.settings
        if not has_ssd_head(outputs):
            raise misfit(
                "an SSD head gives boxes, classes, scores and a count, and this model gives "
                + ", ".join(map(described, specs))
            )
        self._count, first, second, self._boxes = sorted(
            specs, key=lambda spec: outputs[spec.name].ndim
        )
        # TensorFlow 1 puts the boxes first and the classes next; TensorFlow 2, the scores first.
        self._lists = (first, second) if specs[0] is self._boxes else (second, first)
        if settings.classes_output:
            self._lists = self.output(settings.classes_output), self.output(settings.scores_output)
            if set(self._lists) != {first, second}:
                raise misfit(f"the classes and scores are {first.name} and {second.name}")
        self.check_labels(self.recipe.classes)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        def values(spec: TensorSpec) -> Array:
            return np.nan_to_num(np.asarray(dequantize(outputs[spec.name], spec)[0], np.float32))

        count = max(round(float(values(self._count))), 0)
        classes, scores = (values(spec)[:count] for spec in self._lists)
        # Converters reorder outputs, but classes are whole numbers and scores are at most 1.
        swapped = scores.max(initial=0) > 1.01 or ((classes % 1).any() and not (scores % 1).any())
        if swapped and not self.settings.classes_output:
            classes, scores = scores, classes
        best = (-scores).argsort(kind="stable")[: self.top_k]
        best = best[scores[best] >= self.threshold]
        boxes = self.in_fractions(values(self._boxes)[best][:, [1, 0, 3, 2]], are_pixels=False)
        return self.report(boxes, np.rint(classes[best]), scores[best], placement)


class YoloDetection(_Detector):
    """A row is centre x and y, width, height, YOLOv5's objectness, and a score for each class."""

    default_threshold = 0.25

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()
        shape = outputs[self._spec.name].shape
        if len(shape) != 3:
            raise misfit(f"output {described(self._spec)} is not the head of an SSD or a YOLO")
        count = len(self.labels) if self.labels else self.recipe.classes
        # YOLOv5 has a row for each candidate, and YOLOv8 a column.
        by_rows = shape[1] >= shape[2]
        if count and (shape[2] == count + 5) != (shape[1] == count + 4):
            by_rows = shape[2] == count + 5
        self._v5 = self.settings.head == "yolov5" if self.settings.head else by_rows
        classes = shape[2] - 5 if self._v5 else shape[1] - 4
        if classes < 1:
            raise misfit(f"output {described(self._spec)} has no room for a box and its classes")
        self.check_labels(classes)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        stored = outputs[self._spec.name][0]
        rows, first_class = (stored, 5) if self._v5 else (stored.T, 4)

        def real(values: Array) -> Array:
            return dequantize(values, self._spec).astype(np.float32, copy=False)

        def chance(values: Array) -> Array:
            return sigmoid(real(values)) if self.recipe.activation == "sigmoid" else real(values)

        scores = chance(rows[:, first_class:].max(axis=1))
        if self._v5:
            scores = scores * chance(rows[:, 4])
        best = np.flatnonzero(scores >= self.threshold)
        best = best[(-scores[best]).argsort(kind="stable")[:_MAX_CANDIDATES]]
        classes = rows[best, first_class:].argmax(axis=1)
        centres, sizes = real(rows[best, :2]), real(rows[best, 2:4])
        # TFLite exports give fractions, and ONNX exports pixels.
        are_pixels = bool(real(rows[:, :2]).max(initial=0) > 2)
        boxes = self.in_fractions(np.hstack([centres - sizes / 2, centres + sizes / 2]), are_pixels)
        kept = self._suppress(boxes, classes)
        return self.report(boxes[kept], classes[kept], scores[best][kept], placement)

    def _suppress(self, boxes: Array, classes: Array) -> list[int]:
        """The boxes come best first. Each one that stays removes its class's near copies."""
        kept: list[int] = []
        left = np.arange(len(boxes))
        while len(left) and len(kept) < self.top_k:
            best, left = left[0], left[1:]
            kept.append(best)
            copies = overlap(boxes[best], boxes[left]) > self.settings.iou
            left = left[~copies | (classes[left] != classes[best])]
        return kept
