"""Finding out when a broker waits for our acknowledgements before it sends more.

A broker keeps only so many QoS 1 messages in flight, and does not say how many: our Receive
Maximum is just a ceiling. Acknowledgements go in order, so one slow job can fill that window and
stop all others. Acknowledging a job early opens it, but the job then does not survive a crash.

So we do that only on evidence. When we owe as many as the broker has ever let us, and the oldest
is not moving, we send ourselves a QoS 1 probe. If it comes back, the window is larger. If the
broker takes it and does not deliver it, the window is full.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable

from modeldrop.transport.mqtt.acks import Receipt
from modeldrop.transport.mqtt.connect import RECEIVE_MAXIMUM

_MOST_OWED = RECEIVE_MAXIMUM - 5000
_STUCK_S = 0.01
"""Short, because a burst soon overflows the broker's queue behind a full window."""
_ANSWER_STUCK_S = 2.0
_MAX_PROBE_GAP_S = 2.0
_MIN_GRACE_S, _MAX_GRACE_S = 0.025, 1.0
_SHRUNK_OWED, _SHRUNK_SILENCE_S = 8, 1.0
"""A window may shrink. With this many owed, this much silence is also worth one probe."""

SendProbe = Callable[[bytes, Callable[[], None]], None]
"""Publishes a payload to ourselves, and calls back once the broker has taken or refused it."""


class Window:
    """One connection's window. With no way to probe, a stuck job is taken to have filled it."""

    def __init__(
        self,
        owed: deque[Receipt],
        send_probe: SendProbe | None,
        is_busy: Callable[[], bool],
        on_full: Callable[[], None],
    ) -> None:
        self.keep = _MOST_OWED
        """How many acknowledgements may be owed now."""
        self.shown = 0
        """The most that the broker has had in flight."""
        self.echo_s = 0.0
        """How long the broker takes to send us a message of our own, where that is known."""
        self._owed, self._send_probe = owed, send_probe
        self._is_busy, self._on_full = is_busy, on_full
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._probe: bytes | None = None
        self._last_job = 0.0

    def arrived(self, payload: bytes) -> None:
        """Call it for each QoS 1 message, once that is owed."""
        owed, now = len(self._owed), self._loop.time()
        if owed > self.shown:
            self.shown = owed
        if self._probe is None:
            self._last_job = now
            if owed == self.shown or owed >= _SHRUNK_OWED:
                # A large window takes longer to fill, and is not worth a probe every few jobs.
                pause_s = min(0.25, _STUCK_S * (1 + owed // 64))
                if self._timer is None or self._timer.when() > now + pause_s:
                    self._after(pause_s, self._check)
        elif payload == self._probe:
            self._resume()
        else:
            self._last_job = now

    def close(self) -> None:
        self._probe = None
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer, owed, now = None, self._owed, self._loop.time()
        if not owed or len(owed) < min(self.shown, _SHRUNK_OWED):
            return
        due = owed[0].arrived + (_ANSWER_STUCK_S if owed[0].answered else _STUCK_S)
        if len(owed) < self.shown:
            due = max(due, self._last_job + _SHRUNK_SILENCE_S)
        if due > now or self._is_busy():
            self._after(max(due - now, _STUCK_S if due > now else 0.1), self._check)
            return
        probe = self._probe = b"window " + secrets.token_hex(8).encode()
        oldest = owed[0]

        def taken() -> None:
            if self._probe is probe:
                trip_s = max(self._loop.time() - now, self.echo_s)
                self._await_probe(oldest, min(_MAX_GRACE_S, max(_MIN_GRACE_S, 2 * trip_s)))

        if self._send_probe:
            self._send_probe(probe, taken)
        else:
            self._open(oldest, 0.0)

    def _await_probe(self, oldest: Receipt, grace_s: float) -> None:
        shown = self.shown

        def overdue() -> None:
            if self.shown > shown or self._is_busy():
                self._await_probe(oldest, grace_s)
            else:
                self._open(oldest, grace_s)

        self._after(grace_s, overdue)

    def _open(self, oldest: Receipt, grace_s: float) -> None:
        """Keep half of the window free until the probe comes, behind all that the broker held."""
        if self._owed and self._owed[0] is oldest:
            self.shown = len(self._owed)
        self.keep = self.shown // 2
        # A broker whose queue is full drops the probe too.
        self._after(1.0 + 10 * grace_s, self._resume)
        self._on_full()

    def _resume(self) -> None:
        self.close()
        self._timer, self.keep = None, _MOST_OWED
        # The probe may have taken the last place, so ask again, less often as the silence lasts.
        silent_s = self._loop.time() - self._last_job
        if len(self._owed) == self.shown or silent_s < _SHRUNK_SILENCE_S:
            self._after(min(_MAX_PROBE_GAP_S, max(_STUCK_S, 8 * silent_s)), self._check)

    def _after(self, pause_s: float, then: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(pause_s, then)
