"""Finding out when a broker waits for our acknowledgements before it sends more.

A broker keeps only so many QoS 1 messages in flight, and does not say how many: our Receive
Maximum is just a ceiling. Acknowledgements go in order, so one slow job can fill that window and
stop all others. Acknowledging a job early opens it, but the job then does not survive a crash.

So we do that only on evidence. When we owe as many as the broker has ever let us, and the oldest
is not moving, we send ourselves a QoS 1 probe. If it comes back, the window is larger. If the
broker takes it and does not deliver it, the window is full.
"""

import asyncio
import math
import secrets
from collections import deque
from collections.abc import Callable

from modeldrop.transport.mqtt.acks import Receipt
from modeldrop.transport.mqtt.connect import RECEIVE_MAXIMUM

_MOST_OWED = RECEIVE_MAXIMUM - 5000
_MOST_OWED_IF_SMALL = 500
"""Once a window is known to be smaller. Mosquitto 2.0.11 counts what it sends beyond its window
against its queue of 1,000, and then drops jobs."""
_STUCK_S = 0.01
"""Short, because a burst soon overflows the broker's queue behind a full window."""
_ANSWER_STUCK_S = 2.0
_MAX_PROBE_GAP_S = 2.0
_MIN_GRACE_S, _MAX_GRACE_S = 0.025, 1.0
_RARE_WINDOW, _RARE_GRACE_S = 8, 0.25
"""So small a window is less likely than a probe that is merely late."""
_OPEN_S = 1.0
_TRUSTED = 16
"""Mosquitto 2.0.11 overruns its window in a burst and keeps to it afterwards. So a larger window
is believed only once it has been found full twice at the same size."""
_SHRUNK_OWED, _SHRUNK_SILENCE_S = 4, 1.0
"""In case the window is less than it showed, this many owed in this much silence get one probe."""

SendProbe = Callable[[bytes, Callable[[], None]], None]
"""Publishes a payload to ourselves, and calls back once the broker has taken or refused it."""


class Window:
    """One connection's window. With no way to probe, a stuck job is taken to have filled it."""

    def __init__(
        self,
        owed: deque[Receipt],
        send_probe: SendProbe | None,
        is_busy: Callable[[], bool],
        send_acks: Callable[[], None],
        most_owed: int | None = None,
    ) -> None:
        self.most_owed = most_owed or _MOST_OWED
        """A ceiling, which the next connection takes over."""
        self.keep = self.most_owed
        """How many acknowledgements may be owed now."""
        self.is_probing = False
        """While set, acknowledge nothing, since that would make room for the probe."""
        self.echo_s = 0.0
        """How long the broker takes to send us a message of our own, where that is known."""
        self._owed, self._send_probe = owed, send_probe
        self._is_busy, self._send_acks = is_busy, send_acks
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self._probe: bytes | None = None
        self._last_job = 0.0
        self._shown, self._trusted, self._last_full = 0, _TRUSTED, 0

    def arrived(self, payload: bytes, now: float) -> None:
        """Call it for each QoS 1 message, once that is owed."""
        owed = len(self._owed)
        if self._shown < owed <= self._trusted:
            self._shown = owed
        if self._probe is None:
            self._last_job = now
            if (owed >= self._shown or owed >= _SHRUNK_OWED) and self._due > now + _STUCK_S:
                # A large window takes longer to fill, and is not worth a probe every few jobs.
                pause_s = min(0.25, _STUCK_S * (1 + owed // 64))
                if self._due > now + pause_s:
                    self._after(pause_s, self._check)
        elif payload != self._probe:
            self._last_job = now
        elif self.is_probing:
            self._resume()

    def close(self) -> None:
        self._probe, self.is_probing = None, False
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._due, owed, now = math.inf, self._owed, self._loop.time()
        if not owed or len(owed) < min(self._shown, _SHRUNK_OWED):
            return
        due = owed[0].arrived + (_ANSWER_STUCK_S if owed[0].answered else _STUCK_S)
        if len(owed) < self._shown:
            due = max(due, self._last_job + _SHRUNK_SILENCE_S)
        if due > now or self._is_busy():
            # The oldest may change meanwhile, to one that is due sooner.
            self._after(_STUCK_S if due - now < 2 * _STUCK_S else 10 * _STUCK_S, self._check)
            return
        probe = self._probe = b"window " + secrets.token_hex(8).encode()

        def taken() -> None:
            if self._probe is probe:
                trip_s = max(self._loop.time() - now, self.echo_s)
                is_rare = len(owed) < _RARE_WINDOW and len(owed) != self._last_full
                least_s = _RARE_GRACE_S if is_rare else _MIN_GRACE_S
                self._await_probe(min(_MAX_GRACE_S, max(least_s, 2 * trip_s)))

        if self._send_probe:
            self.is_probing = True
            self._send_probe(probe, taken)
        else:
            self._open(0.0)

    def _await_probe(self, grace_s: float) -> None:
        self._after(
            grace_s, lambda: (self._await_probe if self._is_busy() else self._open)(grace_s)
        )

    def _open(self, grace_s: float) -> None:
        """The window is full. Keep half of it free for a while, to take what the broker holds."""
        size = len(self._owed)
        if size < _MOST_OWED_IF_SMALL:
            self.most_owed = _MOST_OWED_IF_SMALL
        self._trusted = max(_TRUSTED, size if size == self._last_full else 0)
        self._shown, self._last_full = min(size, self._trusted), size
        self.keep, self.is_probing = min(size // 2, self._shown), False
        self._after(_OPEN_S + 10 * grace_s, self._resume)
        self._send_acks()

    def _resume(self) -> None:
        self.close()
        self._due, self.keep = math.inf, self.most_owed
        # The probe may have taken the last place, so ask again, less often as the silence lasts.
        silent_s = self._loop.time() - self._last_job
        if len(self._owed) >= self._shown or silent_s < _SHRUNK_SILENCE_S:
            self._after(min(_MAX_PROBE_GAP_S, max(_STUCK_S, 8 * silent_s)), self._check)

    def _after(self, pause_s: float, then: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(pause_s, then)
        self._due = self._timer.when()
