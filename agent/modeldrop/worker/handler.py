"""One loaded model, and its answer to each kind of frame."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.recipe import read_recipe
from modeldrop.runtimes import base
from modeldrop.runtimes.base import DTYPES, Array, Signature, Source, TensorSpec
from modeldrop.worker import ipc, tasks, tensors
from modeldrop.worker.checks.synthetic import seeded_inputs
from modeldrop.worker.decode.request import DecodedRequest, Decoder
from modeldrop.worker.ipc import Failure, Kind
from modeldrop.worker.results import Encoder
from modeldrop.worker.runner import Runner

_JOB = int(Kind.JOB)


class RequestHandler:
    def __init__(self, load: ipc.Load) -> None:
        # Overflow and NaN are checked where they matter.
        np.seterr(all="ignore")
        recipe, self.limits = read_recipe(load["recipe"]), load["limits"]
        declared = {key: list(getattr(recipe, key)) for key in ("inputs", "outputs")}
        self.source = Source(
            load["runtime"], load["files"], {k: v for k, v in declared.items() if v}
        )
        self.runner = Runner(lambda: base.load(self.source, load["threads"]), load["limits"])
        self.signatures = _by_name(self.runner.description.signatures, recipe.signature)
        self.decoder = Decoder(self.signatures, recipe, load["limits"])
        self._encoder = Encoder(load)
        self._signature = self.decoder.defaults.signature
        labels = orjson.loads(self.read(load["labels"])) if load["labels"] else None
        self.task = tasks.make_task(
            recipe, labels, self._signature, self.decoder.picture.geometry, self._warm_up()
        )
        several = len(self.signatures) > 1
        self.loaded = {
            **_interface(self._signature),
            "signatures": {n: _interface(s) for n, s in self.signatures.items() if several},
            "stateful": self.runner.description.stateful,
        }

    def _warm_up(self) -> Mapping[str, Array]:
        """The first run packs weights and faults pages in, which no job should wait for."""
        job = self.seeded(0)
        try:
            return self.runner.run(job.inputs, job.options)
        except Rejected:
            # A healthy model may refuse made-up input. Judging it is the samples' business.
            return {
                spec.name: np.zeros(tensors.smallest(spec.shape), DTYPES[spec.datatype])
                for spec in self._signature.outputs
            }

    def answer(self, kind: int, meta: Any, body: bytes) -> tuple[Any, bytes]:
        if kind == _JOB:
            return self._job(body, *meta)
        if kind == Kind.TIME:
            return self._time(meta), b""
        if kind in (Kind.CHECK, Kind.RECORD):
            # Most workers only ever serve.
            from modeldrop.worker.checks import samples

            return (samples.check if kind == Kind.CHECK else samples.record)(self, meta)
        if kind == Kind.COMPARE:
            return self._compare(meta, body), b""
        raise Rejected(Code.UNSUPPORTED, f"a worker takes no frame of kind {kind}")

    def _job(
        self,
        payload: bytes,
        default_id: str,
        received: float,
        deadline: float | None = None,
        properties: dict[str, str] | None = None,
        source: str | None = None,
    ) -> tuple[Any, bytes]:
        job, begun = DecodedRequest(), time.monotonic()
        try:
            # JSON is read even so, since the error should carry the job's own id.
            if deadline is not None and begun > deadline and not payload.startswith(b"{"):
                raise _expired(begun - received)
            self.decoder.decode(job, payload, properties)
            started, timeout_s = time.monotonic(), job.options.timeout_s
            if (deadline is not None and started > deadline) or (
                timeout_s and started > received + timeout_s
            ):
                raise _expired(started - received)
            outputs = self.runner.run(job.inputs, job.options)
            parameters: dict[str, Any] = {
                "queue_ms": int(max(begun - received, 0) * 1e6) / 1e3,
                "infer_ms": int((time.monotonic() - started) * 1e6) / 1e3,
            }
            if source is not None:
                parameters["source"] = source
            answer = self.interpret(job, outputs) if self.task else None
            result, length = self._encoder.encode(
                job, job.id or default_id, outputs, answer, parameters
            )
        except ModeldropError as error:
            return Failure(error.code, error.message, job.id), b""
        except MemoryError:
            message = "the job needs more memory than the device has free"
            return Failure(Code.TOO_LARGE.value, message, job.id), b""
        if answer and answer["predictions"]:
            best = answer["predictions"][0]
            return (length, best["label"], best["score"]), result
        return (length, None, None), result

    def _compare(self, request: ipc.Compare, body: bytes) -> bool:
        from modeldrop.worker.checks.compare import results_agree

        properties, split = ipc.JobInfo(*request["job"]).properties, request["job_bytes"]
        # The job has had its answer, so its deadline no longer matters.
        meta, ours = self._job(body[:split], "", math.inf, None, properties)
        if type(meta) is not Failure:
            return results_agree(ours, meta[0], body[split:], request["header_length"])
        if meta.code == Code.SEQUENCE_LOST:
            # A shadow that joins a stream halfway has no opinion.
            raise Rejected(meta.code, meta.error)
        return False

    def interpret(self, job: DecodedRequest, outputs: Mapping[str, Array]) -> dict[str, Any] | None:
        """The recipe speaks of the default signature only."""
        if self.task is None or job.options.signature is not self._signature:
            return None
        return tasks.answer(self.task, job.inputs, outputs, job.placement)

    def seeded(self, seed: int) -> DecodedRequest:
        job = DecodedRequest()
        job.options = self.decoder.defaults
        job.inputs = seeded_inputs(self._signature, self.decoder.picture.geometry, seed)
        return job

    def sample(self, path: str) -> DecodedRequest:
        """A sample is a job or a seed. It runs on fresh state, whatever it asks for."""
        payload = self.read(path)
        if payload.startswith(ipc.SEED_PREFIX):
            return self.seeded(int(payload.removeprefix(ipc.SEED_PREFIX)))
        job = DecodedRequest()
        self.decoder.decode(job, payload, None)
        if job.options.sequence_id is not None:
            # Its items are steps of a sequence of their own, under an id that no client can send.
            job.options = job.options._replace(
                sequence_id="", sequence_start=True, sequence_end=True
            )
        return job

    def _time(self, request: ipc.Time) -> ipc.Timed:
        job = self.sample(request["sample"]) if request["sample"] else self.seeded(0)
        spans: list[tuple[float, float]] = []
        end = time.perf_counter()
        stop = end + request["seconds"]
        while end < stop or len(spans) < request["runs"]:
            start = time.perf_counter()
            self.runner.run(job.inputs, job.options)
            end = time.perf_counter()
            spans.append((start, end))
        return {"spans": spans}

    @staticmethod
    def read(path: str) -> bytes:
        try:
            return Path(path).read_bytes()
        except OSError as error:
            raise Unavailable(Code.DISK_ERROR, f"cannot read {path}: {error.strerror}") from None


def _expired(waited_s: float) -> Unavailable:
    return Unavailable(
        Code.EXPIRED,
        f"the job's deadline passed in the {waited_s * 1000:.1f} ms before it could run",
    )


def _by_name(signatures: tuple[Signature, ...], default: str | None) -> dict[str, Signature]:
    named = {signature.name: signature for signature in signatures}
    if default is None:
        return named
    if default not in named:
        raise Rejected(
            Code.BAD_RECIPE,
            f"the model has no signature {default}: it has {', '.join(named) or 'none'}",
        )
    return {default: named[default]} | named


def _interface(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": list(map(_tensor, signature.inputs)),
        "outputs": list(map(_tensor, signature.outputs)),
    }


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": list(spec.shape),
    }
    if spec.scale:
        entry["parameters"] = {"scale": spec.scale, "zero_point": spec.zero_point}
    return entry
