"""A recipe: how a release turns pictures, sound and sensor frames into tensors, and tensors into
answers. Standard library only: workers import this.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from modeldrop.protocol import features
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable

TaskName = Literal[
    "classification", "detection", "segmentation", "keypoints", "embedding", "reconstruction"
]
HeadName = Literal[
    "ssd",
    "yolov5",
    "yolov8",
    "yolov8-rows",
    "end2end",
    "yolo-pose",
    "yolo-seg",
    "yolo-obb",
    "yolox",
    "detr",
    "rtdetr",
    "boxes",
    "fomo",
]
NumberType = Literal[
    "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64"
]
_MAX_SIDE = 8192
# In `requires`, 0.1.0 knows its keys and none of their values.
_FIRST_KEYS = {name for name in features.ORIGINAL if "=" not in name}


def _demand(holds: bool, rule: str) -> None:
    if not holds:
        raise Rejected(Code.BAD_RECIPE, f"in the recipe, {rule}")


@dataclass(frozen=True)
class Picture:
    resize: Literal["stretch", "crop", "letterbox", "cover"] | None = None
    """By default `crop` with a `crop_fraction`, and otherwise `stretch`."""
    crop_fraction: float | None = None
    max_side: int | None = None
    align: Literal["centre", "corner"] = "centre"
    filter: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    channels: Literal["rgb", "bgr", "grey"] | None = None
    layout: Literal["nhwc", "nchw"] | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    width: int | None = None
    height: int | None = None
    fill: int = 114

    def __post_init__(self) -> None:
        _demand(
            (self.mean is None) == (self.std is None),
            "picture.mean and picture.std (--mean and --std) go together: give both",
        )
        for name, values in (("mean", self.mean), ("std", self.std)):
            _demand(
                values is None or len(values) in (1, 3),
                f"picture.{name} (--{name}) takes one number, or three for three channels",
            )
        _demand(0 not in (self.std or ()), "picture.std (--std) divides, so it cannot be 0")
        _demand(self.scale is None or self.scale > 0, "picture.scale must be above 0")
        _demand(
            self.crop_fraction is None
            or (0.1 <= self.crop_fraction <= 1 and self.resize in (None, "crop", "stretch")),
            "picture.crop_fraction must be from 0.1 to 1, and goes with the resize crop or stretch",
        )
        _demand(
            (self.resize == "cover") == (self.max_side is not None),
            'picture.max_side and resize = "cover" go together: give both',
        )
        _demand(0 <= self.fill <= 255, "picture.fill must be from 0 to 255")
        _demand(
            all(
                side is None or 0 < side <= _MAX_SIDE
                for side in (self.width, self.height, self.max_side)
            ),
            f"picture.width, height and max_side must be from 1 to {_MAX_SIDE}",
        )


@dataclass(frozen=True)
class Sound:
    rate: int | None = None
    window_s: float | None = None
    hop_s: float | None = None
    context_s: float | None = None
    combine: Literal["mean", "max"] = "mean"

    def __post_init__(self) -> None:
        _demand(
            self.rate is not None and 1000 <= self.rate <= 384_000,
            "sound.rate must be the model's sample rate, from 1000 to 384000",
        )
        for name, seconds in (("window_s", self.window_s), ("hop_s", self.hop_s)):
            _demand(
                seconds is None or 0.001 <= seconds <= 3600,
                f"sound.{name} must be from 0.001 to 3600 seconds",
            )
        _demand(
            0 <= (self.context_s or 0) <= 3600, "sound.context_s must be from 0 to 3600 seconds"
        )


@dataclass(frozen=True)
class UserCode:
    file: str | None = None

    def __post_init__(self) -> None:
        _demand(bool(self.file), "code.file must name a Python file")


@dataclass(frozen=True)
class Raw:
    datatype: NumberType | None = None
    shape: tuple[int, ...] | None = None
    byte_order: Literal["little", "big"] = "little"
    skip_bytes: int = 0
    scale: float | None = None
    offset: float | None = None

    def __post_init__(self) -> None:
        _demand(self.datatype is not None, "raw.datatype is needed")
        _demand(all(size > 0 for size in self.shape or ()), "raw.shape must be positive")
        _demand(self.skip_bytes >= 0, "raw.skip_bytes cannot be negative")


@dataclass(frozen=True)
class Detection:
    head: HeadName | None = None
    iou: float = 0.45
    box_units: Literal["fractions", "pixels"] | None = None
    box_order: Literal["xyxy", "yxyx"] | None = None
    keypoints: tuple[int, ...] | None = None
    """How many a pose has, and how many values each."""
    classes_output: str | None = None
    scores_output: str | None = None

    def __post_init__(self) -> None:
        _demand(0 <= self.iou <= 1, "detection.iou must be from 0 to 1")
        _demand(
            self.keypoints is None
            or (self.keypoints[1:] in ((2,), (3,)) and self.keypoints[0] > 0),
            "detection.keypoints must be [COUNT, 2] or, where each has a score, [COUNT, 3]",
        )
        _demand(
            self.box_order is None or self.head in (None, "boxes"),
            'detection.box_order goes with head = "boxes"',
        )
        _demand(
            (self.classes_output is None) == (self.scores_output is None),
            "detection.classes_output and detection.scores_output go together: give both",
        )


@dataclass(frozen=True)
class Then:
    model: str | None = None
    labels: tuple[str, ...] | None = None
    max_crops: int = 16

    def __post_init__(self) -> None:
        _demand(
            re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", self.model or "") is not None,
            "then.model must be the name of another model on the device",
        )
        _demand(self.labels != (), "then.labels is empty: leave it out to hand on every box")
        _demand(1 <= self.max_crops <= 100, "then.max_crops must be from 1 to 100")


@dataclass(frozen=True)
class Recipe:
    format: int = 1
    requires: tuple[str, ...] = ()
    task: TaskName | None = None
    signature: str | None = None
    output: str | None = None
    classes: int | None = None
    label_offset: int = 0
    """How far `push` has shifted the labels. It only explains a count that does not fit."""
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    top_k: int | None = None
    threshold: float | None = None
    normalize: bool = True
    pooling: Literal["mean", "cls", "max", "last", "none"] | None = None
    picture: Picture | None = None
    sound: Sound | None = None
    raw: Raw | None = None
    detection: Detection | None = None
    code: UserCode | None = None
    then: Then | None = None
    state: dict[str, str] | None = None
    """For each input that is fed back, the output that feeds it."""
    constants: dict[str, Any] | None = None
    fields: dict[str, tuple[str, ...]] | None = None
    inputs: tuple[dict[str, Any], ...] = ()
    outputs: tuple[dict[str, Any], ...] = ()

    def __post_init__(self) -> None:
        _demand(self.top_k is None or self.top_k > 0, "top_k must be 1 or more")
        _demand(self.classes is None or self.classes > 0, "classes must be 1 or more")
        both = (self.state or {}).keys() & (self.constants or {}).keys()
        _demand(not both, f"{printable(', '.join(both))} cannot be in [state] and [constants]")
        _demand(not (self.fields and self.raw), "a job is [raw] or has [fields], not both")


def read_recipe(document: Mapping[str, Any], *, strict: bool = False) -> Recipe:
    """A device ignores unknown keys unless `requires` lists them. `strict` refuses them all."""
    if document.get("format", 1) != 1:
        raise Rejected(
            Code.UNSUPPORTED,
            f"the recipe has format {document['format']!r:.20} and this modeldrop reads 1: "
            "upgrade it",
        )
    required = _convert(tuple[str, ...], document.get("requires", ()), "requires", strict)
    if unknown := sorted(set(required).difference(features.ORIGINAL, new_features())):
        raise Rejected(
            Code.UNSUPPORTED,
            f"the recipe requires {printable(', '.join(unknown))}, which this modeldrop lacks: "
            "upgrade it",
        )
    recipe: Recipe = _convert(Recipe, document, "", strict)
    return recipe


def new_features() -> tuple[str, ...]:
    """What this modeldrop reads in a release and 0.1.0 does not. A device announces these."""
    new = (name for name in features.offered(Recipe) if name not in features.ORIGINAL)
    return (*new, *features.OF_MODELS, features.ENCRYPTION)


def with_requirements(document: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe, with each new feature that it uses in `requires`. A device that lacks one then
    refuses the release, where it would otherwise ignore the key and give wrong answers."""
    recipe = read_recipe(document, strict=True)
    needed = set(features.used(document, recipe)).intersection(new_features())
    if needed <= set(recipe.requires):
        return dict(document)
    return {**document, "requires": sorted(needed.union(recipe.requires))}


