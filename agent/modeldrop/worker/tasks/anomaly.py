"""How far an autoencoder's output is from its input."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task, misfit
from modeldrop.worker.tensors import bad_input, dequantize, described, smallest


class Reconstruction(Task):
    """An autoencoder rebuilds what it was trained on, so a large error marks an anomaly."""

    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec, takes = self.output(), self.signature.inputs
        if len(takes) != 1 or math.prod(smallest(takes[0].shape)) != math.prod(
            smallest(self._spec.shape)
        ):
            raise misfit(
                f"output {described(self._spec)} is no reconstruction of "
                f"{', '.join(map(described, takes))}"
            )
        self.check_labels(2)
        self.labels = self.labels or ("normal", "anomaly")

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        (spec,) = self.signature.inputs
        sent = dequantize(inputs[spec.name], spec).astype(np.float64).ravel()
        rebuilt = dequantize(outputs[self._spec.name], self._spec).ravel()
        if sent.size != rebuilt.size:
            raise bad_input(f"the model rebuilt {rebuilt.size} of the job's {sent.size} values")
        error = float(np.square(sent - rebuilt).mean())
        if self.threshold == -math.inf:
            return {"predictions": [{"label": None, "index": 0, "score": error}]}
        anomalous = not error <= self.threshold
        if self.wanted is not None and int(anomalous) not in self.wanted:
            return {"predictions": []}
        return {"predictions": [self.prediction(int(anomalous), error) | {"score": error}]}
