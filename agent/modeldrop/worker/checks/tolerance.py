"""Measures how far a healthy copy of a model may stray from its outputs, and holds a copy to that.

An output is compared by its distance from the reference, relative to their size. No fixed limit
suits every model: healthy int8 kernels differ by dozens of steps, and float ones by a millionth.
So the model runs again on other kernels, and on inputs that are nudged just enough to change its
rounding, as another CPU would.

Releases store what `calibrate` returns, so `distance_from` and `sketch` must keep their meaning.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes.base import Array, Signature, Tensors, TensorSpec
from modeldrop.worker import synthetic, tensors
from modeldrop.worker.checks.compare import distance, is_probability_vector

Expected = Mapping[str, Any]
"""Of one output: `datatype`, `shape`, `logarithm` and, unless it is unstable, `distance`."""
Change = Callable[[Tensors], Tensors]

_SKETCH_SIZE = 256
_NUDGES = 4
# The distance allowed is a floor plus a multiple of the widest that a healthy run showed.
_FP16_FLOOR = 0.02
_MARGIN = 2.0
# An output that is nearly all zeros may move by a few steps of its quantisation.
_LEAST_STEPS = 40
# Unrelated outputs are about 1 apart or more, so a wider tolerance would tell nothing.
_WIDEST = 0.8
_CATEGORIES = ("BOOL", "BYTES", "INT32", "INT64", "UINT32", "UINT64")


class Floors(NamedTuple):
    """The distance that is allowed even where healthy runs never stray."""

    real: float
    quantized: float


ON_ANY_CPU = Floors(0.002, 0.1)
FOR_A_FILE = Floors(0.02, 0.1)
"""Another machine may also decode a picture or a sound a little differently."""


class Reference(NamedTuple):
    expected: dict[str, dict[str, Any]]
    sketches: dict[str, Array]
    """Of the outputs that are stable enough to compare."""


def calibrate(
    signature: Signature,
    outputs: Tensors,
    healthy_runs: Iterable[Tensors],
    *,
    quantized: bool,
    floors: Floors,
) -> Reference:
    """`quantized` says that the model rounds inside, whatever its inputs and outputs are."""
    quantized |= any(spec.scale for spec in signature.inputs + signature.outputs)
    floor = floors.quantized if quantized else floors.real
    specs = {spec.name: spec for spec in signature.outputs}
    expected = {name: _expectation(outputs[name], spec, quantized) for name, spec in specs.items()}
    sketches = {name: sketch(outputs[name], spec, expected[name]) for name, spec in specs.items()}
    spreads = dict.fromkeys(specs, 0.0)
    for again in healthy_runs:
        for name, spec in specs.items():
            apart = distance_from(sketches[name], again[name], spec, expected[name])
            spreads[name] = max(spreads[name], apart)
    for name, spec in specs.items():
        allowed = max(floor, _FP16_FLOOR * (spec.datatype == "FP16")) + _MARGIN * spreads[name]
        if allowed <= _WIDEST:
            expected[name]["distance"] = round(allowed, 4)
        else:
            del sketches[name]
    return Reference(expected, sketches)


def wrong_form(reference: Reference, signature: Signature, outputs: Tensors) -> str | None:
    """The first output that is missing, or has another type or shape."""
    specs = {spec.name: spec for spec in signature.outputs}
    for name, expected in reference.expected.items():
        if name not in specs:
            return f"the model has no output {name}: it has {', '.join(specs)}"
        datatype, shape = specs[name].datatype, outputs[name].shape
        if datatype != expected["datatype"] or not tensors.matches(shape, expected["shape"]):
            return (
                f"output {name} is {datatype} {list(shape)}, and the reference is "
                f"{expected['datatype']} {expected['shape']}"
            )
    return None


def too_far(
    reference: Reference, signature: Signature, outputs: Tensors
) -> Iterator[tuple[str, str]]:
    """The name of each output that strays further than it may, and by how much."""
    for spec in signature.outputs:
        expected = reference.expected.get(spec.name, {})
        if spec.name in reference.sketches and "distance" in expected:
            stored = np.asarray(reference.sketches[spec.name])
            apart, allowed = (
                distance_from(stored, outputs[spec.name], spec, expected),
                expected["distance"],
            )
            if apart > allowed:
                yield (
                    spec.name,
                    f"{apart:.1%} away from the reference, and {allowed:.1%} is allowed",
                )


def is_faint(reference: Reference, signature: Signature) -> bool:
    """Whether the stable outputs are all near zero, as a damaged model's might be too."""
    least = {spec.name: _least(spec) for spec in signature.outputs}
    return all(np.square(s).sum() <= least[name] ** 2 for name, s in reference.sketches.items())


