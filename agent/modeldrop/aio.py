"""Small tools for asyncio: keyed tasks, back-off, and work that a cancellation waits for."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, TypeVar

from modeldrop.protocol.errors import ModeldropError

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` for work that uses MQTT: Windows's default loop cannot watch a socket."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(work)


class Slot:
    """Runs one task at a time. A new one starts once the one that it replaces has cleaned up."""

    def __init__(self) -> None:
        self.key: Hashable | None = None
        self._current: asyncio.Task[None] | None = None
        self._unfinished: set[asyncio.Task[None]] = set()

    def start(self, work: Callable[[], Awaitable[None]], key: Hashable | None = None) -> None:
        async def run(earlier: set[asyncio.Task[None]]) -> None:
            if earlier:
                await asyncio.wait(earlier)
            await work()

        self.cancel()
        self.key, self._current = key, asyncio.create_task(run(set(self._unfinished)))
        self._unfinished.add(self._current)
        self._current.add_done_callback(self._finished)

    def cancel(self) -> None:
        if self._current:
            self._current.cancel()
        self.key = self._current = None

    async def wait(self) -> None:
        if self._unfinished:
            await asyncio.wait(set(self._unfinished))

    async def clear(self) -> None:
        self.cancel()
        await self.wait()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._unfinished.discard(task)
        if not task.cancelled():
            task.result()  # an exception is a bug, which the loop's handler must see


class Backoff:
    """Pauses that double up to a limit. Jitter keeps a fleet from retrying all at once."""

    def __init__(self, first_s: float, last_s: float) -> None:
        self._first_s = self._next_s = first_s
        self._last_s = last_s

    def next_s(self, at_least_s: float = 0.0) -> float:
        pause_s, self._next_s = self._next_s, min(2 * self._next_s, self._last_s)
        return max(pause_s, at_least_s) * random.uniform(0.5, 1.0)

    def reset(self) -> None:
        self._next_s = self._first_s


async def wait_for(event: asyncio.Event, timeout_s: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Let `work` finish before a cancellation takes effect."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        # An expected failure no longer matters, but a bug always does.
        with contextlib.suppress(ModeldropError, OSError):
            task.result()
        raise
