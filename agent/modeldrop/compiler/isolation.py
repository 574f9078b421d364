"""Calls a function in a child process. Converters may crash, print, and leave files behind."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from modeldrop import system
from modeldrop.protocol.errors import Code, ModeldropError, Rejected

T = TypeVar("T")
LOG = "output.log"
"""In the child's current folder: all that it has printed so far."""

_CALL, _ANSWER = "call.pickle", "answer.pickle"
_PROGRESS = "INFO: modeldrop: "
_PROGRESS_EVERY_S = 3.0
_ROUTINE_LINES = ("INFO", "The device supports", "Don't has bizCode", "Start to", "CPU Group")
_FAILED_CHECK = re.compile(r"^\[[\d:]+\] \S*:\d+: (Check failed: .* ==> )?")
# The last is what Windows gives after Ctrl-C.
_STOPPED_STATUSES = (-signal.SIGINT, -signal.SIGTERM, -getattr(signal, "SIGHUP", 1), 0xC000013A)


class Stopped(Rejected):
    """Somebody ended the child, as Ctrl-C does, which says nothing about the model."""


def isolated(
    subject: str,
    code: Code,
    timeout_s: float,
    call: Callable[[], T],
    progress: Callable[[str], None] = lambda _: None,
) -> T:
    """`call` must pickle, and its paths be absolute. A crash or a hang is Rejected(`code`).

    Every few seconds, `progress` gets what the child last gave to `report_progress`, if it is new.
    """
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as name:
        folder = Path(name)
        (folder / _CALL).write_bytes(pickle.dumps(call))
        with (folder / LOG).open("wb") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # This unbuffers C's stdout too, so that its last output survives a crash.
                env=os.environ | {"PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        with child:
            try:
                status = _wait(child, timeout_s, folder / LOG, progress)
            finally:
                child.kill()
        if status is None:
            raise Rejected(code, f"{subject} did not finish in {timeout_s:g} s")
        if status in _STOPPED_STATUSES:
            raise Stopped(code, f"{subject} was stopped")
        if status or not (folder / _ANSWER).exists():
            how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
            raise Rejected(code, ": ".join([f"{subject} {how}", *output_lines(folder / LOG)[-1:]]))
        answer: T | ModeldropError = pickle.loads((folder / _ANSWER).read_bytes())
    if isinstance(answer, ModeldropError):
        raise answer
    return answer


def report_progress(text: str) -> None:
    """For the child to call."""
    print(_PROGRESS + text)


def _wait(
    child: "subprocess.Popen[bytes]", timeout_s: float, log: Path, progress: Callable[[str], None]
) -> int | None:
    deadline, said = time.monotonic() + timeout_s, ""
    while (left_s := deadline - time.monotonic()) > 0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(min(left_s, _PROGRESS_EVERY_S))
        reports = re.findall(f"{_PROGRESS}(.*)\n", log.read_text(errors="replace"))
        if reports and reports[-1] != said:
            progress(said := reports[-1])
    return None


def output_lines(log: Path) -> list[str]:
    lines = (
        _FAILED_CHECK.sub("", line).strip()[:400]
        for line in log.read_text(errors="replace").splitlines()
    )
    return [line for line in lines if line and not line.startswith(_ROUTINE_LINES)]


def _serve(folder: str) -> None:
    system.disable_core_dumps()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Inside a native library, KeyboardInterrupt would come out as an error of the library's.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.chdir(folder)
    try:
        answer: Any = pickle.loads(Path(_CALL).read_bytes())()
    except ModeldropError as error:
        answer = error
    Path(_ANSWER).write_bytes(pickle.dumps(answer))
    # The work is done, and a native library's destructors could still crash.
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
