"""Streams' results at QoS 1, kept in order from the moment they exist until the broker has them.

Oldest first, a result is in `_sending`, in `_loaded`, only in the spool, or in `_fresh`. Results
are written to the spool once one has waited a second, whether the link is down or only stalled.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from modeldrop.aio import Backoff, uninterrupted, wait_for
from modeldrop.config.settings import Config
from modeldrop.device.jobs.job import error_body, id_in
from modeldrop.device.jobs.spool import Spool
from modeldrop.device.storage.durable import on_disk
from modeldrop.protocol.errors import Code, ModeldropError, Unavailable
from modeldrop.protocol.status import SpoolHealth
from modeldrop.protocol.topics import Topics
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.outbox import Outgoing
from modeldrop.transport.mqtt.session import Session
from modeldrop.worker.ipc import HEADER_LENGTH

log = logging.getLogger(__name__)

_BATCH_S = 1.0
_WINDOW, _WINDOW_BYTES = 20, 256 << 10
_READ_ROWS, _READ_BYTES = 256, 512 << 10
_FRESH_BYTES = 4 << 20
_SMALL_BYTES, _MAX_ATTEMPTS = 64 << 10, 5
"""A broker may hang up on a large message, so only a small one is tried without end."""


@dataclass(slots=True, eq=False)
class _Result:
    topic: str
    header_length: int
    payload: bytes
    since: float = 0.0
    row: int = 0
    """Its number in the spool, or 0 if it is not there."""
    message: Outgoing | None = None
    confirmed: bool = False

    @property
    def size(self) -> int:
        return len(self.payload) + len(self.topic) + 256


class Backlog:
    """Owns the spool, if there is one. Its session carries nothing that a job waits for."""

    def __init__(self, config: Config, session: Session) -> None:
        self._config, self.session = config, session
        session.on_connect, session.on_disconnect = self._send, self._rewind
        self._spool: Spool | None = None
        self._sending: deque[_Result] = deque()
        self._loaded: deque[_Result] = deque()
        self._fresh: deque[_Result] = deque()
        self._fresh_bytes = self._dropped = self._failures = 0
        self._last_row = self._read_row = self._done_row = self._deleted_row = 0
        self._evicted: set[int] = set()
        """Rows that gave way in the spool while they were in memory, and may yet arrive."""
        self._spooled = 0
        """How many of the waiting results are in the spool."""
        self._unread = self._is_open = self._opened = self._paused = False
        self._written_at = 0.0
        self._refusal: ModeldropError | None = None
        self._disk_error: ModeldropError | None = None
        self._wake, self._backoff = asyncio.Event(), Backoff(1.0, 30.0)

    def memory_bytes(self) -> int:
        return self._fresh_bytes + self.session.buffered_bytes

    def health(self) -> SpoolHealth:
        in_memory = len(self._fresh) + sum(not result.row for result in self._sending)
        return SpoolHealth(waiting=self._spooled + in_memory, dropped=self._dropped)

    def problems(self) -> list[ModeldropError]:
        stored = self._spool.problems if self._spool else []
        return [error for error in (self._refusal, self._disk_error, *stored) if error]

    def add(self, topic: str, payload: bytes, header_length: int) -> None:
        result = _Result(topic, header_length, payload, time.monotonic())
        self._fresh.append(result)
        self._fresh_bytes += result.size
        while self._fresh_bytes > _FRESH_BYTES and len(self._fresh) > 1:
            self._fresh_bytes -= self._fresh.popleft().size
            self._dropped += 1
        self._send()
        self._wake.set()

    async def flushed(self) -> None:
        """Before a stop, give the broker a moment. A backlog that is longer stays in the spool."""
        ends = time.monotonic() + (_BATCH_S if self._is_open else 5 * _BATCH_S)
        while self.session.link and self.health().waiting and time.monotonic() < ends:
            await asyncio.sleep(0.01)

    async def run(self, state_dir: Path) -> None:
        """Do the spool's work until cancelled, and then write what the broker does not have."""
        config = self._config
        if not config.spool_bytes:
            return
        spool = self._spool = Spool(
            state_dir / "spool", config.spool_bytes, config.limits.min_free_bytes
        )
        self._unread, backoff = True, Backoff(1.0, 60.0)
        try:
            while True:
                self._wake.clear()
                due_s = self._due_s()
                if not self._is_open:
                    await asyncio.sleep(backoff.next_s() if self._disk_error else 0)
                    await uninterrupted(self._open(spool))
                elif due_s is not None and due_s <= 0:
                    await uninterrupted(self._write(spool))
                elif self._unread and not self._loaded and self.session.link:
                    await self._read(spool)
                else:
                    await wait_for(self._wake, due_s)
        finally:
            if self._is_open and self._due_s() is not None:
                await uninterrupted(self._write(spool))
            await on_disk(spool.close)

    def _send(self) -> None:
        session, sending = self.session, self._sending
        # After a failure they go one at a time, so that the next one names its cause.
        while session.link and not self._paused:
            if len(sending) >= (1 if self._failures else min(_WINDOW, session.link.window)):
                return
            if sum(result.size for result in sending) > _WINDOW_BYTES:
                return
            if self._loaded:
                result = self._loaded.popleft()
            elif self._fresh and not self._unread:
                result = self._fresh.popleft()
                self._fresh_bytes -= result.size
            else:
                self._wake.set()
                return
            if (
                self._failures >= _MAX_ATTEMPTS
                and len(result.payload) > _SMALL_BYTES
                and not self._refusal
            ):
                why = "the connection kept ending while it was in flight"
                self._replace_with_error(result, Unavailable(Code.BROKER_UNREACHABLE, why))
            sending.append(result)
            self._publish(result)

    def _publish(self, result: _Result) -> None:
        user = {HEADER_LENGTH: str(result.header_length)} if result.header_length else None

        # A session may give its verdict at once, which must not re-enter `_send`.
        def later(error: ModeldropError | None) -> None:
            if error is None or self.session.link:  # `_rewind` sees to a lost connection
                asyncio.get_running_loop().call_soon(self._answered, result, error)

        result.message = self.session.publish(
            result.topic,
            result.payload,
            props=codec.properties(user=user),
            done=later,
            max_attempts=1,
        )

    def _answered(self, result: _Result, error: ModeldropError | None) -> None:
        if error is None or result not in self._sending:
            result.confirmed = error is None
        elif error.code == Code.TOO_LARGE:
            self._replace_with_error(result, error)
        else:
            # An ACL or a quota may be put right, so a refused result waits as in an outage.
            if not self._refusal:
                log.warning("streams' results wait: %s", error, extra={"code": error.code})
            self._refusal, self._paused = error, True
            self._rewind()
            asyncio.get_running_loop().call_later(self._backoff.next_s(), self._resume)
        while self._sending and self._sending[0].confirmed:
            if row := self._sending.popleft().row:
                self._done_row, self._spooled = row, self._spooled - 1
                self._evicted.discard(row)
                self._wake.set()
            self._failures, self._refusal = 0, None
            self._backoff.reset()
        self._send()

    def _replace_with_error(self, result: _Result, error: ModeldropError) -> None:
        address = Topics(self._config.prefix).parse(result.topic)
        why, job_id = f"the result could not be published: {error}", id_in(result.payload) or ""
        body = error_body(
            address.model if address else "", job_id, None, Code.RESULT_TOO_LARGE, why
        )
        if len(body) < len(result.payload):
            result.payload, result.header_length = body, 0
            if result in self._sending:
                self._publish(result)
        else:
            result.confirmed, self._dropped = True, self._dropped + 1

    def _resume(self) -> None:
        self._paused = False
        self._send()

    def _rewind(self) -> None:
        """Start again from the oldest result that is not confirmed."""
        self._failures += bool(self._sending)
        for result in reversed(self._sending):
            if result.message:
                self.session.withdraw(result.message)
            if not result.row:
                self._fresh.appendleft(result)
                self._fresh_bytes += result.size
        self._sending.clear()
        self._loaded.clear()
        self._count_lost(len(self._evicted))
        self._evicted.clear()
        self._unread |= self._is_open and self._read_row > self._done_row
        self._read_row = self._done_row
        self._wake.set()

    def _count_lost(self, rows: int) -> None:
        self._dropped, self._spooled = self._dropped + rows, self._spooled - rows

    def _due_s(self) -> float | None:
        """The time until the next commit, if there is anything to write or to delete."""
        if self._fresh_bytes > _FRESH_BYTES // 2:
            return 0.0
        unsaved = (r for r in itertools.chain(self._sending, self._fresh) if not r.row)
        times = [oldest.since] if (oldest := next(unsaved, None)) else []
        if self._done_row > self._deleted_row:
            times.append(self._written_at)
        return min(times) + _BATCH_S - time.monotonic() if times else None

    async def _open(self, spool: Spool) -> None:
        try:
            waiting, last, dropped = await on_disk(partial(spool.open, self._done_row))
        except ModeldropError as error:
            return self._on_disk_error(error)
        if waiting:
            self._rewind()
        self._last_row, self._spooled = max(self._last_row, last), waiting
        self._dropped = max(self._dropped, dropped) if self._opened else self._dropped + dropped
        self._is_open = self._opened = True
        self._unread, self._disk_error = bool(waiting), None
        for problem in spool.problems:
            log.error("%s", problem, extra={"code": problem.code})
        return self._send()

    async def _read(self, spool: Spool) -> None:
        after = self._read_row
        try:
            rows = await on_disk(partial(spool.read, after, _READ_ROWS, _READ_BYTES))
        except ModeldropError as error:
            return self._on_disk_error(error)
        if after == self._read_row:
            for number, row in rows:
                if row:
                    self._loaded.append(_Result(*row[1:], row=number))
                else:
                    log.error("a result in the spool is damaged", extra={"code": Code.DISK_ERROR})
                    self._evicted.discard(number)
                    self._count_lost(1)
                self._read_row = number
            self._unread = bool(rows)
        return self._send()

    async def _write(self, spool: Spool) -> None:
        sent = [result for result in self._sending if not result.row]
        batch, done = [*sent, *self._fresh], self._done_row
        for result in batch:
            result.row = self._last_row = self._last_row + 1
        self._read_row = sent[-1].row if sent else self._read_row
        self._unread |= bool(self._fresh)
        self._fresh.clear()
        self._fresh_bytes, self._spooled = 0, self._spooled + len(batch)
        rows = [(r.row, r.topic, r.header_length, r.payload) for r in batch]
        try:
            evicted = await on_disk(partial(spool.write, rows, done, self._dropped))
        except ModeldropError as error:
            for result in reversed(batch):
                if result.row > self._done_row:
                    result.row, self._spooled = 0, self._spooled - 1
                    if result not in self._sending:
                        self._fresh.appendleft(result)
                        self._fresh_bytes += result.size
            return self._on_disk_error(error)
        self._written_at, self._deleted_row = time.monotonic(), done
        self._evicted.update(row for row in evicted if self._done_row < row <= self._read_row)
        return self._count_lost(sum(row > self._read_row for row in evicted))

    def _on_disk_error(self, error: ModeldropError) -> None:
        if str(error) != str(self._disk_error):
            log.error("%s", error, extra={"code": error.code})
        self._disk_error, self._is_open, self._unread = error, False, False
        self._send()
