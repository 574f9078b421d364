"""A YOLO whose extra values weigh a second output's prototypes into a mask for each object."""

import binascii
import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modeldrop.runtimes.base import Array
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.tasks.heads.base import Detections, Size, real
from modeldrop.worker.tasks.heads.yolo import Ultralytics

_EXPECTED = "a YOLO segmentation head gives boxes with mask weights, and prototype masks"
# Prototypes have a quarter of the input's width and height.
_STRIDE = 4


class YoloSeg(Ultralytics):
    picture = {"resize": "letterbox", "mean": 0, "std": 255}

    def fit(self, outputs: Mapping[str, Array]) -> None:
        specs = sorted(self.task.signature.outputs, key=lambda spec: outputs[spec.name].ndim)
        if [outputs[spec.name].ndim for spec in specs] != [3, 4]:
            raise self.refusal(_EXPECTED)
        self._prototypes, geometry = specs[1], self.task.geometry
        shape = outputs[self._prototypes.name].shape
        self._planar = not geometry or geometry.planar
        if geometry and shape[1:3] != shape[2:4]:
            plane = geometry.height // _STRIDE, geometry.width // _STRIDE
            self._planar = shape[2:4] == plane or (self._planar and shape[1:3] != plane)
        values = self.choose_layout(specs[0], outputs[specs[0].name].shape, _EXPECTED)
        self.set_extra(values, shape[1 if self._planar else 3], _EXPECTED)

    def details(
        self,
        found: Detections,
        outputs: Mapping[str, Array],
        placement: Placement,
        size: Size | None,
    ) -> Iterator[dict[str, Any]]:
        assert found.extras is not None
        prototypes = real(outputs[self._prototypes.name][0], self._prototypes)
        for box, weights in zip(found.boxes, found.extras, strict=True):
            logits = np.tensordot(weights, prototypes, (0, 0 if self._planar else 2))
            seen = size or (logits.shape[1] * _STRIDE, logits.shape[0] * _STRIDE)
            yield {"mask": _mask(logits, box, placement, seen)}


def _mask(logits: Array, box: Array, placement: Placement, size: Size) -> str:
    """A black and white PNG that covers the whole picture, about as fine as the model saw it."""
    from PIL import Image

    origin, extent = np.array(placement[:2]), np.array(placement[2:])
    pixels = extent * size
    pixels = np.rint(pixels * min(max(size) / pixels.max(), 1)).clip(1)
    mask = Image.new("1", tuple(pixels.astype(int).tolist()))
    corners = np.nan_to_num(box).reshape(2, 2).clip(0, 1)
    corners = np.ceil((corners - origin) / extent * pixels - 1e-4).clip(0, pixels).astype(int)
    source = (corners / pixels * extent + origin).clip(0, 1) * logits.shape[::-1]
    if (source[1] > source[0]).all():
        # Only the box is enlarged, since all else is cleared.
        inside = Image.fromarray(logits).resize(
            tuple((corners[1] - corners[0]).tolist()),
            Image.Resampling.BILINEAR,
            tuple(source.ravel().tolist()),
        )
        mask.paste(Image.fromarray(np.asarray(inside) > 0), tuple(corners[0].tolist()))
    png = io.BytesIO()
    mask.save(png, "PNG", compress_level=3)
    return binascii.b2a_base64(png.getbuffer(), newline=False).decode()
