"""A job in the daemon's hands, and the answer that it is owed."""

import contextlib
import json
import logging
import re
from dataclasses import dataclass

from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.acks import Receipt
from modeldrop.transport.mqtt.session import Session
from modeldrop.worker.ipc import HEADER_LENGTH, JobInfo

log = logging.getLogger(__name__)

_MAX_ERROR_CHARS = 2000
_MAX_ID_CHARS = 256
_MAX_PARSED_BYTES = 256 * 1024
_LEADING_ID = re.compile(rb'\s*(\{\s*"id"\s*:\s*"(?:[^"\\]|\\.){0,256}")')


@dataclass(slots=True, eq=False)
class Job:
    """Call exactly one of `answer` and `fail`. The broker is told once it has the answer."""

    session: Session
    model: str
    tail: str | None
    payload: bytes
    info: JobInfo
    qos: int
    results_topic: str
    reply_topic: str | None = None
    correlation: bytes | None = None
    receipt: Receipt | None = None
    retried: bool = False

    def answer(self, result: bytes, header_length: int = 0) -> None:
        props = b""
        if header_length or self.correlation is not None:
            user = {HEADER_LENGTH: str(header_length)} if header_length else None
            props = codec.properties(correlation=self.correlation, user=user)
        self.session.publish(
            self.reply_topic or self.results_topic,
            result,
            qos=self.qos,
            props=props,
            done=self._answered,
            lives=2,
        )

    def fail(self, code: str, error: str, job_id: str | None = None) -> None:
        body = {
            "id": (job_id or self._own_id() or self.info.id)[:_MAX_ID_CHARS],
            "model_name": self.model[:64],
            "code": code,
            "error": error[:_MAX_ERROR_CHARS],
        }
        if self.info.source is not None:
            body["source"] = self.info.source[:_MAX_ERROR_CHARS]
        self.session.publish(
            self.reply_topic or self.results_topic,
            json.dumps(body).encode(),
            qos=self.qos,
            props=codec.properties(correlation=self.correlation),
            done=self._answered if self.reply_topic else self._finished,
        )

    def _answered(self, error: ModeldropError | None) -> None:
        if error is None:
            if self.receipt:
                self.session.ack(self.receipt)
            return
        self.reply_topic = None
        code = Code.RESULT_TOO_LARGE if error.code == Code.TOO_LARGE else error.code
        self.fail(code, f"the result could not be published: {error}")

    def _finished(self, error: ModeldropError | None) -> None:
        if error:
            log.warning("%s: a job has no answer: %s", self.model, error)
        if self.receipt:
            self.session.ack(self.receipt)

    def _own_id(self) -> str | None:
        """Only a worker reads jobs, but the sender needs its id on our errors too."""
        leading = _LEADING_ID.match(self.payload)
        text = leading[1] + b"}" if leading else self.payload[:_MAX_PARSED_BYTES].lstrip()
        if text.startswith(b"{"):
            with contextlib.suppress(ValueError, RecursionError):
                found = json.JSONDecoder().raw_decode(text.decode(errors="replace"))[0].get("id")
                return str(found) if isinstance(found, str | int) else None
        return None
