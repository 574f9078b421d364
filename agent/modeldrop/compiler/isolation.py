"""Calls a function in a child process. Converters may crash, print, and leave files behind."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from modeldrop import system
from modeldrop.protocol.errors import Code, ModeldropError, Rejected

T = TypeVar("T")
LOG = "output.log"
"""In the child's current folder: all that it has printed so far."""

_ANSWER = "answer.pickle"
_ROUTINE_LINES = ("INFO", "The device supports", "Don't has bizCode", "Start to", "CPU Group")
_FAILED_CHECK = re.compile(r"^\[[\d:]+\] \S*:\d+: (Check failed: .* ==> )?")


def isolated(subject: str, code: Code, timeout_s: float, call: Callable[[], T]) -> T:
    """`call` must pickle, and its paths be absolute. A crash or a hang is Rejected(`code`)."""
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as name:
        folder = Path(name)
        try:
            with (folder / LOG).open("wb") as log:
                status = subprocess.run(
                    [sys.executable, "-P", "-m", __name__, name],
                    input=pickle.dumps(call),
                    stdout=log,
                    stderr=log,
                    timeout=timeout_s,
                    # This unbuffers C's stdout too, so that its last output survives a crash.
                    env=os.environ | {"PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1"},
                    check=False,
                ).returncode
        except subprocess.TimeoutExpired:
            raise Rejected(code, f"{subject} did not finish in {timeout_s:g} s") from None
        if status or not (folder / _ANSWER).exists():
            how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
            raise Rejected(code, ": ".join([f"{subject} {how}", *output_lines(folder / LOG)[-1:]]))
        answer: T | ModeldropError = pickle.loads((folder / _ANSWER).read_bytes())
    if isinstance(answer, ModeldropError):
        raise answer
    return answer


def output_lines(log: Path) -> list[str]:
    lines = (
        _FAILED_CHECK.sub("", line).strip()[:400]
        for line in log.read_text(errors="replace").splitlines()
    )
    return [line for line in lines if line and not line.startswith(_ROUTINE_LINES)]


def _serve(folder: str) -> None:
    system.disable_core_dumps()
    os.chdir(folder)
    try:
        answer: Any = pickle.load(sys.stdin.buffer)()
    except ModeldropError as error:
        answer = error
    Path(_ANSWER).write_bytes(pickle.dumps(answer))
    # The work is done, and a native library's destructors could still crash.
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
