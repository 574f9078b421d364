"""Release 0.1.0 itself, taken from its commit, for tests of mixed fleets and of upgrades."""

import atexit
import functools
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from rigs.corpus import ROOT
from rigs.fleet import clean_environment

COMMIT = "ea3e7bb"


@functools.cache
def python():
    """An interpreter that has this environment's libraries, and imports 0.1.0 as `modeldrop`.

    It is a virtual environment of its own, so the workers that it starts are 0.1.0's too.
    """
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, "agent"], capture_output=True)
    if archive.returncode:
        reason = f"this checkout lacks commit {COMMIT}: {archive.stderr.decode().strip()}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    folder = Path(tempfile.mkdtemp(prefix="modeldrop-0.1.0-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (packages,) = folder.glob("venv/lib/python*/site-packages")
    libraries = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (packages / "released.pth").write_text("\n".join([str(folder / "agent"), *libraries]))
    interpreter = str(folder / "venv/bin/python")
    where = [interpreter, "-c", "import modeldrop; print(modeldrop.__file__)"]
    assert subprocess.check_output(where, text=True, env=_environment()).startswith(str(folder))
    return interpreter


def _environment():
    return {name: value for name, value in clean_environment().items() if name != "PYTHONPATH"}


def command():
    return ["env", "-u", "PYTHONPATH", python(), "-m", "modeldrop"]


def daemon(fleet, name="old", config="", *arguments, **options):
    """A running 0.1.0 daemon. `upgrade` restarts it as today's, on the same state folder."""
    made = fleet.daemon(name, config, *arguments, start=False, **options)
    made.upgraded_command, made.command = made.command, command()
    return made.start()


def upgrade(old):
    old.stop()
    old.command = old.upgraded_command
    return old.start()


def cli(fleet, *arguments, expect=0):
    """As `fleet.cli`, with 0.1.0's command."""
    done = subprocess.run(
        [*command(), *map(str, arguments)],
        env=_environment()
        | {"MODELDROP_BROKER": fleet.broker.url, "MODELDROP_KEY": str(fleet.key)},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        timeout=200,
    )
    assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
