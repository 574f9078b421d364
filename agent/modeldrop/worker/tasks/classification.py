"""A score for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task, misfit, sigmoid, softmax
from modeldrop.worker.tensors import dequantize, described


def within_0_and_1(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1.001)


class Classification(Task):
    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()
        values = dequantize(outputs[self._spec.name], self._spec)
        if not values.size or values.size != max(values.shape, default=1):
            raise misfit(f"output {described(self._spec)} is not one score for each class")
        # One score with two labels is the probability of the second.
        self._binary = values.size == 1 and len(self.labels or ()) == 2
        self.check_labels(2 if self._binary else values.size)
        self._bounded = within_0_and_1(values)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        scores = self.scores(outputs[self._spec.name].ravel())
        return {"predictions": [self.prediction(i, float(scores[i])) for i in self.best(scores)]}

    def scores(self, stored: Array) -> Array:
        """From one item's values, as the model gives them, to a probability for each class.

        With the activation "none", the recipe asks for the values themselves, whatever their range.
        """
        values = dequantize(stored, self._spec).astype(np.float32, copy=False)
        activation = self.recipe.activation
        if activation is None:
            # Logits can fall between 0 and 1 by chance, but hardly in the trial run as well.
            activation = "none" if self._bounded and within_0_and_1(values) else "softmax"
        if activation != "none":
            values = (
                sigmoid(values) if activation == "sigmoid" or values.size == 1 else softmax(values)
            )
        return np.array([1 - values[0], values[0]]) if self._binary else values
