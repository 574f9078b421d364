"""Starting the rivals."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.environments import HAS_TFLITE, python_for
from benchmarks.load import Job
from benchmarks.mqtt import HOST
from benchmarks.rig import Rig, free_port
from benchmarks.specimens import Specimen
from benchmarks.timing import Pace

LITERT, TFLITE = "LiteRT", "tflite-runtime"
RUNTIMES = (LITERT, TFLITE) if HAS_TFLITE else (LITERT,)
_MODULES = {LITERT: "ai_edge_litert", TFLITE: "tflite_runtime"}


class Script(NamedTuple):
    job: Job
    process: psutil.Process


class Probe:
    """A rival that times itself when asked, with the loop that times everything else."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self.time(0)

    def time(self, seconds: float) -> Pace:
        return together([self], seconds)[0]

    def begin(self, seconds: float) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{seconds}\n".encode())
        self._process.stdin.flush()

    def end(self) -> Pace:
        return Pace(*json.loads(_read_line(self._process)))


def together(probes: Sequence[Probe], seconds: float) -> list[Pace]:
    for probe in probes:
        probe.begin(seconds)
    return [probe.end() for probe in probes]


def total_per_s(probes: Sequence[Probe], seconds: float) -> float:
    return sum(pace.per_s for pace in together(probes, seconds))


def bare(rig: Rig, specimen: Specimen, runtime: str, threads: int) -> Probe:
    arguments = _MODULES[runtime], specimen.path, threads, _input_file(rig, specimen)
    return Probe(_start(rig, _python(runtime), "bare", *arguments))


def variant(rig: Rig, specimen: Specimen, runtime: str, path: Path, threads: int) -> Probe:
    arguments = runtime, path, threads, _input_file(rig, specimen)
    return Probe(_start(rig, sys.executable, "variant", *arguments))


def peer(rig: Rig, runtime: str, path: Path, threads: int, tensor: Path, answer: Path) -> Probe:
    """It reads the .npy file `tensor`, and has written the .npz file `answer`."""
    python = python_for("peers") if runtime in ("openvino", "ncnn") else sys.executable
    return Probe(_start(rig, python, "peer", runtime, path, threads, tensor, answer))


def echo(rig: Rig, specimen: Specimen) -> Script:
    return _script(rig, sys.executable, "echo", specimen.input, len(specimen.output))


def tensor_script(rig: Rig, specimen: Specimen, runtime: str) -> Script:
    arguments = _MODULES[runtime], specimen.path
    return _script(rig, _python(runtime), "tensor_script", specimen.input, *arguments)


def picture_script(rig: Rig, model: Path, labels: Path, picture: bytes) -> Script:
    return _script(rig, sys.executable, "picture_script", picture, model, labels)


def ultralytics(
    rig: Rig, model: Path, picture: Path, threads: int
) -> tuple[Probe, psutil.Process, list[str]]:
    """With the labels of what it is sure of in the picture."""
    process = _start(rig, python_for("exporters"), "ultralytics_predict", model, picture, threads)
    labels = json.loads(_read_line(process))
    return Probe(process), psutil.Process(process.pid), labels


def mlserver(rig: Rig, specimen: Specimen) -> tuple[Probe, psutil.Process]:
    """At its quickest: no worker pool, no metrics, and no log line for each request."""
    python, port, folder = python_for("mlserver"), free_port(), rig.folder / rig.name("mlserver")
    server = {"host": HOST, "grpc_port": port, "http_port": free_port()}
    server |= {"parallel_workers": 0, "metrics_endpoint": None, "debug": False}
    model = {
        "name": "model",
        "implementation": "benchmarks.rivals.mlserver_model.LiteRT",
        "parameters": {"uri": str(specimen.path)},
    }
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(server))
    (folder / "model-settings.json").write_text(json.dumps(model))
    process = rig.start(folder.name, [python.with_name("mlserver"), "start", folder], rival=True)
    arguments = f"{HOST}:{port}", "model", json.dumps(specimen.tensor), _input_file(rig, specimen)
    return Probe(_start(rig, python, "mlserver_client", *arguments)), psutil.Process(process.pid)


def _python(runtime: str) -> object:
    return sys.executable if runtime == LITERT else python_for("tflite")


def _script(rig: Rig, python: object, module: str, payload: bytes, *arguments: object) -> Script:
    name = rig.name(module)
    process = _start(rig, python, module, rig.port, name, *arguments)
    _read_line(process)
    return Script(Job(name, "model", payload), psutil.Process(process.pid))


def _start(rig: Rig, python: object, module: str, *arguments: object) -> subprocess.Popen[bytes]:
    return rig.start(module, [python, "-m", f"benchmarks.rivals.{module}", *arguments], rival=True)


def _read_line(process: subprocess.Popen[bytes]) -> bytes:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise SystemExit(f"{process.args!r} ended")
    return line


def _input_file(rig: Rig, specimen: Specimen) -> Path:
    path = rig.folder / rig.name("input")
    path.write_bytes(specimen.input)
    return path
