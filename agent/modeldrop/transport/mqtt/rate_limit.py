"""Keeping under a broker's limit on publishes a second."""

import time

_BURST_S = 0.125


class TokenBucket:
    """A token bucket. With no rate, it never asks for a wait."""

    def __init__(self, per_s: float | None) -> None:
        self._step_s = 1 / per_s if per_s else 0.0
        self._due = 0.0
        self.is_limited = bool(per_s)

    def take(self) -> float:
        """Return 0 and count one message, or return the seconds until one may go."""
        if not self._step_s:
            return 0.0
        now = time.monotonic()
        if self._due > now:
            return self._due - now
        self._due = max(self._due, now - _BURST_S) + self._step_s
        return 0.0
