"""A real worker process behind blocking calls. TEST_WORKER_PYTHON chooses its interpreter."""

import asyncio
import io
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from modeldrop.pool.process import DEFAULT_LIMITS, Worker
from modeldrop.protocol.errors import Rejected, error_for
from modeldrop.runtimes.base import DTYPES, datatype_of
from modeldrop.worker.ipc import Check, Failure, JobInfo, Kind, Load, ResultInfo

PYTHON = os.environ.get("TEST_WORKER_PYTHON", sys.executable)


def load_of(model, recipe=None, labels=None, runtime="litert", **limits):
    """`labels` is the path of a JSON list."""
    return Load(
        runtime=runtime,
        files={"model": str(model)},
        threads=1,
        recipe=recipe or {},
        labels=labels and str(labels),
        model_name="m",
        model_version="1",
        release="r" * 64,
        device="d",
        limits=DEFAULT_LIMITS | limits,
    )


class RunningWorker:
    def __init__(self, load, python=PYTHON):
        self._runner = asyncio.Runner()
        try:
            self.worker = self._runner.run(Worker.start(load, python=python))
        except BaseException:
            self._runner.close()
            raise
        self.loaded = self.worker.loaded

    def call(self, kind, meta, body=b"", timeout_s=120):
        return self._runner.run(self.worker.call(kind, meta, body, timeout_s=timeout_s))

    def send(self, payload, properties=None, **info):
        """The ResultInfo and the payload. A dict is sent as JSON, and an array as .npy."""
        reply = self.outcome(payload, properties, **info)
        if isinstance(reply, Failure):
            raise error_for(reply.code, reply.error)
        return ResultInfo(*reply.meta), reply.body

    def outcome(self, payload, properties=None, **info):
        """The Reply or the Failure, as the daemon gets it."""
        info = JobInfo(**{"id": "job", "received": time.monotonic(), **info}, properties=properties)
        loop = self._runner.get_loop()
        done = loop.create_future()
        self.worker.send(Kind.JOB, info, encode(payload), 120, done.set_result)
        return loop.run_until_complete(done)

    def failure(self, payload, properties=None, **info):
        outcome = self.outcome(payload, properties, **info)
        assert isinstance(outcome, Failure), outcome
        return outcome

    def result(self, payload, properties=None, **info):
        meta, body = self.send(payload, properties, **info)
        return json.loads(body[: meta.header_length or None], parse_constant=_not_json)

    def outputs(self, payload, properties=None):
        return arrays_of(self.result(payload, properties))

    def refusal(self, sample, folder):
        """Why the model fails a sample that `make_samples` made, or None."""
        (folder / "sample").write_bytes(sample.job)
        (folder / "reference").write_bytes(sample.reference or b"")
        check = Check(
            sample=str(folder / "sample"),
            label=sample.label,
            reference=sample.reference and str(folder / "reference"),
            tolerance=sample.tolerance,
        )
        try:
            self.call(Kind.CHECK, check)
        except Rejected as error:
            assert error.code == "sample_failed"
            return error.message
        return None

    def close(self):
        self._runner.run(self.worker.stop())
        self._runner.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def encode(payload):
    if isinstance(payload, np.ndarray):
        stream = io.BytesIO()
        np.save(stream, payload)
        return stream.getvalue()
    if isinstance(payload, Path):
        return payload.read_bytes()
    return payload if isinstance(payload, bytes) else json.dumps(payload).encode()


def request(parameters=None, **arrays):
    inputs = [
        {
            "name": name,
            "shape": list(array.shape),
            "datatype": datatype_of(array.dtype),
            "data": array.ravel().tolist(),
        }
        for name, array in arrays.items()
    ]
    return {"inputs": inputs, "parameters": parameters or {}}


def arrays_of(result):
    return {
        entry["name"]: np.array(entry["data"], DTYPES[entry["datatype"]]).reshape(entry["shape"])
        for entry in result["outputs"]
    }
