"""A camera's frame as a job: one picture in the YUV4MPEG2 format, as a video decoder leaves it.

The planes are scaled first and turned into RGB afterwards, so a large frame costs little.
"""

import io
import math
import re
from typing import TYPE_CHECKING

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.worker.ipc import FRAME_PREFIX
from modeldrop.worker.tensors import bad_input

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling

Box = tuple[float, float, float, float]

_HEADER = re.compile(re.escape(FRAME_PREFIX) + rb"([ -~]{1,256})\nFRAME[ -~]{0,256}\n")
_FIELD = re.compile(r"(?:^| )(X\w+=|[WHCA])(\S+)")
# How many pixels, across and down, share one sample of colour.
_SUBSAMPLING = {
    **dict.fromkeys(("420", "420jpeg", "420mpeg2", "420paldv"), (2, 2)),
    "422": (2, 1),
    "444": (1, 1),
}
# The weights of red and blue in luma.
_WEIGHTS = {
    "BT601": (0.299, 0.114),
    "BT709": (0.2126, 0.0722),
    "SMPTE240M": (0.212, 0.087),
    "BT2020": (0.2627, 0.0593),
}
_JPEG_QUALITY = 90


class Frame:
    """It has the size, mode and `resize` of an upright Pillow image, and copies no pixel."""

    def __init__(self, data: bytes, mode: str, max_pixels: int) -> None:
        from PIL import Image

        header = _HEADER.match(data)
        fields = dict(_FIELD.findall(header[1].decode())) if header else {}
        try:
            width, height = int(fields["W"]), int(fields["H"])
            across, down = _SUBSAMPLING[fields.get("C", "420")]
            weights = _WEIGHTS[fields.get("XCOLORMATRIX=", "BT601")]
            turn = {"0": 0, "90": 90, "180": 180, "270": 270}[fields.get("XROTATION=", "0")]
            shown = _with_square_pixels(width, height, fields.get("A", "1:1"))
        except (KeyError, ValueError):
            raise bad_input(
                "a YUV4MPEG2 frame needs W and H, and 8 bits of C420, C422 or C444"
            ) from None
        if math.prod(shown) > max_pixels:
            raise Rejected(
                Code.TOO_LARGE,
                f"the frame has {shown[0]} x {shown[1]} pixels, and the limit is {max_pixels}",
            )
        assert header
        sizes = [(width, height), *[(-(-width // across), -(-height // down))] * 2]
        rest = memoryview(data)[header.end() :]
        if min(width, height) < 1 or len(rest) != sum(map(math.prod, sizes)):
            raise bad_input(f"{len(rest)} bytes are not one frame of {width} x {height} pixels")
        self._planes: list[Image.Image] = []
        for size in sizes:
            plane = Image.frombuffer("L", size, rest[: math.prod(size)], "raw", "L", 0, 1)  # type: ignore[arg-type]
            if fields.get("XMIRRORED=") == "1":
                plane = plane.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            self._planes.append(plane.rotate(turn, expand=True) if turn else plane)
            rest = rest[math.prod(size) :]
        self.mode, self.size = mode, (shown[1], shown[0]) if turn % 180 else shown
        self.width, self.height = self.size
        self._matrix = _to_rgb(*weights, fields.get("XCOLORRANGE=") == "FULL")

    def resize(self, size: tuple[int, int], resample: "Resampling", box: Box) -> "Image":
        from PIL import Image

        # Squares of pixels are averaged first, as when a JPEG is decoded at a fraction of its size.
        wide = (box[2] - box[0]) * self._planes[0].width / self.width
        high = (box[3] - box[1]) * self._planes[0].height / self.height
        side = max(int(min(wide / size[0], high / size[1]) + 1e-9), 1)
        planes = []
        for full in self._planes:
            plane = full.reduce(side) if side > 1 else full
            across, down = full.width / self.width / side, full.height / self.height / side
            right, bottom = min(box[2] * across, plane.width), min(box[3] * down, plane.height)
            part = (box[0] * across, box[1] * down, right, bottom)
            planes.append(plane.resize(size, resample, part))
        image = Image.merge("RGB", planes).convert("RGB", self._matrix)
        return image if self.mode == "RGB" else image.convert(self.mode)

    def whole(self) -> "Image":
        from PIL import Image

        return self.resize(self.size, Image.Resampling.BILINEAR, (0, 0, *self.size))


def as_jpeg(data: bytes, max_pixels: int) -> bytes:
    """For a frame that leaves the device."""
    file = io.BytesIO()
    Frame(data, "RGB", max_pixels).whole().save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


def _with_square_pixels(width: int, height: int, aspect: str) -> tuple[int, int]:
    """One side is stretched, so no detail is lost. 0:0 means that the shape is not known."""
    across, down = map(int, aspect.split(":"))
    if min(across, down) < 1:
        return width, height
    stretched = (
        (2 * width * across + down) // (2 * down),
        (2 * height * down + across) // (2 * across),
    )
    return max(width, stretched[0]), max(height, stretched[1])


def _to_rgb(red: float, blue: float, full_range: bool) -> tuple[float, ...]:
    """For each of red, green and blue: the factors of Y, Cb and Cr, and an offset."""
    black, luma, chroma = (0, 1.0, 1.0) if full_range else (16, 255 / 219, 255 / 224)
    from_cr, from_cb, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    rows = ((0.0, from_cr), (-from_cb * blue / green, -from_cr * red / green), (from_cb, 0.0))
    return tuple(n for cb, cr in rows for n in (luma, cb, cr, -black * luma - 128 * (cb + cr)))
