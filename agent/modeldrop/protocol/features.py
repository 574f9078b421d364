"""What a recipe may use that release 0.1.0 did not know, and so must list in its `requires`.

A feature is a key (`picture.crop_fraction`) or one value of a key (`detection.head=yolox`). They
are derived from the recipe's dataclasses, so a new key or value needs no entry here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Literal, get_args, get_origin

# The recipe of release 0.1.0: each key, with its values where it has a choice. Never add to it.
_FIRST_RECIPE = {
    "": "format requires task signature output classes label_offset activation top_k threshold "
    "normalize picture sound raw detection inputs outputs",
    "task=": "classification detection segmentation keypoints embedding reconstruction",
    "activation=": "softmax sigmoid none",
    "picture.": "resize filter channels layout mean std width height fill",
    "picture.resize=": "stretch crop letterbox",
    "picture.filter=": "nearest bilinear bicubic lanczos",
    "picture.channels=": "rgb bgr grey",
    "picture.layout=": "nhwc nchw",
    "sound.": "rate",
    "raw.": "datatype shape byte_order skip_bytes scale offset",
    "raw.datatype=": "UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64",
    "raw.byte_order=": "little big",
    "detection.": "head iou box_units classes_output scores_output",
    "detection.head=": "ssd yolov5 yolov8",
    "detection.box_units=": "fractions pixels",
}
ORIGINAL = frozenset(
    prefix + name for prefix, names in _FIRST_RECIPE.items() for name in names.split()
)

# Kinds of model that 0.1.0 cannot fit to keys that it knows. `push` sees them in the model.
OPEN_CHANNELS, RATE_INPUT, FRAMES = "picture.open_channels", "sound.rate_input", "sound.frames"
OF_MODELS = (OPEN_CHANNELS, RATE_INPUT, FRAMES)
# It stands in the `requires` of the release itself.
ENCRYPTION = "encryption"


def offered(table: Any, prefix: str = "") -> Iterator[str]:
    """Every key and value of a dataclass and of those within it."""
    for field in fields(table):
        key = prefix + field.name
        yield key
        for kind in (field.type, *get_args(field.type)):
            if is_dataclass(kind):
                yield from offered(kind, f"{key}.")
            elif get_origin(kind) is Literal:
                yield from (f"{key}={value}" for value in get_args(kind))


def used(document: Mapping[str, Any], parsed: Any, prefix: str = "") -> Iterator[str]:
    """The keys that `document` gives, and their values as `parsed`, its dataclass, spells them.

    Not every value that this yields is a choice: keep those that `offered` yields too.
    """
    for name in document:
        key, value = prefix + name, getattr(parsed, name, None)
        yield key
        if is_dataclass(value):
            yield from used(document[name], value, f"{key}.")
        elif isinstance(value, str):
            yield f"{key}={value}"
