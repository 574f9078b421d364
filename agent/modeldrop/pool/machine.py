"""The CPUs, memory and runtimes that this process may use."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self

from modeldrop import system
from modeldrop.protocol.release import Platform
from modeldrop.protocol.runtimes import RUNTIMES

_ROOT = Path("/")
_BIG_SHARE = 0.85  # x86 parts boost some of their equal cores a little higher


class Memory(NamedTuple):
    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Machine:
    platform: Platform
    cpus: int
    """How many may be busy at once."""
    allowed: tuple[int, ...]
    big: tuple[int, ...]

    @classmethod
    def detect(cls, max_cpus: int | None = None, root: Path = _ROOT) -> Self:
        allowed = system.allowed_cpus()
        count = min(len(allowed), max_cpus or len(allowed), *_quotas(root))
        return cls(_platform(root), max(1, count), allowed, _big_cores(allowed, root))

    def affinity(self, busy: int) -> tuple[int, ...]:
        """Use only the big cores if they suffice: a LITTLE core slows every parallel step."""
        return self.big if busy <= len(self.big) < len(self.allowed) else ()


def memory(root: Path = _ROOT) -> Memory | None:
    info = read_numbers(root / "proc/meminfo")
    if "MemTotal" not in info or "MemAvailable" not in info:
        return None
    total, available = info["MemTotal"] << 10, info["MemAvailable"] << 10
    for group in _cgroups("memory", root):
        limit = read_line(group / "memory.max") or read_line(group / "memory.limit_in_bytes")
        used = read_line(group / "memory.current") or read_line(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = read_numbers(group / "memory.stat")
            cache = stat.get("total_inactive_file", stat.get("inactive_file", 0))
            total = min(total, int(limit))
            available = min(available, max(0, int(limit) - int(used) + cache))
    return Memory(total, available)


def read_line(path: Path) -> str:
    """A value from /proc or /sys, or "" where this kernel has none."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip("\0\n ")
    return ""


def read_numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_line(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our group and those above it, whose limits bind us too. Versions 1 and 2."""
    for line in read_line(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _quotas(root: Path) -> Iterator[int]:
    for group in _cgroups("cpu", root):
        quota, _, period = read_line(group / "cpu.max").partition(" ")
        quota = quota or read_line(group / "cpu.cfs_quota_us")
        period = period or read_line(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)


def _big_cores(allowed: tuple[int, ...], root: Path) -> tuple[int, ...]:
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = [read_line(root / f"sys/devices/system/cpu/cpu{cpu}/{name}") for cpu in allowed]
        if all(speed.isdigit() for speed in speeds):
            least = _BIG_SHARE * max(map(int, speeds))
            return tuple(cpu for cpu, s in zip(allowed, speeds, strict=True) if int(s) >= least)
    return allowed


def _platform(root: Path) -> Platform:
    fields: dict[str, list[str]] = {}
    for line in read_line(root / "proc/cpuinfo").splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), []).append(value.strip())
    per_core = [set(flags.split()) for flags in fields.get("flags") or fields.get("Features", [])]
    # On ARM only the part number tells one core from another.
    models = fields.get("CPU part") or fields.get("model name", [])
    return Platform(
        arch=system.architecture(),
        cpu_model=" + ".join(dict.fromkeys(models)),
        cpu_features=tuple(sorted(set.intersection(*per_core))) if per_core else (),
        runtimes=dict(_runtimes()),
    )


def _runtimes() -> Iterator[tuple[str, str]]:
    importlib.invalidate_caches()
    for name, runtime in RUNTIMES.items():
        if runtime.native_code and not system.IS_LINUX:
            continue  # its models are Linux libraries
        for distribution in runtime.distributions:
            with contextlib.suppress(metadata.PackageNotFoundError):
                yield name, metadata.version(distribution)
                break
