"""Starting a worker process, with a socket for its frames and the end of what it has printed."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Collection
from typing import Any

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


def launch(
    python: str, cpus: Collection[int], background: bool, module: str = "modeldrop.worker"
) -> "Child":
    """Raises OSError."""
    command = [python, "-P", "-m", module]
    ours, theirs = socket.socketpair()
    try:
        child = (_SocketChild if system.IS_LINUX else _PipeChild)(command, ours, theirs)
    except OSError:
        ours.close()
        theirs.close()
        raise
    system.schedule_worker(child.process.pid, cpus, background)
    return child


class Child:
    """Frames written to `socket` reach the process. The socket reads as closed once it ends."""

    def __init__(
        self, command: list[str], ours: socket.socket, *arguments: str, **streams: Any
    ) -> None:
        self.socket, self._tail = ours, b""
        inherited = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED)}
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            [*command, *arguments],
            # numpy's BLAS would start a thread per core, for nothing.
            env=inherited | {"OPENBLAS_NUM_THREADS": "1"},
            # A Ctrl-C is for the parent, which drains its workers first.
            start_new_session=True,
            **streams,
        )

    def last_output(self) -> str:
        """Call it once, after the process has ended."""
        return self._tail.decode(errors="replace")

    def _printed(self, text: bytes) -> None:
        self._tail = (self._tail + text)[-_TAIL_BYTES:]
        log.debug("worker %d: %s", self.process.pid, text.decode(errors="replace").rstrip())


class _SocketChild(Child):
    """The process inherits the other end of the socket, so frames cross with no further copy."""

    def __init__(self, command: list[str], ours: socket.socket, theirs: socket.socket) -> None:
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            super().__init__(
                command,
                ours,
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
            )
        assert self.process.stdout
        self._output, self._loop = self.process.stdout, asyncio.get_running_loop()
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read_output)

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

    def __init__(self, command: list[str], ours: socket.socket, theirs: socket.socket) -> None:
        pipe = subprocess.PIPE
        super().__init__(command, ours, stdin=pipe, stdout=pipe, stderr=pipe)
        if theirs.family in (socket.AF_INET, socket.AF_INET6):
            theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._theirs = theirs
        self._printing = _in_thread(self._copy_output)
        self._requests = _in_thread(self._copy_requests)
        _in_thread(self._copy_replies)

    def _copy_output(self) -> None:
        assert self.process.stderr
        with self.process.stderr as pipe:
            while text := os.read(pipe.fileno(), _READ_BYTES):
                self._printed(text)

    def _copy_requests(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin as pipe:
            while data := self._theirs.recv(_READ_BYTES):
                pipe.write(data)
                pipe.flush()

    def _copy_replies(self) -> None:
        assert self.process.stdout
        with self._theirs, self.process.stdout as pipe, contextlib.suppress(OSError):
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
