"""Inputs made from a seed, the same on every CPU and under every version of numpy.

Releases carry seeds in place of inputs, so a change here needs a new `ipc.SEED_PREFIX`.
"""

import math

import numpy as np

from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker.decode.image import Geometry
from modeldrop.worker.tensors import Shape, smallest


def scramble(numbers: Array) -> Array:
    """A byte for each number, by a hash. numpy.random promises no stable stream, and is large."""
    state = numbers.astype(np.uint32)
    for multiplier in (0x7FEB352D, 0x846CA68B, 0x7FEB352D):
        state ^= state >> np.uint32(16)
        state *= np.uint32(multiplier)
    return (state >> np.uint32(24)).astype(np.uint8)


def noise(seed: int, count: int) -> Array:
    return scramble(np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 & 0xFFFFFFFF))


def seeded_inputs(signature: Signature, geometry: Geometry | None, seed: int) -> dict[str, Array]:
    inputs = {}
    for position, spec in enumerate(signature.inputs):
        shape = smallest(spec.shape)
        if geometry and -1 in spec.shape[1:]:
            width, height, channels, planar = geometry
            shape = (channels, height, width) if planar else (height, width, channels)
            if len(spec.shape) == 4:
                shape = (1, *shape)
            elif spec.shape[0] in (1, -1) and spec.shape[2] != channels:
                shape = (1, height, width)
        levels = _patches(seed * 64 + position, shape, (None, 4, 12)[seed % 3])
        inputs[spec.name] = _values(spec, levels).reshape(shape)
    return inputs


def _patches(seed: int, shape: Shape, most: int | None) -> Array:
    """Up to `most` patches along each axis: to a network, all white noise looks alike.

    They get some grain, since a network is unnaturally sensitive on perfectly flat areas.
    """
    coarse = [min(size, most or size) for size in shape]
    levels = noise(seed, math.prod(coarse)).reshape(coarse)
    for axis, size in enumerate(shape):
        if coarse[axis] != size:
            levels = levels.take(np.arange(size) * coarse[axis] // size, axis)
    return np.asarray(levels.ravel() ^ (noise(~seed, levels.size) >> np.uint8(2)))


def _values(spec: TensorSpec, levels: Array) -> Array:
    dtype = DTYPES[spec.datatype]
    if spec.datatype == "BYTES":
        return np.array([b"%d" % level for level in levels.tolist()], object)
    if dtype.kind == "f":
        return (levels / np.float32(256)).astype(dtype)
    if spec.datatype == "UINT8":
        return levels
    if spec.datatype == "INT8" or (spec.scale and dtype.kind == "i"):
        return np.asarray(levels.view(np.int8).astype(dtype) << dtype.type(8 * dtype.itemsize - 8))
    # Other whole numbers are indexes, counts and flags, and only 0 is likely to be in range.
    return np.zeros(len(levels), dtype)
