"""Records what a model answers to a sample, and checks another copy of it against that.

An output is compared by its distance from the reference, relative to their size. What is allowed
is measured when the sample is recorded: the model runs again on other kernels, and on inputs that
are nudged just enough to change its rounding, as another CPU would.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable
from modeldrop.runtimes.base import Array, Model, TensorSpec
from modeldrop.worker import ipc, tensors
from modeldrop.worker.checks import synthetic
from modeldrop.worker.checks.compare import (
    SURE,
    class_of,
    distance,
    is_among,
    is_probability_vector,
)
from modeldrop.worker.decode.request import DecodedRequest
from modeldrop.worker.runner import Runner
from modeldrop.worker.tasks.base import Prediction
from modeldrop.worker.tasks.classification import Classification

if TYPE_CHECKING:
    from modeldrop.worker.handler import RequestHandler

_FORMAT = 1
_SKETCH_SIZE = 256
_NUDGES = 4
_MAX_FINDS = 20
# The distance allowed is a floor plus a multiple of the widest that a healthy run showed.
_FLOAT_FLOOR, _FILE_FLOOR, _QUANTIZED_FLOOR = 0.002, 0.02, 0.1
_MARGIN = 2.0
# An output that is nearly all zeros may move by a few steps of its quantisation.
_LEAST_STEPS = 40
# Unrelated outputs are about 1 apart or more, so a wider tolerance would tell nothing.
_WIDEST = 0.8
# Rounding may swap two classes that were nearly tied when the sample was recorded.
_NEAR_TIE = 0.6
_CATEGORIES = ("BOOL", "BYTES", "INT32", "INT64", "UINT32", "UINT64")


def record(handler: "RequestHandler", request: ipc.Record) -> tuple[ipc.Recorded, bytes]:
    job = handler.sample(request["sample"])
    outputs = _run(handler, job)
    if label := request.get("options", {}).get("label"):
        _check_label(handler, job, outputs, label, 1.0)
    signature, other = job.options.signature, _other_kernels(handler)
    rounds = bool(other) or any(spec.scale for spec in signature.inputs + signature.outputs)
    floor = _QUANTIZED_FLOOR if rounds else _FILE_FLOOR if job.from_file else _FLOAT_FLOOR
    specs = {spec.name: spec for spec in signature.outputs}
    expected = {name: _expectation(outputs[name], spec, rounds) for name, spec in specs.items()}
    sketches = {name: _sketch(outputs[name], spec, expected[name]) for name, spec in specs.items()}
    finds = _sure_finds(handler, job, outputs) if job.from_file else []

    spreads = dict.fromkeys(specs, 0.0)
    for again in _healthy_runs(handler, job, other):
        for name, spec in specs.items():
            apart = _distance(sketches[name], again[name], spec, expected[name])
            spreads[name] = max(spreads[name], apart)
        if finds:
            found = _predictions(handler, job, again)
            finds = [find for find in finds if is_among(find, found)]
    for name, spec in specs.items():
        allowed = max(floor, _FILE_FLOOR * (spec.datatype == "FP16")) + _MARGIN * spreads[name]
        if allowed <= _WIDEST:
            expected[name]["distance"] = round(allowed, 4)
        else:
            del sketches[name]

    recorded = ipc.Recorded(
        tolerance={"format": _FORMAT, "inputs": _inputs(job), "outputs": expected},
        unstable=[name for name in specs if name not in sketches],
        faint=all(np.square(s).sum() <= _least(specs[name]) ** 2 for name, s in sketches.items()),
    )
    if not sketches and not finds:
        return recorded, b""
    reference = {"format": _FORMAT, "outputs": sketches, "finds": finds}
    return recorded, orjson.dumps(reference, option=orjson.OPT_SERIALIZE_NUMPY)


def _expectation(array: Array, spec: TensorSpec, rounds: bool) -> dict[str, Any]:
    expected: dict[str, Any] = {"datatype": spec.datatype, "shape": list(array.shape)}
    if rounds and array.ndim == len(spec.shape):
        # How many things a model finds can depend on its rounding.
        expected["shape"] = [
            -1 if free < 0 else size for size, free in zip(array.shape, spec.shape, strict=True)
        ]
    if not rounds and spec.datatype == "FP32" and is_probability_vector(array):
        # A softmax that is sure of one class hides damage, and its logarithm does not.
        expected["logarithm"] = True
    return expected


def check(handler: "RequestHandler", request: ipc.Check) -> tuple[None, bytes]:
    if request["tolerance"].get("format", _FORMAT) != _FORMAT:
        raise Rejected(Code.UNSUPPORTED, "the sample is of a newer format: upgrade modeldrop")
    try:
        job = handler.sample(request["sample"])
        outputs = _run(handler, job)
    except Rejected as error:
        raise _failed(error.message) from None
    if request["label"] is not None:
        _check_label(handler, job, outputs, request["label"], _NEAR_TIE)
    if (inputs := request["tolerance"].get("inputs")) not in (None, _inputs(job)):
        raise _failed(f"the model takes {_inputs(job)}, and the reference took {inputs}")
    reference = orjson.loads(handler.read(request["reference"])) if request["reference"] else {}
    for find in reference.get("finds", ()):
        if not is_among(find, _predictions(handler, job, outputs)):
            raise _failed(printable(f"{class_of(find)} is not found where the reference has it"))
    sketches = reference.get("outputs", {})
    specs = {spec.name: spec for spec in job.options.signature.outputs}
    for name, expected in request["tolerance"].get("outputs", {}).items():
        if name not in specs:
            raise _failed(f"the model has no output {name}: it has {', '.join(specs)}")
        spec, array = specs[name], outputs[name]
        if spec.datatype != expected["datatype"] or not tensors.matches(
            array.shape, expected["shape"]
        ):
            raise _failed(
                f"output {name} is {spec.datatype} {list(array.shape)}, and the reference is "
                f"{expected['datatype']} {expected['shape']}"
            )
        if name in sketches and "distance" in expected:
            apart = _distance(np.array(sketches[name]), array, spec, expected)
            if apart > expected["distance"]:
                raise _failed(
                    f"output {name} is {apart:.1%} away from the reference, and "
                    f"{expected['distance']:.1%} is allowed"
                )
    return None, b""


def _failed(message: str) -> Rejected:
    return Rejected(Code.SAMPLE_FAILED, message)


def _run(handler: "RequestHandler", job: DecodedRequest) -> Mapping[str, Array]:
    outputs = handler.runner.run(job.inputs, job.options)
    for name, array in outputs.items():
        # Minus infinity is the logarithm of a chance of 0, and masks use it on purpose.
        if array.dtype.kind == "f" and not (array < np.inf).all():
            raise _failed(f"output {name} holds NaN or infinity")
    return outputs


def _check_label(
    handler: "RequestHandler",
    job: DecodedRequest,
    outputs: Mapping[str, Array],
    label: str,
    share_of_best: float,
) -> None:
    if handler.task is None:
        raise _failed(f"the release has no labels to find {printable(label)} among: give --labels")
    predictions = found = _predictions(handler, job, outputs)
    if predictions and isinstance(handler.task, Classification):
        best = predictions[0]["score"]
        found = [each for each in predictions if each["score"] >= min(best, best * share_of_best)]
    for each in found:
        # ImageNet's labels list synonyms, and any one of them will do.
        name = str(class_of(each))
        if label.casefold() in (
            part.strip() for part in [name.casefold(), *name.casefold().split(",")]
        ):
            return
    got = ", ".join(f"{class_of(p)} ({p['score']:.2f})" for p in predictions[:3])
    raise _failed(printable(f"the answer should be {label}, and is {got or 'nothing'}"))


def _inputs(job: DecodedRequest) -> dict[str, str]:
    """A seed fits any model, so that a variant with other inputs would otherwise pass."""
    return {
        spec.name: f"{spec.datatype} {list(job.inputs[spec.name].shape)}"
        for spec in job.options.signature.inputs
    }


def _predictions(
    handler: "RequestHandler", job: DecodedRequest, outputs: Mapping[str, Array]
) -> list[Prediction]:
    answer = handler.interpret(job, outputs)
    return list(answer["predictions"]) if answer else []


def _sure_finds(
    handler: "RequestHandler", job: DecodedRequest, outputs: Mapping[str, Array]
) -> list[Prediction]:
    """A detector's doubtful boxes change order with its rounding, which spoils the comparison of
    its outputs. The boxes that it is sure of stay."""
    least = max(SURE, handler.task.threshold + 0.15) if handler.task else SURE
    predictions = _predictions(handler, job, outputs)[:_MAX_FINDS]
    return [each for each in predictions if "box" in each and each["score"] >= least]


def _least(spec: TensorSpec) -> float:
    return _LEAST_STEPS * (spec.scale or 0)


def _distance(sketch: Array, array: Array, spec: TensorSpec, expected: Mapping[str, Any]) -> float:
    return distance(sketch, _sketch(array, spec, expected), _least(spec))


def _sketch(array: Array, spec: TensorSpec, expected: Mapping[str, Any]) -> Array:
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


def _other_kernels(handler: "RequestHandler") -> Model | None:
    if handler.source.runtime != "litert":
        return None
    from modeldrop.runtimes.litert import load_on_other_kernels

    try:
        return load_on_other_kernels(handler.source)
    except Rejected:
        return None


def _healthy_runs(
    handler: "RequestHandler", job: DecodedRequest, other: Model | None
) -> Iterator[Mapping[str, Array]]:
    if other:
        with contextlib.suppress(Rejected):
            yield Runner(lambda: other, handler.limits).run(job.inputs, job.options)
    for attempt in range(_NUDGES):
        nudged = {
            spec.name: _nudge(job.inputs[spec.name], spec, attempt)
            for spec in job.options.signature.inputs
        }
        with contextlib.suppress(Rejected):
            yield handler.runner.run(nudged, job.options)


def _nudge(array: Array, spec: TensorSpec, seed: int) -> Array:
    noise = synthetic.noise(1000 + seed, array.size).reshape(array.shape)
    if array.dtype.kind == "f":
        return np.asarray(array * (1 + (noise - 127.5) * 1e-6), array.dtype)
    if spec.scale or (spec.datatype in ("UINT8", "INT8") and array.ndim > 2):
        return np.asarray(array ^ (noise < 32), array.dtype)
    return array
