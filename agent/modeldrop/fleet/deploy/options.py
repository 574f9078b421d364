"""What an operator chooses about a release and its deployment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from pydantic import ValidationError

from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.protocol.deployment import Gates, Shadow
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import Schema, first_problem
from modeldrop.transport.mirror import check_mirror

StrPath = str | os.PathLike[str]
S = TypeVar("S", bound=Schema)
DEFAULT_GATES, DEFAULT_SHADOW = Gates(), Shadow(agreement=1)


class ReleaseOptions(TypedDict, total=False):
    """Each means what the option of that name does in `modeldrop push`, and has its default."""

    name: str | None
    version: str | None
    annotations: Mapping[str, str] | None
    labels: StrPath | None
    label_offset: int | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    recipe: StrPath | None
    samples: Sequence[StrPath | tuple[StrPath, str | None]]
    params: StrPath | None
    shapes: Mapping[str, Sequence[int]] | None
    optimize: bool
    encrypt: StrPath | None
    allow_unencrypted: bool
    allow_interface_change: bool
    probation: float
    probation_jobs: int
    max_latency_ms: float | None
    max_memory_mib: float | None
    shadow: float | None
    shadow_jobs: int
    shadow_share: float
    mirror: str | None
    mirror_dir: StrPath | None
    spread: float


@dataclass(frozen=True)
class DeploymentOptions:
    """All of a deployment that is the operator's choice, apart from its release."""

    gates: Gates
    pin: bool
    allow_interface_change: bool
    annotations: Mapping[str, str]
    mirror: str | None
    mirror_dir: Path | None
    spread_s: float
    allow_unencrypted: bool = False


def read_options(
    models: Sequence[StrPath], options: ReleaseOptions, *, pin: bool = False
) -> tuple[ReleaseInputs, DeploymentOptions]:
    if unknown := options.keys() - ReleaseOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    mean, std, mirror = options.get("mean"), options.get("std"), options.get("mirror")
    given = options.get("samples", ())
    if isinstance(given, str):
        raise Rejected(Code.BAD_INPUT, f"samples is a list: [{given!r}]")
    samples = (s if isinstance(s, tuple) else (s, None) for s in given)
    inputs = ReleaseInputs(
        [Path(path) for path in models],
        options.get("version"),
        optional_path(options.get("labels")),
        options.get("label_offset"),
        [mean] if isinstance(mean, int | float) else mean,
        [std] if isinstance(std, int | float) else std,
        optional_path(options.get("recipe")),
        [(Path(path), label) for path, label in samples],
        optional_path(options.get("params")),
        options.get("optimize", False),
        options.get("shapes") or {},
        optional_path(options.get("encrypt")),
    )
    shadow = {
        "agreement": options.get("shadow"),
        "jobs": options.get("shadow_jobs", DEFAULT_SHADOW.jobs),
        "share": options.get("shadow_share", DEFAULT_SHADOW.share),
    }
    gates = checked(
        Gates,
        probation_s=options.get("probation", DEFAULT_GATES.probation_s),
        probation_jobs=options.get("probation_jobs", DEFAULT_GATES.probation_jobs),
        max_latency_ms=options.get("max_latency_ms"),
        max_memory_mib=options.get("max_memory_mib"),
        shadow=None if shadow["agreement"] is None else shadow,
    )
    if bool(mirror) != bool(options.get("mirror_dir")):
        raise Rejected(Code.BAD_INPUT, "--mirror and --mirror-dir go together")
    return inputs, DeploymentOptions(
        gates,
        pin,
        options.get("allow_interface_change", False),
        options.get("annotations") or {},
        check_mirror(mirror) if mirror else None,
        optional_path(options.get("mirror_dir")),
        options.get("spread", 0.0),
        options.get("allow_unencrypted", False),
    )


def checked(kind: type[S], **fields: Any) -> S:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise Rejected(Code.BAD_INPUT, first_problem(error)) from None


def optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
