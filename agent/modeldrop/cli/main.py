"""The entry point. It imports next to nothing, so that Ctrl-C is handled from the start."""

import os
import signal
import sys
from typing import Any

_INTERRUPTED = 130


def main() -> None:
    """Ctrl-C ends a command with no traceback, wherever it comes."""
    # Started in the background by a shell, we ignore SIGINT and must go on doing so.
    handler = signal.getsignal(signal.SIGINT)
    at_once = signal.SIG_DFL if handler is signal.default_int_handler else handler
    # Until the command is loaded, and once it has ended, there is nothing to clean up.
    signal.signal(signal.SIGINT, at_once)
    import socket

    from modeldrop.cli import app

    # A native library may turn KeyboardInterrupt into any error. This records the signal itself.
    signals, recorder = socket.socketpair()
    for end in (signals, recorder):
        end.setblocking(False)
    signal.set_wakeup_fd(recorder.fileno(), warn_on_full_buffer=False)
    sys.unraisablehook = _unraisable
    try:
        try:
            status = app.run(sys.argv[1:], lambda: signal.signal(signal.SIGINT, handler))
        finally:
            signal.signal(signal.SIGINT, at_once)
    except SystemExit:
        raise
    except BaseException as error:
        signal.set_wakeup_fd(-1)
        recorder.send(b"\0")
        interrupted = isinstance(error, KeyboardInterrupt) or signal.SIGINT in signals.recv(4096)
        status = _INTERRUPTED if interrupted else app.report_bug()
    finally:
        signal.set_wakeup_fd(-1)
        signals.close()
        recorder.close()
    sys.exit(status)


def _unraisable(event: Any) -> None:
    """A Ctrl-C that lands in a finalizer cannot leave it, so it is sent again a moment later."""
    if issubclass(event.exc_type, KeyboardInterrupt):
        import threading

        timer = threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT])
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(event)
