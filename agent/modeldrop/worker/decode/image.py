"""Turns a picture file into a model's input, and says where in that input the picture lies."""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Picture
from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker.tensors import Shape, bad_input, described, quantize

if TYPE_CHECKING:
    from PIL.Image import Image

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
        image, placement = self._place(self._open(data, kind, self.geometry), self.geometry)
        return self.from_pixels(np.asarray(image)), placement

    def from_pixels(self, pixels: Array) -> Array:
        """One table look-up casts, scales and quantises, and writes the model's layout."""
        assert self.geometry
        width, height, channels, planar = self.geometry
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

    def _open(self, data: bytes, kind: str, geometry: Geometry) -> "Image":
        from PIL import Image, UnidentifiedImageError

        if kind == "WEBP":
            # Left to itself, Pillow would import every plugin to find this one.
            from PIL import WebPImagePlugin  # noqa: F401
        Image.MAX_IMAGE_PIXELS = None
        mode = "L" if geometry.channels == 1 else "RGB"
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=[kind])
            if image.width * image.height > self._max_pixels:
                raise Rejected(
                    Code.TOO_LARGE,
                    f"the picture has {image.width} x {image.height} pixels, "
                    f"and the limit is {self._max_pixels}",
                )
            orientation = image.getexif().get(_ORIENTATION)
            size = (geometry.width, geometry.height)
            if orientation in (5, 6, 7, 8):
                size = (geometry.height, geometry.width)
            if self._recipe.resize == "letterbox":
                size = _scaled(image.size, min(size[0] / image.width, size[1] / image.height))
            # A JPEG can be decoded at a half, a quarter or an eighth of its size.
            image.draft(mode, size)
            image.load()
            image = opaque(image, mode)
            if orientation in _TURNS:
                image = image.transpose(Image.Transpose[_TURNS[orientation]])
        except (Rejected, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            cause = "" if isinstance(error, UnidentifiedImageError) else f": {error!s:.100}"
            raise bad_input(f"the {kind} picture is cut short or damaged{cause}") from None
        return image

    def _place(self, image: "Image", geometry: Geometry) -> tuple["Image", Placement]:
        from PIL import Image

        size = width, height = geometry.width, geometry.height
        resample = Image.Resampling[self._recipe.filter.upper()]
        if self._recipe.resize == "stretch":
            return image.resize(size, resample), Placement()
        if self._recipe.resize == "crop":
            scale = max(width / image.width, height / image.height)
            wide, high = max(image.width * scale / width, 1), max(image.height * scale / height, 1)
            left, top = image.width * (1 - 1 / wide) / 2, image.height * (1 - 1 / high) / 2
            box = (left, top, image.width - left, image.height - top)
            placement = Placement((1 - wide) / 2, (1 - high) / 2, wide, high)
            return image.resize(size, resample, box), placement
        inner = _scaled(image.size, min(width / image.width, height / image.height))
        corner = (width - inner[0]) // 2, (height - inner[1]) // 2
        canvas = Image.new(image.mode, size, (self._recipe.fill,) * geometry.channels)
        canvas.paste(image.resize(inner, resample), corner)
        return canvas, Placement(
            corner[0] / width, corner[1] / height, inner[0] / width, inner[1] / height
        )


def upright_pixels(data: bytes, kind: str, max_pixels: int) -> Array:
    """The whole picture, as rows of RGB."""
    unbounded = Geometry(1 << 20, 1 << 20, 3, False)
    return np.array(
        PictureInput(Signature("", (), ()), None, max_pixels)._open(data, kind, unbounded)
    )


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def opaque(image: "Image", mode: str) -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # The colour under a transparent pixel is arbitrary, so show what a viewer shows.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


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
    if channels not in {None: (1, 3), "grey": (1,)}.get(recipe.channels, (3,)):
        wanted = " ".join(filter(None, (recipe.layout, recipe.channels, "picture")))
        raise _misfit(f"input {described(spec)} does not have the channels of a {wanted}")
    if width not in (-1, recipe.width or width) or height not in (-1, recipe.height or height):
        raise _misfit(f"picture.width and picture.height do not fit input {described(spec)}")
    width, height = recipe.width or width, recipe.height or height
    if -1 in (width, height):
        raise _misfit(
            f"input {described(spec)} has no fixed size: set picture.width and picture.height"
        )
    return Geometry(width, height, channels, planar)


def _levels(spec: TensorSpec, recipe: Picture, channels: int) -> Array | None:
    """What each of the 256 pixel values becomes: a row for each channel, or one for all."""
    if recipe.mean is None or recipe.std is None:
        if spec.datatype == "UINT8":
            return None
        raise _misfit(
            f"input {described(spec)} needs its pixels scaled, so push the model with --mean and "
            "--std (0 and 255 give 0..1; 127.5 and 127.5 give -1..1; 0 and 1 give 0..255)"
        )
    if max(len(recipe.mean), len(recipe.std)) > channels:
        raise _misfit(f"input {described(spec)} has one channel: give one --mean and one --std")
    real = (np.arange(256) - np.array(recipe.mean)[:, None]) / np.array(recipe.std)[:, None]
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
