"""A video file's frames as jobs, and a video with their results drawn on it. It needs PyAV."""

import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Final, Self

import av
from av.container import OutputContainer

from modeldrop.fleet.inference.drawing import drawn_on
from modeldrop.fleet.inference.files import Item
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.reader.pixels import as_job
from modeldrop.worker.decode.frame import Frame

_ENCODER: Final = "libx264"
_USUAL_FPS = 25
_TICKS_PER_S = 1000


def frames_in(path: Path) -> Iterator[Item]:
    """Each frame, as a device gives it to a worker, with its number and its time in seconds."""
    number = -1
    try:
        with av.open(f"file:{path}", "r", metadata_errors="replace") as file:
            for stream in file.streams.video[:1]:
                for number, frame in enumerate(file.decode(stream)):
                    at_s = frame.time
                    if at_s is None:
                        at_s = number / float(stream.guessed_rate or _USUAL_FPS)
                    position = {"frame": number, "time_s": round(at_s, 3)}
                    yield Item(b"".join(as_job(frame, frame.rotation)), position)
    except av.FFmpegError as error:
        raise Rejected(Code.BAD_INPUT, f"cannot read {path}: {error.strerror}") from None
    if number < 0:
        raise Rejected(Code.BAD_INPUT, f"{path} holds no frames")


class Drawing:
    """Writes H.264 with the frames' own times. With no `out`, it does nothing."""

    def __init__(self, out: Path | None) -> None:
        if out and out.suffix.lower() not in (".mp4", ".mov", ".mkv"):
            raise Rejected(Code.BAD_INPUT, f"a video is drawn into .mp4, .mov or .mkv, not {out}")
        if out and _ENCODER not in av.codecs_available:
            raise Rejected(Code.UNSUPPORTED, f"this build of PyAV has no {_ENCODER} to draw with")
        self._out, self._ticks = out, -1
        self._file: OutputContainer | None = None

    def add(self, item: Item, result: Mapping[str, Any]) -> None:
        if not self._out:
            return
        image = drawn_on(Frame(item.payload, "RGB", sys.maxsize).whole(), result)
        frame = av.VideoFrame.from_image(image)  # type: ignore[no-untyped-call]
        self._ticks = max(round(item.position["time_s"] * _TICKS_PER_S), self._ticks + 1)
        frame.pts, frame.time_base = self._ticks, Fraction(1, _TICKS_PER_S)
        try:
            if self._file is None:
                self._file = av.open(f"file:{self._out}", "w")
                stream = self._file.add_stream(_ENCODER, options={"preset": "veryfast"})
                # H.264 with the usual subsampling has even sides.
                stream.width, stream.height = (side + side % 2 for side in image.size)
                stream.codec_context.time_base = frame.time_base
            self._file.mux(self._file.streams.video[0].encode(frame))
        except av.FFmpegError as error:
            self._file = None
            raise Rejected(Code.BAD_INPUT, f"cannot write {self._out}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with self._file as file:
                file.mux(file.streams.video[0].encode(None))
