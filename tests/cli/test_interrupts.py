"""Ctrl-C prints no traceback. Each program sends it to itself at the moment that is tested."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from modeldrop.config.keys import generate_key
from rigs.fleet import COMMAND, clean_environment

PROGRAM = """
import signal, sys, time
def interrupt(*_):
    signal.raise_signal(signal.SIGINT)
def converted(*_):
    try:
        interrupt()
    except KeyboardInterrupt:
        pass
    raise ImportError("as a native library may report it")
class Finalized:
    __del__ = interrupt
def finalized(*_):
    Finalized()
    time.sleep(60)
    print("it went on", file=sys.stderr)
def on(event, name, then):
    sys.addaudithook(lambda e, args: e == event and str(args[0]).endswith(name) and then())
{}
from modeldrop.cli.main import main
main()
"""


@pytest.mark.parametrize(
    "moment",
    [
        "on('import', 'typer', interrupt)",
        "on('import', 'pydantic_core', interrupt)",
        "on('open', 'new.key', interrupt)",
        "on('open', 'new.key', converted)",
        "on('open', 'new.key', finalized)",
        "import atexit; atexit.register(interrupt)",
    ],
)
def test_ctrl_c_ends_a_command_quietly(tmp_path, moment):
    line = [sys.executable, "-c", PROGRAM.format(moment), "keygen", tmp_path / "new.key"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode in (130, -signal.SIGINT), done.stderr) == (True, "")


def test_bug_is_still_reported(tmp_path):
    program = PROGRAM.format("on('open', 'new.key', lambda: 1 / 0)")
    line = [sys.executable, "-c", program, "keygen", tmp_path / "new.key"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


def test_ctrl_c_at_a_prompt(tmp_path):
    generate_key(tmp_path / "key", "passphrase")
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *COMMAND, "remove", "m", "--all", "--key", tmp_path / "key"],
        stdin=theirs,
        stdout=theirs,
        stderr=subprocess.PIPE,
        env=clean_environment(),
    )
    try:
        assert b"Passphrase" in os.read(ours, 1000)
        os.write(ours, b"\x03")
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
