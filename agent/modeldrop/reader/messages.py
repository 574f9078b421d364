"""The messages between a reader and its parent. Standard library only: the daemon imports this.

They are framed as a worker's are, and each meta value is JSON. Times are `time.monotonic()`.
"""

import json
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypedDict

from modeldrop.worker.ipc import HEADER

FULL_SIZE = 1 << 30


class Kind(IntEnum):
    OPEN = 1
    """`Open`. The parent's first message, so that no argument list holds the source."""
    WANT = 2
    """`Want`: send one picture, the newest, at that time or as soon as there is a new one."""
    LISTEN = 3
    """Whether to send sound."""

    ALIVE = 10
    """`Alive`. Sent at the start, and then regularly for as long as the source delivers."""
    OPENED = 11
    """`Opened`."""
    PICTURE = 12
    """`Picture`, and a job in the body."""
    SOUND = 13
    """`Sound`, and in the body mono samples of 16 bits, little-endian."""
    FAILED = 14
    """`Failed`. The reader then ends."""


class Open(TypedDict):
    kind: str
    place: str
    options: dict[str, str]
    max_pixels: int
    max_file_bytes: int
    secrets: list[str]
    """Files that the reader locks itself out of."""


class Want(NamedTuple):
    at: float
    least_side: int = FULL_SIZE
    """A frame may be reduced for as long as both of its sides keep this many pixels."""


class Alive(NamedTuple):
    frames: int
    """How many have arrived since the last such message."""


class Opened(NamedTuple):
    has_pictures: bool
    has_sound: bool
    is_folder: bool = False


class Picture(NamedTuple):
    arrived: float
    """When its last byte reached the device."""
    width: int | None = None
    height: int | None = None
    """Of the frame as the source gave it."""
    name: str | None = None
    """Of a file in a folder."""
    least_side: int = FULL_SIZE
    """As it was asked for."""
    obstacle: Literal["too_large", "not_permitted"] | None = None
    """Why a file in a folder was not read."""


class Sound(NamedTuple):
    arrived: float
    rate: int
    missing_s: float
    """The length of the sound that was lost just before this."""


class Failed(NamedTuple):
    code: str
    why: str


def head(kind: Kind, meta: Any, body_bytes: int = 0) -> bytes:
    packed = json.dumps(meta).encode()
    return HEADER.pack(kind, len(packed), body_bytes) + packed
