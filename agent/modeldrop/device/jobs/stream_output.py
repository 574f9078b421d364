"""Where a stream's results and errors go, whether its frames come from a topic or a camera."""

from modeldrop.config.settings import Config, Stream
from modeldrop.device.jobs.job import ReplyTo
from modeldrop.device.jobs.mqtt_reply import MqttReply
from modeldrop.protocol.topics import Topics, device_target
from modeldrop.transport.mqtt.session import Session


class StreamOutput:
    def __init__(self, config: Config, device: str, session: Session) -> None:
        self._config, self._session = config, session
        self._topics, self._target = Topics(config.prefix), device_target(device)

    def reply_to(self, stream: Stream, source: str, tail: str | None) -> ReplyTo:
        """For any number of frames. A camera's `source` and `tail` are both its stream's name."""
        topic = self._topics.results(self._target, stream.model, tail)
        return MqttReply(self._session, stream.model, "", source, stream.qos or 0, topic)
