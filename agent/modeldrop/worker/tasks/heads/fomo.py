"""Edge Impulse's FOMO: a probability for each class in each cell of a grid. Class 0 is the
background. Cells of one class that touch are one object, whose centre is its `point`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.heads.base import Detections, Head, Size, are_scores, real


class Fomo(Head):
    default_threshold = 0.5

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec, geometry = self.task.output(), self.task.geometry
        self._planar = bool(geometry and geometry.planar)
        if outputs[self._spec.name].ndim != 4 or (channels := self._cells(outputs).shape[2]) < 2:
            raise self.refusal("a FOMO head is [1, rows, columns, 1 + classes]")
        # Edge Impulse's own lists of labels leave the background out.
        self._unnamed = int(self.task.class_count == channels - 1)
        self.classes = channels - self._unnamed

    def _cells(self, outputs: Mapping[str, Array]) -> Array:
        cells: Array = outputs[self._spec.name][0]
        return cells.transpose(1, 2, 0) if self._planar else cells

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        cells = self.scores(self._cells(outputs), self._spec)
        marked = {(y, x, c + 1) for y, x, c in np.argwhere(cells[..., 1:] >= threshold).tolist()}
        objects = []
        while marked:
            group = [marked.pop()]
            for row, column, index in group:  # It grows as neighbours are found.
                around = itertools.product(range(row - 1, row + 2), range(column - 1, column + 2))
                touching = marked.intersection((y, x, index) for y, x in around)
                marked -= touching
                group += touching
            rows, columns, _ = members = np.array(group).T
            box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            objects.append([*box, index - self._unnamed, cells[tuple(members)].max()])
        table = np.array(sorted(objects)).reshape(-1, 6)
        return Detections(table[:, :4] / (cells.shape[1::-1] * 2), table[:, 4], table[:, 5])

    def details(
        self,
        found: Detections,
        outputs: Mapping[str, Array],
        placement: Placement,
        size: Size | None,
    ) -> Iterator[dict[str, Any]]:
        for xmin, ymin, xmax, ymax in found.boxes.tolist():
            x, y = placement.point((xmin + xmax) / 2, (ymin + ymax) / 2)
            yield {"point": {"x": x, "y": y}}

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        cells = real(self._cells(outputs), self._spec)
        return are_scores(cells) and bool(np.abs(cells.sum(axis=2) - 1).mean() < 0.1)
