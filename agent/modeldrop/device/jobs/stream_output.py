"""Where a stream's results and errors go, whether its frames come from a topic or a camera."""

import json
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from modeldrop.config.settings import Config, Stream
from modeldrop.device.jobs.job import ReplyTo
from modeldrop.device.jobs.mqtt_reply import MqttReply
from modeldrop.protocol.clock import wall_time
from modeldrop.protocol.topics import Topics, device_target
from modeldrop.transport.mqtt.session import Session

if TYPE_CHECKING:
    from modeldrop.device.jobs.backlog import Backlog
    from modeldrop.device.jobs.changes import ChangeFilter

_MAX_SOURCES = 1024


def needs_backlog(config: Config) -> bool:
    return bool(config.spool_bytes or any(stream.qos for stream in config.streams))


class StreamOutput:
    """Results at QoS 0 go out on `session`. Those at QoS 1 have a backlog, with its own session."""

    def __init__(
        self, config: Config, device: str, session: Session, new_session: Callable[[], Session]
    ) -> None:
        self._config, self._sessions = config, [session]
        self._topics, self._target = Topics(config.prefix), device_target(device)
        self._replies: dict[tuple[int, str], StreamReply] = {}
        self.backlog: Backlog | None = None
        if needs_backlog(config):
            from modeldrop.device.jobs import backlog

            self._sessions.append(new_session())
            self.backlog = backlog.Backlog(config, self._sessions[1])

    def streams_changed(self) -> None:
        self._replies.clear()

    def reply_to(self, stream: Stream, source: str, tail: str | None) -> ReplyTo:
        """For any number of frames. A camera's `source` and `tail` are both its stream's name."""
        reply = self._replies.pop((id(stream), source), None)
        if reply is None:
            qos = int(bool(self._config.spool_bytes)) if stream.qos is None else stream.qos
            topic = self._topics.results(self._target, stream.model, tail)
            direct = MqttReply(self._sessions[qos], stream.model, "", source, 0, topic)
            reply = StreamReply(stream, direct, self.backlog if qos else None)
            if len(self._replies) >= _MAX_SOURCES:
                del self._replies[next(iter(self._replies))]
        self._replies[id(stream), source] = reply
        return reply


class StreamReply:
    """The results of one source and one model."""

    def __init__(self, stream: Stream, direct: MqttReply, backlog: "Backlog | None") -> None:
        self._direct, self._backlog, self._withheld = direct, backlog, False
        self._changes: ChangeFilter | None = None
        if stream.publish == "changes":
            from modeldrop.device.jobs import changes

            self._changes = changes.ChangeFilter(stream.hold_frames, stream.heartbeat_s)

    @property
    def congested(self) -> bool:
        """Frames are run while the broker is away, since the backlog bounds itself."""
        return not self._backlog and self._direct.congested

    @property
    def can_publish(self) -> bool:
        return self._direct.can_publish

    def send_result(self, body: bytes, header_length: int) -> None:
        if self._changes:
            from modeldrop.device.jobs.changes import state_of

            if not self._is_news(state_of(body, header_length)):
                return
        if self._backlog:
            self._backlog.add(self._direct.results_topic, body, header_length)
        else:
            self._direct.send_result(body, header_length)

    def send_error(self, body: bytes) -> None:
        error = json.loads(body)
        if self._is_news(error["code"]):
            body = json.dumps(error | {"time": wall_time()}).encode()
            if self._backlog:
                self._backlog.add(self._direct.results_topic, body, 0)
            else:
                self._direct.send_error(body)

    def publish(
        self, topic: str, payload: bytes, qos: int | None = None, user: dict[str, str] | None = None
    ) -> None:
        """A label goes only with its result. Neither labels nor captures are spooled."""
        if self.can_publish and not (self._withheld and qos is None):
            self._direct.publish(topic, payload, qos, user)

    def _is_news(self, state: Hashable) -> bool:
        if self._changes:
            self._withheld = not self._changes.passes(state, time.monotonic())
        return not self._withheld
