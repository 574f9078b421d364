"""Turns a picture file into a model's input, and says where in that input the picture lies.

Whatever its shape, a picture job takes at most 9 bytes for each pixel (17 for WebP, whose decoder
keeps copies), plus the job itself, 40 bytes for each pixel of the model's input, and 32 MiB. At the
default limit of 50 million pixels, that is about 460 MiB, or 840 MiB for WebP.
"""

import io
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Picture
from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker.decode.frame import Frame
from modeldrop.worker.ipc import FRAME_PREFIX
from modeldrop.worker.tensors import Shape, bad_input, described, quantize, require_memory

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow spends memory on each row and on each weight of a filter, which a count of pixels misses.
MAX_SIDE = 1 << 18
_ORIENTATION = 0x0112
# EXIF orientations, as Pillow's transpositions. The last four swap width and height.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


Size = tuple[int, int]


class Placement(NamedTuple):
    """Where the upright picture lies, in fractions of the model's input. A crop overhangs it."""

    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0

    def point(self, x: float, y: float) -> tuple[float, float]:
        """From fractions of the input to fractions of the picture."""
        x, y = (x - self.left) / self.width, (y - self.top) / self.height
        return round(min(max(x, 0.0), 1.0), 5), round(min(max(y, 0.0), 1.0), 5)


_WHOLE = Placement()


class Geometry(NamedTuple):
    width: int
    height: int
    channels: int
    planar: bool


def picture_format(data: bytes) -> str | None:
    if data.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if data.startswith(b"\x89PNG"):
        return "PNG"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "WEBP"
    if data.startswith(FRAME_PREFIX):
        return "Y4M"
    return "BMP" if data.startswith(b"BM") else None


class PictureInput:
    def __init__(self, signature: Signature, recipe: Picture | None, max_pixels: int) -> None:
        """Raises if there is a recipe and it does not fit. Without one, `obstacle` says why."""
        self._recipe, self._max_pixels = recipe or Picture(), max_pixels
        self.geometry: Geometry | None = None
        self.obstacle: str | None = None
        try:
            if len(signature.inputs) != 1:
                raise _misfit(f"the model takes {len(signature.inputs)} inputs, not one picture")
            spec = signature.inputs[0]
            self.geometry = _geometry(spec, self._recipe)
            self._levels = _levels(spec, self._recipe, self.geometry.channels)
        except Rejected as error:
            if recipe:
                raise
            self.obstacle = error.message

    def read(self, data: bytes, kind: str) -> tuple[Array, Placement]:
        if self.obstacle or not self.geometry:
            raise bad_input(f"this release takes no pictures: {self.obstacle}")
        geometry, mode = self.geometry, "L" if self.geometry.channels == 1 else "RGB"
        image: Image | Frame
        if kind == "Y4M":
            image = Frame(data, mode, self._max_pixels)
            full = image.size
        else:
            image, full = _open(
                data, kind, mode, self._max_pixels, lambda size: self._least_size(size, geometry)
            )
        image, placement = self._place(image, full, geometry)
        return self.from_pixels(np.asarray(image)), placement

    def from_image(self, image: "Image") -> tuple[Array, Placement]:
        if self.obstacle or not self.geometry:
            raise bad_input(f"this release takes no pictures: {self.obstacle}")
        image = image.convert("L") if self.geometry.channels == 1 else image
        image, placement = self._place(image, image.size, self.geometry)
        return self.from_pixels(np.asarray(image)), placement

    def from_pixels(self, pixels: Array) -> Array:
        """One table look-up casts, scales and quantises, and writes the model's layout."""
        assert self.geometry
        width, height, channels, planar = self.geometry
        if self._recipe.resize == "cover":
            height, width = pixels.shape[:2]
        pixels = pixels.reshape(height, width, channels)
        if self._recipe.channels == "bgr":
            pixels = pixels[:, :, ::-1]
        if planar:
            pixels = pixels.transpose(2, 0, 1)
        if self._levels is None:
            return pixels[None]
        if len(self._levels) == 1:
            return self._levels.take(pixels[None], mode="clip")
        result = np.empty(pixels.shape, self._levels.dtype)
        for channel, levels in enumerate(self._levels):
            plane = np.s_[channel] if planar else np.s_[:, :, channel]
            result[plane] = levels.take(pixels[plane], mode="clip")
        return result[None]

    def _least_size(self, full: Size, geometry: Geometry) -> Size:
        if self._recipe.resize == "letterbox":
            return _scaled(full, min(geometry.width / full[0], geometry.height / full[1]))
        if self._recipe.resize == "cover" or self._recipe.crop_fraction:
            # These stand for pipelines that decode in full. With this margin their filter still
            # decides the pixels, and not the decoder's coarser one.
            return _scaled(self._resized(full, geometry), 2)
        return geometry.width, geometry.height

    def _resized(self, full: Size, geometry: Geometry) -> Size:
        """The whole picture's size before any crop, rounded as torchvision and transformers do."""
        recipe, share = self._recipe, self._recipe.crop_fraction or 1
        width, height = (math.floor(side / share + 1e-3) for side in geometry[:2])
        if recipe.resize == "stretch":
            return width, height
        scale = max(width / full[0], height / full[1])
        if recipe.max_side:
            scale = min(scale, recipe.max_side / max(full))
        return max(int(full[0] * scale + 1e-6), 1), max(int(full[1] * scale + 1e-6), 1)

    def _place(
        self, image: "Image | Frame", full: Size, geometry: Geometry
    ) -> tuple["Image", Placement]:
        from PIL import Image

        size = width, height = geometry.width, geometry.height
        recipe = self._recipe
        if recipe.crop_fraction:
            whole = self._resized(full, geometry)
            left, top = round((whole[0] - width) / 2), round((whole[1] - height) / 2)
            placement = Placement(-left / width, -top / height, whole[0] / width, whole[1] / height)
            return self._resize(image, size, placement), placement
        if recipe.resize == "crop":
            scale = max(width / image.width, height / image.height)
            wide, high = max(image.width * scale / width, 1), max(image.height * scale / height, 1)
            placement = Placement((1 - wide) / 2, (1 - high) / 2, wide, high)
            return self._resize(image, size, placement), placement
        if recipe.resize == "cover":
            return self._resize(image, self._resized(full, geometry), _WHOLE), _WHOLE
        if recipe.resize != "letterbox":
            return self._resize(image, size, _WHOLE), _WHOLE
        inner = _scaled(image.size, min(width / image.width, height / image.height))
        corner = (width - inner[0]) // 2, (height - inner[1]) // 2
        if recipe.align == "corner":
            corner = 0, 0
        canvas = Image.new(image.mode, size, (recipe.fill,) * geometry.channels)
        canvas.paste(self._resize(image, inner, _WHOLE), corner)
        return canvas, Placement(
            corner[0] / width, corner[1] / height, inner[0] / width, inner[1] / height
        )

    def _resize(self, image: "Image | Frame", size: Size, placement: Placement) -> "Image":
        """The part of the picture that `placement` puts within the input."""
        from PIL import Image

        resample = Image.Resampling[self._recipe.filter.upper()]
        across, down = image.width / placement.width, image.height / placement.height
        left, top = -placement.left * across, -placement.top * down
        right, bottom = min(left + across, image.width), min(top + down, image.height)
        if size[0] > image.width and down > 8 * size[1]:
            # Pillow resizes each row first, which would widen a tall, thin picture at full height.
            image = image.resize((image.width, size[1]), resample, (0, top, image.width, bottom))
            top, bottom = 0, size[1]
        return image.resize(size, resample, (left, top, right, bottom))


