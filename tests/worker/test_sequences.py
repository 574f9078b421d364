import time

import numpy as np

from rigs import models
from rigs.worker import request


def step(value, sequence=None, **flags):
    parameters = {"sequence_id": sequence} | {f"sequence_{name}": on for name, on in flags.items()}
    return request(parameters, x=np.array([[value]], np.float32))


def total(worker, *args, **flags):
    return worker.outputs(step(*args, **flags))["y"].item()


def test_state_is_kept_per_sequence_and_never_between_other_jobs(start, tmp_path):
    worker = start(models.accumulator(tmp_path / "m"), max_sequences=2)
    assert worker.loaded["stateful"]
    assert [total(worker, 5), total(worker, 5)] == [5, 5]
    assert worker.outputs(np.ones((3, 1), np.float32))["y"].ravel().tolist() == [1, 1, 1]

    assert [total(worker, 1, "a", start=True), total(worker, 10, 7, start=True)] == [1, 10]
    assert [total(worker, 1, "a"), total(worker, 100), total(worker, 10, 7)] == [2, 100, 20]
    assert worker.failure(step(1, "c", start=True)).code == "overloaded"
    assert worker.failure(b"[1, 2, [3]]", {"sequence_id": "a"}).code == "bad_input"
    along = worker.outputs(np.ones((2, 1), np.float32), {"sequence_id": "a"})
    assert along["y"].ravel().tolist() == [3, 4]

    assert total(worker, 1, 7, start=True) == 1
    assert total(worker, 1, "a", end=True) == 5
    assert worker.failure(step(1, "a")).code == "sequence_lost"
    assert total(worker, 1, "c", start=True) == 1


def test_idle_sequence_is_told_that_its_state_is_gone(start, tmp_path):
    worker = start(models.accumulator(tmp_path / "m"), sequence_idle_s=0.05)
    total(worker, 1, "a", start=True)
    time.sleep(0.06)
    assert worker.failure(step(1, "a")).code == "sequence_lost"