def healthy_runs(
    signature: Signature,
    run: Callable[[Change], Tensors],
    on_other_kernels: Callable[[], Tensors] | None,
    strength: float = 127.5e-6,
) -> Iterator[Tensors]:
    """`run` runs the model on inputs that it first passes through the given change.

    `strength` is the largest share by which a float input is changed.
    """
    if on_other_kernels:
        with contextlib.suppress(Rejected):
            yield on_other_kernels()
    for attempt in range(_NUDGES):
        with contextlib.suppress(Rejected):
            yield run(partial(_nudged, signature, attempt, strength))


def _nudged(signature: Signature, seed: int, strength: float, inputs: Tensors) -> Tensors:
    nudged = dict(inputs)
    for spec in signature.inputs:
        array = inputs[spec.name]
        noise = synthetic.noise(1000 + seed, array.size).reshape(array.shape)
        if array.dtype.kind == "f":
            factors = 1 + (noise - 127.5) * (strength / 127.5)
            nudged[spec.name] = np.asarray(array * factors, array.dtype)
        elif spec.scale or (spec.datatype in ("UINT8", "INT8") and array.ndim > 2):
            nudged[spec.name] = np.asarray(array ^ (noise < 32), array.dtype)
    return nudged


def _expectation(array: Array, spec: TensorSpec, quantized: bool) -> dict[str, Any]:
    expected: dict[str, Any] = {"datatype": spec.datatype, "shape": list(array.shape)}
    if quantized and array.ndim == len(spec.shape):
        # How many things a model finds can depend on its rounding.
        expected["shape"] = [
            -1 if free < 0 else size for size, free in zip(array.shape, spec.shape, strict=True)
        ]
    if not quantized and spec.datatype == "FP32" and is_probability_vector(array):
        # A softmax that is sure of one class hides damage, and its logarithm does not.
        expected["logarithm"] = True
    return expected


def _least(spec: TensorSpec) -> float:
    return _LEAST_STEPS * (spec.scale or 0)


def distance_from(stored: Array, array: Array, spec: TensorSpec, expected: Expected) -> float:
    return distance(stored, sketch(array, spec, expected), _least(spec))


def sketch(array: Array, spec: TensorSpec, expected: Expected) -> Array:
    """A few sums with random signs, which keep the distance between outputs of any size."""
    values = np.log(array.ravel().clip(0) + 1e-9) if expected.get("logarithm") else array.ravel()
    if spec.datatype == "BYTES":
        values = np.array([zlib.crc32(item) for item in values.tolist()], np.uint32)
    if spec.datatype in _CATEGORIES and not spec.scale:
        # Class 3 is no nearer to class 4 than to class 20.
        places = np.arange(values.size, dtype=np.uint32) * np.uint32(0x9E3779B9)
        values = np.where(
            values == 0, 0, synthetic.scramble(places + values.astype(np.uint32)) - 127.5
        )
    values = np.nan_to_num(tensors.dequantize(values, spec).astype(np.float64), neginf=0)
    if values.size > _SKETCH_SIZE:
        values = np.where(synthetic.noise(0, values.size) & 1, values, -values)
        values = np.pad(values, (0, -values.size % _SKETCH_SIZE))
        values = values.reshape(-1, _SKETCH_SIZE).sum(axis=0)
    return np.asarray(values.clip(-3e38, 3e38), np.float32)
