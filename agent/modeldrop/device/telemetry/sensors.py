"""What a board can tell about its own health. What it cannot tell is None, never zero."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from modeldrop.pool.machine import memory, read_line

_PI_FLAGS = ("under_voltage", "frequency_capped", "throttled", "soft_temperature_limit")


def readings(state_dir: Path, root: Path = Path("/")) -> dict[str, Any]:
    """Blocks: a sensor on a slow bus can take a while."""
    found: dict[str, Any] = {"temperature_c": _temperature_c(root), "throttling": _throttling(root)}
    with contextlib.suppress(OSError):
        found["load"] = round(os.getloadavg()[0], 2)
    with contextlib.suppress(OSError):
        found["disk_free_bytes"] = shutil.disk_usage(state_dir).free
    if free := memory(root):
        found["memory_total_bytes"], found["memory_available_bytes"] = free
    return found


def _temperature_c(root: Path) -> float | None:
    values = map(read_line, root.glob("sys/class/thermal/thermal_zone*/temp"))
    degrees = [int(value) / 1000 for value in values if value.removeprefix("-").isdigit()]
    # A zone with no sensor behind it reads 0, or something absurd.
    return max((round(d, 1) for d in degrees if d and -60 < d < 200), default=None)


def _throttling(root: Path) -> tuple[str, ...] | None:
    for path in root.glob("sys/devices/platform/soc*/*firmware/get_throttled"):
        with contextlib.suppress(ValueError):
            bits = int(read_line(path), 16)
            now = [name for bit, name in enumerate(_PI_FLAGS) if bits >> bit & 1]
            # Not "since boot": the kernel's own monitor has the firmware clear these bits.
            past = [f"{name}_occurred" for bit, name in enumerate(_PI_FLAGS, 16) if bits >> bit & 1]
            return (*now, *past)
    for monitor in root.glob("sys/class/hwmon/hwmon*"):
        if read_line(monitor / "name") == "rpi_volt":
            return {"0": (), "1": ("under_voltage",)}.get(read_line(monitor / "in0_lcrit_alarm"))
    return None
