"""How a video's frames are meant to be shown: turned, mirrored, or with pixels that are oblong."""

import math
import struct
from fractions import Fraction
from typing import NamedTuple

import av

_MOST_OBLONG = 4
"""A ratio beyond this is taken for a camera's mistake."""


class View(NamedTuple):
    mirrored: bool = False
    """Left and right change places first."""
    rotation: int = 0
    """Then it is turned by so many degrees, counterclockwise."""
    aspect: Fraction = Fraction(1)
    """A stored pixel's width over its height."""


class Display:
    """It remembers the view, which some formats give only with each keyframe."""

    def __init__(self, stream: av.VideoStream) -> None:
        self.view = View()
        self._first_size, self._aspect = (stream.width, stream.height), stream.sample_aspect_ratio
        self._unstated = (False, 0)

    def follow(self, frame: av.VideoFrame, codec: av.VideoCodecContext) -> View:
        """Call it with each frame, in order."""
        turn = _turn(frame) or (self._unstated if frame.key_frame else self.view[:2])
        # A file's own word outranks its codec's, but a camera may change its resolution.
        aspect = self._aspect if (frame.width, frame.height) == self._first_size else None
        aspect = aspect or codec.sample_aspect_ratio
        is_sane = aspect and 1 / _MOST_OBLONG <= aspect <= _MOST_OBLONG
        self.view = View(*turn, aspect if aspect and is_sane else Fraction(1))
        return self.view

    def keep_turn(self) -> None:
        """For a new decoder, which does not know what the container said."""
        self._unstated = self.view[:2]


def _turn(frame: av.VideoFrame) -> tuple[bool, int] | None:
    """PyAV's `rotation` alone would take a mirrored picture for one that is upside down."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    # The point (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    if mirrored := a * d < b * c:
        a, b = -a, -b
    return mirrored, round(-math.degrees(math.atan2(b, a)) / 90) % 4 * 90
