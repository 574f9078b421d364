"""Puts a release's recipe and labels together. Flags outrank a recipe file, which outranks what
the export says about itself."""

import contextlib
import json
import math
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modeldrop.fleet.release.draft import FLAGS, GRAPH, RECIPE, Draft, flattened
from modeldrop.fleet.release.exporters.base import Facts
from modeldrop.fleet.release.labels import (
    MAX_LABEL_BYTES,
    checked_labels,
    parse_label_file,
    shift_labels,
)
from modeldrop.fleet.release.tflite_metadata import Embedded, read_embedded
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import read_recipe, with_requirements
from modeldrop.protocol.text import printable

_MAX_RECIPE_BYTES = 1 << 20
_TFLITE = "the TFLite metadata"


def prepare(
    model: Path,
    *,
    recipe: Path | None = None,
    labels: Path | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    label_offset: int | None = None,
    facts: Facts | None = None,
    output_names: Sequence[str] = (),
) -> Draft:
    """Checks each file on its own. Whether they fit the model shows when it is run."""
    document = _read_toml(recipe) if recipe else {}
    try:
        embedded = read_embedded(model)
    except OSError as error:
        raise Rejected(Code.BAD_MODEL, f"cannot read {model}: {error.strerror}") from None
    listed, offset = document.pop("labels", None), document.pop("label_offset", 0)
    if type(offset) is not int:
        raise _bad(f"in the recipe, label_offset must be a whole number, not {offset!r:.40}")
    draft = _users_choices(document, mean, std)
    draft.code = _user_code(document, recipe)
    draft.notes += ["the metadata in the model file is damaged, and was ignored"] * embedded.damaged

    if labels is None and recipe and isinstance(listed, str):
        labels = recipe.parent / listed
    if labels:
        _take_label_file(draft, labels, output_names)
    elif isinstance(listed, list):
        draft.labels, draft.origins["labels"] = checked_labels(listed), RECIPE
    elif listed is not None:
        raise _bad("in the recipe, labels must be a file's name or a list of names")
    if facts:
        _take_facts(draft, facts)
    _take_embedded(draft, embedded)
    if offset := offset if label_offset is None else label_offset:
        if draft.labels is None:
            raise _bad("--label-offset needs labels: give --labels")
        draft.labels, draft.recipe["label_offset"] = shift_labels(draft.labels, offset), offset
    return finish(draft)


def finish(draft: Draft) -> Draft:
    """Checks the recipe as a whole, and lists what a device needs to read it."""
    picture = read_recipe(draft.recipe, strict=True).picture
    if picture and picture.mean and picture.std:
        are_fractions = 0 < max(picture.mean) < 1 > max(picture.std)
        if are_fractions and picture.scale is None:
            raise _bad(
                "mean and std are for pixels of 0 to 255, and these look like 0 to 1: multiply by "
                '255, or set picture.scale = "1/255" in the recipe'
            )
        if picture.scale and min(picture.std) > 10 * 255 * picture.scale:
            raise _bad(
                "mean and std apply after picture.scale, and these look like values for pixels of "
                "0 to 255: drop the scale"
            )
    if draft.recipe:
        draft.recipe = with_requirements({"format": 1} | draft.recipe)
    return draft


def _users_choices(
    document: dict[str, Any], mean: Sequence[float] | None, std: Sequence[float] | None
) -> Draft:
    picture = document.get("picture", {})
    if not isinstance(picture, dict):
        raise _bad("in the recipe, picture must be a table")
    # TOML has no arithmetic, and a model card says 1/255.
    if fraction := re.fullmatch(r"1 ?/ ?([1-9][0-9.]{0,8})", str(picture.get("scale"))):
        with contextlib.suppress(ValueError):
            picture["scale"] = 1 / float(fraction[1])
    draft = Draft(document, origins={key: RECIPE for key, _ in flattened(document)})
    for key, values in (("picture.mean", mean), ("picture.std", std)):
        if values:
            draft.set(key, list(values), FLAGS)
    parsed = read_recipe(document, strict=True)
    # From here on, these are compared as they are spelt.
    for key in ("task", "activation"):
        if key in document:
            document[key] = getattr(parsed, key)
    return draft


def _take_label_file(draft: Draft, path: Path, output_names: Sequence[str]) -> None:
    file = parse_label_file(_text(_read(path, MAX_LABEL_BYTES), path.name), path.name)
    draft.labels, draft.labels_numbered = file.names, file.numbered
    draft.origins["labels"] = printable(path.name)
    # TensorFlow's own graph gives a label map's ids. Its TFLite export, as any other model, counts
    # from 0.
    if file.counts_from_one and "detection_classes" not in {n.split(":")[0] for n in output_names}:
        draft.labels = file.names[1:]
        draft.notes.append(printable(f"id 1 in {path.name} names the model's class 0"))


def _take_facts(draft: Draft, facts: Facts) -> None:
    said, task = dict(facts.recipe), facts.recipe.get("task")
    same_task = draft.get("task") in (None, task)
    if not same_task or "code" in draft.recipe:
        said = {key: said[key] for key in ("picture", "constants") if key in said}
    if draft.recipe.keys() & {"raw", "sound", "fields"}:
        said.pop("picture", None)
    if draft.get("output") not in (None, said.get("output")):
        said.pop("pooling", None)
    draft.offer(said, facts.origin)
    if draft.labels is None and facts.labels and same_task:
        draft.labels, draft.origins["labels"] = facts.labels, facts.origin


def _user_code(document: dict[str, Any], recipe: Path | None) -> bytes | None:
    """The file beside the recipe. Only its name stays in the recipe, for error messages."""
    if recipe is None or "code" not in document:
        return None
    path = recipe.parent / document["code"]["file"]
    document["code"] = {"file": path.name}
    return _read(path, _MAX_RECIPE_BYTES)


def _take_embedded(draft: Draft, embedded: Embedded) -> None:
    if embedded.mean and embedded.std:
        draft.offer({"picture": {"mean": list(embedded.mean), "std": list(embedded.std)}}, _TFLITE)
    if draft.labels is None:
        _take_embedded_labels(draft, embedded)
    if draft.labels or "task" in draft.recipe:
        if embedded.classes:
            draft.offer({"classes": embedded.classes}, GRAPH)
        if embedded.activation and draft.get("task") in (None, "classification"):
            draft.offer({"activation": embedded.activation}, GRAPH)


def _take_embedded_labels(draft: Draft, embedded: Embedded) -> None:
    """A model that was pushed with no options is not refused for labels that nobody asked for."""
    if embedded.label_file is None or draft.get("task") in ("embedding", "reconstruction"):
        return
    name, data = embedded.label_file
    try:
        labels = parse_label_file(_text(data, name), name).names
    except Rejected as error:
        draft.notes.append(f"the labels in the model file were ignored: {error}")
        return
    classes = embedded.classes
    if len(embedded.output_shapes) == 1:
        classes = math.prod(embedded.output_shapes[0])
    if classes != len(labels) and "task" not in draft.recipe:
        draft.notes.append(
            f"the model file has {len(labels)} labels: to use them, name a task in --recipe"
        )
        return
    draft.labels, draft.origins["labels"] = labels, printable(f"{name} in the model file")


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
