"""A YOLO whose extra values are x, y and perhaps a score for each keypoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.heads.base import Detections, Size, are_pixels, are_scores, real
from modeldrop.worker.tasks.heads.yolo import Ultralytics, in_use

_EXPECTED = (
    "a pose head has a box, its scores, and three values for each keypoint "
    "(for two, set detection.keypoints = [COUNT, 2])"
)


class YoloPose(Ultralytics):
    picture = {"resize": "letterbox", "mean": 0, "std": 255}

    def fit(self, outputs: Mapping[str, Array]) -> None:
        spec = self.task.output()
        values = self.choose_layout(spec, outputs[spec.name].shape, _EXPECTED)
        extra = values - 6 if self.end_to_end else values - 4 - (self.task.class_count or 1)
        if not self.end_to_end and (extra < 3 or extra % 3):
            extra = values - 5  # The labels do not fit, and the task will say so.
        self._shape = self.settings.keypoints or (max(extra // 3, 1), 3)
        if not self.settings.keypoints and extra != self._shape[0] * 3:
            raise self.refusal(_EXPECTED)
        self.set_extra(values, self._shape[0] * self._shape[1], _EXPECTED)

    def details(
        self,
        found: Detections,
        outputs: Mapping[str, Array],
        placement: Placement,
        size: Size | None,
    ) -> Iterator[dict[str, Any]]:
        assert found.extras is not None
        points = found.extras.reshape(len(found.extras), *self._shape)
        places = points[..., :2]
        # Some exports give boxes in fractions and keypoints in pixels.
        if size and are_pixels(places / 2):
            places = places / np.array(size, np.float32)
        for body, scores in zip(places, self.checked(points[..., 2:], self.spec), strict=True):
            keypoints = []
            for place, score in zip(body.tolist(), scores.tolist(), strict=True):
                x, y = placement.point(*place)
                keypoints.append({"x": x, "y": y, "score": round(score[0], 5) if score else None})
            yield {"keypoints": keypoints}

    def is_plausible(self, outputs: Mapping[str, Array]) -> bool:
        rows = real(self.rows(outputs), self.spec)
        rows = rows[in_use(rows)]
        points = rows[:, -self.extra :].reshape(len(rows), *self._shape)
        # Keypoints lie about their boxes, whereas the scores of further classes would be near 0.
        near = not len(rows) or np.median(points[..., :2].mean(axis=0)) > rows[:, :2].mean() / 4
        return bool(near) and are_scores(points[..., 2:]) and super().is_plausible(outputs)
