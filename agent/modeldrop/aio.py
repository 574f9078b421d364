"""Background work that follows a key, and waits with an optional end."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, TypeVar

from modeldrop.protocol.errors import ModeldropError

T = TypeVar("T")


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
