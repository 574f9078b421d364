"""Operators' commands on an imitated macOS or Windows, against a device on Linux."""

import asyncio
import importlib.util
import io
import json
import os
import re
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import modeldrop
from modeldrop import system
from modeldrop.cli.commands import COMMANDS
from modeldrop.pool.process import Worker
from modeldrop.worker.ipc import JobInfo, Kind
from rigs import models
from rigs.fleet import COMMAND, clean_environment
from rigs.pictures import quadrants, saved
from rigs.waiting import until
from rigs.worker import load_of

IMITATION = Path(__file__).parents[1] / "rigs/workstation"
slow = pytest.mark.skipif("not config.getoption('full')", reason="it is slow: run scripts/faults")


@pytest.fixture
def to_workstation(monkeypatch):
    """Call it, and the processes that start from then on are a workstation's."""
    return lambda: monkeypatch.setenv("PYTHONPATH", str(IMITATION), prepend=os.pathsep)


def test_main_commands_need_nothing_of_linux(fleet, affine, tmp_path, to_workstation):
    fleet.daemon("pi")
    to_workstation()
    job, release = tmp_path / "x.npy", ["--name", "m", "--probation", "0"]
    np.save(job, np.ones((1, 4), "float32"))

    predicted = json.loads(fleet.cli("predict", affine(2), job, "--json").stdout)
    assert predicted["outputs"][0]["data"] == [2] * 4
    fleet.cli("push", affine(2), *release, "--all", "--sample", job)
    answer = json.loads(fleet.cli("infer", "m", job, "--device", "pi", "--json").stdout)
    assert answer["outputs"][0]["data"] == [2] * 4
    assert "1 online" in fleet.cli("status").stdout


@slow
def test_other_commands_need_nothing_of_linux(fleet, affine, tmp_path, to_workstation):
    pi, release = fleet.daemon("pi", 'groups = ["g"]'), ["--name", "m", "--probation", "0"]
    to_workstation()
    fleet.cli("keygen", tmp_path / "new.key")
    fleet.cli("inspect", affine(2))
    fleet.cli("push", affine(2), *release, "--group", "g", "--wait", "active")
    fleet.cli("promote", "m", "--from", "g", "--all")
    fleet.cli("rollout", affine(3), *release, "--all")
    assert pi.ask("m")["outputs"][0]["data"][0] == 3
    fleet.cli("rollback", "m", "--all")
    assert pi.ask("m")["outputs"][0]["data"][0] == 2
    assert "current" in fleet.cli("history", "m").stdout
    findings = json.loads(fleet.cli("doctor", "--json").stdout)["findings"]
    assert {"broker", "runtime", "system"} <= {f["check"] for f in findings if f["verdict"] == "ok"}
    fleet.cli("withdraw", "m", "--group", "g")
    fleet.cli("remove", "m", "--all")
    fleet.cli("prune")
    pi.stop()
    fleet.cli("forget", "pi")


