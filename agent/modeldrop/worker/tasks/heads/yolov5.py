"""A row for each candidate: centre x and y, width, height, objectness, and a score per class."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.heads import yolo
from modeldrop.worker.tasks.heads.base import (
    Detections,
    Head,
    Size,
    are_pixels,
    are_scores,
    from_centres,
    real,
)


class YoloV5(Head):
    needs_suppression = True

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self.spec = self.task.output()
        shape = outputs[self.spec.name].shape
        if len(shape) != 3 or shape[2] < 6:
            raise self.refusal("a YOLOv5 or YOLOX head is [1, candidates, 5 + classes]")
        self.classes = shape[2] - 5

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        rows, spec = outputs[self.spec.name][0], self.spec
        scores = self.scores(rows[:, 5:].max(axis=1), spec) * self.scores(rows[:, 4], spec)
        kept = np.flatnonzero(scores >= threshold)
        return Detections(self.boxes(rows, kept, size), rows[kept, 5:].argmax(axis=1), scores[kept])

    def boxes(self, rows: Array, kept: Array, size: Size | None) -> Array:
        boxes = from_centres(real(rows[kept, :4], self.spec))
        return self.in_fractions(boxes, are_pixels(real(rows[:, :2], self.spec)), size)

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        rows = real(outputs[self.spec.name][0], self.spec)
        if not yolo.fills_grid(self.size, len(rows)):
            if len(rows) < rows.shape[1] and self.classes != self.task.class_count:
                return False
            if rows.shape[1] < 8 and yolo.have_score_and_class(rows):
                return False  # The rows are finished ones, of an end-to-end head.
        return are_scores(self.activated(rows[:, 4:])) and yolo.are_centred_boxes(rows, self.size)
