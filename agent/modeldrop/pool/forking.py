"""Starting workers from a fork server, so that they start quickly and share its memory."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection

from modeldrop import system
from modeldrop.pool.launch import Child, SocketChild, channels, launch
from modeldrop.worker.ipc import FORKED

LINGER_S = 3.0
"""A lone worker has nothing to share, so its server ends after this long without a fork."""


class ForkServer:
    """The workers become this process's own children, so they outlive the server."""

    def __init__(self) -> None:
        self._server: Child | None = None
        self._outdated = False
        self._workers: list[_Adopted] = []
        self._lock = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None

    async def launch(
        self, runtime: str, cpus: Collection[int], background: bool, timeout_s: float
    ) -> Child:
        """Raises OSError."""
        if not system.can_adopt_orphans():
            return launch(sys.executable, cpus, background)
        forking = asyncio.create_task(self._fork(runtime, timeout_s))
        try:
            child = await asyncio.shield(forking)
        except asyncio.CancelledError:
            forking.add_done_callback(_discard)
            raise
        system.schedule_worker(child.process.pid, cpus, background)
        return child

    def renew(self) -> None:
        """Later workers get the libraries that are installed by then, and the CPUs of then."""
        self._outdated = True

    def stop(self) -> str:
        """Returns the end of what the server printed."""
        server, self._server, self._outdated = self._server, None, False
        return server.discard() if server else ""

    async def _fork(self, runtime: str, timeout_s: float) -> Child:
        async with self._lock:
            if self._outdated or (self._server and _has_ended(self._server)):
                self.stop()
            server = self._server or launch(
                sys.executable, (), False, "modeldrop.worker.fork_server"
            )
            self._server, loop = server, asyncio.get_running_loop()
            server.socket.setblocking(False)
            with channels() as (ours, output, theirs), system.adopting_orphans():
                try:
                    socket.send_fds(server.socket, [runtime.encode()], theirs)
                    async with asyncio.timeout(timeout_s):
                        reply = await loop.sock_recv(server.socket, FORKED.size)
                except (ConnectionError, TimeoutError):
                    reply = b""
                if not reply:
                    said = self.stop().strip().rpartition("\n")[2]
                    raise OSError(f"the fork server failed: {said or 'it gave no answer'}")
            worker = _Adopted(
                FORKED.unpack(reply)[0], lambda: loop.call_soon_threadsafe(self._linger)
            )
            self._workers.append(worker)
            self._linger()
            return SocketChild(worker, ours, output)

    def _linger(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(LINGER_S, self._stop_if_needless)

    def _stop_if_needless(self) -> None:
        self._workers = [worker for worker in self._workers if worker.status is None]
        if len(self._workers) < 2 and not self._lock.locked():
            self.stop()


class _Adopted:
    """A child that `subprocess` did not start. `wait` may be called from another thread."""

    def __init__(self, pid: int, on_end: Callable[[], object]) -> None:
        self.pid, self._on_end = pid, on_end
        self.status: int | None = None
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        with self._lock:
            if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.status = os.waitstatus_to_exitcode(ended[1])
                self._on_end()
            return self.status

    def kill(self) -> None:
        # Until it is waited for, its id cannot go to another process.
        with self._lock:
            if self.status is None:
                os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.002)
        return status


def _has_ended(child: Child) -> bool:
    return child.process.poll() is not None


def _discard(forking: asyncio.Task[Child]) -> None:
    if not forking.cancelled() and not forking.exception():
        forking.result().discard()
