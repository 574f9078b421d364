"""A row for each candidate: centre x and y, width, height, objectness, and a score per class."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.heads.base import Detections, Head, are_pixels, from_centres, real


class YoloV5(Head):
    needs_suppression = True

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self.spec = self.task.output()
        shape = outputs[self.spec.name].shape
        if len(shape) != 3 or shape[2] < 6:
            raise self.refusal("a YOLOv5 or YOLOX head is [1, candidates, 5 + classes]")
        self.classes = shape[2] - 5

    def decode(self, outputs: Mapping[str, Array], threshold: float) -> Detections:
        rows, spec = outputs[self.spec.name][0], self.spec
        scores = self.scores(rows[:, 5:].max(axis=1), spec) * self.scores(rows[:, 4], spec)
        kept = np.flatnonzero(scores >= threshold)
        return Detections(self.boxes(rows, kept), rows[kept, 5:].argmax(axis=1), scores[kept])

    def boxes(self, rows: Array, kept: Array) -> Array:
        boxes = from_centres(real(rows[kept, :4], self.spec))
        return self.in_fractions(boxes, are_pixels(real(rows[:, :2], self.spec)))
