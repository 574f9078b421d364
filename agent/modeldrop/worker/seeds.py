"""Inputs made from a seed, the same on every CPU and under every version of numpy."""

import math

import numpy as np

from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker.pictures import PictureInput
from modeldrop.worker.tensors import smallest


def _noise(seed: int, count: int) -> Array:
    """Bytes from a counter-based hash. numpy.random promises no stable stream, and costs memory."""
    state = np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 & 0xFFFFFFFF)
    for multiplier in (0x7FEB352D, 0x846CA68B, 0x7FEB352D):
        state ^= state >> np.uint32(16)
        state *= np.uint32(multiplier)
    return (state >> np.uint32(24)).astype(np.uint8)


def seeded_inputs(signature: Signature, picture: PictureInput, seed: int) -> dict[str, Array]:
    inputs = {}
    for position, spec in enumerate(signature.inputs):
        shape = smallest(spec.shape)
        if picture.geometry and -1 in spec.shape[1:]:
            width, height, channels, planar = picture.geometry
            shape = (channels, height, width) if planar else (height, width, channels)
            shape = (1, *shape)[-len(spec.shape) :]
        inputs[spec.name] = _values(spec, _noise(seed * 64 + position, math.prod(shape))).reshape(
            shape
        )
    return inputs


def _values(spec: TensorSpec, noise: Array) -> Array:
    dtype = DTYPES[spec.datatype]
    if spec.datatype == "BYTES":
        return np.array([b"%d" % value for value in noise.tolist()], object)
    if dtype.kind == "f":
        return (noise / np.float32(256)).astype(dtype)
    if spec.datatype == "UINT8":
        return noise
    if spec.datatype == "INT8" or (spec.scale and dtype.kind == "i"):
        return np.asarray(noise.view(np.int8).astype(dtype) << dtype.type(8 * dtype.itemsize - 8))
    # Other whole numbers are indexes, counts and flags, and only 0 is likely to be in range.
    return np.zeros(len(noise), dtype)
