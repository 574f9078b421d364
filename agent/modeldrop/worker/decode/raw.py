"""Reads bare numbers: a sensor's frame by the recipe's layout, or the input's own bytes."""

import math

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Raw
from modeldrop.runtimes.base import DTYPES, Array, Signature
from modeldrop.worker.tensors import bad_input, described, fit, smallest


class RawInput:
    def __init__(self, signature: Signature, recipe: Raw | None) -> None:
        if len(signature.inputs) != 1:
            raise Rejected(Code.BAD_RECIPE, "a raw frame fills one input, and the model has more")
        spec = self._spec = signature.inputs[0]
        self._recipe = recipe
        self._datatype = (recipe and recipe.datatype) or spec.datatype
        self._dtype = DTYPES[self._datatype]
        self._skip_bytes = recipe.skip_bytes if recipe else 0
        self._shape = (recipe and recipe.shape) or spec.shape
        if self._shape.count(-1) > 1:
            self._shape = (abs(self._shape[0]), *self._shape[1:])
        self._frame_bytes = math.prod(smallest(self._shape)) * self._dtype.itemsize
        if recipe:
            self._dtype = self._dtype.newbyteorder(">" if recipe.byte_order == "big" else "<")
            try:
                fit(self._real(np.broadcast_to(self._dtype.type(), smallest(self._shape))), spec)
            except (Rejected, ValueError, MemoryError) as error:
                raise Rejected(Code.BAD_RECIPE, f"the raw frame does not fit: {error}") from None

    def read(self, payload: bytes) -> Array:
        if self._datatype == "BYTES":
            return np.array([payload], object)
        if self._shape.count(-1) > 1:
            raise bad_input(f"bare numbers do not tell the shape of input {described(self._spec)}")
        frames, rest = divmod(len(payload) - self._skip_bytes, self._frame_bytes)
        if rest or frames < 1 or (frames > 1 and -1 not in self._shape):
            skipped = f" after {self._skip_bytes} skipped bytes" if self._skip_bytes else ""
            raise bad_input(
                f"the job has {len(payload)} bytes, and a frame of {self._datatype} "
                f"{list(self._shape)}{skipped} has {self._skip_bytes + self._frame_bytes}"
            )
        return self._real(
            np.frombuffer(payload, self._dtype, offset=self._skip_bytes).reshape(self._shape)
        )

    def _real(self, numbers: Array) -> Array:
        recipe = self._recipe
        if recipe is None:
            return numbers
        if recipe.scale is None and recipe.offset is None:
            takes_reals = DTYPES[self._spec.datatype].kind == "f" or self._spec.scale
            if self._datatype == self._spec.datatype or not takes_reals:
                return numbers
        scale = 1.0 if recipe.scale is None else recipe.scale
        return np.asarray(numbers.astype(np.float64) * scale + (recipe.offset or 0.0))
