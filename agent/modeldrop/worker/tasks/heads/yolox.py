"""YOLOX as its own tools export it: YOLOv5's rows, with each box still relative to its cell."""

from collections.abc import Mapping

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.heads import yolo
from modeldrop.worker.tasks.heads.base import Size, are_scores, from_centres, real
from modeldrop.worker.tasks.heads.yolov5 import YoloV5
from modeldrop.worker.tensors import bad_input


class YoloX(YoloV5):
    picture = {"resize": "letterbox", "align": "corner", "channels": "bgr", "mean": 0, "std": 1}

    def fit(self, outputs: Mapping[str, Array]) -> None:
        super().fit(outputs)
        if self.size is None or yolo.grid(self.size, outputs[self.spec.name].shape[1]) is None:
            raise self.refusal("a YOLOX head has a row for each cell of its picture's grids")

    def boxes(self, rows: Array, kept: Array, size: Size | None) -> Array:
        if size is None or (cells := yolo.grid(size, len(rows))) is None:
            raise bad_input(f"YOLOX's grid is unknown for an input of the size {size}")
        cells, offsets = cells[kept], real(rows[kept, :4], self.spec)
        boxes = np.hstack([offsets[:, :2] + cells[:, :2], np.exp(offsets[:, 2:])]) * cells[:, 2:]
        return np.asarray(from_centres(boxes) / (size * 2))

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        rows = real(outputs[self.spec.name][0], self.spec)
        offsets = np.abs(rows[yolo.in_use(rows), :2])
        small = not len(offsets) or np.median(offsets) <= 4
        scores = self.activated(rows[:, 4:])
        return bool(small) and not yolo.follow_grid(rows, self.size) and are_scores(scores)
