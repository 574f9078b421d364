"""From an operator's files to a release. The model is run here before anything is published."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modeldrop.compiler.inspection import Report
from modeldrop.compiler.shapes import Shapes, fix
from modeldrop.compiler.sources import open_model
from modeldrop.config.model_keys import load_model_key
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.fleet.release.chunking import ChunkSet
from modeldrop.fleet.release.derive import derive
from modeldrop.fleet.release.draft import Draft
from modeldrop.fleet.release.encrypting import EncryptedChunkSet
from modeldrop.fleet.release.samples import Samples, make_samples
from modeldrop.fleet.release.variants import with_variants
from modeldrop.pool.machine import Machine
from modeldrop.pool.process import DEFAULT_LIMITS
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, Platform, Release, Sample, Variant
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.protocol.schema import digest_of
from modeldrop.runtimes.base import Source
from modeldrop.worker import ipc


@dataclass(frozen=True)
class ReleaseInputs:
    """What goes into a release. Several models are variants of one, and the first is the source."""

    models: Sequence[Path]
    version: str | None = None
    labels: Path | None = None
    label_offset: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    recipe: Path | None = None
    samples: Sequence[tuple[Path, str | None]] = ()
    params: Path | None = None
    optimize: bool = False
    shapes: Shapes = field(default_factory=dict)
    encrypt: Path | None = None
    """A model key's file."""


@dataclass(frozen=True)
class BuiltRelease:
    release: Release
    digest: str
    chunks: ChunkSet
    content: str
    """Names what a version stands for: the source model, its recipe, labels and code."""
    loads: dict[str, ipc.Load]
    """By variant, for those that can run on this machine."""
    interface: ipc.Loaded | None


async def pack(
    contents: ReleaseInputs,
    name: str,
    platforms: Sequence[Platform],
    scratch: Path,
    notify: Notify,
    stays_open: bool = False,
    *,
    for_devices: bool = True,
) -> BuiltRelease:
    """`scratch` is an empty folder, which must last until the release is uploaded.

    With `stays_open`, clients may be sending other sizes than the recipe's. Without `for_devices`,
    nothing is said of what the samples let a device check.
    """
    key = load_model_key(contents.encrypt) if contents.encrypt else None
    chunks = EncryptedChunkSet(key, name, scratch) if key else ChunkSet()
    reports, prepared = await asyncio.to_thread(read_inputs, contents, scratch)
    for note in [*prepared.choices(), *prepared.notes]:
        notify(Notice("note", note))
    reports, built = await asyncio.to_thread(
        with_variants,
        reports,
        prepared.recipe,
        platforms if contents.optimize else None,
        scratch,
        notify,
        stays_open,
    )

    labels = scratch / "labels.json"
    if prepared.labels is not None:
        labels.write_text(json.dumps(prepared.labels))
    labels_file = chunks.add_file(labels.read_bytes()) if labels.exists() else None
    code, code_file = scratch / "code.py", None
    if prepared.code is not None:
        code.write_bytes(prepared.code)
        code_file = chunks.add_file(prepared.code)
    variants: list[Variant] = []
    loads: dict[str, ipc.Load] = {}
    here = Machine.detect().platform
    for report in [*reports, *built]:
        paths = _paths(report, contents.params if report in reports else None)
        variant = await asyncio.to_thread(_variant, report, paths, variants, chunks)
        variants.append(variant)
        if not variant.obstacle(here):
            loads[variant.name] = ipc.Load(
                runtime=variant.runtime,
                files={role: str(path.absolute()) for role, path in paths.items()},
                threads=1,
                recipe=prepared.recipe,
                labels=str(labels) if labels_file else None,
                code=str(code) if code_file else None,
                model_name=name,
                model_version="",
                release="",
                device="",
                limits=DEFAULT_LIMITS,
            )

    made = await _samples(variants, loads, contents, here, notify)
    for note in made.notes if made and for_devices else ():
        notify(Notice("note", note))
    if made and _wants_scaling(made.loaded, prepared):
        text = "with no --mean and --std, this release takes tensors and refuses pictures"
        notify(Notice("note", text))
    samples = tuple(
        Sample(
            name=sample.name,
            job=chunks.add_file(sample.job),
            label=sample.label,
            reference=chunks.add_file(sample.reference) if sample.reference else None,
            tolerance=sample.tolerance,
        )
        for sample in (made.samples if made else ())
    ) or tuple(
        Sample(name=path.name, job=chunks.add_file(path), label=label)
        for path, label in contents.samples
    )
    meaning = [variants[0].model_dump()["files"], prepared.recipe, prepared.labels]
    meaning += [code_file.sha256] if code_file else []
    # The digest is public, and must not confirm a guess at an encrypted release's labels.
    meaning += [key.version_salt(name)] if key else []
    content = digest_of(json.dumps(meaning, sort_keys=True).encode())[:12]
    release = _release(
        chunks,
        version=default_version(content) if contents.version is None else contents.version,
        variants=tuple(variants),
        recipe=prepared.recipe,
        labels=labels_file,
        samples=samples,
        code=code_file,
        requires=("code",) if code_file else (),
    )
    digest = chunks.add_blob(release.encode())
    return BuiltRelease(release, digest, chunks, content, loads, made.loaded if made else None)


