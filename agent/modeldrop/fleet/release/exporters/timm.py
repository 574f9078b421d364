"""timm's `pretrained_cfg`, in the config.json that it publishes with a model."""

from typing import Any

from modeldrop.compiler.sources import CONFIG
from modeldrop.fleet.release.exporters.base import Export, Facts, scaling
from modeldrop.fleet.release.labels import labels_in
from modeldrop.protocol.text import printable

_RESIZES = {"center": "crop", "squash": "stretch"}


def read(export: Export) -> Facts | None:
    config = export.config(CONFIG)
    if not (pretrained := config.get("pretrained_cfg")):
        return None
    recipe: dict[str, Any] = {"task": "embedding"}
    if config.get("num_classes", pretrained.get("num_classes")):
        recipe = {"task": "classification", "activation": "softmax"}
    if (mode := pretrained.get("crop_mode", "center")) in _RESIZES:
        _, height, width = pretrained["input_size"]
        recipe["picture"] = scaling(pretrained["mean"], pretrained["std"]) | {
            "resize": _RESIZES[mode],
            "crop_fraction": pretrained.get("crop_pct") or 0.875,
            "filter": pretrained.get("interpolation", "bicubic"),
            "width": width,
            "height": height,
        }
    else:
        export.notes.append(printable(f"timm's crop_mode {mode!r:.40} is unknown: set [picture]"))
    names = config.get("label_names") or config.get("id2label")
    return Facts("timm's pretrained_cfg", recipe, labels_in(names) if names else None)
