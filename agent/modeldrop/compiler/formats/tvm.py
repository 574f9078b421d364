"""Describe a compiled library without loading it, on a machine that may have no TVM."""

from dataclasses import dataclass
from pathlib import Path

from modeldrop.protocol.errors import Code
from modeldrop.protocol.release import Needs
from modeldrop.runtimes.base import Description
from modeldrop.runtimes.tvm_library import read_header


@dataclass(frozen=True)
class Library:
    needs: Needs
    description: Description | None
    """None for a library that plain TVM built: the recipe must declare its inputs."""
    target: str | None


def read(path: Path) -> Library:
    """Raises Rejected(BAD_MODEL) for anything but a library that today's TVM runtime loads."""
    header = read_header(Path(path), Code.BAD_MODEL)
    needs = Needs(
        arch=header.arch, cpu_features=header.cpu_features, runtime_version=header.tvm_version
    )
    return Library(needs, header.description, header.target)
