"""Publishing what the device says about itself, without ever piling it up on a poor link."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from modeldrop.device.model.state import Attempt
from modeldrop.protocol.clock import wall_time
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.phases import REFUSED
from modeldrop.protocol.schema import Schema
from modeldrop.protocol.status import Event
from modeldrop.protocol.topics import Topics
from modeldrop.transport.mqtt.session import Session

log = logging.getLogger(__name__)

_MAX_EVENTS = 200
_REFUSALS_PER_MINUTE = 60
_MAX_DETAIL_CHARS = 2000


class RetainedPublisher:
    """A retained topic that follows a value, with at most one message in flight."""

    def __init__(
        self,
        session: Session,
        topic: str,
        value: Callable[[], Schema],
        *,
        min_interval_s: float = 0.0,
        props: bytes = b"",
    ) -> None:
        self._session, self._topic, self._value = session, topic, value
        self._min_interval_s, self._props = min_interval_s, props
        self._published: bytes | None = None
        self._stale = self._busy = False
        self._not_before = 0.0
        self.refusal: ModeldropError | None = None

    def changed(self, *, again: bool = False) -> None:
        """With `again`, publish even the same value: the broker may have lost it."""
        self._stale = True
        if again:
            self._published = None
        if not self._busy and self._session.link:
            self._busy = True
            loop = asyncio.get_running_loop()
            loop.call_at(max(self._not_before, loop.time()), self._publish)

    def _publish(self) -> None:
        self._stale, payload = False, self._value().encode()
        if payload == self._published:
            self._busy = False
            return
        self._published, self._not_before = payload, time.monotonic() + self._min_interval_s
        self._session.publish(self._topic, payload, retain=True, props=self._props, done=self._done)

    def _done(self, error: ModeldropError | None) -> None:
        if error and not self.refusal:
            log.warning("%s", error, extra={"code": error.code})
        self._busy, self.refusal = False, error
        if self._stale:
            self.changed()


class Events:
    """Each event goes to the log and to the broker. Offline, the newest ones wait."""

    def __init__(self, session: Session, topics: Topics, device: str) -> None:
        self._session, self._topic, self._device = session, topics.events(device), device
        self._waiting: deque[bytes] = deque(maxlen=_MAX_EVENTS)
        self._refusals: deque[float] = deque(maxlen=_REFUSALS_PER_MINUTE)

    def phase(self, model: str, attempt: Attempt) -> None:
        why = f": {attempt.code}: {attempt.detail}" if attempt.code else ""
        log.log(
            logging.WARNING if attempt.code or attempt.phase in REFUSED else logging.INFO,
            "%s %s: %s%s",
            *(model, attempt.version, attempt.phase, why),
            extra={"model": model, "version": attempt.version, "code": attempt.code},
        )
        fields = {"target", "sequence", "version", "phase", "code", "detail"}
        self._emit(model=model, event="phase", **attempt.model_dump(include=fields))

    def managed(self, kind: str, detail: str, code: str | None = None, **fields: Any) -> None:
        """`kind` is `trust`, `settings` or `request`."""
        log.log(logging.WARNING if code else logging.INFO, "%s", detail, extra={"code": code})
        self._emit(model="", event=kind, code=code, detail=detail[:_MAX_DETAIL_CHARS], **fields)

    def refused(
        self, model: str, target: str, envelope: str, error: ModeldropError, what: str = ""
    ) -> bool:
        """`what` names a document that is no deployment. False if there have been too many."""
        # Anyone who can write the topic can cause these, and each costs the log and the link.
        now, recent = time.monotonic(), self._refusals
        if len(recent) == recent.maxlen and now - recent[0] < 60:
            return False
        recent.append(now)
        subject = f"refused {what}" if what else f"{model}: refused a deployment for {target}"
        extra = {"model": model, "code": error.code}
        log.warning("%s: %s: %s", subject, error.code, error, extra=extra)
        detail = (f"{what}: {error}" if what else error.message)[:_MAX_DETAIL_CHARS]
        self._emit(
            model=model,
            event="refused",
            target=target,
            envelope=envelope,
            code=error.code,
            detail=detail,
        )
        return True

    def flush(self) -> None:
        while self._waiting and self._session.link and not self._session.congested:
            self._session.publish(self._topic, self._waiting.popleft())

    def _emit(self, **fields: Any) -> None:
        self._waiting.append(Event(time=wall_time(), device=self._device, **fields).encode())
        self.flush()
