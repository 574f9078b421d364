"""Draws a result on the picture that it answers."""

import base64
import colorsys
import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable
from modeldrop.worker.decode.image import opaque, orientation_of, upright

_LIST_LINES = 8
_MIN_POINT_SCORE = 0.2
_OPACITY = 140
# COCO's 17 keypoints of a person, as lines: the face, the arms and shoulders, the legs, the sides.
_BODY = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_BODY_POINTS = 17
_Colour = tuple[int, int, int]


def draw(picture: Path, result: Mapping[str, Any], out: Path) -> None:
    try:
        with Image.open(picture) as file:
            orientation = orientation_of(file)
            image = upright(opaque(file, "RGB"), orientation).copy()
    except (OSError, Image.DecompressionBombError) as error:
        raise Rejected(Code.BAD_INPUT, f"cannot draw on {picture}: {error}") from None
    image = drawn_on(image, result)
    try:
        image.save(out)
    except (OSError, ValueError) as error:
        raise Rejected(Code.BAD_INPUT, f"cannot write {out}: {error}") from None


def drawn_on(image: Image.Image, result: Mapping[str, Any]) -> Image.Image:
    """Boxes, points and masks go where they belong, and other predictions into a corner."""
    if "predictions" not in result:
        raise Rejected(
            Code.BAD_INPUT, "the result has no predictions to draw: push with --labels or --recipe"
        )
    try:
        if "mask" in result:
            image = _tint(image, result["mask"])
        for each in result["predictions"]:
            if "mask" in each:
                _tint_object(image, each["mask"], _colour(each["index"]))
        _mark(image, result["predictions"])
    except (OSError, ValueError, TypeError, LookupError, Image.DecompressionBombError) as error:
        raise Rejected(Code.MALFORMED, f"the result cannot be drawn: {error!r}") from None
    return image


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
        palette[index] = (*_colour(index), _OPACITY)
    layer = Image.fromarray(palette[classes]).resize(image.size, Image.Resampling.NEAREST)
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def _tint_object(image: Image.Image, encoded: str, colour: _Colour) -> None:
    with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as file:
        opacity = file.convert("L").point(lambda level: level and _OPACITY)
    image.paste(colour, None, opacity.resize(image.size, Image.Resampling.NEAREST))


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

    def pixel(point: Mapping[str, Any]) -> tuple[float, float]:
        return point["x"] * width, point["y"] * height

    def dot(point: Mapping[str, Any], colour: _Colour) -> None:
        (x, y), radius = pixel(point), 2 * stroke + 1
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "black")

    def pose(points: Sequence[Mapping[str, Any]], colour: _Colour) -> None:
        seen = [point["score"] is None or point["score"] >= _MIN_POINT_SCORE for point in points]
        for chain in _BODY if len(points) == _BODY_POINTS else ():
            for start, end in itertools.pairwise(chain):
                if seen[start] and seen[end]:
                    pen.line((pixel(points[start]), pixel(points[end])), colour, stroke)
        for point in itertools.compress(points, seen):
            dot(point, colour)

    line = 0.0
    for each in reversed(predictions):
        colour = _colour(each["index"])
        pose(each.get("keypoints", ()), colour)
        if turned := [pixel(corner) for corner in each.get("corners", ())]:
            pen.line([*turned, turned[0]], colour, stroke)
            left, top = min(turned, key=lambda corner: corner[1])
            write(_caption(each), left, max(top, 0), colour)
        elif box := each.get("box"):
            left, top = box["xmin"] * width, box["ymin"] * height
            corners = (left, top, box["xmax"] * width, box["ymax"] * height)
            pen.rectangle(corners, None, colour, stroke)
            write(_caption(each), left, top, colour)
        if (point := each.get("point")) and each["score"] >= _MIN_POINT_SCORE:
            dot(point, colour)
    for each in predictions[:_LIST_LINES]:
        if "box" not in each and "point" not in each:
            line = write(_caption(each), 0, line, _colour(each["index"]))


def _caption(prediction: Mapping[str, Any]) -> str:
    name = printable(str(prediction["label"] or prediction["index"]))
    caption, then = f"{name:.40} {prediction['score']:.2f}", prediction.get("then") or {}
    if ranked := then.get("predictions"):
        return f"{caption} > {_caption(ranked[0])}"
    return f"{caption} > {printable(str(then['code'])):.40}" if "code" in then else caption
