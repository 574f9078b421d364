"""Boxes around objects. A head decodes the model's outputs, and the rest is the same for all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task
from modeldrop.worker.tasks.heads import HEADS, default_head
from modeldrop.worker.tasks.heads.base import Detections, Size

# Suppression compares each kept box with all the rest.
_MAX_CANDIDATES = 3000


class Detection(Task):
    default_top_k = 100

    def fit(self, outputs: Mapping[str, Array]) -> None:
        name = self.recipe.detection and self.recipe.detection.head
        self.head = HEADS[name or default_head(self, outputs)](self, outputs)
        if self.recipe.threshold is None:
            self.threshold = self.head.default_threshold
        self.check_labels(self.head.classes or self.recipe.classes)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        size = self._input_size(inputs)
        found = self.head.decode(outputs, self.threshold, size)
        order = (-found.scores).argsort(kind="stable")
        if self.wanted is not None:
            order = order[np.isin(found.classes[order], self.wanted)]
        if self.head.needs_suppression:
            found = found.take(order[:_MAX_CANDIDATES])
            order = self._suppress(found, _in_picture(found.boxes, placement))
        else:
            order = order[_in_picture(found.boxes, placement)[order]]
        found = found.take(order[: self.top_k])
        details = self.head.details(found, outputs, placement, size)
        predictions = []
        for box, index, score, more in zip(
            found.boxes.tolist(),
            found.classes.tolist(),
            found.scores.tolist(),
            details,
            strict=False,
        ):
            (xmin, ymin), (xmax, ymax) = placement.point(*box[:2]), placement.point(*box[2:])
            if xmax > xmin and ymax > ymin:
                corners = {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax}
                predictions.append(self.prediction(int(index), score) | {"box": corners} | more)
        return {"predictions": predictions}

    def _input_size(self, inputs: Mapping[str, Array]) -> Size | None:
        """Where the input's size is open, each job has its own."""
        shape = next((array.shape for array in inputs.values() if array.ndim == 4), None)
        if shape is None or self.geometry is None:
            return self.head.size
        return (shape[3], shape[2]) if self.geometry.planar else (shape[2], shape[1])

    def _suppress(self, found: Detections, shown: Array) -> Array:
        """The boxes come best first. Each one that stays removes its class's near copies."""
        head, kept = self.head, list[int]()
        stays = np.ones(len(found.boxes), bool)
        for box in range(len(stays)):
            if stays[box]:
                kept += [box] if shown[box] else []
                if len(kept) == self.top_k:
                    break
            elif not head.dropped_boxes_suppress:
                continue
            later = np.flatnonzero(stays & (found.classes == found.classes[box]))
            if len(later := later[later > box]):
                stays[later[head.overlaps(found, box, later) > head.settings.iou]] = False
        return np.array(kept, np.intp)


def _in_picture(boxes: Array, placement: Placement) -> Array:
    """A box that lies wholly in a letterbox's border is not reported, nor counted in `top_k`."""
    start = np.array(placement[:2])
    sides = np.minimum(boxes[:, 2:], start + placement[2:]) - np.maximum(boxes[:, :2], start)
    return np.asarray((sides > 0).all(axis=1))
