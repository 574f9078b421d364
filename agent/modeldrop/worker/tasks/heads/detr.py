"""DETR and YOLOS: for each query, logits whose last class is "no object", and a centred box."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.base import softmax
from modeldrop.worker.tasks.heads.base import Detections, Head, Size, are_scores, from_centres, real


class Detr(Head):
    default_threshold = 0.5

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self.classes = self.find_outputs(outputs) - 1

    def find_outputs(self, outputs: Mapping[str, Array]) -> int:
        """Returns the number of logits. An export may have hidden states besides the two."""
        specs = self.task.signature.outputs
        named = [spec for spec in specs if spec.name.endswith(("logits", "boxes"))]
        pair = named if len(specs) > 2 else list(specs)
        shapes = {outputs[spec.name].shape[:-1] for spec in pair}
        if len(pair) == 2 and len(shapes) == 1 and len(shapes.pop()) == 2:
            self.logits, self.boxes = sorted(
                pair,
                key=lambda spec: (
                    outputs[spec.name].shape[2] == 4,
                    "box" in spec.name,
                    are_scores(real(outputs[spec.name], spec)),
                ),
            )
            if outputs[self.boxes.name].shape[2] == 4:
                return int(outputs[self.logits.name].shape[2])
        raise self.refusal("this head gives logits [1, queries, classes] and boxes [1, queries, 4]")

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        by_class = softmax(real(outputs[self.logits.name][0], self.logits))[:, :-1]
        scores = by_class.max(axis=1, initial=0)
        kept = np.flatnonzero(scores >= threshold)
        return Detections(self.place(outputs, kept, size), by_class[kept].argmax(1), scores[kept])

    def place(self, outputs: Mapping[str, Array], queries: Array, size: Size | None) -> Array:
        boxes = real(outputs[self.boxes.name][0, queries, :4], self.boxes)
        return self.in_fractions(from_centres(boxes), False, size)

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        return self.has_logits(outputs) and self.has_no_object_class(outputs)

    def has_logits(self, outputs: Mapping[str, Array]) -> bool:
        logits, boxes = (real(outputs[spec.name], spec) for spec in (self.logits, self.boxes))
        return are_scores(boxes) and not are_scores(logits)

    def has_no_object_class(self, outputs: Mapping[str, Array]) -> bool:
        """It wins most queries, and with a positive logit."""
        logits = real(outputs[self.logits.name][0], self.logits)
        wins = (logits.argmax(axis=1) == logits.shape[1] - 1) & (logits[:, -1] > 0)
        return logits.shape[1] > 1 and bool(wins.mean() > 0.25)
