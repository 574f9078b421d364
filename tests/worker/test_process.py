import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from modeldrop.protocol.errors import Rejected, Unavailable
from modeldrop.worker.ipc import SEED_PREFIX, JobInfo, Kind
from rigs import models
from rigs.worker import request

PARENT = """
import asyncio, sys, time
from rigs.worker import *

async def main():
    worker = await Worker.start(load_of(sys.argv[1]), python=PYTHON)
    worker.send(Kind.JOB, JobInfo("hang", 0.0), b"[2147483647]", 999, print)
    print(worker.pid, flush=True)
    time.sleep(999)

asyncio.run(main())
"""


def test_busy_worker_dies_with_its_parent(tmp_path):
    command = [sys.executable, "-c", PARENT, models.slow(tmp_path / "m")]
    environment = os.environ | {"PYTHONPATH": str(Path(models.__file__).parents[1])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 20
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.01)
        worker.kill()


def test_worker_outlives_signals_meant_for_the_daemon_and_stays_lean(start, tmp_path):
    worker = start(models.affine(tmp_path / "m", 2, 1))
    os.kill(worker.worker.pid, signal.SIGINT)
    os.kill(worker.worker.pid, signal.SIGTERM)
    assert worker.outputs([1, 2, 3, 4])["y"].tolist() == [[3, 5, 7, 9]]
    libraries = Path(f"/proc/{worker.worker.pid}/maps").read_text()
    assert "numpy" in libraries
    assert "_imaging" not in libraries
    assert "pydantic" not in libraries


def test_hanging_job_times_out(start, tmp_path):
    worker = start(models.slow(tmp_path / "m"))
    with pytest.raises(Unavailable) as raised:
        worker.call(Kind.JOB, JobInfo("j", 0.0), b"[2147483647]", timeout_s=0.2)
    assert raised.value.code == "timeout"


def test_only_the_runtimes_own_errors_are_inference_failures(start, tmp_path):
    worker = start(models.picky(tmp_path / "m", rows=4))
    for _ in range(2):
        failure = worker.failure({"id": "mine"} | request(index=np.array([4], np.int32)))
        assert (failure.code, failure.id) == ("inference_failed", "mine")
        assert "GATHER" in failure.error
    assert worker.failure([1.5]).code == "bad_input"
    assert worker.outputs([3])["y"].tolist() == [30]


def test_timing_runs_on_noise_a_seed_or_a_job(start, tmp_path):
    worker = start(models.picky(tmp_path / "m"))
    (tmp_path / "seed").write_bytes(SEED_PREFIX + b"7")
    (tmp_path / "job").write_bytes(b"[9]")
    for sample in (None, str(tmp_path / "seed")):
        spans = worker.call(Kind.TIME, {"seconds": 0, "runs": 3, "sample": sample}).meta["spans"]
        assert len(spans) == 3
        assert sorted(np.ravel(spans)) == list(np.ravel(spans))
    with pytest.raises(Rejected, match="GATHER"):
        worker.call(Kind.TIME, {"seconds": 0, "runs": 1, "sample": str(tmp_path / "job")})


@pytest.mark.parametrize(
    ("recipe", "labels", "code", "words"),
    [
        ({"requires": ["picture.blur"]}, None, "unsupported", "picture.blur"),
        ({"picture": {"resize": "crop"}}, None, "bad_recipe", "not shaped like a picture"),
        (
            {"label_offset": -1},
            ["b", "c", "d"],
            "bad_recipe",
            "4 labels.*fit with --label-offset 0",
        ),
        ({}, list("abcdefghij"), "bad_recipe", "10 labels.*that they are this model's"),
        ({}, ["a", "b", "c"], "bad_recipe", "3 labels and the model has 4.*--label-offset 1"),
    ],
)
def test_recipe_that_does_not_fit_stops_the_load(start, tmp_path, recipe, labels, code, words):
    with pytest.raises(Rejected, match=words) as raised:
        start(models.affine(tmp_path / "m", 1, 0), recipe, labels)
    assert raised.value.code == code
