"""A PNG mask of class indexes, and each class's share of the picture."""

import binascii
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task, misfit, sigmoid
from modeldrop.worker.tensors import dequantize, described


class Segmentation(Task):
    default_top_k = 100

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()
        array = outputs[self._spec.name]
        if array.ndim not in (3, 4) or array.shape[0] != 1 or not array.size:
            raise misfit(f"output {described(self._spec)} is not a map of classes or of scores")
        self._planar = bool(self.geometry and self.geometry.planar)
        planes = len(self._planes(array))
        self._indexes = planes == 1 and array.dtype.kind != "f" and not self._spec.scale
        self.check_labels(self.recipe.classes if self._indexes else max(planes, 2))

    def _planes(self, array: Array) -> Array:
        if array.ndim == 3:
            return array
        return np.asarray(array[0] if self._planar else array[0].transpose(2, 0, 1))

    def _classes(self, array: Array) -> Array:
        planes = self._planes(array)
        if self._indexes:
            return np.asarray(planes[0])
        if len(planes) > 1:
            return np.asarray(planes.argmax(axis=0))
        scores = dequantize(planes[0], self._spec)
        if self.recipe.activation == "sigmoid" or scores.min() < 0 or scores.max() > 1.001:
            scores = sigmoid(scores)
        return np.asarray(scores > 0.5)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        from PIL import Image

        classes = self._classes(outputs[self._spec.name])
        # The highest value marks what a crop hid from the model.
        dtype = np.uint8 if classes.max() < 255 else np.uint16
        unseen = np.iinfo(dtype).max
        mask = np.pad(classes.astype(dtype), 1, constant_values=unseen)[
            np.ix_(
                _sources(placement.top, placement.height, classes.shape[0]),
                _sources(placement.left, placement.width, classes.shape[1]),
            )
        ]
        shares = np.bincount(mask.ravel())[:unseen] / mask.size
        png = io.BytesIO()
        Image.fromarray(mask).save(png, "PNG", compress_level=3)
        return {
            "predictions": [
                self.prediction(i, float(shares[i])) for i in self.best(shares) if shares[i]
            ],
            "mask": binascii.b2a_base64(png.getbuffer(), newline=False).decode(),
        }


def _sources(start: float, extent: float, size: int) -> Array:
    """For each row of the mask, the row of the padded output that shows that part of the scene."""
    rows = np.floor(start * size + (np.arange(size) + 0.5) * extent)
    return np.asarray(rows.clip(-1, size) + 1, np.intp)
