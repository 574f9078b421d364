"""A column for each candidate: centre x and y, width, height, and a score for each class."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.heads.base import Detections, Head, are_pixels, from_centres, real


class YoloV8(Head):
    needs_suppression = True

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self.spec = self.task.output()
        shape = outputs[self.spec.name].shape
        if len(shape) != 3 or shape[1] < 5:
            raise self.refusal("a YOLOv8 head is [1, 4 + classes, candidates]")
        self.classes = shape[1] - 4

    def decode(self, outputs: Mapping[str, Array], threshold: float) -> Detections:
        rows, spec = outputs[self.spec.name][0].T, self.spec
        scores = self.scores(rows[:, 4:].max(axis=1), spec)
        kept = np.flatnonzero(scores >= threshold)
        boxes = from_centres(real(rows[kept, :4], spec))
        boxes = self.in_fractions(boxes, are_pixels(real(rows[:, :2], spec)))
        return Detections(boxes, rows[kept, 4:].argmax(axis=1), scores[kept])
