"""Pictures of digits, drawn as pen strokes so that no font is needed."""

import io
import math
import random

from PIL import Image, ImageDraw

SIDE = 16
_CANVAS = 64
_Point = tuple[float, float]

# Each digit is one stroke through points "xy" of a grid 5 wide and 9 high.
_STROKES = (
    "20 01 04 07 28 47 44 41 20",
    "12 20 24 28",
    "02 10 30 42 34 08 48",
    "01 20 41 33 14 35 46 28 07",
    "38 30 05 45",
    "40 00 04 23 45 47 28 07",
    "30 11 04 07 28 47 45 24 05",
    "00 40 24 18",
    "24 02 10 30 42 24 06 18 38 46 24",
    "43 24 03 01 20 41 44 37 18",
)


def draw(digit: int, chance: random.Random, sloppiness: float = 1.0) -> Image.Image:
    """A grey picture, light on dark. With no sloppiness a digit always looks the same."""

    def slip(most: float) -> float:
        return chance.uniform(-most, most) * sloppiness

    turn, slant = slip(0.3), slip(0.2)
    wide, high = 6.5 + slip(1.5), 5.2 + slip(0.8)
    centre = _CANVAS / 2 + slip(5), _CANVAS / 2 + slip(4)

    def place(point: str) -> _Point:
        y = (int(point[1]) - 4 + slip(0.45)) * high
        x = (int(point[0]) - 2 + slip(0.45)) * wide + slant * y
        return (
            centre[0] + x * math.cos(turn) - y * math.sin(turn),
            centre[1] + x * math.sin(turn) + y * math.cos(turn),
        )

    canvas = Image.new("L", (_CANVAS, _CANVAS))
    stroke = [place(point) for point in _STROKES[digit].split()]
    ImageDraw.Draw(canvas).line(stroke, 255, round(6 + slip(2)), "curve")
    return canvas.reduce(_CANVAS // SIDE)


def deck(count: int) -> list[tuple[str, bytes]]:
    """Labels and PNG files. Training uses another seed, so the models have seen none of them."""
    chance, cards = random.Random("demo"), []
    for number in range(count):
        file = io.BytesIO()
        draw(number % 10, chance).save(file, "PNG")
        cards.append((str(number % 10), file.getvalue()))
    return cards
