"""Reads packets from whatever FFmpeg opens. The parent ends a reader whose source stalls."""

import errno
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any

import av
from av.container import InputContainer

from modeldrop.protocol.errors import Code, ModeldropError, Unavailable
from modeldrop.reader.messages import Kind, Open, Opened
from modeldrop.reader.parent import ALIVE_S, Parent
from modeldrop.reader.sound import Sound, joined
from modeldrop.reader.video import Packet, Video

_FORMATS = {"rtsp": "rtsp", "v4l2": "v4l2", "alsa": "alsa"}
# A playlist or a redirection must not lead to another kind of place.
_PROTOCOLS = {"rtsp": "rtp,udp,tcp,tls", "http": "http,https,tcp,tls,crypto", "file": "file"}
_OPTION_NAMES = {
    "rtsp": {"transport": "rtsp_transport"},
    "v4l2": {"size": "video_size", "format": "input_format", "rate": "framerate"},
    "alsa": {"rate": "sample_rate", "channels": "channels"},
}
_DEFAULTS = {"rtsp": {"rtsp_transport": "tcp"}, "alsa": {"channels": "1"}}
# ALSA's timestamps come from the clock, and all others count samples.
_ALSA_JITTER_S, _JITTER_S = 0.1, 0.01
_SNAPSHOT_RETRY_S = 1.0
_DEFAULT_FRAME_S = 1 / 25
_MAX_STEP_BACK_S, _MAX_PAUSE_S = 1.0, 5.0
"""A file whose times jump further was joined from several, or records only while things move."""


def ca_file(request: Open) -> str | None:
    """The TLS library in PyAV's wheel does not know where this system keeps its certificates."""
    return request["options"].get("ca_file") or ssl.get_default_verify_paths().cafile


class Media:
    def __init__(
        self, request: Open, parent: Parent, in_thread: Callable[[Callable[[], None]], None]
    ) -> None:
        self._request, self._kind = request, request["kind"]
        self._parent, self._in_thread = parent, in_thread
        self._options = _ffmpeg_options(request)
        self._video: Video | None = None
        self._sound = Sound(parent, _ALSA_JITTER_S if self._kind == "alsa" else _JITTER_S)

    def read(self) -> None:
        """Until it fails. A file is played again and again, and a snapshot fetched when wanted."""
        try:
            with self._open() as container:
                self._start(container)
                is_snapshot = self._kind == "http" and _is_one_picture(container)
                count = self._forward(container, is_snapshot)
                while count and (self._kind == "file" or is_snapshot):
                    if is_snapshot:
                        self._await_next_snapshot()
                    with self._open() as again:
                        count = self._forward(again, is_snapshot)
        except av.FFmpegError as error:
            raise _explained(error, self._kind) from None
        if not count:
            raise Unavailable(Code.BAD_INPUT, "it holds no picture or sound that can be read")
        raise Unavailable(Code.SOURCE_UNAVAILABLE, "it ended its stream")

    def _open(self) -> InputContainer:
        place = self._request["place"]
        return av.open(
            f"file:{place}" if self._kind == "file" else place,
            "r",
            _FORMATS.get(self._kind),
            container_options=self._options,
            metadata_errors="replace",
        )

    def _start(self, container: InputContainer) -> None:
        video, audio = streams_of(container)
        if not (video or audio):
            raise Unavailable(Code.BAD_INPUT, "it holds no picture or sound that can be decoded")
        if video:
            width, height, limit = video.width, video.height, self._request["max_pixels"]
            if width * height > limit:
                raise Unavailable(
                    Code.TOO_LARGE, f"it has {width} x {height} pixels, and the limit is {limit}"
                )
            self._video = Video(video, self._parent, limit)
            self._in_thread(self._video.deliver)
        self._parent.send(Kind.OPENED, Opened(bool(video), bool(audio)))

    def _forward(self, container: InputContainer, is_snapshot: bool) -> int:
        """To the end of the container. Returns the number of packets."""
        video, audio = streams_of(container)
        packets = _packets(container, list(filter(None, (video, audio))), is_snapshot)
        count, is_first = 0, self._kind == "file"
        if self._kind in ("file", "alsa"):
            packets = self._in_real_time(packets) if self._kind == "file" else joined(packets)
        for packet in packets:
            count += 1
            if packet.stream.type == "audio":
                self._sound.add(packet)
                # Sound alone keeps the reader alive, so the parent must look for a stalled video.
                if not video or self._parent.listening:
                    self._parent.alive()
            # The first snapshot only shows what the source is, and would be old when wanted.
            elif self._video and (count > 1 or not is_snapshot or self._parent.wants_picture()):
                self._video.add(packet, is_first)
                is_first = False
                self._parent.alive(frames=1)
        return count

    def _in_real_time(self, packets: Iterator[Packet]) -> Iterator[Packet]:
        began, ends = time.monotonic(), dict[int, float]()
        first_s: float | None = None
        for packet in packets:
            stream, unit_s = packet.stream.index, float(packet.time_base or 0)
            at_s = ends.get(stream, 0.0)
            if packet.dts is not None:
                first_s = packet.dts * unit_s if first_s is None else first_s
                stated_s = packet.dts * unit_s - first_s
                is_back = stream in ends and stated_s < at_s - _MAX_STEP_BACK_S
                latest_s = max(ends.values(), default=0.0)
                if is_back or stated_s > latest_s + _MAX_PAUSE_S:
                    first_s += stated_s - latest_s
                at_s = packet.dts * unit_s - first_s
            lasts_s = (packet.duration or 0) * unit_s or _DEFAULT_FRAME_S
            ends[stream] = at_s + min(lasts_s, _MAX_PAUSE_S)
            self._sleep_until(began + at_s)
            yield packet
        self._sleep_until(began + max(ends.values(), default=0.0))

    def _sleep_until(self, moment: float) -> None:
        while (left_s := moment - time.monotonic()) > 0:
            time.sleep(min(left_s, ALIVE_S))
            self._parent.alive()

    def _await_next_snapshot(self) -> None:
        parent = self._parent
        # The last one is wanted until it is sent, which a damaged one never is.
        asked_for = parent.wanted_at if parent.wants_picture() else object()
        with parent.changed:
            parent.changed.wait_for(lambda: parent.wanted_at != asked_for, _SNAPSHOT_RETRY_S)
        while not parent.wait_until_wanted(ALIVE_S):
            parent.alive()


