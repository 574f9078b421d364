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
    """Holds at most one task, which runs for as long as its key stays the same."""

    def __init__(self) -> None:
        self.key: Hashable | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    async def keep(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if key != self.key or not self.busy:
            await self.clear()
            self.key, self._task = key, asyncio.create_task(work())
            self._task.add_done_callback(_raise_bugs)

    async def clear(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self.key = self._task = None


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


def _raise_bugs(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        task.result()
