"""When live jobs were running, so that timings that shared the CPU with one can be discarded."""

import contextlib
import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator

Span = tuple[float, float]
"""In `perf_counter` time, which processes share. On Windows, `monotonic` ticks every 16 ms."""


class Activity:
    def __init__(self) -> None:
        self._running = 0
        self._changed = -math.inf
        self._busy: list[Span] | None = None

    def begin(self) -> None:
        if not self._running:
            self._changed = time.perf_counter()
        self._running += 1

    def end(self) -> None:
        self._running -= 1
        if not self._running:
            now = time.perf_counter()
            if self._busy is not None:
                self._busy.append((self._changed, now))
            self._changed = now

    def quiet_for(self, seconds: float) -> bool:
        return not self._running and time.perf_counter() - self._changed >= seconds

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._busy = []
        try:
            yield
        finally:
            self._busy = None

    def undisturbed(self, spans: Iterable[Span]) -> list[Span]:
        """Those of `spans`, timed while recording, that overlap no live job."""
        busy = [*(self._busy or ()), (self._changed if self._running else math.inf, math.inf)]
        ends = [end for _, end in busy]
        return [(start, end) for start, end in spans if busy[bisect_left(ends, start)][0] > end]
