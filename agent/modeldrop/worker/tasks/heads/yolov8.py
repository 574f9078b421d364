"""The raw head of YOLOv8, YOLOv9, YOLO11 and YOLO12."""

from collections.abc import Mapping

from modeldrop.runtimes.base import Array
from modeldrop.worker.tasks.heads.base import real
from modeldrop.worker.tasks.heads.yolo import Ultralytics, fills_grid, grid


class YoloV8(Ultralytics):
    def fit(self, outputs: Mapping[str, Array]) -> None:
        order = "candidates, 4 + classes" if self.by_rows else "4 + classes, candidates"
        self.spec, expected = self.task.output(), f"this YOLOv8 head is [1, {order}]"
        shape = outputs[self.spec.name].shape
        if len(shape) != 3:
            raise self.refusal(expected)
        self.set_extra(shape[2 if self.by_rows else 1], 0, expected)

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        candidates, values = self.rows(outputs).shape
        likely = fills_grid(self.size, candidates) or candidates > values
        likely |= self.classes == self.task.class_count
        return likely and super().is_plausible(outputs)


class YoloV8Rows(YoloV8):
    """The same values with a row for each candidate, as some converters leave them."""

    by_rows = True

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        rows = real(self.rows(outputs), self.spec)
        # YOLOv5's rows look the same, but there a class's score presumes an object, and is high.
        faint = self.activated(rows[:, 4:]).max(axis=1).mean() < 0.05
        return bool(faint and self.size and grid(self.size, len(rows)) is not None) and (
            super().is_plausible(outputs)
        )
