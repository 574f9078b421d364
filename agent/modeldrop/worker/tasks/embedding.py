"""One vector for each item."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task
from modeldrop.worker.tensors import dequantize


class Embedding(Task):
    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        vector = dequantize(outputs[self._spec.name], self._spec).astype(np.float32).ravel()
        if self.recipe.normalize:
            vector /= np.linalg.norm(vector) or 1
        return {"predictions": [], "embedding": vector}