def upright_image(data: bytes, kind: str, max_pixels: int) -> "Image":
    return _open(data, kind, "RGB", max_pixels, lambda full: full)[0]


def upright_pixels(data: bytes, kind: str, max_pixels: int) -> Array:
    """The whole picture, as rows of RGB."""
    return np.array(upright_image(data, kind, max_pixels))


def _open(
    data: bytes, kind: str, mode: str, max_pixels: int, least_size: Callable[[Size], Size]
) -> tuple["Image", Size]:
    """The upright picture, perhaps decoded at a fraction of its size, and its full size."""
    from PIL import Image, UnidentifiedImageError

    if kind == "Y4M":
        frame = Frame(data, mode, max_pixels)
        return frame.whole(), frame.size
    if kind == "WEBP":
        # Left to itself, Pillow would import every plugin to find this one.
        from PIL import WebPImagePlugin  # noqa: F401
    Image.MAX_IMAGE_PIXELS, full = None, (0, 0)
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=[kind])
        _check_size(*image.size, max_pixels)
        orientation = orientation_of(image)
        full = _turned(image.size, orientation)
        # A JPEG can be decoded at a half, a quarter or an eighth of its size.
        image.draft(mode, _turned(least_size(full), orientation))
        image.load()
        image = opaque(image, mode)
        image = upright(image, orientation)
    except (Rejected, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        # libjpeg and libwebp report a lack of memory as they do a damaged file.
        if kind == "WEBP":
            require_memory(17 * min(_webp_pixels(data), max_pixels))
        elif kind == "JPEG":
            require_memory(9 * full[0] * full[1])
        cause = "" if isinstance(error, UnidentifiedImageError) else f": {error!s:.100}"
        raise bad_input(f"the {kind} picture is cut short or damaged{cause}") from None
    return image, full


def _webp_pixels(data: bytes) -> int:
    """From the header, since Pillow allocates the canvas before it tells the size."""
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return ((bits & 0x3FFF) + 1) * ((bits >> 14 & 0x3FFF) + 1)
    if data[12:16] == b"VP8X":
        return math.prod(int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    return math.prod(int.from_bytes(data[at : at + 2], "little") & 0x3FFF for at in (26, 28))


def _check_size(width: int, height: int, max_pixels: int) -> None:
    limit = None
    if width * height > max_pixels:
        limit = f"the limit is {max_pixels}"
    elif max(width, height) > MAX_SIDE:
        limit = f"the limit for one side is {MAX_SIDE}"
    if limit:
        raise Rejected(Code.TOO_LARGE, f"the picture has {width} x {height} pixels, and {limit}")


def _scaled(size: Size, scale: float) -> Size:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation > 4 else size


def orientation_of(image: "Image") -> int:
    """The EXIF orientation. A picture whose EXIF is unreadable is taken as it lies."""
    if image.format == "PNG":
        # Its EXIF may follow the pixels, and damage to those must not pass for bad EXIF.
        image.load()
    try:
        with warnings.catch_warnings(action="ignore"):
            value = image.getexif().get(_ORIENTATION)
        return int(value) if value in _TURNS else 1
    except MemoryError:
        raise
    except Exception:  # Pillow's parser raises many kinds.
        return 1


def upright(image: "Image", orientation: int) -> "Image":
    from PIL import Image

    return image.transpose(Image.Transpose[_TURNS[orientation]]) if orientation > 1 else image


def opaque(image: "Image", mode: str) -> "Image":
    """May close `image`, so that no more than two copies of a picture exist at once."""
    from PIL import Image

    def replace(converted: Image.Image) -> Image.Image:
        image.close()
        return converted

    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to 255 instead of scaling it.
        image = replace(Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        if image.mode != "RGBA":
            image = replace(image.convert("RGBA"))
        # The colour under a transparent pixel is arbitrary, so show what a viewer shows.
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        image = replace(white)
    return image if image.mode == mode else replace(image.convert(mode))


def _misfit(message: str) -> Rejected:
    return Rejected(Code.BAD_RECIPE, message)


def _geometry(spec: TensorSpec, recipe: Picture) -> Geometry:
    shape: Shape = spec.shape
    if len(shape) > 2 and shape[0] in (1, -1):
        shape = shape[1:]
    if len(shape) == 2 and min(shape) > 1:
        shape = (1, *shape) if recipe.layout == "nchw" else (*shape, 1)
    if len(shape) != 3 or spec.datatype in ("BYTES", "BOOL"):
        raise _misfit(f"input {described(spec)} is not shaped like a picture")
    planar = recipe.layout == "nchw" if recipe.layout else shape[2] not in (1, 3)
    channels, height, width = shape if planar else (shape[2], *shape[:2])
    if channels == -1 and recipe.layout:
        channels = 1 if recipe.channels == "grey" else 3
    if channels not in {None: (1, 3), "grey": (1,)}.get(recipe.channels, (3,)):
        wanted = " ".join(filter(None, (recipe.layout, recipe.channels, "picture")))
        raise _misfit(f"input {described(spec)} does not have the channels of a {wanted}")
    if width not in (-1, recipe.width or width) or height not in (-1, recipe.height or height):
        raise _misfit(f"picture.width and picture.height do not fit input {described(spec)}")
    if recipe.resize == "cover" and (width, height) != (-1, -1):
        raise _misfit(f'resize = "cover" needs an open size, which input {described(spec)} lacks')
    width, height = recipe.width or width, recipe.height or height
    if -1 in (width, height):
        raise _misfit(
            f"input {described(spec)} has no fixed size: set picture.width and picture.height"
        )
    return Geometry(width, height, channels, planar)


def _levels(spec: TensorSpec, recipe: Picture, channels: int) -> Array | None:
    """What each of the 256 pixel values becomes: a row for each channel, or one for all."""
    if recipe.mean is None and recipe.scale is None:
        if spec.datatype == "UINT8":
            return None
        raise _misfit(
            f"input {described(spec)} needs its pixels scaled, so push the model with --mean and "
            "--std (0 and 255 give 0..1; 127.5 and 127.5 give -1..1; 0 and 1 give 0..255)"
        )
    mean, std = np.array(recipe.mean or (0,)), np.array(recipe.std or (1,))
    if max(len(mean), len(std)) > channels:
        raise _misfit(f"input {described(spec)} has one channel: give one --mean and one --std")
    real = (np.arange(256) * (recipe.scale or 1) - mean[:, None]) / std[:, None]
    dtype = DTYPES[spec.datatype]
    if dtype.kind == "f":
        return np.asarray(real, dtype)
    levels = quantize(real, spec)
    if not spec.scale and np.abs(levels - real).max() > 1e-6:
        raise _misfit(
            f"input {described(spec)} takes whole numbers, which --mean and --std do not give"
        )
    if len(set(levels[0].tolist())) < 8:
        raise _misfit(
            f"--mean and --std leave almost no levels in input {spec.name}, which is quantised "
            f"with scale {spec.scale:.4g} and zero point {spec.zero_point}"
        )
    return None if dtype == np.uint8 and (levels == np.arange(256)).all() else levels
