"""Whether two versions of a model gave the same answer to a job, as its sender would judge."""

import math
from typing import Any

import numpy as np
import orjson

from modeldrop.runtimes.base import DTYPES, Array, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.tasks.heads.base import overlap

_MAX_DISTANCE = 0.1
_MIN_OVERLAP = 0.5
SURE = 0.6
_MAX_POINT_SHIFT = 0.05


def distance(one: Array, other: Array, least: float = 0.0) -> float:
    """From 0 to 2: the length of their difference over that of the longer, or over `least`."""
    size = max(one.size, other.size)
    one, other = (np.pad(v.astype(np.float64).ravel(), (0, size - v.size)) for v in (one, other))
    scale = max(float(np.square(one).sum()), float(np.square(other).sum()), least**2)
    apart = math.sqrt(np.square(one - other).sum() / scale) if scale else 0.0
    return 2.0 if math.isnan(apart) else apart


def results_agree(ours: bytes, our_length: int, theirs: bytes, their_length: int) -> bool:
    """The lengths are those of the JSON where bytes follow it, else 0."""
    one, other = (
        orjson.loads(ours[: our_length or None]),
        orjson.loads(theirs[: their_length or None]),
    )
    if not _details_agree(one.get("details"), other.get("details")):
        return False
    for key in ("embedding", "embeddings"):
        if key in one and key in other:
            return distance(np.array(one[key], float), np.array(other[key], float)) <= _MAX_DISTANCE
    if "predictions" in one and "predictions" in other:
        masks = "mask" in one or "masks" in one
        items = _by_item(one["predictions"]), _by_item(other["predictions"])
        return all(
            _predictions_agree(items[0].get(item, []), items[1].get(item, []), masks)
            for item in items[0].keys() | items[1].keys()
        )
    arrays = _arrays(one, ours[our_length:]), _arrays(other, theirs[their_length:])
    return bool(arrays[0]) and len(arrays[0]) == len(arrays[1]) and all(map(_arrays_agree, *arrays))


def _details_agree(one: Any, other: Any) -> bool:
    """What the user's code adds to a result. Only its real numbers may differ, and not by much."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_details_agree(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        if set(map(type, one + other)) == {float}:
            return distance(np.array(one), np.array(other)) <= _MAX_DISTANCE
        return all(map(_details_agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_MAX_DISTANCE)
    return bool(one == other)


def _by_item(predictions: list[dict[str, Any]]) -> dict[int, list[dict[str, Any]]]:
    items: dict[int, list[dict[str, Any]]] = {}
    for each in predictions:
        items.setdefault(each.get("item", 0), []).append(each | {"score": each["score"] or 0.0})
    return items


def class_of(prediction: dict[str, Any]) -> Any:
    """By name where it has one, since a new version may number its classes differently."""
    return prediction["label"] or prediction["index"]


def _predictions_agree(one: list[dict[str, Any]], other: list[dict[str, Any]], masks: bool) -> bool:
    if masks:
        shares = [{class_of(each): each["score"] for each in side} for side in (one, other)]
        moved = (abs(shares[0].get(c, 0) - shares[1].get(c, 0)) for c in {*shares[0], *shares[1]})
        return bool(sum(moved) / 2 <= _MAX_DISTANCE)
    if any("box" in each or "point" in each for each in one + other):
        return _all_found(one, other) and _all_found(other, one)
    return [class_of(each) for each in one[:1]] == [class_of(each) for each in other[:1]]


def _all_found(wanted: list[dict[str, Any]], among: list[dict[str, Any]]) -> bool:
    """Doubtful detections come and go at the threshold, so only the best and sure ones count."""
    return all(
        is_among(each, among) for each in wanted if each["score"] >= SURE or each is wanted[0]
    )


def is_among(wanted: dict[str, Any], among: list[dict[str, Any]]) -> bool:
    return any(class_of(wanted) == class_of(each) and _same_place(wanted, each) for each in among)


def _same_place(one: dict[str, Any], other: dict[str, Any]) -> bool:
    for key in one.keys() & other.keys() & {"box", "point"}:
        places = np.array([list(one[key].values()), list(other[key].values())], float)
        if key == "box":
            return bool(overlap(places[0], places[1:])[0] >= _MIN_OVERLAP)
        return math.dist(*places) <= _MAX_POINT_SHIFT
    return False


def _arrays(result: dict[str, Any], binary: bytes) -> list[Array]:
    """In the result's order, since a new export often renames its outputs."""
    arrays, at = [], 0
    for entry in result["outputs"]:
        name, datatype, shape = entry["name"], entry["datatype"], tuple(entry["shape"])
        parameters = entry.get("parameters", {})
        if "data" in entry:
            array = np.array(entry["data"], DTYPES[datatype]).reshape(shape)
        else:
            data = binary[at : at + parameters["binary_data_size"]]
            at += len(data)
            array = tensors.from_bytes(data, datatype, shape, name)
        scale, zero_point = parameters.get("scale"), parameters.get("zero_point", 0)
        arrays.append(
            tensors.dequantize(array, TensorSpec(name, datatype, shape, scale, zero_point))
        )
    return arrays


def _arrays_agree(one: Array, other: Array) -> bool:
    if one.shape != other.shape:
        return False
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return not one.size or bool(np.mean(one != other) <= _MAX_DISTANCE)
    if is_probability_vector(one) and is_probability_vector(other):
        return bool((one.argmax(axis=-1) == other.argmax(axis=-1)).all())
    return distance(one, other) <= _MAX_DISTANCE


def is_probability_vector(array: Array) -> bool:
    """Whether it is a classifier's output, even though the release has no labels."""
    if array.ndim != 2 or array.shape[1] < 2 or not array.size:
        return False
    return bool(array.min() >= 0 and np.abs(array.sum(axis=1) - 1).max() < 0.2)