def streams_of(container: InputContainer) -> tuple[Any, Any]:
    """The first video and the first sound that can be decoded. Cover art is no video."""
    cover = av.stream.Disposition.attached_pic
    usable = [s for s in container.streams if s.codec_context and not s.disposition & cover]
    video, audio = (next((s for s in usable if s.type == t), None) for t in ("video", "audio"))
    return video, audio


def _packets(container: InputContainer, streams: list[Any], is_snapshot: bool) -> Iterator[Packet]:
    try:
        yield from (packet for packet in container.demux(streams) if packet.size)
    except av.FFmpegError as error:
        # FFmpeg reports the end of a reply with no Content-Length as a broken connection.
        # The decoder refuses a picture that really was cut short.
        if not (is_snapshot and error.errno == errno.EIO):
            raise


def _is_one_picture(container: InputContainer) -> bool:
    return container.format.name.endswith("_pipe") or container.format.name == "image2"


def _ffmpeg_options(request: Open) -> dict[str, str]:
    kind, given = request["kind"], request["options"]
    options = {"analyzeduration": "500000", "fpsprobesize": "0", **_DEFAULTS.get(kind, {})}
    names = _OPTION_NAMES.get(kind, {})
    options |= {names[key]: value for key, value in given.items() if key in names}
    if kind in _PROTOCOLS:
        options["protocol_whitelist"] = _PROTOCOLS[kind]
    if kind in ("rtsp", "http"):
        options["tls_verify"] = "0" if given.get("verify") == "no" else "1"
        options |= {"ca_file": path} if (path := ca_file(request)) else {}
    return options


def _explained(error: av.FFmpegError, kind: str) -> ModeldropError:
    """Only from the error's number, since its text holds the URL."""
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return Unavailable(Code.NOT_PERMITTED, "it refuses the login")
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return Unavailable(Code.BAD_INPUT, "what it gives is no video, picture or sound")
    if error.errno in (errno.EACCES, errno.EPERM):
        return Unavailable(Code.NOT_PERMITTED, "this user may not open it")
    why = error.strerror
    if error.errno == errno.EIO and kind == "alsa":
        why = "the device is absent or busy, or lacks this rate or number of channels"
    elif error.errno == errno.EIO and kind in ("rtsp", "http"):
        why = "the host is unknown, the connection broke, or its certificate is not trusted"
    return Unavailable(Code.SOURCE_UNAVAILABLE, f"it cannot be read: {why}")