@pytest.mark.parametrize("command", [["events"], ["captures", "m", "."], ["dashboard", "--port=0"]])
def test_commands_that_listen_start_there(broker, tmp_path, to_workstation, command):
    to_workstation()
    with subprocess.Popen(
        [*COMMAND, *command, "--broker", broker.url],
        env=clean_environment(),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            first = process.stdout.readline()
            if url := re.search(r"http://\S+", first):
                assert urllib.request.urlopen(url[0]).status == 200
            else:
                assert first.startswith("listening"), first + process.stdout.read()
        finally:
            process.kill()


@slow
def test_models_are_compiled_and_timed_there(fleet, affine, tmp_path, to_workstation):
    to_workstation()
    fleet.cli("compile", affine(2), "--to", "mnn", "-o", tmp_path / "m.mnn")
    timed = json.loads(fleet.cli("bench", tmp_path / "m.mnn", "--cpus", "1", "--json").stdout)
    assert [timing["runtime"] for timing in timed["timings"]] == ["mnn"]


def test_models_are_evaluated_there(fleet, tmp_path, to_workstation):
    model = models.fixed(tmp_path / "m.tflite", [1, 8, 8, 3], {"p": np.eye(2, dtype="f4")[:1]})
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    for label in ("cat", "dog"):
        (tmp_path / "data" / label).mkdir(parents=True)
        (tmp_path / "data" / label / "1.png").write_bytes(saved(quadrants(8, 8), "PNG"))
    to_workstation()
    done = fleet.cli("eval", model, tmp_path / "data", "--labels", tmp_path / "labels.txt")
    assert "50" in done.stdout


def test_tvm_there_asks_for_a_board(fleet, affine, tmp_path, to_workstation):
    if not importlib.util.find_spec("tvm"):
        pytest.skip("TVM is not installed")
    to_workstation()
    native = fleet.cli("compile", affine(2), "--to", "tvm", "-o", tmp_path / "m.so", expect=1)
    assert "name the board with --target" in native.stderr


def test_commands_for_a_board_refuse_by_name_and_all_are_listed(fleet, to_workstation):
    to_workstation()
    for command in ("run", "enroll", "demo"):
        assert "needs Linux" in fleet.cli(command, expect=1).stderr
    assert set(COMMANDS) <= set(fleet.cli("--help").stdout.split())


@pytest.fixture
def pipes(monkeypatch):
    """Workers start as they do on a workstation."""
    monkeypatch.setattr(system, "IS_LINUX", False)


def test_worker_on_pipes_carries_large_frames_and_leaves_no_thread(pipes, tmp_path):
    model = models.affine(tmp_path / "wide.tflite", 2, 0, size=1 << 19)
    job = io.BytesIO()
    np.save(job, np.arange(1 << 19, dtype="float32")[None])

    async def ask():
        worker = await Worker.start(load_of(model))
        info = JobInfo("a", time.monotonic(), properties={"binary_data_output": "true"})
        try:
            return await worker.call(Kind.JOB, info, job.getvalue(), timeout_s=60)
        finally:
            await worker.stop()

    assert asyncio.run(ask()).body.endswith((2 * np.arange(1 << 19, dtype="float32")).tobytes())
    until(lambda: not any(thread.name == "worker-pipe" for thread in threading.enumerate()))


def test_worker_on_pipes_that_dies_is_explained_by_its_last_output(pipes, affine, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 'DLL load failed' >&2\nexit 7")
    python.chmod(0o755)
    with pytest.raises(modeldrop.Unavailable, match="exited with 7: DLL load failed"):
        asyncio.run(Worker.start(load_of(affine(2)), python=str(python)))


def test_32_bit_system_on_a_64_bit_kernel_is_armv7(monkeypatch):
    monkeypatch.setattr(system.platform, "machine", lambda: "aarch64")
    assert system.architecture() == "aarch64"
    monkeypatch.setattr(system.struct, "calcsize", lambda _: 4)
    assert system.architecture() == "armv7l"


def test_linux_only_calls_stand_in_one_place():
    """The device and the checks of a board run only on Linux, and launch.py has both ways."""
    package = Path(modeldrop.__file__).parent
    allowed = (
        r"system.py|pool/launch.py|worker/sandbox.py|tools/(doctor/|enroll)|cli/demo"
        r"|device/|reader/|pool/forking.py|worker/fork_server.py"
    )
    linux_only = re.compile(
        r"import (resource|fcntl|pwd|grp|termios)\b|CDLL\(None|pass_fds|AF_UNIX|mmap\.(PROT|MAP)_"
        r"|os\.(sched_|fork|killpg|gete?uid|setpriority|pread|statvfs)|[. ]SIG(HUP|KILL)"
        r"|socket\.TCP_QUICKACK|add_signal_handler"
    )
    files = {str(path.relative_to(package)): path for path in package.rglob("*.py")}
    found = {name for name, path in files.items() if linux_only.search(path.read_text())}
    assert "system.py" in found
    assert {name for name in found if not re.match(allowed, name)} == set()
