"""`python -m modeldrop.worker [FD]`: answer the parent's frames until it closes its end.

FD is a socket. Without it, the frames come on stdin and the answers go to stdout.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from modeldrop import system
from modeldrop.protocol.errors import ModeldropError
from modeldrop.worker import ipc, sandbox
from modeldrop.worker.ipc import Failure, Kind

_READ_BYTES = 64 * 1024
_MAX_ERROR_CHARS = 16_000


def follow_parent() -> None:
    """End when the parent does, and no sooner."""
    # systemd signals the whole unit, and the parent needs its workers in order to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A worker that hangs in native code would never notice that the socket has closed.
    system.die_with_parent()


def main(descriptor: int | None) -> None:
    follow_parent()
    with contextlib.suppress(ConnectionError):
        if descriptor is None:
            _serve(sys.stdin.fileno(), _take_stdout())
        else:
            _serve(descriptor, socket.socket(fileno=descriptor).sendall)


def _take_stdout() -> Callable[[bytes], None]:
    """Keep stdout for frames, and send what libraries print there to stderr."""
    frames = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(data: bytes) -> None:
        frames.write(data)
        frames.flush()

    return send


def _serve(descriptor: int, send: Callable[[bytes], None]) -> None:
    # Collecting during the imports would only slow the start.
    gc.disable()
    sandbox.forbid_reading(sandbox.CREDENTIALS)
    import orjson

    from modeldrop.worker.handler import RequestHandler

    # A buffered file takes a small frame, or several, in one system call.
    read = open(descriptor, "rb", _READ_BYTES, closefd=False).read  # noqa: SIM115
    handler: RequestHandler | None = None
    while len(header := read(ipc.HEADER.size)) == ipc.HEADER.size:
        kind, meta_bytes, body_bytes = ipc.HEADER.unpack(header)
        packed, body = read(meta_bytes), read(body_bytes)
        if len(packed) + len(body) < meta_bytes + body_bytes:
            return
        answer: Any
        try:
            if handler is None:
                load = ipc.read_meta(packed)
                sandbox.forbid_reading(*load.get("secrets", ()))
                handler = RequestHandler(load)
                answer, body = handler.loaded, b""
                gc.freeze()
                gc.enable()
            else:
                answer, body = handler.answer(kind, ipc.read_meta(packed), body)
        except ModeldropError as error:
            answer, body = Failure(error.code, error.message), b""
        outcome = Kind.DONE
        if type(answer) is Failure:
            # A message may quote a file name that is not valid Unicode, which JSON cannot hold.
            message = answer.error[:_MAX_ERROR_CHARS].encode(errors="replace").decode()
            outcome, answer = Kind.FAILED, answer._replace(error=message)
        packed = orjson.dumps(answer, default=tuple)
        send(ipc.HEADER.pack(outcome, len(packed), len(body)) + packed + body)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else None)