def lacking(document: Mapping[str, Any], supports: Collection[str]) -> list[str]:
    """What a recipe requires that a device, which announces `supports`, cannot read."""
    required = _convert(tuple[str, ...], document.get("requires", ()), "requires", False)
    return [name for name in required if name not in supports and name not in _FIRST_KEYS]


def _convert(kind: Any, value: Any, place: str, strict: bool) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    shown = f"not {value!r:.40}"
    if origin in (Union, UnionType):
        return _convert(next(o for o in options if o is not NoneType), value, place, strict)
    if origin is Literal:
        spelling = (
            value.lower().replace("gray", "grey").replace("center", "centre")
            if isinstance(value, str)
            else None
        )
        chosen = [option for option in options if option.lower() == spelling]
        _demand(bool(chosen), f"{place} must be one of {', '.join(options)}, {shown}")
        return chosen[0]
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(options[0], item, place, strict) for item in items)
    if kind is float:
        is_number = type(value) in (int, float) and abs(value) < 1e38 and math.isfinite(value)
        _demand(is_number, f"{place} must be a number, {shown}")
        return float(value)
    if wanted := {int: "a whole number", str: "text", bool: "true or false"}.get(kind):
        _demand(type(value) is kind, f"{place} must be {wanted}, {shown}")
        return value
    _demand(isinstance(value, Mapping), f"{place} must be a table, {shown}")
    if origin is not dict:
        return _table(kind, value, place and f"{place}.", strict)
    if options[1] is Any:
        return dict(value)
    return {k: _convert(options[1], v, printable(f"{place}.{k}"), strict) for k, v in value.items()}


def _table(table: Any, values: Mapping[str, Any], prefix: str, strict: bool) -> Any:
    kinds = {field.name: field.type for field in fields(table)}
    for key in values:
        if strict and key not in kinds:
            raise Rejected(
                Code.BAD_RECIPE,
                f"the recipe has no key {printable(prefix + key)}: did you mean {_nearest(key)}?",
            )
    known = (key for key in values if key in kinds)
    return table(**{key: _convert(kinds[key], values[key], prefix + key, strict) for key in known})


def _nearest(key: str) -> str:
    from difflib import SequenceMatcher  # Only `push` gets here.

    return max(
        [*(known for known in features.offered(Recipe) if "=" not in known), "labels"],
        key=lambda known: SequenceMatcher(None, key, known.rpartition(".")[2]).ratio(),
    )
