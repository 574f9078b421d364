"""Reading and checking a fleet file. It opens none of the files that the fleet file names."""

import contextlib
import difflib
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, cast

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from modeldrop.config.loading import read_text
from modeldrop.config.overlay import check_values
from modeldrop.fleet.deploy.options import DeploymentOptions, ReleaseOptions, checked, read_options
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.fleet.rollout.waves import parse_waves
from modeldrop.protocol.deployment import Positive, RolloutPlan, Seconds
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, error_for
from modeldrop.protocol.schema import Digest, Version, first_problem
from modeldrop.protocol.topics import ALL, check_name, check_target, device_target, narrowness
from modeldrop.transport.mirror import check_mirror

FORMAT = 1
RELEASES = "releases"
"""The folder beside the fleet file that holds the releases which it names by digest."""
FINGERPRINT = "modeldrop.inputs"
"""The annotation in which a deployment records what its release was built from."""

_PATHS = ("labels", "recipe", "params", "mirror_dir", "encrypt")
_BUILDING = {*_PATHS, "label_offset", "mean", "std", "samples", "shapes", "optimize"}
_LIMITS = {"max_error_rate", "max_p99_ms", "min_jobs", "min_devices"}

FileName = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]
Share = Annotated[float, Field(ge=0, le=1)]


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class _Sample(_Table):
    file: FileName
    label: str | None = None


