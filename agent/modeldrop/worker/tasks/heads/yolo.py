"""What the YOLO heads share: their grid of candidates, and Ultralytics' two layouts."""

import functools
import math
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
    from_centres,
    real,
)

# The usual three scales, and those of the P6, P2 and tiny models.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# With fewer boxes than this, an average over them says little.
_MANY = 50
_USUAL_ROWS = 300


@functools.lru_cache(maxsize=8)
def grid(size: Size, count: int) -> Array | None:
    """The column, row and stride of each cell, if an input of this size has `count` cells."""
    for strides in _STRIDES:
        shapes = [(math.ceil(size[1] / s), math.ceil(size[0] / s), s) for s in strides]
        if sum(rows * columns for rows, columns, _ in shapes) == count:
            scales = (np.mgrid[:rows, :columns, s : s + 1] for rows, columns, s in shapes)
            return np.vstack([cells.reshape(3, -1).T[:, [1, 0, 2]] for cells in scales])
    return None


def fills_grid(size: Size | None, count: int) -> bool:
    """With one candidate for each cell, or with YOLOv5's three."""
    counts = (count, count // 3) if count % 3 == 0 else (count,)
    return size is not None and any(grid(size, each) is not None for each in counts)


def in_use(rows: Array) -> Array:
    """Which rows have a box. Exports pad their output with rows of zeros."""
    return np.asarray(rows[:, :4].any(axis=1))


def follow_grid(rows: Array, size: Size | None) -> bool | None:
    """Whether each box lies near its own cell, as decoded boxes do. None if there is no telling."""
    cells, used = grid(size, len(rows)) if size else None, in_use(rows)
    if cells is None or used.sum() < _MANY:
        return None
    return bool(np.corrcoef(rows[used, 0], (cells[:, 0] * cells[:, 2])[used])[0, 1] > 0.5)


def are_centred_boxes(rows: Array, size: Size | None) -> bool:
    """Whether rows begin with a centre, a width and a height, in pixels or in fractions."""
    sides = rows[in_use(rows), 2:4]
    if not len(sides):
        return True
    whole = max(size or (math.inf,)) if are_pixels(rows[:, :2]) else 1
    fit = np.median(sides, axis=0).min() > 0 and (
        len(sides) >= _MANY or sides.max() <= whole * 1.25
    )
    return bool(fit) and follow_grid(rows, size) is not False


def are_sparse(scores: Array) -> bool:
    """Most of a detector's candidates are background."""
    return len(scores) < _MANY or bool(scores.mean() < 0.4)


def have_score_and_class(rows: Array) -> bool:
    return are_scores(rows[:, 4]) and are_whole(rows[:, 5])


def are_finished(rows: Array) -> bool:
    """Whether each row is xmin, ymin, xmax, ymax, a score and a class."""
    if not have_score_and_class(rows):
        return False
    # A network is free to give nonsense for a few of the boxes that it has no faith in.
    used = rows[in_use(rows)]
    return not len(used) or bool((used[:, 2:4] >= used[:, :2]).all(axis=1).mean() >= 0.9)


class Ultralytics(Head):
    """A raw export has a column for each candidate: centre x and y, width, height, a score for each
    class, and `extra` values. An end-to-end one (YOLOv10, YOLO26, `nms=True`) has a row for each
    object: xmin, ymin, xmax, ymax, score, class, and the same extra values."""

    extra = 0
    end_to_end = False
    by_rows = False

    def choose_layout(self, spec: TensorSpec, shape: tuple[int, ...], expected: str) -> int:
        """For a head that comes in both. Returns how many values describe one candidate."""
        if len(shape) != 3:
            raise self.refusal(expected)
        raw = fills_grid(self.size, shape[2]) and not fills_grid(self.size, shape[1])
        raw = (raw and shape[1] != _USUAL_ROWS) or shape[2] > max(shape[1], _USUAL_ROWS)
        self.spec, self.end_to_end, self.by_rows = spec, not raw, not raw
        return shape[1 if raw else 2]

    def set_extra(self, values: int, extra: int, expected: str) -> None:
        self.extra, self.needs_suppression = extra, not self.end_to_end
        self.classes = None if self.end_to_end else values - 4 - extra
        if extra < 0 or (values != 6 + extra if self.end_to_end else values < 5 + extra):
            raise self.refusal(expected)

    def rows(self, outputs: Mapping[str, Array]) -> Array:
        stored: Array = outputs[self.spec.name][0]
        return stored if self.by_rows else stored.T

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        rows, spec = self.rows(outputs), self.spec
        first_extra = rows.shape[1] - self.extra
        stored = rows[:, 4] if self.end_to_end else rows[:, 4:first_extra].max(axis=1)
        scores = self.scores(stored, spec)
        kept = np.flatnonzero(scores >= threshold)
        chosen = real(rows[kept], spec)
        classes = np.rint(chosen[:, 5]) if self.end_to_end else chosen[:, 4:first_extra].argmax(1)
        pixels = are_pixels(real(rows[:, : 4 if self.end_to_end else 2], spec))
        boxes = self.in_fractions(self.corners(chosen[:, :4]), pixels, size)
        return Detections(boxes, classes, scores[kept], chosen[:, first_extra:])

    def corners(self, boxes: Array) -> Array:
        return boxes if self.end_to_end else from_centres(boxes)

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        rows = real(self.rows(outputs), self.spec)
        if self.end_to_end:
            return not fills_grid(self.size, len(rows)) and are_finished(rows)
        scores = self.activated(rows[:, 4 : rows.shape[1] - self.extra])
        return (
            are_scores(scores)
            and (self.classes == self.task.class_count or are_sparse(scores.max(axis=1)))
            and are_centred_boxes(rows, self.size)
        )
