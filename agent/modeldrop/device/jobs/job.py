"""A job in the daemon's hands, and the way to send the answer that it is owed."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Protocol

from modeldrop.worker.ipc import JobInfo

_MAX_ERROR_CHARS = 2000
_MAX_ID_CHARS = 256
_MAX_PARSED_BYTES = 256 * 1024
_LEADING_ID = re.compile(rb'\s*(\{\s*"id"\s*:\s*"(?:[^"\\]|\\.){0,256}")')


class ReplyTo(Protocol):
    """Made by a job's source. It must not keep the job or its payload, which are then freed."""

    @property
    def congested(self) -> bool:
        """While true, the job is not started. Call the queue's `pump` when that ends."""

    @property
    def can_publish(self) -> bool:
        """False while `publish` should not be called, even though the answer would be kept."""

    def send_result(self, body: bytes, header_length: int) -> None:
        """`header_length` is the length of the JSON where bytes follow it, else 0."""

    def send_error(self, body: bytes) -> None: ...

    def publish(
        self, topic: str, payload: bytes, qos: int | None = None, user: dict[str, str] | None = None
    ) -> None:
        """Publish something about the job, such as its label. The default QoS is its answer's."""


@dataclass(slots=True, eq=False)
class Job:
    """Call exactly one of `answer` and `fail`."""

    model: str
    tail: str | None
    payload: bytes
    info: JobInfo
    reply_to: ReplyTo
    extra_bytes: int = 0
    """The memory that it holds besides its payload and what every job has."""
    held_bytes: int = 0
    """What its queue has counted for it."""
    retried: bool = False

    def answer(self, result: bytes, header_length: int = 0) -> None:
        self.reply_to.send_result(result, header_length)

    def fail(self, code: str, error: str, job_id: str | None = None) -> None:
        job_id = job_id or id_in(self.payload) or self.info.id
        self.reply_to.send_error(error_body(self.model, job_id, self.info.source, code, error))


def error_body(model: str, job_id: str, source: str | None, code: str, error: str) -> bytes:
    body = {
        "id": job_id[:_MAX_ID_CHARS],
        "model_name": model[:64],
        "code": code,
        "error": error[:_MAX_ERROR_CHARS],
    }
    if source is not None:
        body["source"] = source[:_MAX_ERROR_CHARS]
    return json.dumps(body).encode()


def id_in(payload: bytes) -> str | None:
    """The `id` of a job or an answer. Only workers decode jobs, but our errors need it too."""
    leading = _LEADING_ID.match(payload)
    text = leading[1] + b"}" if leading else payload[:_MAX_PARSED_BYTES].lstrip()
    if text.startswith(b"{"):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.JSONDecoder().raw_decode(text.decode(errors="replace"))[0].get("id")
            return str(found) if isinstance(found, str | int) else None
    return None
