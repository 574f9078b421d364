"""Turns a model's outputs into the answer that its recipe names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import Array, Signature, TensorSpec
from modeldrop.worker.decode.image import Geometry, Placement
from modeldrop.worker.tensors import bad_input, dequantize, described, smallest

Prediction = dict[str, Any]
Labels = Sequence[str | None] | None
_LIKELY_OFFSET = 3


def misfit(message: str) -> Rejected:
    return Rejected(Code.BAD_RECIPE, message)


class Task(ABC):
    """A subclass checks at load that the model fits, and then reads one item at a time."""

    default_top_k = 5
    default_threshold = -math.inf

    def __init__(
        self, recipe: Recipe, labels: Labels, signature: Signature, geometry: Geometry | None
    ) -> None:
        self.geometry = geometry
        self.recipe, self.labels, self.signature = recipe, labels, signature
        self.top_k = recipe.top_k or self.default_top_k
        self.threshold = self.default_threshold if recipe.threshold is None else recipe.threshold

    @abstractmethod
    def fit(self, outputs: Mapping[str, Array]) -> None:
        """Raises BAD_RECIPE. `outputs` are from a trial run, and tell the dynamic shapes."""

    @abstractmethod
    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        """The fields that one item adds to a result: `predictions`, and perhaps more."""

    def output(self, name: str | None = None) -> TensorSpec:
        name, specs = name or self.recipe.output, self.signature.outputs
        chosen = [spec for spec in specs if name in (None, spec.name)]
        if len(chosen) != 1:
            problem = f"the model has no output {name}" if name else "the model has several outputs"
            raise misfit(
                f"{problem}: set output in the recipe to one of {', '.join(map(described, specs))}"
            )
        if chosen[0].datatype == "BYTES":
            raise misfit(f"output {described(chosen[0])} holds text, which no task reads")
        return chosen[0]

    def check_labels(self, classes: int | None) -> None:
        if self.labels is None or classes is None or len(self.labels) == classes:
            return
        offset = self.recipe.label_offset
        given = len(self.labels) - offset
        fitting = classes - given
        if not fitting:
            cure = f"they fit with --label-offset 0, not {offset}"
        elif abs(fitting) > _LIKELY_OFFSET:
            cure = "check that they are this model's. --label-offset only shifts them"
        else:
            case = f"the first names class {fitting}"
            if fitting < 0:
                case = f"class 0 is label number {1 - fitting}"
            cure = f"if {case}, use --label-offset {fitting}; otherwise mend the label file"
        raise misfit(f"there are {given} labels and the model has {classes} classes: {cure}")

    def prediction(self, index: int, score: float) -> Prediction:
        label = self.labels[index] if self.labels and 0 <= index < len(self.labels) else None
        return {"label": label, "index": index, "score": round(score, 6)}


def sigmoid(values: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-values)))


class Classification(Task):
    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()
        values = dequantize(outputs[self._spec.name], self._spec)
        if not values.size or values.size != max(values.shape, default=1):
            raise misfit(f"output {described(self._spec)} is not one score for each class")
        # One score with two labels is the chance of the second.
        self._binary = values.size == 1 and len(self.labels or ()) == 2
        self.check_labels(2 if self._binary else values.size)
        self._bounded = bool(values.min() >= 0 and values.max() <= 1.001)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        spec, values = self._spec, outputs[self._spec.name].ravel()
        if spec.scale and self.recipe.activation == "none" and not self._binary:
            # Quantised chances rank as they are, and small integers sort in one pass.
            best = (~values).argsort(kind="stable")[: self.top_k]
            chances = [(step - spec.zero_point) * spec.scale for step in values[best].tolist()]
        else:
            scores = self._scores(dequantize(values, spec).astype(np.float32, copy=False))
            if self._binary:
                scores = np.array([1 - scores[0], scores[0]])
            best = (-scores).argsort(kind="stable")[: self.top_k]
            chances = scores[best].tolist()
        ranked = zip(best.tolist(), chances, strict=True)
        return {"predictions": [self.prediction(i, s) for i, s in ranked if s >= self.threshold]}

    def _scores(self, values: Array) -> Array:
        activation = self.recipe.activation
        if activation is None:
            # Logits can fall between 0 and 1 by chance, but hardly in the trial run as well.
            bounded = self._bounded and values.min() >= 0 and values.max() <= 1.001
            activation = "none" if bounded else "softmax"
        if activation == "none":
            return values
        if activation == "sigmoid" or values.size == 1:
            return sigmoid(values)
        powers = np.exp(values - values.max())
        return np.asarray(powers / powers.sum())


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
        if self.recipe.threshold is None:
            return {"predictions": [{"label": None, "index": 0, "score": error}]}
        anomalous = not error <= self.recipe.threshold
        return {"predictions": [self.prediction(int(anomalous), error) | {"score": error}]}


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
        predictions = []
        for index in (-scores).argsort(kind="stable")[: self.top_k].tolist():
            if scores[index] >= self.threshold:
                across, down = placement.point(float(x[index]), float(y[index]))
                point = {"point": {"x": across, "y": down}}
                predictions.append(self.prediction(index, float(scores[index])) | point)
        return {"predictions": predictions}


def is_point_list(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] == 3 and math.prod(shape[:-2]) == 1
