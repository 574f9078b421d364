"""The options that say what a release holds, how it is gated and how long to wait for it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from modeldrop.cli.options import Group
from modeldrop.fleet.deploy.options import DEFAULT_GATES, DEFAULT_SHADOW

Shape = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]N,N...", help="Fix an input's open sizes, which TVM needs."),
]


class Until(StrEnum):
    SERVING = "serving"
    ACTIVE = "active"


@dataclass(frozen=True)
class Preparation(Group):
    labels: Annotated[Path | None, Option(metavar="FILE", help="The classes' names.")] = None
    label_offset: Annotated[
        int | None,
        Option(metavar="N", help="The class of the first label, where the counts differ."),
    ] = None
    mean: Annotated[
        str | None, Option(metavar="M[,M,M]", help="A pixel of 0 to 255 becomes (pixel - M) / S.")
    ] = None
    std: Annotated[str | None, Option(metavar="S[,S,S]", help="See --mean.")] = None
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="How to prepare inputs and read outputs.")
    ] = None
    sample: Annotated[
        list[str] | None,
        Option(metavar="FILE[=LABEL]", help="A job that each device must answer properly first."),
    ] = None
    params: Annotated[
        Path | None,
        Option(metavar="FILE", help="The weights of a TVM library that has none inside."),
    ] = None
    shape: Shape = None

    def arguments(self) -> dict[str, Any]:
        arguments = vars(self) | {
            "mean": _numbers(self.mean, "--mean"),
            "std": _numbers(self.std, "--std"),
            "samples": [_sample(text) for text in self.sample or ()],
            "shapes": shapes(self.shape),
        }
        del arguments["sample"], arguments["shape"]
        return arguments


@dataclass(frozen=True)
class Naming(Group):
    name: Annotated[
        str | None, Option(metavar="N", help="The model's name. [default: the file's stem]")
    ] = None
    version: Annotated[
        str | None, Option(metavar="V", help="Never reused. [default: a short digest]")
    ] = None
    annotate: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A signed note, such as a commit.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        notes = pairs(self.annotate, "--annotate")
        return {"name": self.name, "version": self.version, "annotations": notes}


@dataclass(frozen=True)
class Gating(Group):
    probation: Annotated[
        float, Option(min=0, metavar="SECONDS", help="While a fault brings back the last version.")
    ] = DEFAULT_GATES.probation_s
    probation_jobs: Annotated[
        int, Option(min=0, metavar="N", help="Good jobs before probation ends; samples count.")
    ] = DEFAULT_GATES.probation_jobs
    max_latency_ms: Annotated[
        float | None, Option(metavar="MS", help="Reject it where an inference takes longer.")
    ] = None
    max_memory_mib: Annotated[
        float | None, Option(metavar="MIB", help="Reject it where its workers take more.")
    ] = None
    shadow: Annotated[
        float | None,
        Option(min=0, max=1, metavar="AGREEMENT", help="First compare it on live jobs, e.g. 0.95."),
    ] = None
    shadow_jobs: Annotated[int, Option(min=1, metavar="N", help="How many to compare.")] = (
        DEFAULT_SHADOW.jobs
    )
    shadow_share: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="The share of live jobs that it sees.")
    ] = DEFAULT_SHADOW.share
    allow_interface_change: Annotated[
        bool, Option("--allow-interface-change", help="Let names, shapes or types change.")
    ] = False


@dataclass(frozen=True)
class Delivery(Group):
    optimize: Annotated[
        bool, Option("--optimize", help="Also compile variants for the target's CPUs.")
    ] = False
    encrypt: Annotated[
        Path | None, Option(metavar="FILE", help="Encrypt it with this model key.")
    ] = None
    allow_unencrypted: Annotated[
        bool, Option("--allow-unencrypted", help="Let a plain release follow an encrypted one.")
    ] = False
    mirror: Annotated[
        str | None, Option(metavar="URL", help="Devices fetch it from this HTTPS folder.")
    ] = None
    mirror_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Write here the files to upload to the mirror.")
    ] = None
    spread: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Spread the downloads' starts over this time.")
    ] = 0


@dataclass(frozen=True)
class Wait(Group):
    wait: Annotated[Until, Option(help="`active` also waits out probation.")] = Until.SERVING
    no_wait: Annotated[bool, Option("--no-wait", help="Only publish.")] = False
    timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Exit 3 if it is not confirmed by then.")
    ] = 120
    min_devices: Annotated[int, Option(min=0, metavar="N", help="How many must confirm.")] = 1

    def arguments(self) -> dict[str, Any]:
        wait = None if self.no_wait else self.wait.value
        return {"wait": wait, "timeout": self.timeout, "min_devices": self.min_devices}


def pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    if any("=" not in text for text in texts or ()):
        raise BadParameter("expected KEY=VALUE", param_hint=option)
    return dict(text.split("=", 1) for text in texts or ())


def shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    parts = [text.rpartition("=") for text in texts or ()]
    try:
        found = {name: tuple(map(int, sizes.split(","))) for name, _, sizes in parts}
    except ValueError:
        message = "expected sizes, such as images=1,3,320,320"
        raise BadParameter(message, param_hint="--shape") from None
    if len(found) < len(parts):
        raise BadParameter("an input is given twice", param_hint="--shape")
    return found


def _numbers(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter("expected one number, or one a channel", param_hint=option) from None


def _sample(text: str) -> tuple[Path, str | None]:
    """Both a file's name and a label may hold '=', so the file that exists decides."""
    for at, character in enumerate(text):
        if character == "=" and not Path(text).exists() and Path(text[:at]).is_file():
            return Path(text[:at]), text[at + 1 :]
    return Path(text), None
