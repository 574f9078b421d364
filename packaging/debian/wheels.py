"""Fetch and unpack the wheels that another machine needs.

pip alone cannot: it evaluates markers for the machine that it runs on, and cannot be told that the
distribution supplies a package.
"""

import re
import subprocess
import sys
import zipfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

GLIBC_MINOR = 36  # Debian 12


@dataclass(frozen=True)
class Target:
    machine: str
    python: str

    def wants(self, requirement: Requirement, extras: Collection[str] = ()) -> bool:
        facts = {
            "platform_machine": self.machine,
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "sys_platform": "linux",
            "platform_system": "Linux",
        }
        marker = requirement.marker
        return not marker or any(marker.evaluate(facts | {"extra": e}) for e in ("", *extras))

    def pip_options(self) -> list[str]:
        tags = [*(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 16, -1)), "manylinux2014"]
        platforms = [f"--platform={tag}_{self.machine}" for tag in tags]
        return [*platforms, f"--python-version={self.python}", "--only-binary=:all:"]


def fetch(
    own: Path, extras: Collection[str], target: Target, supplied: Collection[str], pins: Path
) -> list[Path]:
    """The wheel `own` and all that it needs apart from `supplied`, downloaded beside it."""
    wheels = {_name(own): own}
    wanted = list(_requirements(own, target, extras))
    while missing := [r for r in wanted if canonicalize_name(r.name) not in {*wheels, *supplied}]:
        names = [f"{requirement.name}{requirement.specifier}" for requirement in missing]
        download = ["download", "--quiet", "--no-deps", f"--dest={own.parent}", f"-c{pins}"]
        pip = [sys.executable, "-m", "pip", *download, *target.pip_options(), *names]
        subprocess.run(pip, check=True)
        for wheel in sorted(own.parent.glob("*.whl")):
            if _name(wheel) not in wheels:
                wheels[_name(wheel)] = wheel
                wanted += _requirements(wheel, target)
    for requirement in wanted:
        if found := wheels.get(canonicalize_name(requirement.name)):
            version = parse_wheel_filename(found.name)[1]
            if not requirement.specifier.contains(version, prereleases=True):
                sys.exit(f"{found.name} does not satisfy {requirement}: pin it in {pins.name}")
    return list(wheels.values())


def unpack(wheel: Path, folder: Path, unwanted: Iterable[str]) -> None:
    """`unwanted` are regular expressions for the start of a path."""
    skip = re.compile("|".join(unwanted))
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            member.filename = re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", member.filename)
            if not (member.is_dir() or skip.match(member.filename)):
                archive.extract(member, folder)


def _name(wheel: Path) -> str:
    return parse_wheel_filename(wheel.name)[0]


def _requirements(
    wheel: Path, target: Target, extras: Collection[str] = ()
) -> Iterator[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
        lines = message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    return (r for r in map(Requirement, lines) if target.wants(r, extras))
