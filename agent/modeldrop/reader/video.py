"""Decodes as little of a video as gives the newest frame when one is wanted.

Packets wait undecoded, and a keyframe makes those before it needless. So MJPEG costs only the
frames that are run, and a board that decodes too slowly skips ahead instead of falling behind.
Of the packets before the newest, only those that other frames refer to are decoded.
"""

import contextlib
import time
from collections import deque
from typing import Any, TypeAlias

import av

from modeldrop.reader import pixels
from modeldrop.reader.display import Display, View
from modeldrop.reader.messages import Picture
from modeldrop.reader.parent import Parent

Packet: TypeAlias = "av.Packet[Any]"

_MAX_WAITING_BYTES = 32 << 20
_PACKET_BYTES = 1024
"""What a packet takes besides its data, which in a still scene is a few dozen bytes."""
_MAX_BEHIND_S = 1.0
_MAX_DELAY_PACKETS = 8
"""A decoder that needs more after a keyframe reads a stream with gradual refresh."""
_KEEP_UP_S = 5.0
"""For so long after a frame was sent, its model is probably busy and will soon want the next."""
_MAX_CORE_SHARE = 0.7
_MEASURED_PACKETS = 50


class Video:
    """One thread calls `add`, and another runs `deliver`. `parent.changed` guards the packets."""

    def __init__(self, stream: av.VideoStream, parent: Parent, max_pixels: int) -> None:
        self._parent, self._max_pixels, self._display = parent, max_pixels, Display(stream)
        # Several threads cost more CPU in all, and delay each frame.
        self._codec = self._prepared(stream.codec_context, threads=1)
        self._waiting: deque[tuple[Packet, float]] = deque()
        self._waiting_bytes = 0
        self._newest: tuple[av.VideoFrame, View, float] | None = None
        """Decoded and not yet sent, with the time of its arrival."""
        self._arrivals: deque[tuple[int | None, float]] = deque(maxlen=64)
        self._skipped = self._needs_every_packet = False
        self._packets_without_frame: int | None = None
        """Since the last keyframe. None once a frame has followed it."""
        self._packets, self._packet_cost_s, self._sent_at = 0, 0.0, 0.0

    def add(self, packet: Packet, is_first: bool = False) -> None:
        """A file's first packet does not continue its last, even if it is no keyframe."""
        now = time.monotonic()
        with self._parent.changed:
            is_cut = is_first and not packet.is_keyframe
            if is_cut or (self._waiting and self._may_skip_to(packet, now)):
                self._waiting.clear()
                self._waiting_bytes, self._skipped, self._newest = 0, True, None
            self._waiting.append((packet, now))
            self._waiting_bytes += packet.size + _PACKET_BYTES
            if self._seconds_until_work() == 0:
                self._parent.changed.notify_all()

    def deliver(self) -> None:
        """For ever."""
        changed = self._parent.changed
        while True:
            with changed:
                while (wait_s := self._seconds_until_work()) != 0:
                    changed.wait(wait_s)
                count = len(self._waiting)
            for _ in range(count):
                self._decode_next()
            newest = self._newest
            if newest and self._parent.wants_picture():
                frame, view, arrived = newest
                self._newest, self._sent_at = None, time.monotonic()
                side = self._parent.least_side
                about = Picture(arrived, frame.width, frame.height, least_side=side)
                self._parent.send_picture(about, pixels.as_job(frame, view, side))

    def _may_skip_to(self, packet: Packet, now: float) -> bool:
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            return True
        is_behind = now - self._waiting[0][1] > _MAX_BEHIND_S
        return packet.is_keyframe and (is_behind or not self._needs_every_packet)

    def _seconds_until_work(self) -> float | None:
        """None means until something changes."""
        now, wanted_at, waiting = time.monotonic(), self._parent.wanted_at, self._waiting
        # A keyframe alone may be the first of many, which makes decoding it early a waste.
        ahead = len(waiting) if waiting and not waiting[-1][0].is_keyframe else 0
        if wanted_at is None:
            return 0 if ahead and now - self._sent_at < _KEEP_UP_S else None
        wait_s = max(wanted_at - ahead * self._packet_cost_s - now, 0)
        return wait_s if wait_s or waiting or self._newest else None

    def _decode_next(self) -> None:
        with self._parent.changed:
            if not self._waiting:
                return
            packet, arrived = self._waiting.popleft()
            self._waiting_bytes -= packet.size + _PACKET_BYTES
            skipped, self._skipped = self._skipped, False
            has_newer = bool(self._waiting)
        if skipped and self._codec.is_open:
            self._codec.flush_buffers()
        if packet.is_keyframe:
            self._add_threads_if_needed(arrived)
            self._packets_without_frame = 0
        if self._codec.name == "h264":
            # Not in H.265, where higher layers may need a frame that is marked in this way.
            is_needless = has_newer and self._packets_without_frame is None
            self._codec.skip_frame = "NONREF" if is_needless else "DEFAULT"
        self._arrivals.append((packet.pts, arrived))
        started, frames = time.thread_time(), []
        # A damaged packet costs its frame. The parent notices if no frame comes at all.
        with contextlib.suppress(av.FFmpegError):
            frames = self._codec.decode(packet)
        self._packets += 1
        cost_s = time.thread_time() - started
        self._packet_cost_s += (cost_s - self._packet_cost_s) / min(self._packets, 32)
        for frame in frames:
            self._packets_without_frame, view = None, self._display.follow(frame, self._codec)
            if not frame.is_corrupt:
                times = (at for pts, at in reversed(self._arrivals) if pts == frame.pts)
                self._newest = frame, view, next(times, arrived)
        if self._packets_without_frame is not None:
            self._packets_without_frame += 1
            self._needs_every_packet |= self._packets_without_frame > _MAX_DELAY_PACKETS

    def _add_threads_if_needed(self, now: float) -> None:
        """Where one core hardly keeps up. A decoder can be replaced only at a keyframe."""
        old, arrivals = self._codec, self._arrivals
        if old.thread_count != 1 or old.codec.intra_only or len(arrivals) < _MEASURED_PACKETS:
            return
        if self._packet_cost_s * len(arrivals) > _MAX_CORE_SHARE * (now - arrivals[0][1]):
            codec = av.CodecContext.create(old.name, "r")
            assert isinstance(codec, av.VideoCodecContext)
            codec.extradata, codec.thread_type = old.extradata, av.codec.context.ThreadType.AUTO
            codec.colorspace, codec.color_range = old.colorspace, old.color_range
            self._codec = self._prepared(codec, threads=0)
            self._display.keep_turn()

    def _prepared(self, codec: av.VideoCodecContext, threads: int) -> av.VideoCodecContext:
        codec.thread_count, codec.options = threads, {"max_pixels": str(self._max_pixels)}
        if codec.name == "mjpeg":
            # Otherwise what a damaged JPEG lacks is filled in, and the frame is not marked.
            codec.options["err_detect"] = "explode"
        return codec
