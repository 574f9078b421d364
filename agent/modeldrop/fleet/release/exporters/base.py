"""What an exporter's reader is given, and what it returns."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modeldrop.compiler.report import Report
from modeldrop.fleet.release.labels import MAX_LABEL_BYTES, Labels
from modeldrop.protocol.recipe import read_recipe
from modeldrop.runtimes.base import Signature


class Export(NamedTuple):
    report: Report
    signature: Signature
    folder: Path | None
    notes: list[str]

    def config(self, name: str) -> dict[str, Any]:
        """A JSON file in the exporter's folder, or nothing."""
        if self.folder is None or not (self.folder / name).is_file():
            return {}
        with (self.folder / name).open("rb") as file:
            try:
                return dict(json.loads(file.read(MAX_LABEL_BYTES)))
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(f"{name}: {error}") from None


class Facts(NamedTuple):
    origin: str
    recipe: dict[str, Any]
    labels: Labels | None


def scaling(mean: Sequence[float], std: Sequence[float], scale: float = 1 / 255) -> dict[str, Any]:
    """As values for pixels of 0..255, which every release of modeldrop reads."""
    return {
        key: [round(value / scale, 6) for value in values]
        for key, values in (("mean", mean), ("std", std))
    }


def fitted(facts: Facts, export: Export) -> Facts:
    """The model's own input outranks what its metadata says of it."""
    recipe, inputs = dict(facts.recipe), export.signature.inputs
    picture = dict(recipe.pop("picture", {}))
    if picture and any(spec.name == "pixel_mask" for spec in inputs):
        # A single picture has no padding to mask.
        recipe["constants"] = {"pixel_mask": 1}
        inputs = tuple(spec for spec in inputs if spec.name != "pixel_mask")
    if picture and len(inputs) == 1 and len(shape := inputs[0].shape) == 4:
        if -1 not in shape[1:] or shape[1:].count(-1) == 1:
            unwanted = ["width", "height", "max_side", *["resize"] * ("max_side" in picture)]
            picture = {key: value for key, value in picture.items() if key not in unwanted}
        if shape[1] == -1 and shape[3] not in (1, 3):
            picture["layout"] = "nchw"
        if inputs[0].datatype == "UINT8" and not inputs[0].scale:
            picture = {key: value for key, value in picture.items() if key not in ("mean", "std")}
        recipe["picture"] = picture
    read_recipe(recipe, strict=True)
    return facts._replace(recipe=recipe)
