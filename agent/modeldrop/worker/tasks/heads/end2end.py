"""Rows of xmin, ymin, xmax, ymax, score and class: YOLOv10, YOLO26, and any with `nms=True`."""

from collections.abc import Mapping

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.heads.yolo import Ultralytics


class EndToEnd(Ultralytics):
    end_to_end = by_rows = True
    picture = {"resize": "letterbox"}

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self.spec, expected = self.task.output(), "an end-to-end head is [1, objects, 6]"
        shape = outputs[self.spec.name].shape
        self.set_extra(shape[2] if len(shape) == 3 else 0, 0, expected)
