"""Three finished lists: boxes, classes and scores, as Azure Custom Vision and torchvision give."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array, TensorSpec
from modeldrop.worker.tasks.heads.base import (
    Detections,
    Head,
    Size,
    are_pixels,
    are_scores,
    are_whole,
    real,
)

_EXPECTED = "a head of three outputs gives boxes [N, 4], classes [N] and scores [N]"


class Boxes(Head):
    default_threshold = 0.5

    def fit(self, outputs: Mapping[str, Array]) -> None:
        specs = sorted(self.task.signature.outputs, key=lambda spec: outputs[spec.name].ndim)
        shapes = [outputs[spec.name].shape for spec in specs]
        if len(specs) != 3 or shapes != [shapes[0], shapes[0], (*shapes[0], 4)]:
            raise self.refusal(_EXPECTED)

        def likeness_to_classes(spec: TensorSpec) -> tuple[bool, ...]:
            name, values = spec.name.lower(), real(outputs[spec.name], spec)
            integers = "INT" in spec.datatype and not spec.scale
            named = "score" not in name and ("class" in name or "label" in name)
            return spec.name == self.settings.classes_output, integers, named, are_whole(values)

        self._scores, self._classes = sorted(specs[:2], key=likeness_to_classes)
        self.boxes = specs[2]
        if likeness_to_classes(self._scores) == likeness_to_classes(self._classes):
            raise self.refusal("set detection.classes_output and detection.scores_output")
        given = self.settings.classes_output, self.settings.scores_output
        if any(given) and given != (self._classes.name, self._scores.name):
            raise self.refusal("detection.classes_output and scores_output must name the two lists")

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        scores = self.scores(outputs[self._scores.name].ravel(), self._scores)
        kept = np.flatnonzero(scores >= threshold)
        boxes = real(outputs[self.boxes.name], self.boxes).reshape(-1, 4)[kept]
        if self.settings.box_order == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        classes = np.rint(real(outputs[self._classes.name].ravel()[kept], self._classes))
        return Detections(self.in_fractions(boxes, are_pixels(boxes), size), classes, scores[kept])

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        scores, classes = (real(outputs[spec.name], spec) for spec in (self._scores, self._classes))
        return are_scores(self.activated(scores)) and are_whole(classes)
