"""One run's broker, load generator, options and child processes."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.load import Load
from benchmarks.mqtt import HOST
from benchmarks.report import Report
from benchmarks.specimens import Specimen, apart, examine, retrain

SCRIPTS = Path(__file__).resolve().parents[1]
MODELDROP = (sys.executable, "-P", "-m", "modeldrop")
CPUS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Options:
    corpus: Path
    models: list[str]
    rounds: int
    jobs: int
    speed_set: Path


class Rig:
    """Use it inside `scope`."""

    def __init__(self, folder: Path, options: Options, report: Report) -> None:
        self.folder, self.options, self.report = folder, options, report
        self.key = folder / "release.key"
        self._numbers = itertools.count(1)
        self._stack = contextlib.ExitStack()
        self._children: list[subprocess.Popen[bytes]] = []

    def open(self) -> None:
        """Start a Mosquitto whose settings are all stock, apart from where it listens."""
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            raise SystemExit("Mosquitto is not installed: run scripts/bench")
        self.port, config = free_port(), self.folder / "mosquitto.conf"
        self.url = f"mqtt://{HOST}:{self.port}"
        config.write_text(f"listener {self.port} {HOST}\nallow_anonymous true\n")
        broker = self.start("mosquitto", [program, "-c", config])
        while not _listens(self.port):
            if broker.poll() is not None:
                raise SystemExit("Mosquitto did not start")
            time.sleep(0.01)
        self.load = Load(self.port, self._check_children)
        self.finish(self.start("keygen", [*MODELDROP, "keygen", self.key]))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Processes that start inside it end with it."""
        outer = self._stack
        try:
            with contextlib.ExitStack() as self._stack:
                yield
        finally:
            self._stack = outer

    def name(self, stem: str) -> str:
        return f"{stem}-{next(self._numbers)}"

    def start(
        self, name: str, command: Sequence[object], *, rival: bool = False
    ) -> subprocess.Popen[bytes]:
        """Its stderr goes to NAME.log. A rival talks to us through its stdin and stdout."""
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("MODELDROP_", "MLSERVER_", "NOTIFY_", "PYTHONPATH"))
        }
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=environment | ({"PYTHONPATH": str(SCRIPTS)} if rival else {}),
                stdin=subprocess.PIPE if rival else subprocess.DEVNULL,
                stdout=subprocess.PIPE if rival else log,
                stderr=log,
            )
        self._children.append(process)
        self._stack.enter_context(process)
        self._stack.callback(self._children.remove, process)
        self._stack.callback(process.terminate)
        return process

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        self.load.wait(lambda: process.poll() is not None, str(process.args))
        self._check_children()

    def _check_children(self) -> None:
        for process in self._children:
            if process.poll():
                raise SystemExit(f"{process.args!r} exited with {process.returncode}")

    def specimen(self, name: str) -> Specimen:
        return apart(examine, self.corpus_file(f"models/{name}.tflite"))

    def specimens(self, *defaults: str) -> Iterator[Specimen]:
        """Those that `--model` names, or else the section's own."""
        return map(self.specimen, self.options.models or defaults)

    def versions(self, specimen: Specimen, count: int, least_bytes: int = 0) -> list[Path]:
        """Each file's stem will do as its version."""
        paths = [self.folder / f"{self.name('v')}.tflite" for _ in range(count)]
        apart(retrain, specimen.path, paths, least_bytes)
        return paths

    def corpus_file(self, name: str) -> Path:
        if not (path := self.options.corpus / name).is_file():
            raise SystemExit(f"{path} is missing: name the corpus's folder with --corpus")
        return path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
