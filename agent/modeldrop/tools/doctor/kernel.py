"""Checks of the kernel features that contain a worker. Raspberry Pi OS may have neither."""

from pathlib import Path

from modeldrop.pool.machine import read_line
from modeldrop.tools.doctor.findings import Finding, ok, warning

_COMMAND_LINE = "the kernel's command line (on a Raspberry Pi, /boot/firmware/cmdline.txt)"


def check_memory_cgroup(root: Path = Path("/")) -> Finding:
    version_2 = read_line(root / "sys/fs/cgroup/cgroup.controllers").split()
    # Each line is ID:CONTROLLERS:PATH.
    rows = (line.split(":") for line in read_line(root / "proc/self/cgroup").splitlines())
    if "memory" in version_2 or any("memory" in row[1].split(",") for row in rows):
        return ok("cgroup", "the memory controller is on")
    return warning(
        "cgroup",
        "the memory controller is off, so MemoryMax= does nothing and a model may take all memory",
        f"add `cgroup_enable=memory` to {_COMMAND_LINE}, and reboot",
    )


def check_landlock(available: bool) -> Finding:
    if available:
        return ok("landlock", "workers are kept from the broker's password and key")
    return warning(
        "landlock",
        "it is not available, so a model's native code could read the broker's password and key",
        f"use Linux 5.13 or later, built with Landlock and with it in `lsm=` on {_COMMAND_LINE}; "
        "until then, set native_code = false for keys that do not need it",
    )
