"""Decodes a source's sound to mono samples, and notices from its timestamps what is missing."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import av

from modeldrop.reader import messages
from modeldrop.reader.messages import Kind
from modeldrop.reader.parent import Parent

_CHUNK_S = 0.05


def joined(packets: Iterator["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
    """Longer packets of raw samples, each of which ends where the timestamps jump.

    FFmpeg reads a sound card in its shortest period, often 1 ms. Decoding each by itself would
    take much of a small board's CPU.
    """
    first, samples, start, span = None, bytearray(), 0, 0
    for packet in packets:
        if first is not None and not 0 <= (packet.pts or 0) - start < span:
            whole: av.Packet[Any] = av.Packet(bytes(samples))
            whole.stream, whole.time_base, whole.pts = first.stream, first.time_base, start
            yield whole
            first = None
        if first is None:
            first, samples, start = packet, bytearray(), packet.pts or 0
            span = round(_CHUNK_S / packet.time_base)
        samples += memoryview(packet)


class Sound:
    """It holds the samples that are not yet sent."""

    def __init__(self, parent: Parent, jitter_s: float) -> None:
        """Timestamps that jump ahead by more than `jitter_s` mean that sound was lost."""
        self._parent, self._jitter_s = parent, jitter_s
        self._samples, self._missing_s = bytearray(), 0.0
        self._next_s: float | None = None
        self._form: tuple[int, str, str] = (0, "", "")
        self._to_mono = av.AudioResampler()

    def add(self, packet: "av.Packet[Any]") -> None:
        if not self._parent.listening:
            self._next_s = None
            return
        # The next packet's timestamp shows the loss of a damaged one.
        with contextlib.suppress(av.FFmpegError):
            for frame in packet.decode():
                assert isinstance(frame, av.AudioFrame)
                self._add_frame(frame)

    def _add_frame(self, frame: av.AudioFrame) -> None:
        form = (frame.sample_rate, frame.format.name, frame.layout.name)
        if form != self._form:
            self._send()
            self._form, self._to_mono = form, av.AudioResampler("s16", "mono")
        if frame.time is not None:
            if self._next_s is not None and frame.time - self._next_s > self._jitter_s:
                self._send()
                self._missing_s += frame.time - self._next_s
            self._next_s = frame.time + frame.samples / frame.sample_rate
        for mono in self._to_mono.resample(frame):
            self._samples += memoryview(mono.planes[0])[: 2 * mono.samples]
        if len(self._samples) >= 2 * _CHUNK_S * frame.sample_rate:
            self._send()

    def _send(self) -> None:
        if self._samples:
            about = messages.Sound(time.monotonic(), self._form[0], self._missing_s)
            self._parent.send(Kind.SOUND, about, [bytes(self._samples)])
            self._samples, self._missing_s = bytearray(), 0.0
