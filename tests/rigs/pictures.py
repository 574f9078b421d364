"""Pictures that tests draw for themselves."""

import io

import numpy as np
from PIL import Image

CORNERS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (220, 220, 30)]


def quadrants(width=96, height=64):
    """One of CORNERS in each quarter, in reading order."""
    pixels = np.array(CORNERS, np.uint8).reshape(2, 2, 3)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()
