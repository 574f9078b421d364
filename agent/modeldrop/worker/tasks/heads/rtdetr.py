"""RT-DETR and the other DETRs that score each class on its own.

Hugging Face's export has DETR's two outputs. Ultralytics' has one, whose rows are a centred box and
either a score for each class or, in later versions, one score and its class.
"""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.base import sigmoid
from modeldrop.worker.tasks.heads import yolo
from modeldrop.worker.tasks.heads.base import Detections, Size, are_scores, real
from modeldrop.worker.tasks.heads.detr import Detr

_USUAL_QUERIES = range(100, 1001, 100)


class RtDetr(Detr):
    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._joined = len(outputs) == 1 or self.task.recipe.output is not None
        if not self._joined:
            self.classes = self.find_outputs(outputs)
            return
        self.boxes, self.default_threshold = self.task.output(), 0.25
        rows = real(outputs[self.boxes.name], self.boxes)
        if rows.ndim != 3 or rows.shape[2] < 5:
            raise self.refusal("an RT-DETR head with one output is [1, queries, 4 + classes]")
        finished = rows.shape[2] == 6 and yolo.have_score_and_class(rows[0])
        self.classes = None if finished else rows.shape[2] - 4

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        if not self._joined:
            by_class = sigmoid(real(outputs[self.logits.name][0], self.logits))
            queries, classes = np.nonzero(by_class >= threshold)
            return Detections(
                self.place(outputs, queries, size), classes, by_class[queries, classes]
            )
        rows = real(outputs[self.boxes.name][0], self.boxes)
        best = rows[:, 4:].max(axis=1) if self.classes else rows[:, 4]
        scores = self.checked(self.activated(best), self.boxes)
        kept = np.flatnonzero(scores >= threshold)
        classes = rows[kept, 4:].argmax(axis=1) if self.classes else np.rint(rows[kept, 5])
        return Detections(self.place(outputs, kept, size), classes, scores[kept])

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        if not self._joined:
            return self.has_logits(outputs) and not self.has_no_object_class(outputs)
        rows = real(outputs[self.boxes.name][0], self.boxes)
        if len(rows) not in _USUAL_QUERIES or yolo.fills_grid(self.size, len(rows)):
            return False
        return (
            are_scores(rows)
            if self.classes
            else are_scores(rows[:, :5]) and not yolo.are_finished(rows)
        )