class ModelTable(_Table):
    """`[TARGET.models.NAME]`. An option that is left out has the default that `push` gives it."""

    files: Annotated[list[FileName], Field(min_length=1)] | None = None
    release: Digest | None = None
    content: Version | None = None
    remove: bool = False
    pin: bool = False
    priority: int = 0
    version: Version | None = None
    annotations: dict[str, str] | None = None
    labels: FileName | None = None
    label_offset: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    recipe: FileName | None = None
    samples: list[_Sample] = []
    params: FileName | None = None
    shapes: dict[str, list[int]] | None = None
    optimize: bool = False
    encrypt: FileName | None = None
    allow_unencrypted: bool = False
    allow_interface_change: bool = False
    probation: Seconds | None = None
    probation_jobs: Annotated[int, Field(ge=0)] | None = None
    max_latency_ms: Positive | None = None
    max_memory_mib: Positive | None = None
    shadow: Share | None = None
    shadow_jobs: Annotated[int, Field(ge=1)] | None = None
    shadow_share: Share | None = None
    mirror: str | None = None
    mirror_dir: FileName | None = None
    spread: Seconds | None = None
    waves: list[str] | None = None
    max_error_rate: Share | None = None
    max_p99_ms: Positive | None = None
    min_jobs: Annotated[int, Field(ge=0)] = 0
    min_devices: Annotated[int, Field(ge=1)] = 1

    @field_validator("files", "mean", "std", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("waves", mode="before")
    @classmethod
    def _waves(cls, value: Any) -> Any:
        return list(parse_waves(value if isinstance(value, list) else str(value)))

    @field_validator("version", mode="before")
    @classmethod
    def _version_is_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            raise ValueError('put it in quotes, as in version = "1.10": as a number that is 1.1')
        return value

    @field_validator("samples", mode="before")
    @classmethod
    def _samples(cls, value: Any) -> Any:
        given = value if isinstance(value, list) else [value]
        for sample in given:
            if isinstance(sample, dict):
                _check_keys(sample, _Sample.model_fields, "in a sample")
        return [{"file": each} if isinstance(each, str) else each for each in given]


@dataclass(frozen=True)
class Entry:
    """What the file asks of one model on one target."""

    target: str
    model: str
    table: ModelTable
    inputs: ReleaseInputs
    options: DeploymentOptions
    rollout: RolloutPlan | None

    @property
    def place(self) -> str:
        return table_name(self.target, "models", self.model)

    @property
    def rank(self) -> tuple[bool, int, int]:
        """Of the entries that address a device, it follows the one with the highest rank."""
        return self.table.pin, narrowness(self.target), self.table.priority


@dataclass(frozen=True)
class FleetFile:
    path: Path
    entries: list[Entry]
    settings: dict[str, dict[str, Any]]
    """By target, for those that have a `settings` table."""

    def groups_set(self, device: str) -> list[str]:
        """The groups that the file's settings put a device in."""
        layers = (self.settings.get(target, {}) for target in (ALL, device_target(device)))
        return [
            g for each in layers for key in ("groups", "update_groups") for g in each.get(key, ())
        ]

    @property
    def targets(self) -> list[str]:
        return sorted({entry.target for entry in self.entries} | self.settings.keys())


def table_name(target: str, *keys: str) -> str:
    return f"[{tomlkit.key([*target.split('/'), *keys]).as_string()}]"


@contextlib.contextmanager
def at(place: object) -> Iterator[None]:
    """Say in an error which file or table it is about."""
    try:
        yield
    except ModeldropError as error:
        raise error_for(error.code, f"{place}: {error.message}") from None


def read_fleet_file(path: Path) -> FleetFile:
    try:
        document = tomllib.loads(read_text(path, "the fleet file"))
    except (ValueError, RecursionError) as error:
        raise _bad(f"{path} is not valid TOML: {error}") from None
    fleet = FleetFile(path, [], {})
    with at(path):
        if not document:  # With --prune, what a failed script left would take every model away.
            raise _bad(f"it is empty. For a fleet with nothing in it, write format = {FORMAT}")
        if (found := document.get("format", FORMAT)) != FORMAT:
            raise Rejected(
                Code.UNSUPPORTED, f"it has format {found!r:.20} and this modeldrop reads {FORMAT}"
            )
        for target, tables in _targets(document):
            _check_keys(tables, ("models", "settings"), f"in {table_name(target)}")
            if "settings" in tables:
                fleet.settings[target] = _table(tables["settings"], table_name(target, "settings"))
                check_values(fleet.settings[target], target)
            models = _table(tables.get("models", {}), table_name(target, "models"))
            for model, values in models.items():
                place = table_name(target, "models", check_name(model, "model"))
                _check_keys(_table(values, place), ModelTable.model_fields, f"in {place}")
                with at(place):
                    fleet.entries.append(entry_of(target, model, values, path.absolute().parent))
        _check_plain_is_meant(fleet.entries)
    return fleet


def _check_plain_is_meant(entries: list[Entry]) -> None:
    """One forgotten line would publish the weights, which cannot be undone."""
    encrypted = {entry.model: entry for entry in entries if entry.table.encrypt}
    for entry in entries:
        table, other = entry.table, encrypted.get(entry.model)
        if other and table.files and not (table.encrypt or table.allow_unencrypted):
            raise _bad(
                f"{other.place} is encrypted and {entry.place} is not: give it `encrypt` too, or "
                "`allow_unencrypted = true` if that is meant"
            )


def entry_of(target: str, model: str, values: dict[str, Any], folder: Path) -> Entry:
    try:
        table = ModelTable.model_validate(values)
    except ValidationError as error:
        raise _bad(first_problem(error)) from None
    _check_combination(target, table)
    given = table.model_dump(include=values.keys() & ReleaseOptions.__optional_keys__)
    given |= {key: folder / given[key] for key in _PATHS if key in given}
    given["samples"] = [(folder / sample.file, sample.label) for sample in table.samples]
    mirror = given.pop("mirror", None) if table.release else None
    files = [Path(name) if name.startswith("hf:") else folder / name for name in table.files or ()]
    inputs, options = read_options(files, cast(ReleaseOptions, given), pin=table.pin)
    if mirror:  # It holds the release already, so there is no `mirror_dir` to fill.
        options = replace(options, mirror=check_mirror(mirror))
    limits = table.model_dump(include=_LIMITS - {"min_devices"})
    waves = table.waves
    rollout = checked(RolloutPlan, target=target, waves=waves, **limits) if waves else None
    return Entry(target, model, table, inputs, options, rollout)


def _check_combination(target: str, table: ModelTable) -> None:
    given = table.model_fields_set
    if [bool(table.files), bool(table.release), table.remove].count(True) != 1:
        raise _bad("give exactly one of files, release and remove = true")
    rules = [
        (table.remove, given - {"remove", "pin", "priority"}, "does not go with remove"),
        (table.release, given & _BUILDING, "goes with files: a release is built already"),
        (table.files, given & {"content"}, "goes with release, and not with files"),
        (not table.waves, given & _LIMITS, "goes with waves"),
        (table.shadow is None, given & {"shadow_jobs", "shadow_share"}, "goes with shadow"),
        (table.pin, given & {"waves"}, "does not go with pin: roll it out, and then pin it"),
        (target.startswith("devices/"), given & {"waves"}, "needs a group or all"),
        (not target.startswith("groups/"), given & {"priority"}, "orders groups only"),
        (table.files and not table.mirror_dir, given & {"mirror"}, "needs mirror_dir"),
        (not table.mirror, given & {"mirror_dir"}, "needs mirror"),
        (not table.version, given & {"release"}, "needs its version"),
    ]
    for applies, keys, complaint in rules:
        if applies and keys:
            raise _bad(f"{min(keys)} {complaint}")
    if FINGERPRINT in (table.annotations or {}):
        raise _bad(f"the annotation {FINGERPRINT} is written by `apply` itself")


def _targets(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key in document.keys() & {"models", "settings"}:
        raise _bad(f"{key} belong to a target: write [all.{key}...], or name a group or device")
    _check_keys(document, ("format", ALL, "groups", "devices"), "at the top")
    if ALL in document:
        yield ALL, _table(document[ALL], "[all]")
    for kind in ("groups", "devices"):
        for name, tables in _table(document.get(kind, {}), f"[{kind}]").items():
            target = check_target(f"{kind}/{name}")
            yield target, _table(tables, table_name(target))


def _table(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _bad(f"{place} must be a table, written with single brackets")
    return value


def _check_keys(table: dict[str, Any], known: Collection[str], where: str) -> None:
    for key, value in table.items():
        if key not in known:
            nearest = difflib.get_close_matches(key[:64].lower(), list(known), 1, 0)[0]
            # `[devices.pi.local.models.m]` is a table `local` of the device `pi`.
            dots = ' A name with a dot needs quotes, as in "pi.local".' * isinstance(value, dict)
            raise _bad(f"unknown key {key:.64} {where}; did you mean {nearest}?{dots}")


def _bad(message: str) -> Rejected:
    return Rejected(Code.BAD_CONFIG, message)
