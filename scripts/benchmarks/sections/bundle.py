"""The peak memory of each command that a 200 MB release passes on its way through a bundle."""

import contextlib
import time
from pathlib import Path

import psutil

from benchmarks.report import Goal
from benchmarks.rig import MODELDROP, Rig
from benchmarks.specimens import LARGEST

_MODEL_BYTES = 200_000_000
_GOAL = Goal("under", 100)


def run(rig: Rig) -> None:
    specimen = rig.specimen(LARGEST)
    rig.report.heading(f"Bundle, {specimen.name}, padded to {_MODEL_BYTES // 10**6} MB")
    (model,), bundle = rig.versions(specimen, 1, _MODEL_BYTES), rig.folder / "release.tar"
    broker = ["--broker", rig.url]
    commands: dict[str, list[object]] = {
        "push --out": ["push", model, "--name", "m", "--all", "--out", bundle, *broker],
        "sign": ["sign", bundle, "--key", rig.key, "--yes"],
        "import": ["import", bundle, "--no-wait", *broker],
        "export": ["export", "-o", rig.folder / "backup.tar", *broker],
    }
    for name, arguments in commands.items():
        own, *children = _peaks_mib(rig, arguments)
        rig.report.figure(f"{name}, peak RSS", [own], "MiB", _GOAL)
        if children:
            rig.report.figure(f"{name}, its largest child", [max(children)], "MiB", _GOAL)
    if (rig.folder / "backup.tar").stat().st_size < _MODEL_BYTES:
        raise SystemExit("the release did not come back from the broker")


def _peaks_mib(rig: Rig, arguments: list[object]) -> list[float]:
    """The command's, and then each child's. The kernel keeps the peak, so polling misses little."""
    command = rig.start("bundle", [*MODELDROP, *arguments])
    parent, peaks = psutil.Process(command.pid), {command.pid: 0.0}
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):
            for process in (parent, *parent.children(recursive=True)):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.01)
    rig.finish(command)
    return list(peaks.values())
