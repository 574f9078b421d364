"""Answering a job over MQTT, and acknowledging the job once the broker has the answer."""

import logging
from dataclasses import dataclass
from functools import partial

from modeldrop.device.jobs.job import error_body, id_in
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.acks import Receipt
from modeldrop.transport.mqtt.session import Session
from modeldrop.worker.ipc import HEADER_LENGTH

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class MqttReply:
    """An answer that the broker will not take becomes a small error on the results topic."""

    session: Session
    model: str
    job_id: str
    source: str | None
    qos: int
    results_topic: str
    response_topic: str | None = None
    correlation: bytes | None = None
    receipt: Receipt | None = None

    @property
    def congested(self) -> bool:
        return self.session.congested

    @property
    def can_publish(self) -> bool:
        return not self.session.congested

    def send_result(self, body: bytes, header_length: int) -> None:
        props = b""
        if header_length or self.correlation is not None:
            user = {HEADER_LENGTH: str(header_length)} if header_length else None
            props = codec.properties(correlation=self.correlation, user=user)
        if self.receipt:
            self.receipt.answered = True
        topic, done = self.response_topic or self.results_topic, partial(self._sent, body)
        self.session.publish(
            topic, body, qos=self.qos, props=props, done=done, max_attempts=2, for_job=True
        )

    def send_error(self, body: bytes) -> None:
        if self.response_topic:
            return self.send_result(body, 0)
        props = codec.properties(correlation=self.correlation)
        if self.receipt:
            self.receipt.answered = True
        self.session.publish(
            self.results_topic, body, qos=self.qos, props=props, done=self._end, for_job=True
        )
        return None

    def publish(
        self, topic: str, payload: bytes, qos: int | None = None, user: dict[str, str] | None = None
    ) -> None:
        qos = self.qos if qos is None else qos
        props = codec.properties(user=user)
        self.session.publish(topic, payload, qos=qos, props=props, max_attempts=2, for_job=True)

    def _sent(self, body: bytes, error: ModeldropError | None) -> None:
        if error is None:
            return self._end(None)
        self.response_topic = None
        code = Code.RESULT_TOO_LARGE if error.code == Code.TOO_LARGE else error.code
        why = f"the result could not be published: {error}"
        job_id = id_in(body) or self.job_id
        return self.send_error(error_body(self.model, job_id, self.source, code, why))

    def _end(self, error: ModeldropError | None) -> None:
        if error:
            log.warning("%s: a job has no answer: %s", self.model, error)
        if self.receipt:
            self.session.ack(self.receipt)
