"""A video file's frames as jobs, and a video with their results drawn on it. It needs PyAV."""

import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Final, Self

import av
from av.container import InputContainer, OutputContainer

from modeldrop.fleet.inference.drawing import drawn_on
from modeldrop.fleet.inference.files import Item
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.reader.display import Display
from modeldrop.reader.media import streams_of
from modeldrop.reader.pixels import as_job
from modeldrop.worker.decode.frame import Frame

_ENCODER: Final = "libx264"
_USUAL_FPS = 25
_TICKS_PER_S = 1000
_MAX_MISSING_S = 1.0
_BT601 = 6


def frames_in(path: Path) -> Iterator[Item]:
    """Each frame, as a device gives it to a worker, with its number and its time in seconds.

    A file that is damaged or cut short gives its whole frames first, and then raises.
    """
    try:
        with av.open(f"file:{path}", "r", metadata_errors="replace") as file:
            if not (stream := streams_of(file)[0]):
                raise Rejected(Code.BAD_INPUT, f"{path} holds no video that can be decoded")
            display, start_s = Display(stream), (file.start_time or 0) / av.time_base
            for number, frame in enumerate(_decoded(file, stream)):
                if frame.time is None:
                    at_s = number / float(stream.guessed_rate or _USUAL_FPS)
                else:
                    at_s = frame.time - start_s
                job = b"".join(as_job(frame, display.follow(frame, stream.codec_context)))
                yield Item(job, {"frame": number, "time_s": round(at_s, 3)})
    except av.FFmpegError as error:
        raise Rejected(Code.BAD_INPUT, f"cannot read {path}: {error.strerror}") from None


def _decoded(file: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    whole = damaged = 0
    end_s = 0.0
    # A file is as long as its longest stream, so the others are read too.
    for packet in file.demux():
        ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
        end_s = max(end_s, ticks * float(packet.time_base or 0))
        try:
            frames = stream.decode(packet) if packet.stream.index == stream.index else []
        except av.InvalidDataError:
            frames, damaged = [], damaged + 1
        for frame in frames:
            whole, damaged = whole + (not frame.is_corrupt), damaged + frame.is_corrupt
            if not frame.is_corrupt:
                yield frame
    stated_s = (file.duration or 0) / av.time_base
    if 0 < end_s < stated_s - _MAX_MISSING_S:
        why = f"is cut short: it ends after {end_s:.1f} s of {stated_s:.1f} s"
    elif damaged:
        why = f"is damaged: at least {damaged} frame(s) were left out"
    elif not whole:
        why = "holds no frames"
    else:
        return
    raise Rejected(Code.BAD_INPUT, f"the video {why}")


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
                # Unless it is stated, players take a large picture's colours for BT.709.
                stream.codec_context.colorspace = _BT601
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