def read_inputs(contents: ReleaseInputs, scratch: Path) -> tuple[list[Report], Draft]:
    """Each model as one file that can run, and the recipe and labels that they share."""
    opened = [open_model(model, scratch) for model in contents.models]
    reports = [fix(report, contents.shapes, scratch) for report, _ in opened]
    if contents.params and not any(RUNTIMES[r.runtime].separate_weights for r in reports):
        raise Rejected(Code.BAD_INPUT, "--params goes with a TVM library, and there is none")
    here = Machine.detect().platform
    runnable = (
        Source(
            r.runtime, {role: str(p.absolute()) for role, p in _paths(r, contents.params).items()}
        )
        for r in reports
        if not Variant(name=r.runtime, runtime=r.runtime, files={}, needs=r.needs).obstacle(here)
    )
    return reports, derive(
        reports[0],
        opened[0][1],
        next(runnable, None),
        [path for path, _ in contents.samples],
        recipe=contents.recipe,
        labels=contents.labels,
        mean=contents.mean,
        std=contents.std,
        label_offset=contents.label_offset,
    )


def _paths(report: Report, params: Path | None) -> dict[str, Path]:
    takes_params = RUNTIMES[report.runtime].separate_weights
    return {"model": report.path} | ({"params": params} if params and takes_params else {})


def _wants_scaling(loaded: ipc.Loaded, prepared: Draft) -> bool:
    """Whether it gives predictions from what looks like a picture, and cannot prepare one."""
    recipe, (first, *others) = prepared.recipe, loaded["inputs"] or [{"shape": ()}]
    if others or len(shape := first["shape"]) != 4 or first["datatype"] == "UINT8":
        return False
    unscaled = not prepared.has_scaling and not recipe.keys() & {"raw", "code"}
    return bool(prepared.labels or "task" in recipe) and unscaled and 3 in (shape[1], shape[3])


def default_version(content: str) -> str:
    return content[:8]


def _variant(
    report: Report, paths: dict[str, Path], others: Sequence[Variant], chunks: ChunkSet
) -> Variant:
    same = sum(other.runtime == report.runtime for other in others)
    return Variant(
        name=f"{report.runtime}-{same + 1}" if same else report.runtime,
        runtime=report.runtime,
        files={role: chunks.add_file(path) for role, path in paths.items()},
        needs=report.needs,
    )


async def _samples(
    variants: Sequence[Variant],
    loads: dict[str, ipc.Load],
    contents: ReleaseInputs,
    here: Platform,
    notify: Notify,
) -> Samples | None:
    if not loads:
        why = variants[0].obstacle(here)
        text = f"the model cannot be run here ({why}), so devices have no outputs to compare with"
        notify(Notice("note", text))
        return None
    try:
        return await make_samples(next(iter(loads.values())), contents.samples)
    except ModeldropError as error:
        if error.code in (Code.WORKER_CRASHED, Code.TIMEOUT, Code.LOAD_FAILED):
            raise Rejected(Code.BAD_MODEL, f"the model does not run here: {error}") from None
        raise


def _release(chunks: ChunkSet, **fields: Any) -> Release:
    try:
        release = chunks.finished(Release(**fields))
    except ValidationError:
        raise Rejected(
            Code.BAD_INPUT,
            f"{fields['version']!r} is not a valid version: use up to 64 letters, digits, "
            "'.', '_', '+' and '-', starting with a letter or digit",
        ) from None
    if (size := len(release.encode())) > MAX_BLOB_BYTES:
        raise Rejected(
            Code.TOO_LARGE,
            f"the release's description has {size} bytes, and the limit is {MAX_BLOB_BYTES}: "
            "use fewer samples or a smaller recipe",
        )
    return release
