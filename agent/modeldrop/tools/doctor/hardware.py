"""Checks of the clock, the CPU and the runtimes."""

import platform
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from modeldrop import system
from modeldrop.config.settings import Config
from modeldrop.device.telemetry import sensors
from modeldrop.pool.machine import Machine
from modeldrop.pool.process import DEFAULT_LIMITS, Worker
from modeldrop.protocol.clock import wall_time
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.tools.doctor.findings import Finding, failed, ok, warning
from modeldrop.worker.ipc import Load

# By architecture: the feature that the runtimes' builds take for granted, and those that they use.
_FEATURES = {
    "x86_64": ("sse4_2", ("avx2", "fma", "f16c", "avx512f", "avx512_vnni", "avx_vnni")),
    "aarch64": ("asimd", ("asimdhp", "asimddp", "i8mm", "sve")),
    "armv7l": ("neon", ("vfpv4",)),
}
_HOT_C = 80


def check_clock(config: Config | None) -> Finding:
    now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    if wall_time():
        return ok("clock", now)
    remedy = "set it: `timedatectl set-ntp true`"
    brokers = (*config.brokers(), *config.brokers(updates=True)) if config else ()
    if any(broker.scheme in ("mqtts", "wss") for broker in brokers):
        return failed("clock", f"it reads {now}, at which no certificate is valid", remedy)
    return warning("clock", f"it reads {now}, so health and events carry no time", remedy)


async def check_runtimes(config: Config | None) -> list[Finding]:
    installed = Machine.detect().platform.runtimes
    findings = [await _check_runtime(name, version) for name, version in installed.items()]
    if not installed:
        remedy = RUNTIMES["litert"].install
        if system.architecture() == "armv7l":
            remedy = "install the armhf package, or pip install tflite-runtime 'numpy<2'"
        findings.append(failed("runtime", "none is installed", remedy))
    for model, settings in config.model.items() if config else ():
        if settings.runtime and settings.runtime not in installed:
            wanted = RUNTIMES[settings.runtime]
            detail = f"the config prefers {wanted.title} for {model}, and it is not installed"
            findings.append(warning("runtime", detail, wanted.install))
    return findings


def check_cpu(root: Path = Path("/")) -> Iterator[Finding]:
    machine = Machine.detect(root=root)
    arch, features = machine.platform.arch, machine.platform.cpu_features
    needed, useful = _FEATURES.get(arch, (None, ()))
    present = [name for name in (needed, *useful) if name and name in features]
    detail = f"{arch}, {machine.cpus} usable, with {' '.join(present) or 'no vector unit'}"
    if needed not in features:
        yield warning(
            "cpu",
            f"{detail}: the runtimes need {needed or 'x86-64, or ARMv7 or later'}",
            "in a virtual machine, pass the host's CPU through; otherwise use a newer board",
        )
    elif arch != platform.machine():
        yield warning(
            "cpu",
            f"{detail}: a 32-bit system on a 64-bit CPU",
            "install a 64-bit system, which has LiteRT, TVM, MNN and ONNX Runtime",
        )
    else:
        yield ok("cpu", detail)
    readings = sensors.readings(root, root)
    flags, degrees = readings["throttling"] or (), readings["temperature_c"]
    if any(flag.startswith("under_voltage") for flag in flags):
        yield warning("power", "the voltage is too low", "use a stronger supply or a shorter cable")
        flags = ()  # a low voltage throttles too
    if flags or (degrees and degrees >= _HOT_C):
        signs = [*flags, *([f"{degrees} °C"] if degrees else [])]
        yield warning("temperature", ", ".join(signs), "cool the board: heat slows every job")
    elif degrees:
        yield ok("temperature", f"{degrees} °C")


async def _check_runtime(name: str, version: str) -> Finding:
    """A real worker is given an empty model. To refuse it, it has to import the runtime."""
    runtime = RUNTIMES[name]
    with tempfile.TemporaryDirectory() as folder:
        empty = Path(folder, "empty")
        empty.touch()
        load = Load(
            runtime=name,
            files={"model": str(empty)},
            threads=1,
            recipe={},
            labels=None,
            model_name="doctor",
            model_version="0",
            release="",
            device="doctor",
            limits=DEFAULT_LIMITS,
        )
        try:
            await (await Worker.start(load)).stop()
        except ModeldropError as error:
            if error.code != Code.LOAD_FAILED:
                remedy = f"reinstall the package, or `{runtime.install} --force-reinstall`"
                return failed("runtime", f"{runtime.title} {version}: {error}", remedy)
    return ok("runtime", f"{runtime.title} {version}")
