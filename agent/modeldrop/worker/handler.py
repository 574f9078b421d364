"""One loaded model, and its answer to each kind of frame."""

import math
import time
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.recipe import Recipe, read_recipe
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Model, Signature, Source, TensorSpec
from modeldrop.worker import ipc
from modeldrop.worker.binding import bound
from modeldrop.worker.decode.frame import as_jpeg
from modeldrop.worker.decode.request import DecodedRequest, Decoder
from modeldrop.worker.ipc import Failure, Kind
from modeldrop.worker.pipeline import Pipeline
from modeldrop.worker.results import Encoder
from modeldrop.worker.runner import Runner

# Most workers only ever serve jobs without code, so these are imported on use.
if TYPE_CHECKING:
    from modeldrop.worker.checks.samples import Samples
    from modeldrop.worker.decryption import Decryptor
    from modeldrop.worker.user_code import UserCode

_JOB = int(Kind.JOB)
_MAX_LABEL_CHARS = 1000
_MAX_FOUND, _MAX_FOUND_CHARS = 500, 256
_EMBEDDINGS = {"embedding", "embeddings"}


class RequestHandler:
    def __init__(self, load: ipc.Load) -> None:
        # Overflow and NaN are checked where they matter.
        np.seterr(all="ignore")
        self._read: Callable[[str], bytes] = _read
        self._decryptor: Decryptor | None = None
        if cipher_key := load.get("cipher_key"):
            self._decryptor = _decryptor(cipher_key)
            self._read, load = self._decryptor.read, self._decryptor.plain_load(load)
        recipe, limits = read_recipe(load["recipe"]), load["limits"]
        declared = {key: list(getattr(recipe, key)) for key in ("inputs", "outputs")}
        source = Source(load["runtime"], load["files"], {k: v for k, v in declared.items() if v})
        # The largest goes first: the thread pools of TVM and MNN cannot grow.
        self._wider = {n: _loader(source, recipe, n)() for n in load.get("wider", ())}
        self._threads = 0
        runner = Runner(_loader(source, recipe, load["threads"]), limits)
        signatures = _by_name(runner.description.signatures, recipe.signature)
        code = _user_code(recipe, load, self._read)
        stateful = runner.description.stateful
        if code:
            # No job may get past the code by naming another signature.
            signatures = dict([next(iter(signatures.items()))])
        self._decoder = Decoder(
            signatures, recipe, limits, stateful=stateful, for_code=bool(code and code.prepares)
        )
        labels = orjson.loads(self._read(load["labels"])) if load["labels"] else None
        self._pipeline = Pipeline(runner, self._decoder, recipe, labels, code, limits)
        self._encoder, self._limits = Encoder(load), limits
        self._source, self._recipe = source, recipe
        self._chooser = None
        if recipe.then:
            from modeldrop.worker.crops import BoxChooser

            self._chooser = BoxChooser(recipe.then, load, labels, self._pipeline)
        sound = self._decoder.windowing
        self.loaded = {
            **_interface(self._decoder.defaults.signature),
            "signatures": {n: _interface(s) for n, s in signatures.items() if len(signatures) > 1},
            "stateful": stateful,
            "window": sound and (sound.rate, sound.length or 0, sound.hop, sound.context),
        }
        if self._decryptor:
            self._decryptor.count_as_resident()

    @cached_property
    def _samples(self) -> "Samples":
        from modeldrop.worker.checks.samples import Samples

        decrypt_label = self._decryptor.cipher.decrypt_label if self._decryptor else None
        return Samples(self._pipeline, self._on_other_kernels, self._read, decrypt_label)

    @cached_property
    def _inputs_to_time(self) -> Callable[[str | None], DecodedRequest]:
        return lru_cache(1)(self._samples.inputs_to_time)

    def _on_other_kernels(self) -> Runner | None:
        model = base.load_on_other_kernels(self._source)
        return Runner(bound(lambda: model, self._recipe), self._limits) if model else None

    def answer(self, kind: int, meta: Any, body: bytes) -> tuple[Any, bytes]:
        if kind == _JOB:
            return self._job(body, *meta)
        if kind == Kind.TIME:
            return self._time(meta), b""
        if kind == Kind.CHECK:
            self._samples.check(meta)
            return None, b""
        if kind == Kind.RECORD:
            return self._samples.record(meta)
        if kind == Kind.COMPARE:
            return self._compare(meta, body), b""
        if kind == Kind.JPEG:
            return None, as_jpeg(body, self._limits["max_picture_pixels"])
        raise Rejected(Code.UNSUPPORTED, f"a worker takes no frame of kind {kind}")

    def _job(
        self,
        payload: bytes,
        default_id: str,
        received: float,
        deadline: float | None = None,
        properties: dict[str, str] | None = None,
        source: str | None = None,
        crops: list[ipc.Box] | None = None,
        threads: int = 0,
    ) -> tuple[Any, bytes]:
        if threads != self._threads:
            self._wider[self._threads] = self._pipeline.runner.use(self._wider[threads])
            self._threads = threads
        job, begun = DecodedRequest(), time.monotonic()
        try:
            # JSON is read even so, since the error should carry the job's own id.
            if deadline is not None and begun > deadline and not payload.startswith(b"{"):
                raise _expired(begun - received)
            if crops:
                job.payload, job.options, job.from_file = payload, self._decoder.defaults, True
            else:
                self._decoder.decode(job, payload, properties)
            options = job.options
            if options.timeout_s:
                deadline = min(
                    math.inf if deadline is None else deadline, received + options.timeout_s
                )
            if deadline is not None and (now := time.monotonic()) > deadline:
                raise _expired(now - received)
            outputs, answer = self._run_crops(job, crops) if crops else self._pipeline.run(job)
            handed, picture = None, b""
            if self._chooser and answer:
                handed, picture = self._chooser.choose(job, payload, answer["predictions"])
            parameters: dict[str, Any] = {
                "queue_ms": int(max(begun - received, 0) * 1e6) / 1e3,
                "infer_ms": int(self._pipeline.infer_s * 1e6) / 1e3,
            }
            if source is not None:
                parameters["source"] = source
            if (options.ignored or options.selection) and (ignored := self._ignored(job, answer)):
                parameters["ignored"] = ignored
            result, length = self._encoder.encode(
                job, job.id or default_id, outputs, answer, parameters
            )
        except ModeldropError as error:
            return Failure(error.code, error.message, job.id), b""
        except MemoryError:
            message = "the job needs more memory than the device has free"
            return Failure(Code.TOO_LARGE.value, message, job.id), b""
        if not answer:
            return (length,), result
        if not (predictions := answer["predictions"]):
            return (length, None, None, None if answer.keys() & _EMBEDDINGS else ()), result
        best, found = predictions[0], None
        label = best["label"] and best["label"][:_MAX_LABEL_CHARS]
        if crops or "box" in best or "point" in best:
            found = _found(predictions)
        return (length, label, best["score"], found, handed), result + picture

    def _run_crops(self, job: DecodedRequest, boxes: list[ipc.Box]) -> tuple[Any, dict[str, Any]]:
        from modeldrop.worker.crops import answer_crops

        return {}, answer_crops(self._pipeline, job, boxes, self._limits["max_picture_pixels"])

    def _ignored(self, job: DecodedRequest, answer: dict[str, Any] | None) -> list[str]:
        names, selection = job.options.ignored, job.options.selection
        if selection and (answer is None or answer.keys() & _EMBEDDINGS):
            names += selection.given()
        return [name for name in names if name not in job.read_by_code]

    def _compare(self, request: ipc.Compare, body: bytes) -> bool:
        from modeldrop.worker.checks.compare import results_agree

        info, split = ipc.JobInfo(*request["job"]), request["job_bytes"]
        # The job has had its answer, so its deadline no longer matters.
        meta, ours = self._job(body[:split], "", math.inf, None, info.properties, None, info.crops)
        if type(meta) is not Failure:
            if handed := ipc.ResultInfo(*meta).crops:
                ours = ours[: len(ours) - handed.picture_bytes]
            return results_agree(ours, meta[0], body[split:], request["header_length"])
        if meta.code == Code.SEQUENCE_LOST:
            # A shadow that joins a stream halfway has no opinion.
            raise Rejected(meta.code, meta.error)
        return False

    def _time(self, request: ipc.Time) -> ipc.Timed:
        job = self._inputs_to_time(request["sample"])
        spans: list[tuple[float, float]] = []
        end = time.perf_counter()
        stop = end + request["seconds"]
        while end < stop or len(spans) < request["runs"]:
            start = time.perf_counter()
            self._pipeline.runner.run(job.inputs, job.options)
            end = time.perf_counter()
            spans.append((start, end))
        return {"spans": spans}


def _loader(source: Source, recipe: Recipe, threads: int) -> Callable[[], Model]:
    return bound(lambda: base.load(source, threads), recipe)


def _decryptor(cipher_key: bytes) -> "Decryptor":
    from modeldrop.worker.decryption import Decryptor

    return Decryptor(cipher_key)


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Unavailable(Code.DISK_ERROR, f"cannot read {path}: {error.strerror}") from None


def _found(predictions: list[dict[str, Any]]) -> list[tuple[str, float | None]]:
    """Each box or point, and the best of each crop's ranking."""
    found, item = [], None
    for each in predictions[:_MAX_FOUND]:
        if "box" in each or "point" in each or each.get("item") != item:
            found.append((str(each["label"] or each["index"])[:_MAX_FOUND_CHARS], each["score"]))
        item = each.get("item")
    return found


def _user_code(recipe: Recipe, load: ipc.Load, read: Callable[[str], bytes]) -> "UserCode | None":
    if recipe.code is None:
        return None
    if (path := load.get("code")) is None:
        raise Rejected(Code.BAD_RECIPE, "the recipe has [code], and the release has no such file")
    from modeldrop.worker.user_code import UserCode

    return UserCode(read(path), recipe.code.file or "", secret="cipher_key" in load)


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
