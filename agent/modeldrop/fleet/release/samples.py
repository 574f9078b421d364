"""Makes a release's acceptance samples, by running its model on the operator's machine."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modeldrop.pool.process import Worker
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, error_for
from modeldrop.protocol.text import printable
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Kind

_SEEDED_SAMPLES = 3
_MAX_SEEDS = 6
_MAX_SAMPLE_BYTES = 64 << 20
_RECORD_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class MadeSample:
    name: str
    job: bytes
    label: str | None
    reference: bytes | None
    tolerance: dict[str, Any]


@dataclass(frozen=True)
class Samples:
    samples: list[MadeSample]
    notes: list[str]
    """What the samples cannot vouch for."""
    loaded: ipc.Loaded


async def make_samples(load: ipc.Load, given: Sequence[tuple[Path, str | None]]) -> Samples:
    """`given` holds job files, each with the label that it demands. With none, seeds stand in.
    They also back up a file whose outputs are too unstable to compare.

    Raises if the model does not load, does not fit its recipe and labels, or fails a sample.
    """
    worker = await Worker.start(load)
    notes: list[str] = []
    try:
        with tempfile.TemporaryDirectory(prefix="modeldrop-") as folder:
            scratch = Path(folder, "sample")
            if given:
                samples = [await _given(worker, scratch, *sample, notes) for sample in given]
                if any(sample.reference is None for sample in samples):
                    with contextlib.suppress(ModeldropError):
                        samples += await _seeded(worker, scratch, [])
            else:
                samples = await _seeded(worker, scratch, notes)
                if load.get("code"):
                    notes.append(
                        "made-up inputs do not run the recipe's code: give a real --sample"
                    )
    finally:
        await worker.stop()
    return Samples(samples, notes, worker.loaded)


async def _record(
    worker: Worker, scratch: Path, name: str, job: bytes, label: str | None = None
) -> tuple[MadeSample, ipc.Recorded]:
    scratch.write_bytes(job)
    request = ipc.Record(sample=str(scratch), options={"label": label})
    meta, reference = await worker.call(Kind.RECORD, request, timeout_s=_RECORD_TIMEOUT_S)
    return MadeSample(name, job, label, reference or None, meta["tolerance"]), meta


async def _given(
    worker: Worker, scratch: Path, path: Path, label: str | None, notes: list[str]
) -> MadeSample:
    name = printable(path.name)
    try:
        with path.open("rb") as file:
            job = file.read(_MAX_SAMPLE_BYTES + 1)
    except OSError as error:
        raise Rejected(Code.NOT_FOUND, f"cannot read sample {path}: {error.strerror}") from None
    if len(job) > _MAX_SAMPLE_BYTES:
        raise Rejected(Code.TOO_LARGE, f"sample {name} is over {_MAX_SAMPLE_BYTES >> 20} MiB")
    try:
        sample, seen = await _record(worker, scratch, name, job, label)
    except ModeldropError as error:
        raise error_for(error.code, f"sample {name}: {error}") from None
    if seen["unstable"]:
        notes.append(f"on sample {name}, {_unchecked(seen['unstable'])}")
    return sample


async def _seeded(worker: Worker, scratch: Path, notes: list[str]) -> list[MadeSample]:
    """The first seeds whose outputs are stable across kernels, or else the least unstable."""
    recorded: list[tuple[MadeSample, ipc.Recorded]] = []
    refusal = None
    for seed in range(1, _MAX_SEEDS + 1):
        try:
            job = b"%s%d" % (ipc.SEED_PREFIX, seed)
            recorded.append(await _record(worker, scratch, f"seed {seed}", job))
        except Rejected as error:
            refusal = error
        if sum(not seen["unstable"] for _, seen in recorded) == _SEEDED_SAMPLES:
            break
    if refusal and not recorded:
        if refusal.code == Code.SAMPLE_FAILED:
            raise Rejected(
                refusal.code,
                f"on every made-up input, {refusal}: if the model is sound, give a real --sample",
            )
        notes.append(
            f"devices will only check that the model loads, since it takes no made-up input "
            f"({refusal}): give a real --sample"
        )
        return []
    # An output that is unstable on half the seeds is stable on the others by luck.
    counts = Counter(name for _, seen in recorded for name in seen["unstable"])
    shaky = [name for name, count in counts.items() if count * 2 >= len(recorded)]
    for sample, _ in recorded:
        for name in shaky:
            sample.tolerance["outputs"][name].pop("distance", None)
    if shaky:
        notes.append(f"on made-up inputs, {_unchecked(shaky)}: give a real --sample")
    elif all(seen["faint"] for _, seen in recorded):
        notes.append(
            "made-up inputs give outputs near zero, which would hide damage: give a real --sample"
        )
    kept = sorted((sample for sample, _ in recorded), key=_looseness)[:_SEEDED_SAMPLES]
    if len(shaky) == len(kept[0].tolerance["outputs"]):
        return [replace(sample, reference=None) for sample in kept]
    return kept


def _looseness(sample: MadeSample) -> float:
    return float(sum(output.get("distance", 1) for output in sample.tolerance["outputs"].values()))


def _unchecked(outputs: list[str]) -> str:
    return printable(
        f"healthy CPUs disagree about {', '.join(outputs)}, where devices will check only shapes "
        "and finiteness"
    )
