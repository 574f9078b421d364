"""One vector for each item."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array, Signature
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.base import Task, misfit
from modeldrop.worker.tensors import bad_input, dequantize, described


class Embedding(Task):
    def fit(self, outputs: Mapping[str, Array]) -> None:
        self._spec = self.output()
        self._pooling = None if self.recipe.pooling == "none" else self.recipe.pooling
        if self._pooling and outputs[self._spec.name].ndim != 3:
            raise misfit(
                f"pooling needs a vector for each token, [1, tokens, size], and the output is "
                f"{described(self._spec)}"
            )
        self._mask = attention_mask(self.signature)

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], placement: Placement
    ) -> dict[str, Any]:
        vector = dequantize(outputs[self._spec.name], self._spec).astype(np.float32)
        vector = self._pool(vector[0], inputs) if self._pooling else vector.ravel()
        if self.recipe.normalize:
            vector /= np.linalg.norm(vector) or 1
        return {"predictions": [], "embedding": vector}

    def _pool(self, tokens: Array, inputs: Mapping[str, Array]) -> Array:
        if self._mask in inputs and inputs[self._mask].size == len(tokens):
            tokens = tokens[inputs[self._mask].ravel() != 0]  # The rest is padding.
        if not len(tokens):
            raise bad_input("the job has no token to pool, padding aside")
        if self._pooling in ("cls", "last"):
            return np.asarray(tokens[0 if self._pooling == "cls" else -1])
        return np.asarray(tokens.max(axis=0) if self._pooling == "max" else tokens.mean(axis=0))


def attention_mask(signature: Signature) -> str:
    """The name of the input that tells tokens from padding, or "" if there is none."""
    masks = (s for s in signature.inputs if "mask" in s.name.lower() and len(s.shape) == 2)
    return next((spec.name for spec in masks), "")
