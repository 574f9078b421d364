"""An event loop in a thread of its own, for callers that are not asynchronous."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

from modeldrop.protocol.errors import Code, ModeldropError, Rejected

T = TypeVar("T")
log = logging.getLogger(__name__)

_INTERRUPT_S = 0.25
"""On Windows, Ctrl-C does not end a wait, so long waits are made of short ones."""


class _Closed(Rejected, RuntimeError):
    """Programs may catch either."""


def _closed() -> _Closed:
    return _Closed(Code.CLOSED, "the client is closed")


class LoopThread:
    """Owns two threads: the loop's, and one for callers' done-callbacks, which may block.

    Every future that `start` returns is settled, at the latest by `close`.
    """

    def __init__(self) -> None:
        self._loop = asyncio.SelectorEventLoop()  # Windows's default cannot watch a socket
        self._lock, self._closing, self._stopped = threading.Lock(), False, threading.Event()
        self._work: dict[concurrent.futures.Future[Any], asyncio.Task[Any]] = {}
        self._iterators: set[AsyncGenerator[Any]] = set()
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = _start_thread("modeldrop", self._loop.run_forever)
        self._callback_thread = _start_thread("modeldrop-callbacks", self._run_callbacks)

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        future: _Future[T] = _Future(self)
        with self._lock:
            if self._closing:
                work.close()
                raise _closed()
            self._loop.call_soon_threadsafe(self._begin, work, future)
        return future

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            self.check_may_block()
        except Rejected:
            work.close()
            raise
        future = self.start(work)
        try:
            return wait(future)
        except OSError as error:
            raise Rejected(Code.BAD_INPUT, f"{error.filename}: {error.strerror}") from error

    def iterate(self, items: AsyncGenerator[T]) -> Generator[T]:
        """`items` is closed when this generator is, or with the loop."""
        running = False

        async def step() -> list[T]:
            self._iterators.add(items)
            async for item in items:
                return [item]
            return []

        async def close() -> None:
            self._iterators.discard(items)
            await items.aclose()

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
            if not (running or self._is_loop_thread()):
                with contextlib.suppress(_Closed):
                    self.run(close())

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Fail what is unfinished, let it clean up, and then do `last`. Any thread may call it."""
        self.check_may_block()
        with self._lock:
            first, self._closing = not self._closing, True
        if first:
            try:
                asyncio.run_coroutine_threadsafe(self._shut(last), self._loop).result()
            finally:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()
                self._callbacks.put(None)
                self._stopped.set()
        self._stopped.wait()
        if threading.current_thread() is not self._callback_thread:
            self._callback_thread.join()

    def check_may_block(self) -> None:
        if self._is_loop_thread():
            raise Rejected(
                Code.BAD_INPUT,
                "on_progress runs on the client's own thread, so it cannot wait for the client: "
                "use submit, or hand the work to another thread",
            )

    def call_back(self, callback: Callable[[], object]) -> None:
        if self._is_loop_thread():
            self._callbacks.put(callback)
        else:
            callback()

    def _is_loop_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _run_callbacks(self) -> None:
        while callback := self._callbacks.get():
            try:
                callback()
            except Exception:
                log.exception("a done-callback failed")
            del callback  # it holds a result

    def _begin(self, work: Coroutine[Any, Any, T], future: concurrent.futures.Future[T]) -> None:
        task = self._work[future] = self._loop.create_task(work)
        task.add_done_callback(partial(self._finish, future))
        concurrent.futures.Future.add_done_callback(future, self._pass_on_cancellation)

    def _pass_on_cancellation(self, future: concurrent.futures.Future[T]) -> None:
        if future.cancelled() and (task := self._work.get(future)):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(task.cancel)

    def _finish(self, future: concurrent.futures.Future[T], task: asyncio.Task[T]) -> None:
        del self._work[future]
        error = _closed() if task.cancelled() else task.exception()
        if isinstance(error, ModeldropError):
            # These frames hold the job's payload, for as long as the caller keeps the future.
            error.__traceback__ = error.__context__ = None
        if not future.set_running_or_notify_cancel():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(task.result())

    async def _shut(self, last: Callable[[], Awaitable[None]]) -> None:
        # A second cancellation would cut short the first one's clean-up, such as a lease's return.
        tasks = set(self._work.values())
        await _end({task for task in tasks if not task.cancelling()}, tasks)
        for items in list(self._iterators):
            await items.aclose()
        await last()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await _end(others, others)


class _Future(concurrent.futures.Future[T]):
    """Keeps callers' callbacks, and their waits, off the loop's thread."""

    def __init__(self, owner: LoopThread) -> None:
        super().__init__()
        self._owner = owner

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        super().add_done_callback(lambda future: self._owner.call_back(partial(fn, future)))

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            self._owner.check_may_block()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._owner.check_may_block()
        return super().exception(timeout)


def wait(future: concurrent.futures.Future[T]) -> T:
    """Its result. Ctrl-C cancels it."""
    try:
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.exception(_INTERRUPT_S)
    except KeyboardInterrupt:
        future.cancel()
        raise
    return future.result()


def _start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


async def _end(cancel: set[asyncio.Task[Any]], wait_for: set[asyncio.Task[Any]]) -> None:
    for task in cancel:
        task.cancel()
    await asyncio.gather(*wait_for, return_exceptions=True)
