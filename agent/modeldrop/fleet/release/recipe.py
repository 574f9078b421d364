"""Puts a release's recipe and labels together. Flags outrank a recipe file, which outranks what
the model file says about itself."""

import json
import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modeldrop.fleet.release.labels import Labels, checked_labels, parse_labels, shift_labels
from modeldrop.fleet.release.tflite_metadata import MAX_LABEL_BYTES, Embedded, read_embedded
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import read_recipe, with_requirements
from modeldrop.protocol.text import printable

_MAX_RECIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Prepared:
    recipe: dict[str, Any]
    labels: Labels | None
    notes: list[str]
    """What the operator should know about choices that were made for them."""
    code: bytes | None = None


def prepare(
    model: Path,
    *,
    recipe: Path | None = None,
    labels: Path | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    label_offset: int | None = None,
) -> Prepared:
    """Checks each file on its own. Whether they fit the model shows when a worker loads it."""
    document = _read_toml(recipe) if recipe else {}
    try:
        embedded = read_embedded(model)
    except OSError as error:
        raise Rejected(Code.BAD_MODEL, f"cannot read {model}: {error.strerror}") from None
    notes = ["the metadata in the model file is damaged, and was ignored"] * embedded.damaged

    listed, offset = document.pop("labels", None), document.pop("label_offset", 0)
    if type(offset) is not int:
        raise _bad(f"in the recipe, label_offset must be a whole number, not {offset!r:.40}")
    task = read_recipe(document | {"picture": {}} if mean or std else document, strict=True).task
    if task:
        document["task"] = task
    if labels is None and recipe and isinstance(listed, str):
        labels = recipe.parent / listed
    names: Labels | None
    if labels:
        names = parse_labels(_text(_read(labels, MAX_LABEL_BYTES), labels.name), labels.name)
    elif isinstance(listed, list):
        names = checked_labels(listed)
    elif listed is not None:
        raise _bad("in the recipe, labels must be a file's name or a list of names")
    else:
        names = _embedded_labels(embedded, document, notes)
    if offset := offset if label_offset is None else label_offset:
        if names is None:
            raise _bad("--label-offset needs labels: give --labels")
        names, document["label_offset"] = shift_labels(names, offset), offset

    _add_scaling(document, mean, std, embedded, notes)
    if names or "task" in document:
        if embedded.classes:
            document.setdefault("classes", embedded.classes)
        if embedded.activation and document.get("task", "classification") == "classification":
            document.setdefault("activation", embedded.activation)
    picture = read_recipe(document, strict=True).picture
    if picture and picture.mean and picture.std and 0 < max(picture.mean) < 1 > max(picture.std):
        raise _bad(
            "mean and std are for pixels of 0 to 255, and these look like 0 to 1: multiply by 255"
        )
    code = _user_code(document, recipe)
    document = with_requirements({"format": 1} | document) if document else {}
    return Prepared(document, names, notes, code)


def _user_code(document: dict[str, Any], recipe: Path | None) -> bytes | None:
    """The file beside the recipe. Only its name stays in the recipe, for error messages."""
    if recipe is None or "code" not in document:
        return None
    path = recipe.parent / document["code"]["file"]
    document["code"] = {"file": path.name}
    return _read(path, _MAX_RECIPE_BYTES)


def _add_scaling(
    document: dict[str, Any],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    embedded: Embedded,
    notes: list[str],
) -> None:
    picture = document.get("picture", {})
    if not isinstance(picture, dict):
        raise _bad("in the recipe, picture must be a table")
    scaling = {key: list(values) for key, values in (("mean", mean), ("std", std)) if values}
    if embedded.mean and embedded.std and not scaling and not picture.keys() & {"mean", "std"}:
        scaling = {"mean": list(embedded.mean), "std": list(embedded.std)}
        shown = (", ".join(f"{value:g}" for value in values) for values in scaling.values())
        notes.append("pixels are scaled by the model file's mean {} and std {}".format(*shown))
    if scaling:
        document["picture"] = picture | scaling


def _embedded_labels(
    embedded: Embedded, document: dict[str, Any], notes: list[str]
) -> Labels | None:
    """A model that was pushed with no options is not refused for labels that nobody asked for."""
    if embedded.label_file is None or document.get("task") in ("embedding", "reconstruction"):
        return None
    name, data = embedded.label_file
    try:
        labels = parse_labels(_text(data, name), name)
    except Rejected as error:
        notes.append(f"the labels in the model file were ignored: {error}")
        return None
    classes = embedded.classes
    if len(embedded.output_shapes) == 1:
        classes = math.prod(embedded.output_shapes[0])
    if classes != len(labels) and "task" not in document:
        notes.append(
            f"the model file has {len(labels)} labels: to use them, name a task in --recipe"
        )
        return None
    notes.append(printable(f"using the {len(labels)} labels in the model file ({name})"))
    return labels


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(_text(_read(path, _MAX_RECIPE_BYTES), path.name))
        # A release is JSON, which has no dates.
        json.dumps(document)
    except (ValueError, TypeError, RecursionError) as error:
        raise _bad(f"{path.name} is not a valid recipe in TOML: {error}") from None
    return document


def _read(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        raise _bad(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit_bytes:
        raise _bad(f"{path.name} is larger than {limit_bytes >> 20} MiB")
    return data


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _bad(f"line {line} of {name} is not UTF-8: save the file as UTF-8") from None


def _bad(message: str) -> Rejected:
    return Rejected(Code.BAD_RECIPE, printable(message))
