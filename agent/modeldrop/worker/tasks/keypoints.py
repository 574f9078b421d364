"""The joints of one body, or other named points."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task, misfit, probabilities, sigmoid
from modeldrop.worker.tensors import dequantize, described

# A heat map is trained towards a peak of 1, and nothing in the network holds it there.
_OVERSHOOT = 0.5
_ADVICE = 'if they are logits, set activation = "sigmoid"'


class Keypoints(Task):
    """Rows of y, x and score, as MoveNet gives them, or a heat map for each point."""

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()
        shape = outputs[self._spec.name].shape
        self._rows = is_point_list(shape)
        self._planar = bool(self.geometry and self.geometry.planar)
        if not self._rows and (len(shape) != 4 or 0 in shape):
            raise misfit(
                f"output {described(self._spec)} is neither rows of y, x and score nor heat maps"
            )
        points = shape[-2] if self._rows else shape[1 if self._planar else 3]
        self.check_labels(points)
        self.top_k = self.recipe.top_k or points

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        values = dequantize(outputs[self._spec.name], self._spec).astype(np.float32)
        if self._rows:
            y, x, scores = values.reshape(-1, 3).T
        else:
            maps = values[0] if self._planar else values[0].transpose(2, 0, 1)
            points, height, width = maps.shape
            rows, columns = np.divmod(maps.reshape(points, -1).argmax(axis=1), width)
            y, x, scores = (rows + 0.5) / height, (columns + 0.5) / width, maps.max(axis=(1, 2))
        if self.recipe.activation == "sigmoid":
            scores = sigmoid(scores)
        checked = probabilities(scores, self._spec, _ADVICE, _OVERSHOOT)
        predictions = []
        for index in self.best(scores):
            across, down = placement.point(float(x[index]), float(y[index]))
            point = {"point": {"x": across, "y": down}}
            predictions.append(self.prediction(index, float(checked[index])) | point)
        return {"predictions": predictions}


def is_point_list(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] == 3 and math.prod(shape[:-2]) == 1
