"""modeldrop as a contender: a real daemon with default settings, and the real `push`."""

import contextlib
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.load import Job
from benchmarks.rig import MODELDROP, Rig
from benchmarks.specimens import Specimen

_WORKER = "modeldrop-work"
_SETTLED = ("measured", "configured")


class Device:
    def __init__(self, rig: Rig, *options: str) -> None:
        self.name, self._rig, self._options = rig.name("modeldrop"), rig, options
        self.start()
        rig.load.wait(lambda: rig.load.report(self.name, "health").get("ready"), self.name)

    def start(self, *options: str) -> None:
        rig = self._rig
        where = ["--broker", rig.url, "--device", self.name, "--state-dir", self.name]
        command = [*MODELDROP, "run", *where, "--trust", f"{rig.key}.pub", *self._options]
        self._process = rig.start(self.name, [*command, *options])

    def stop(self) -> None:
        self._process.terminate()
        self._rig.finish(self._process)

    def processes(self) -> list[psutil.Process]:
        """The daemon first. A fork server is among them only if it is there to stay."""
        self._rig.load.wait(
            lambda: len(self._workers()) > 1 or not any(map(_is_fork_server, self._children())),
            "the fork server to end",
        )
        return [psutil.Process(pid) for pid in (self._process.pid, *self._children())]

    def _workers(self) -> list[int]:
        return [pid for pid in self._children() if _name_of(pid) == _WORKER]

    def _children(self) -> list[int]:
        """psutil would read all of /proc for this, which is too slow between two jobs."""
        pid = self._process.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def serving(self, model: str) -> dict[str, Any]:
        return self._rig.load.report(self.name, f"models/{model}").get("serving") or {}

    def plan(self, model: str) -> str:
        serving = self.serving(model)
        basis = serving["tuning"]["basis"]
        threads = " or ".join(map(str, (serving["threads"], *serving.get("wider", ()))))
        return f"{threads} thread(s), {serving['workers']} worker(s), {basis}"

    def begin_push(self, path: Path, model: str, *options: object) -> subprocess.Popen[bytes]:
        rig = self._rig
        where = ["--broker", rig.url, "--device", self.name, "--name", model]
        command = [*MODELDROP, "push", path, *where, "--key", rig.key, *options]
        return rig.start("push", command)

    def push(self, path: Path, model: str, *options: object) -> None:
        """Return once it is tuned, its probation is over, and only serving workers are left."""
        self._rig.finish(self.begin_push(path, model, "--probation", 0, *options))
        self.settle(model)

    def settle(self, model: str) -> None:
        self._rig.load.wait(
            lambda: self.is_tuned(model) and self.has_no_spare_workers(),
            f"{self.name} to time {model} in peace: is the machine idle?",
        )

    def is_tuned(self, model: str) -> bool:
        return bool(self.serving(model).get("tuning", {}).get("basis") in _SETTLED)

    def has_no_spare_workers(self) -> bool:
        prefix = f"modeldrop/devices/{self.name}/models/"
        models = [t.removeprefix(prefix) for t in self._rig.load.retained if t.startswith(prefix)]
        planned = sum(self.serving(model).get("workers", 0) for model in models)
        return bool(len(self._workers()) == planned)

    def serve(self, specimen: Specimen, model: str | None = None) -> Job:
        """Push it, and check that the answer is LiteRT's."""
        self.push(specimen.path, model or specimen.name)
        job = Job(self.name, model or specimen.name, specimen.binary_job())
        if not self._rig.load.ask(job).payload.endswith(specimen.output):
            raise SystemExit(f"modeldrop's output for {specimen.name} is not LiteRT's")
        return job

    def time_restart(self, jobs: Sequence[Job]) -> float:
        """Seconds from the start of the process until it has answered jobs that were waiting."""
        self.stop()
        for job in jobs:
            self._rig.load.send(job)
        began = time.perf_counter()
        self.start()
        return self._rig.load.drain().arrived - began


def _is_fork_server(pid: int) -> bool:
    """A forked worker has the server's arguments and another name. One that is ending has none."""
    with contextlib.suppress(OSError):
        arguments = Path(f"/proc/{pid}/cmdline").read_text()
        return not arguments or ("fork_server" in arguments and _name_of(pid) != _WORKER)
    return True


def _name_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()
    return ""
