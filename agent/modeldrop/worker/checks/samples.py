"""Records what a model answers to a sample, and checks another copy of it against that.

For a sound, `outputs` in a tolerance and a reference are those of its first window, which is all
that 0.1.0 runs. Where it has more, `windows` holds the same for all of them, and its label is that
of the whole.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable
from modeldrop.runtimes.base import Tensors
from modeldrop.worker import ipc
from modeldrop.worker.checks import tolerance
from modeldrop.worker.checks.compare import SURE, class_of, is_among
from modeldrop.worker.decode.request import DecodedRequest
from modeldrop.worker.pipeline import Pipeline
from modeldrop.worker.runner import Runner
from modeldrop.worker.tasks.base import Prediction
from modeldrop.worker.tasks.classification import Classification

_FORMAT = 1
_MAX_DETECTIONS = 20
# Rounding may swap two classes that were nearly tied when the sample was recorded.
_NEAR_TIE = 0.6


class Samples:
    def __init__(
        self,
        pipeline: Pipeline,
        other_kernels: Callable[[], Runner | None],
        read: Callable[[str], bytes],
        decrypt_label: Callable[[str], str] | None = None,
    ) -> None:
        """`pipeline` holds the release's runner and decoder.

        A failure is published and stored, so with `decrypt_label` its message names no label.
        """
        self._decrypt_label = decrypt_label
        self._pipeline, self._other_kernels, self._read = pipeline, other_kernels, read

    def record(self, request: ipc.Record) -> tuple[ipc.Recorded, bytes]:
        job, whole = self._jobs(request["sample"])
        outputs, predictions = self._run(job)
        if label := request.get("options", {}).get("label"):
            self._check_label(self._run(whole)[1] if whole else predictions, label, 1.0)
        signature, other = job.options.signature, self._other_kernels()
        detections = self._sure_detections(predictions or []) if job.from_file else []
        found = self._calibrate(job, outputs, other, detections)
        stored = {"format": _FORMAT, "inputs": self._inputs(job), "outputs": found.expected}
        reference = {"format": _FORMAT, "outputs": found.sketches, "finds": detections}
        if whole:
            windows = self._calibrate(whole, self._run(whole)[0], other, [])
            stored["windows"], reference["windows"] = windows
        recorded = ipc.Recorded(
            tolerance=stored,
            unstable=[name for name in found.expected if name not in found.sketches],
            faint=tolerance.is_faint(found, signature),
        )
        if not (found.sketches or detections or reference.get("windows")):
            return recorded, b""
        return recorded, orjson.dumps(reference, option=orjson.OPT_SERIALIZE_NUMPY)

    def check(self, request: ipc.Check) -> None:
        stored = request["tolerance"]
        if stored.get("format", _FORMAT) != _FORMAT:
            raise Rejected(Code.UNSUPPORTED, "the sample is of a newer format: upgrade modeldrop")
        try:
            job, whole = self._jobs(request["sample"])
            runs = {"outputs": self._run(job)}
            if whole and ("windows" in stored or not stored):
                runs["windows"] = self._run(whole)
            inputs = self._inputs(job)
        except Rejected as error:
            raise _failed(error.message) from None
        predictions = runs.get("windows", runs["outputs"])[1]
        if (label := request["label"]) is not None:
            label = self._decrypt_label(label) if self._decrypt_label else label
            self._check_label(predictions, label, _NEAR_TIE)
        if stored.get("inputs") not in (None, inputs):
            raise _failed(f"the model takes {inputs}, and the reference took {stored['inputs']}")
        reference = orjson.loads(self._read(request["reference"])) if request["reference"] else {}
        for each in reference.get("finds", ()):
            if not is_among(each, runs["outputs"][1] or []):
                what = "an object" if self._decrypt_label else class_of(each)
                raise _failed(printable(f"{what} is not found where the reference has it"))
        for key, (outputs, _) in runs.items():
            expected = tolerance.Reference(stored.get(key, {}), reference.get(key, {}))
            if problem := tolerance.wrong_form(expected, job.options.signature, outputs):
                raise _failed(problem)
            for name, how_far in tolerance.too_far(expected, job.options.signature, outputs):
                raise _failed(f"output {name} is {how_far}")

    def inputs_to_time(self, path: str | None) -> DecodedRequest:
        """One run of the bare model."""
        job = self._jobs(path)[0] if path else self._pipeline.seeded(0)
        job.inputs = dict(self._model_inputs(job))
        return job

    def _jobs(self, path: str) -> tuple[DecodedRequest, DecodedRequest | None]:
        """A sample is a job or a seed. It runs on fresh state, whatever it asks for.

        A sound of several windows gives two jobs: its first window, and the whole.
        """
        payload, decoder = self._read(path), self._pipeline.decoder
        if payload.startswith(ipc.SEED_PREFIX):
            return self._pipeline.seeded(int(payload.removeprefix(ipc.SEED_PREFIX))), None
        job = DecodedRequest()
        decoder.decode(job, payload, None)
        every = tuple((spec, False) for spec in job.options.signature.outputs)
        job.options = job.options._replace(outputs=every, outputs_named=True, selection=None)
        if job.options.sequence_id is not None:
            # Its items are steps of a sequence of their own, under an id that no client can send.
            job.options = job.options._replace(
                sequence_id="", sequence_start=True, sequence_end=True
            )
        if not (
            job.sound and decoder.windowing and (start := decoder.windowing.opening(job.sound))
        ):
            return job, None
        first = copy.copy(job)
        first.sound = start
        return first, job

    def _run(
        self, job: DecodedRequest, runner: Runner | None = None
    ) -> tuple[Tensors, list[Prediction] | None]:
        outputs, answer = self._pipeline.run(job, runner)
        for name, array in outputs.items():
            # Minus infinity is the logarithm of a probability of 0, and masks use it on purpose.
            if array.dtype.kind == "f" and not (array < np.inf).all():
                raise _failed(f"output {name} holds NaN or infinity")
        kept = {name: array.copy() for name, array in outputs.items()}
        return kept, answer["predictions"] if answer else None

    def _calibrate(
        self,
        job: DecodedRequest,
        outputs: Tensors,
        other: Runner | None,
        detections: list[Prediction],
    ) -> tolerance.Reference:
        """Drops from `detections` those that a healthy run does not repeat."""

        def run(runner: Runner) -> Tensors:
            again, answer = self._pipeline.run(job, runner)
            if answer:
                detections[:] = [d for d in detections if is_among(d, answer["predictions"])]
            return again

        floors = tolerance.FOR_A_FILE if job.from_file else tolerance.ON_ANY_CPU
        signature, own = job.options.signature, self._pipeline.runner
        healthy: Iterator[Tensors] = tolerance.healthy_runs(
            signature,
            lambda change: run(own.changing(change)),
            (lambda: run(other)) if other else None,
        )
        return tolerance.calibrate(
            signature, outputs, healthy, quantized=bool(other), floors=floors
        )

    def _check_label(
        self, predictions: list[Prediction] | None, label: str, share_of_best: float
    ) -> None:
        if predictions is None:
            what = "the sample's label" if self._decrypt_label else printable(label)
            raise _failed(f"the release has no labels to find {what} among: give --labels")
        found = predictions
        if predictions and isinstance(self._pipeline.task, Classification):
            best = predictions[0]["score"]
            found = [p for p in predictions if p["score"] >= min(best, best * share_of_best)]
        for each in found:
            # ImageNet's labels list synonyms, and any one of them will do.
            name = str(class_of(each)).casefold()
            if label.casefold() in (part.strip() for part in [name, *name.split(",")]):
                return
        if self._decrypt_label:
            raise _failed("the answer is not the sample's label")
        got = ", ".join(f"{class_of(p)} ({p['score'] or 0:.2f})" for p in predictions[:3])
        raise _failed(printable(f"the answer should be {label}, and is {got or 'nothing'}"))

    def _model_inputs(self, job: DecodedRequest) -> Tensors:
        if job.options.signature is not self._pipeline.decoder.defaults.signature:
            return job.inputs
        windowing = self._pipeline.decoder.windowing
        window = next(windowing.windows(job.sound)) if job.sound and windowing else None
        return self._pipeline.prepare(job, window)[0]

    def _inputs(self, job: DecodedRequest) -> dict[str, Any]:
        """A seed fits any model, so that a variant with other inputs would otherwise pass."""
        inputs = self._model_inputs(job)
        return {
            spec.name: f"{spec.datatype} {list(inputs[spec.name].shape)}"
            for spec in job.options.signature.inputs
        }

    def _sure_detections(self, predictions: list[Prediction]) -> list[Prediction]:
        """A detector's doubtful boxes change order with its rounding, which spoils the comparison
        of its outputs. The boxes that it is sure of stay."""
        task = self._pipeline.task
        least = max(SURE, task.threshold + 0.15) if task else SURE
        return [
            p for p in predictions[:_MAX_DETECTIONS] if "box" in p and (p["score"] or 0) >= least
        ]


def _failed(message: str) -> Rejected:
    return Rejected(Code.SAMPLE_FAILED, message)
