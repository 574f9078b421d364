"""An event loop in a thread of its own, for callers that are not asynchronous."""

import asyncio
import concurrent.futures
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

from modeldrop.protocol.errors import Code, Rejected

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.SelectorEventLoop()  # Windows's default cannot watch a socket
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="modeldrop", daemon=True
        )
        self._thread.start()
        self._work: set[asyncio.Task[Any]] = set()
        self._iterators: set[AsyncGenerator[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("the client is closed")
        return asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise
        except OSError as error:
            raise Rejected(Code.BAD_INPUT, f"{error.filename}: {error.strerror}") from error

    def iterate(self, items: AsyncGenerator[T]) -> Generator[T]:
        """`items` is closed when this generator is, or with the loop."""
        running = False

        async def step() -> list[T]:
            async for item in items:
                return [item]
            return []

        self._iterators.add(items)
        try:
            while True:
                running = True
                found = self.run(step())
                running = False
                if not found:
                    return
                yield found[0]
        finally:
            # If it was interrupted, its cancellation closes it.
            if not (
                running or self._loop.is_closed() or threading.current_thread() is self._thread
            ):
                self._iterators.discard(items)
                self.run(items.aclose())

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Cancel what is unfinished, let it tidy up, and then do `last`."""
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._shut(last), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _tracked(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._work.add(task)
        try:
            return await work
        finally:
            self._work.discard(task)

    async def _shut(self, last: Callable[[], Awaitable[None]]) -> None:
        # A second cancellation would cut short the first one's tidying, such as a lease's return.
        await _end({task for task in self._work if not task.cancelling()}, self._work)
        for items in list(self._iterators):
            await items.aclose()
        await last()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await _end(others, others)


async def _end(cancel: set[asyncio.Task[Any]], wait_for: set[asyncio.Task[Any]]) -> None:
    for task in cancel:
        task.cancel()
    await asyncio.gather(*wait_for, return_exceptions=True)
