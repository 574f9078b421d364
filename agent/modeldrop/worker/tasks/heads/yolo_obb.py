"""A YOLO of oriented boxes. Its one extra value is an angle, and in both layouts a box is its
centre, width and height before it is turned."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.heads.base import Detections, Size, real
from modeldrop.worker.tasks.heads.yolo import Ultralytics, have_score_and_class, in_use

_EXPECTED = "a head of oriented boxes has a box, its scores and an angle"
_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)


class YoloObb(Ultralytics):
    picture = {"resize": "letterbox", "mean": 0, "std": 255}
    dropped_boxes_suppress = True

    def fit(self, outputs: Mapping[str, Array]) -> None:
        spec = self.task.output()
        self.set_extra(self.choose_layout(spec, outputs[spec.name].shape, _EXPECTED), 1, _EXPECTED)

    def corners(self, boxes: Array) -> Array:
        return boxes  # `decode` turns them.

    def decode(
        self, outputs: Mapping[str, Array], threshold: float, size: Size | None
    ) -> Detections:
        """The extras are the centre and the two half axes, in pixels, where angles are true."""
        found, scale = super().decode(outputs, threshold, size), np.array(size or (1, 1))
        assert found.extras is not None
        centres, halves = found.boxes[:, :2] * scale, found.boxes[:, 2:] * scale / 2
        cos, sin = np.cos(found.extras), np.sin(found.extras)
        along, across = (
            np.hstack([cos, sin]) * halves[:, :1],
            np.hstack([-sin, cos]) * halves[:, 1:],
        )
        reach = np.abs(along) + np.abs(across)
        boxes = np.hstack([(centres - reach) / scale, (centres + reach) / scale])
        return found._replace(boxes=boxes, extras=np.stack([centres, along, across], axis=1))

    def overlaps(self, found: Detections, one: int, others: Array) -> Array:
        """ProbIoU, by which these models are trained and suppressed: each box stands for a Gaussian
        of the same spread, and this is 1 less their Hellinger distance (arXiv:2106.06072)."""
        assert found.extras is not None
        boxes = found.extras[np.append(one, others)]
        spreads = boxes[:, 1:].transpose(0, 2, 1) @ boxes[:, 1:] / 3 + np.eye(2) * 1e-9
        both, apart = (spreads[0] + spreads[1:]) / 2, boxes[1:, 0] - boxes[0, 0]
        (a, c), (_, b) = both.transpose(1, 2, 0)
        (x, y), joint, own = apart.T, a * b - c * c, np.linalg.det(spreads)
        bhattacharyya = (b * x * x - 2 * c * x * y + a * y * y) / joint / 8
        bhattacharyya += np.log(joint / np.sqrt(own[0] * own[1:])) / 2
        return np.asarray(1 - np.sqrt(1 - np.exp(-bhattacharyya.clip(0))))

    def details(
        self,
        found: Detections,
        outputs: Mapping[str, Array],
        placement: Placement,
        size: Size | None,
    ) -> Iterator[dict[str, Any]]:
        assert found.extras is not None
        for box in found.extras:
            # They are not held within the picture, which would bend the rectangle.
            corners = ((box[0] + _SIGNS @ box[1:]) / (size or 1) - placement[:2]) / placement[2:]
            yield {"corners": [{"x": x, "y": y} for x, y in corners.round(5).tolist()]}

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        rows = real(self.rows(outputs), self.spec)
        angles = np.abs(rows[in_use(rows), -1])
        if angles.max(initial=0) > 2 * math.pi:
            return False
        if self.end_to_end:
            return have_score_and_class(rows)
        # In this place, the score of one more class would be near 0.
        return bool(len(angles) and angles.mean() > 0.05) and super().is_plausible(outputs)
