"""The four outputs of TFLite's detection post-process: boxes, classes, scores and a count."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array, TensorSpec
from modeldrop.worker.tasks.base import misfit, probabilities
from modeldrop.worker.tasks.heads.base import Detections, Head, Size, real

_ADVICE = "check detection.classes_output and detection.scores_output"


def has_ssd_head(outputs: Mapping[str, Array]) -> bool:
    shapes = sorted((array.shape for array in outputs.values()), key=len)
    return len(shapes) == 4 and shapes == [(1,), shapes[1], shapes[1], (*shapes[1], 4)]


class Ssd(Head):
    default_threshold = 0.5

    def fit(self, outputs: Mapping[str, Array]) -> None:
        task, specs, settings = self.task, self.task.signature.outputs, self.settings
        if not has_ssd_head(outputs):
            raise self.refusal("an SSD head gives boxes, classes, scores and a count")
        self._count, first, second, self._boxes = sorted(
            specs, key=lambda spec: outputs[spec.name].ndim
        )
        # TensorFlow 1 puts the boxes first and the classes next; TensorFlow 2, the scores first.
        self._lists = (first, second) if specs[0] is self._boxes else (second, first)
        if settings.classes_output:
            self._lists = task.output(settings.classes_output), task.output(settings.scores_output)
            if set(self._lists) != {first, second}:
                raise misfit(f"the classes and scores are {first.name} and {second.name}")

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        def values(spec: TensorSpec) -> Array:
            return np.asarray(np.nan_to_num(real(outputs[spec.name], spec)[0]))

        count = max(round(float(values(self._count))), 0)
        classes, scores = (values(spec)[:count] for spec in self._lists)
        # Converters reorder outputs, but classes are whole numbers and scores are at most 1.
        swapped = scores.max(initial=0) > 1.01 or ((classes % 1).any() and not (scores % 1).any())
        if swapped and not self.settings.classes_output:
            classes, scores = scores, classes
        kept = np.flatnonzero(scores >= threshold)
        boxes = self.in_fractions(values(self._boxes)[kept][:, [1, 0, 3, 2]], False, size)
        scores = probabilities(scores[kept], self._lists[1], _ADVICE)
        return Detections(boxes, np.rint(classes[kept]), scores)

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        return True  # No other head has these shapes.
