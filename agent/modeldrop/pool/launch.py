"""Starting a worker process, with a socket for its frames and the end of what it has printed."""

import asyncio
import contextlib
import io
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from modeldrop import system

log = logging.getLogger(__name__)

# An allow list, so that no secret and no systemd socket reaches native code.
_INHERITED = (
    *("PATH", "LANG", "LC_", "TMPDIR", "PYTHON", "LD_LIBRARY_PATH", "OPENBLAS_", "QEMU_"),
    *("ALSA_", "SSL_CERT_FILE"),
    *("DYLD_", "SYSTEMROOT", "WINDIR", "PROCESSOR_", "TEMP", "TMP", "APPDATA", "USERPROFILE"),
)
_READ_BYTES = 64 * 1024
_SOCKET_BYTES = 1 << 20
_TAIL_BYTES = 400


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...

    def wait(self, timeout: float | None = None) -> int: ...


def launch(
    python: str, cpus: Collection[int], background: bool, module: str = "modeldrop.worker"
) -> "Child":
    """Raises OSError."""
    command = [python, "-P", "-m", module]
    child: Child
    if system.IS_LINUX:
        with channels() as (ours, output, (frames, printing)):
            streams = {"stdin": subprocess.DEVNULL, "stdout": printing, "stderr": printing}
            process = _start([*command, str(frames)], pass_fds=[frames], **streams)
        child = SocketChild(process, ours, output)
    else:
        pipe = subprocess.PIPE
        child = _PipeChild(_start(command, stdin=pipe, stdout=pipe, stderr=pipe))
    system.schedule_worker(child.process.pid, cpus, background)
    return child


@contextlib.contextmanager
def channels() -> Iterator[tuple[socket.socket, io.FileIO, tuple[int, int]]]:
    """Our ends of a child's socket and output pipe, and its ends, which are closed afterwards."""
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
        ours, other = socket.socketpair()
        on_failure.enter_context(ours)
        theirs.enter_context(other)
        for end in (ours, other):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        reading, writing = os.pipe()
        theirs.callback(os.close, writing)
        yield ours, on_failure.enter_context(io.FileIO(reading)), (other.fileno(), writing)
        on_failure.pop_all()


def _start(command: list[str], **streams: Any) -> subprocess.Popen[bytes]:
    inherited = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED)}
    return subprocess.Popen(
        command,
        # numpy's BLAS would start a thread per core, for nothing.
        env=inherited | {"OPENBLAS_NUM_THREADS": "1"},
        # A Ctrl-C is for the parent, which drains its workers first.
        start_new_session=True,
        **streams,
    )


class Child:
    """Frames written to `socket` reach the process. The socket reads as closed once it ends."""

    def __init__(self, process: Process, ours: socket.socket) -> None:
        self.process, self.socket, self._tail = process, ours, b""

    def last_output(self) -> str:
        """Call it once, after the process has ended."""
        return self._tail.decode(errors="replace")

    def discard(self) -> str:
        """End a process that holds no model, which takes no time, and give its last output."""
        self.process.kill()
        self.process.wait()
        self.socket.close()
        return self.last_output()

    def _printed(self, text: bytes) -> None:
        self._tail = (self._tail + text)[-_TAIL_BYTES:]
        log.debug("worker %d: %s", self.process.pid, text.decode(errors="replace").rstrip())


class SocketChild(Child):
    """The process has the other end of the socket, so frames cross with no further copy."""

    def __init__(self, process: Process, ours: socket.socket, output: io.FileIO) -> None:
        super().__init__(process, ours)
        self._output, self._loop = output, asyncio.get_running_loop()
        os.set_blocking(output.fileno(), False)
        self._loop.add_reader(output.fileno(), self._read_output)

    def last_output(self) -> str:
        self._read_output()
        self._loop.remove_reader(self._output.fileno())
        self._output.close()
        return super().last_output()

    def _read_output(self) -> None:
        if text := self._output.read(_READ_BYTES):
            self._printed(text)
        elif text is not None:
            self._loop.remove_reader(self._output.fileno())


class _PipeChild(Child):
    """Threads copy between the socket and the process's standard streams.

    Windows can neither pass a socket to a child by its number nor poll a pipe.
    """

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(process, ours)
        self._popen = process
        if theirs.family in (socket.AF_INET, socket.AF_INET6):
            theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._theirs = theirs
        self._printing = _in_thread(self._copy_output)
        self._requests = _in_thread(self._copy_requests)
        _in_thread(self._copy_replies)

    def _copy_output(self) -> None:
        assert self._popen.stderr
        with self._popen.stderr as pipe:
            while text := os.read(pipe.fileno(), _READ_BYTES):
                self._printed(text)

    def _copy_requests(self) -> None:
        assert self._popen.stdin
        with contextlib.suppress(OSError), self._popen.stdin as pipe:
            while data := self._theirs.recv(_READ_BYTES):
                pipe.write(data)
                pipe.flush()

    def _copy_replies(self) -> None:
        assert self._popen.stdout
        with self._theirs, self._popen.stdout as pipe, contextlib.suppress(OSError):
            while data := os.read(pipe.fileno(), _READ_BYTES):
                self._theirs.sendall(data)
            # The last output explains a crash, so it must be in before the socket says so.
            self._printing.join(1.0)
            self._theirs.shutdown(socket.SHUT_WR)
            self._requests.join()


def _in_thread(copy: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=copy, name="worker-pipe", daemon=True)
    thread.start()
    return thread
