"""`python -m modeldrop.worker.fork_server FD`: import what all workers need, and fork them.

A request is a runtime's name with two descriptors: the worker's socket, and the pipe for what it
prints. The reply is the worker's process id. This process reads no model and runs no job, so all
that workers inherit from it is imported code, whose memory they share.
"""

import gc
import importlib
import os
import select
import socket
import sys

from modeldrop import system
from modeldrop.worker import __main__ as worker
from modeldrop.worker.ipc import FORKED, PROCESS_NAME

_MAX_NAME_BYTES = 256


def serve(descriptor: int) -> int | None:
    """In each worker it returns the worker's socket, and in the server None once it is done."""
    worker.follow_parent()
    gc.disable()
    from modeldrop.runtimes.base import preload

    for module in ("handler", "checks.samples"):
        importlib.import_module(f"modeldrop.worker.{module}")
    with socket.socket(fileno=descriptor) as parent:
        while (request := socket.recv_fds(parent, _MAX_NAME_BYTES, 2))[0]:
            frames, output = request[1]
            preload(request[0].decode())
            # A collection would write to every object, and so give each worker its own copy.
            gc.freeze()
            if not (pid := _fork_orphan()):
                os.setsid()
                system.name_process(PROCESS_NAME)
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.close(output)
                return frames
            os.close(frames)
            os.close(output)
            parent.sendall(pid)
    return None


def _fork_orphan() -> bytes:
    """Fork twice, so that the daemon adopts the new process. That one gets b"", and we its id."""
    reading, writing = os.pipe()
    try:
        if middle := os.fork():
            if os.waitpid(middle, 0)[1]:
                sys.exit("cannot fork a worker")
            return os.read(reading, FORKED.size)
        if pid := os.fork():
            os.write(writing, FORKED.pack(pid))
            os._exit(0)
        return b""
    finally:
        os.close(reading)
        os.close(writing)


if __name__ == "__main__" and (frames := serve(int(sys.argv[1]))) is not None:
    # The first frame comes after the adoption, when the parent to follow is the daemon.
    select.select([frames], [], [])
    worker.main(frames)
