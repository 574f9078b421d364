"""`python -m modeldrop.worker FD`: answer the frames on a socket until the parent closes it."""

import contextlib
import ctypes
import gc
import signal
import socket
import sys
from typing import Any

from modeldrop.protocol.errors import ModeldropError
from modeldrop.worker import ipc, sandbox
from modeldrop.worker.ipc import Failure, Kind

_PR_SET_PDEATHSIG = 1
_READ_BYTES = 64 * 1024
_MAX_ERROR_CHARS = 16_000


def main(descriptor: int) -> None:
    # systemd signals the whole unit, and the parent needs its workers in order to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A worker that hangs in native code would never notice that the socket has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=descriptor))


def _serve(parent: socket.socket) -> None:
    # Collecting during the imports would only slow the start.
    gc.disable()
    sandbox.forbid_reading(sandbox.CREDENTIALS)
    import orjson

    from modeldrop.worker.handler import RequestHandler

    # A buffered file takes a small frame, or several, in one system call.
    read = open(parent.fileno(), "rb", _READ_BYTES, closefd=False).read  # noqa: SIM115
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
                for secret in load.get("secrets", ()):
                    sandbox.forbid_reading(secret)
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
        parent.sendall(ipc.HEADER.pack(outcome, len(packed), len(body)) + packed + body)


if __name__ == "__main__":
    main(int(sys.argv[1]))
