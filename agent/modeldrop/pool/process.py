"""One worker process, seen from its parent: requests in order, each under a deadline."""

import asyncio
import contextlib
import logging
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self, cast

from modeldrop.pool import replies
from modeldrop.pool.forking import ForkServer
from modeldrop.pool.launch import Child, launch
from modeldrop.protocol.errors import Code, error_for
from modeldrop.transport import LARGE_PAYLOAD_BYTES
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Failure, Kind

log = logging.getLogger(__name__)

DEFAULT_LIMITS = ipc.Limits(
    max_tensor_bytes=256 << 20,
    max_picture_pixels=50_000_000,
    max_result_bytes=16 << 20,
    max_sequences=16,
    sequence_idle_s=60.0,
)
_BUFFER_BYTES = 64 * 1024


class Reply(NamedTuple):
    meta: Any
    body: bytes


Outcome = Reply | Failure | None
"""None: the worker ended before it began this request."""


class Worker(asyncio.BufferedProtocol):
    """Make one with `start`, and always `stop` it."""

    loaded: ipc.Loaded
    _cause: Failure
    _transport: asyncio.Transport

    def __init__(self, child: Child, limits: ipc.Limits) -> None:
        self.pid = child.process.pid
        self.alive = True
        self.died_busy = False
        self.on_death: Callable[[Worker, Failure], None] | None = None
        self.pending: deque[tuple[Callable[[Outcome], None], float, Kind]] = deque()
        self._max_reply_bytes = {kind: replies.max_bytes(kind, limits) for kind in Kind}
        self._child, self._process = child, child.process
        self._loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._filled = 0
        self._unsent: list[bytes] = []
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._killed_for: Failure | None = None
        self._ended = asyncio.Event()
        self._reaper: asyncio.Task[None] | None = None

    @classmethod
    async def start(
        cls,
        load: ipc.Load,
        *,
        timeout_s: float = 120.0,
        cpus: Collection[int] = (),
        background: bool = False,
        python: str = sys.executable,
        forks: ForkServer | None = None,
    ) -> Self:
        """Start a process and load the model. A `background` worker yields the CPU to any other."""
        try:
            if forks:
                child = await forks.launch(load["runtime"], cpus, background, timeout_s)
            else:
                child = launch(python, cpus, background)
        except OSError as error:
            raise error_for(Code.MODEL_UNAVAILABLE, f"cannot start a worker: {error}") from None
        worker = cls(child, load["limits"])
        connecting = asyncio.ensure_future(
            worker._loop.create_connection(lambda: worker, sock=child.socket)
        )
        try:
            await asyncio.shield(connecting)
            if not worker.alive:
                await worker._ended.wait()
                raise error_for(*worker._cause[:2])
            worker.loaded = (await worker.call(Kind.LOAD, load, timeout_s=timeout_s)).meta
        except BaseException:
            await worker.stop()
            raise
        return worker

    def send(
        self, kind: Kind, meta: Any, body: bytes, timeout_s: float, done: Callable[[Outcome], None]
    ) -> None:
        """Queue a request on a live worker. Its time starts when those before it are answered."""
        self.pending.append((done, timeout_s, kind))
        head = ipc.head(kind, meta, len(body))
        if len(self.pending) == 1:
            self._watch(timeout_s)
            # A large copy costs more in page faults than a second system call does.
            large = len(body) > LARGE_PAYLOAD_BYTES
            for part in (head, memoryview(body)) if large else (head + body,):
                self._transport.write(part)
            return
        # It has work in hand, so these can share a system call with those that follow.
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += head, body

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            self._transport.write(b"".join(unsent))

    async def call(self, kind: Kind, meta: Any, body: bytes = b"", *, timeout_s: float) -> Reply:
        """Send a request and wait for it. A failure is raised."""
        outcome: Outcome = None
        if self.alive:
            future: asyncio.Future[Outcome] = self._loop.create_future()
            self.send(
                kind,
                meta,
                body,
                timeout_s,
                lambda o: None if future.done() else future.set_result(o),
            )
            outcome = await future
        if isinstance(outcome, Reply):
            return outcome
        failure = outcome or Failure(Code.WORKER_CRASHED, "the worker has ended")
        raise error_for(failure.code, failure.error)

    def kill(self) -> None:
        """A worker holds nothing worth saving, so it is never asked to end."""
        self.on_death = None
        self._process.kill()

    async def stop(self) -> None:
        self.kill()
        await self._ended.wait()

    def _watch(self, timeout_s: float) -> None:
        # One timer that re-arms itself costs less than a timer for each job.
        self._deadline = self._loop.time() + timeout_s
        if self._timer is None or self._timer.when() > self._deadline:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(self._deadline, self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer = None
        if not self.pending:
            return
        if self._loop.time() < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._check_deadline)
        else:
            self._kill(Code.TIMEOUT, f"the worker gave no answer in {self.pending[0][1]:g} s")

    def _kill(self, code: Code, why: str) -> None:
        self._killed_for = Failure(code, why)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        buffer, start, filled = self._buffer, 0, self._filled + nbytes
        needed = 0
        while filled - start >= ipc.HEADER.size:
            kind, meta_bytes, body_bytes = ipc.HEADER.unpack_from(buffer, start)
            body_at = start + ipc.HEADER.size + meta_bytes
            end = body_at + body_bytes
            if not self.pending or end - start > self._max_reply_bytes[self.pending[0][2]]:
                return self._kill(Code.WORKER_CRASHED, "the worker sent more than it was asked for")
            if end > filled:
                needed = end - start
                break
            read = replies.reader(self.pending[0][2] if kind == Kind.DONE else Kind.FAILED)
            try:
                meta = read(bytes(buffer[start + ipc.HEADER.size : body_at]))
            except ValueError:
                return self._kill(Code.WORKER_CRASHED, "the worker sent a malformed reply")
            start = end
            done = self.pending.popleft()[0]
            if self.pending:
                self._watch(self.pending[0][1])
            done(Reply(meta, bytes(buffer[body_at:end])) if kind == Kind.DONE else meta)
        self._filled = filled - start
        size = max(needed, _BUFFER_BYTES)
        if size != len(buffer):
            self._buffer = memoryview(bytearray(size))
        elif not start:
            return None
        self._buffer[: self._filled] = buffer[start:filled]
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        self.alive = False
        if self._timer:
            self._timer.cancel()
        self._reaper = self._loop.create_task(self._reap())

    async def _reap(self) -> None:
        if not self._killed_for:
            # The socket closes a moment before the exit status is known.
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, 1.0)
        self._process.kill()
        status = await asyncio.to_thread(self._process.wait)
        output = self._child.last_output()
        if output.strip() and (status or self.pending) and not self._killed_for:
            log.info("worker %d ended, and last printed: %s", self._process.pid, output.strip())
        failure = self._cause = self._killed_for or self._explain(status, output)
        pending, self.pending = self.pending, deque()
        self.died_busy = bool(pending)
        self._ended.set()
        if self.on_death:
            self.on_death(self, failure)
        for position, (done, *_) in enumerate(pending):
            done(None if position else failure)

    def _explain(self, status: int, output: str) -> Failure:
        how = f"died of {signal.strsignal(-status)}" if status < 0 else f"exited with {status}"
        lines = output.splitlines()
        said = [line for line in lines if line.strip() and not line.startswith("INFO")]
        return Failure(Code.WORKER_CRASHED, f"the worker {how}" + (f": {said[-1]}" if said else ""))
