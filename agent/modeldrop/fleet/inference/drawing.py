"""Draws a result on the picture that it answers."""

import base64
import colorsys
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable
from modeldrop.worker.decode.image import opaque

_LIST_LINES = 8
_MIN_POINT_SCORE = 0.2
_Colour = tuple[int, int, int]


def draw(picture: Path, result: Mapping[str, Any], out: Path) -> None:
    """Boxes, points and a mask go where they belong, and other predictions into a corner."""
    if "predictions" not in result:
        raise Rejected(
            Code.BAD_INPUT, "the result has no predictions to draw: push with --labels or --recipe"
        )
    try:
        with Image.open(picture) as file:
            image = opaque(ImageOps.exif_transpose(file) or file, "RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise Rejected(Code.BAD_INPUT, f"cannot draw on {picture}: {error}") from None
    try:
        if "mask" in result:
            image = _tint(image, result["mask"])
        _mark(image, result["predictions"])
    except (OSError, ValueError, TypeError, LookupError, Image.DecompressionBombError) as error:
        raise Rejected(Code.MALFORMED, f"the result cannot be drawn: {error!r}") from None
    try:
        image.save(out)
    except (OSError, ValueError) as error:
        raise Rejected(Code.BAD_INPUT, f"cannot write {out}: {error}") from None


def _colour(index: int) -> _Colour:
    """Steps of the golden ratio keep neighbouring classes far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def _tint(image: Image.Image, encoded: str) -> Image.Image:
    with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as file:
        classes = np.asarray(file)
        unseen = 255 if file.mode == "L" else 65535
    palette = np.zeros((int(classes.max()) + 1, 4), np.uint8)
    # Class 0 is the background by custom.
    for index in set(np.unique(classes).tolist()) - {0, unseen}:
        palette[index] = (*_colour(index), 140)
    layer = Image.fromarray(palette[classes]).resize(image.size, Image.Resampling.NEAREST)
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def _mark(image: Image.Image, predictions: Sequence[Mapping[str, Any]]) -> None:
    pen, (width, height) = ImageDraw.Draw(image), image.size
    stroke = max(max(image.size) // 300, 1)
    font = ImageFont.load_default(max(stroke * 8, 11))

    def write(text: str, left: float, top: float, colour: _Colour) -> float:
        _, _, wide, high = pen.textbbox((0, 0), text, font)
        left = max(min(left, width - wide - 2 * stroke), 0)
        pen.rectangle((left, top, left + wide + 2 * stroke, top + high + stroke), colour)
        pen.text((left + stroke, top), text, "black", font)
        return top + high + stroke

    line = 0.0
    for each in reversed(predictions):
        colour = _colour(each["index"])
        if box := each.get("box"):
            left, top = box["xmin"] * width, box["ymin"] * height
            corners = (left, top, box["xmax"] * width, box["ymax"] * height)
            pen.rectangle(corners, None, colour, stroke)
            write(_caption(each), left, top, colour)
        elif (point := each.get("point")) and each["score"] >= _MIN_POINT_SCORE:
            x, y, radius = point["x"] * width, point["y"] * height, 2 * stroke + 1
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "black")
    for each in predictions[:_LIST_LINES]:
        if "box" not in each and "point" not in each:
            line = write(_caption(each), 0, line, _colour(each["index"]))


def _caption(prediction: Mapping[str, Any]) -> str:
    name = printable(str(prediction["label"] or prediction["index"]))
    return f"{name:.40} {prediction['score']:.2f}"
