"""What becomes of a command's deployments: they are published, written to a file, or only shown."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

from modeldrop.fleet.deploy.options import ReleaseOptions, StrPath, optional_path
from modeldrop.protocol.errors import Code, Rejected

_MAX_OUTRANK = 253_402_300_799_000
"""The end of the year 9999. A higher one could use up a model's sequences for good."""


class ModeOptions(TypedDict, total=False):
    """Each means what the option of that name does in `modeldrop push`. See `DeployMode`."""

    dry_run: bool
    out: StrPath | None
    base: StrPath | None
    outrank: int
    ahead: bool


class PushOptions(ReleaseOptions, ModeOptions, total=False):
    pass


@dataclass(frozen=True)
class DeployMode:
    dry_run: bool = False
    out: Path | None = None
    """A bundle to write them to, in place of the broker."""
    base: Path | None = None
    """A bundle that stands for the broker's documents."""
    outrank: int = 0
    """A sequence to exceed, which the operator takes from a device's word."""
    ahead: bool = True
    """Whether a target may have no device although its name is close to one that has."""

    def __post_init__(self) -> None:
        if self.out and self.dry_run:
            raise Rejected(Code.BAD_INPUT, "--dry-run writes nothing, so it does not go with --out")
        if self.base and self.publishes:
            raise Rejected(Code.BAD_INPUT, "--base goes with --out or --dry-run")
        if not 0 <= self.outrank <= _MAX_OUTRANK:
            raise Rejected(
                Code.BAD_INPUT,
                f"--outrank is a time in milliseconds, and no clock gives {self.outrank}: a device "
                "that reports it is faulty, or took it from a key that must be revoked",
            )

    @property
    def publishes(self) -> bool:
        return not (self.dry_run or self.out)


def split_mode(options: PushOptions) -> tuple[DeployMode, ReleaseOptions]:
    rest = {name: v for name, v in options.items() if name not in ModeOptions.__optional_keys__}
    mode = DeployMode(
        options.get("dry_run", False),
        optional_path(options.get("out")),
        optional_path(options.get("base")),
        options.get("outrank", 0),
        options.get("ahead", True),
    )
    return mode, cast(ReleaseOptions, rest)


def read_mode(options: ModeOptions) -> DeployMode:
    mode, unknown = split_mode(cast(PushOptions, options))
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return mode
