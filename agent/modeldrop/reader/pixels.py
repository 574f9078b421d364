"""Turns a decoded frame into a job: one picture in the YUV4MPEG2 format."""

import math

from av import VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from modeldrop.reader.display import View
from modeldrop.reader.messages import FULL_SIZE
from modeldrop.worker.ipc import FRAME_PREFIX

_CHROMA = {f"yuv{j}{chroma}p": chroma for j in ("", "j") for chroma in ("420", "422", "444")}
_MATRICES = {1: "BT709", 7: "SMPTE240M", 9: "BT2020"}
"""By FFmpeg's number. Any other is read as BT.601, as FFmpeg reads one that is not stated."""
_FULL_RANGE, _BT601 = 2, 5
_REDUCER = VideoReformatter()


def as_job(frame: VideoFrame, view: View, least_side: int = FULL_SIZE) -> list[bytes | memoryview]:
    """The job's parts, in order."""
    matrix = _MATRICES.get(frame.colorspace, "BT601")
    is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    if frame.format.name not in _CHROMA:
        is_yuv = not (frame.format.is_rgb or frame.format.has_palette)
        is_yuv = is_yuv and len(frame.format.components) > 2
        if not is_yuv:
            matrix, is_full = "BT601", True
        frame = frame.reformat(
            format="yuv420p" if is_yuv else "yuv444p",
            dst_colorspace=None if is_yuv else _BT601,
            dst_color_range=_FULL_RANGE if is_full else None,
            threads=1,
        )
    frame = _reduced(frame, least_side)
    fields = (
        f"W{frame.width} H{frame.height} F25:1 C{_CHROMA[frame.format.name]} "
        f"A{view.aspect.numerator}:{view.aspect.denominator} "
        f"XCOLORRANGE={'FULL' if is_full else 'LIMITED'} XCOLORMATRIX={matrix} "
        f"XMIRRORED={view.mirrored:d} XROTATION={view.rotation}\nFRAME\n"
    )
    return [FRAME_PREFIX + fields.encode(), *map(_without_padding, frame.planes)]


def _reduced(frame: VideoFrame, least_side: int) -> VideoFrame:
    """Squares of pixels are averaged, as a worker would do first. Here it spares three copies."""
    width, height = frame.width, frame.height
    for side in range(min(width, height) // least_side, 1, -1):
        # Only whole squares, of colour too, so that nothing shifts.
        if math.gcd(width, height) % (2 * side) == 0:
            size = width // side, height // side
            return _REDUCER.reformat(frame, *size, interpolation="AREA", threads=1)
    return frame


def _without_padding(plane: VideoPlane) -> bytes | memoryview:
    data, width, stride = memoryview(plane), plane.width, plane.line_size
    if stride == width:
        return data[: width * plane.height]
    return b"".join(data[at : at + width] for at in range(0, stride * plane.height, stride))
