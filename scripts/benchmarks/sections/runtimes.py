"""TVM and MNN against LiteRT, and a real device's race against timings that it had no part in."""

import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import contenders, footprint
from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import CPUS, MODELDROP, Rig
from benchmarks.specimens import SPEED_SET, Specimen
from benchmarks.timing import interleave

_SLICE_S = 0.05
_SLICES_A_ROUND = 3
_SPIN_S = 0.02
_JOBS = 100
_THREADS = (1, 2)[:CPUS]
_TITLES = {"litert": "LiteRT", "tvm": "TVM", "mnn": "MNN"}

Times = dict[tuple[str, int], list[float]]
"""Milliseconds, by runtime and threads."""


class _Outcome(NamedTuple):
    name: str
    times: Times
    gains: dict[int, float]
    """LiteRT's time over that of the race's winner, by threads."""


def run(rig: Rig) -> None:
    floats = []
    for specimen in rig.specimens(*SPEED_SET):
        rig.report.heading(f"Runtimes, {specimen.name}")
        is_float = specimen.tensor["datatype"] == "FP32"
        files = _variants(rig, specimen, is_float)
        with rig.scope():
            times = _sweep(rig, specimen, files)
        _compare(rig, times, is_float)
        gains = {threads: _race(rig, files, times, threads) for threads in _THREADS}
        _memory(rig, specimen, files["tvm"])
        if is_float:
            floats.append(_Outcome(specimen.name, times, gains))
    if floats:
        _sum_up(rig, floats)


def _variants(rig: Rig, specimen: Specimen, is_float: bool) -> dict[str, Path]:
    def compiled(to: str) -> Path:
        out = rig.folder / f"{specimen.name}.{to}"
        command = [*MODELDROP, "compile", specimen.path, "--to", to, "-o", out, "--no-cache"]
        rig.finish(rig.start("compile", command))
        return out

    began = time.perf_counter()
    files = {"litert": specimen.path, "tvm": compiled("tvm")}
    seconds = time.perf_counter() - began
    rig.report.figure("compile --to tvm, with its check", [seconds], "s", Goal("under", 30))
    # MNN's converter takes float models only.
    return files | ({"mnn": compiled("mnn")} if is_float else {})


def _sweep(rig: Rig, specimen: Specimen, files: dict[str, Path]) -> Times:
    def median_ms(probe: contenders.Probe) -> float:
        # The last contender's threads may still be spinning.
        time.sleep(_SPIN_S)
        return probe.time(_SLICE_S).median_ms

    timers = {
        (runtime, threads): partial(
            median_ms,
            contenders.bare(rig, specimen, contenders.LITERT, threads)
            if runtime == "litert"
            else contenders.variant(rig, specimen, runtime, path, threads),
        )
        for threads in _THREADS
        for runtime, path in files.items()
    }
    return interleave(timers, _SLICES_A_ROUND * rig.options.rounds)


def _compare(rig: Rig, times: Times, is_float: bool) -> None:
    for (runtime, threads), samples in times.items():
        name = f"{_TITLES[runtime]}, {threads} thread(s)"
        if runtime == "litert":
            rig.report.figure(name, samples, "ms")
            continue
        goals = [Goal("at most", 1.25)] if is_float and (runtime, threads) == ("tvm", 1) else []
        rig.report.figure(
            f"{name} / LiteRT", ratios(samples, times["litert", threads]), "x", *goals
        )


def _device(rig: Rig, settings: str, source: Path, *others: Path) -> Device:
    """A new device that serves these variants as the model `m`."""
    config = rig.folder / f"{rig.name('config')}.toml"
    config.write_text(settings)
    device = Device(rig, "--config", str(config))
    rig.finish(device.begin_push(source, "m", *others, "--probation", 0))
    rig.load.wait(lambda: device.serving("m"), device.name)
    return device


def _race(rig: Rig, files: dict[str, Path], times: Times, threads: int) -> float:
    with rig.scope():
        serving = _device(rig, f"[model.m]\nthreads = {threads}", *files.values()).serving("m")
    winner = serving["runtime"]
    if serving["tuning"]["basis"] != "measured":
        rig.report.note("Other programs took the CPU during this race:")
    best = min(files, key=lambda runtime: statistics.median(times[runtime, threads]))
    rig.report.figure(
        f"race on {threads} thread(s): {_TITLES[winner]} / the best, {_TITLES[best]}",
        ratios(times[winner, threads], times[best, threads]),
        "x",
        Goal("at most", 1.1),
    )
    return statistics.median(ratios(times["litert", threads], times[winner, threads]))


def _memory(rig: Rig, specimen: Specimen, library: Path) -> None:
    with rig.scope():
        device = _device(rig, "tuning_s = 0", library)
        rig.load.wait(device.has_no_spare_workers, device.name)
        (served,) = device.serving("m")["inputs"]
        named = replace(specimen, tensor=specimen.tensor | {"name": served["name"]})
        rig.load.flood(Job(device.name, "m", named.binary_job()), lambda n: n >= _JOBS)
        besides = footprint.peak_rss(device.processes()[1:]) - library.stat().st_size / 2**20
    rig.report.figure(
        "TVM worker's peak RSS, less its library", [besides], "MiB", Goal("under", 60)
    )


def _sum_up(rig: Rig, floats: list[_Outcome]) -> None:
    report = rig.report
    report.heading(f"Runtimes, over {len(floats)} float model(s)")
    leads = sum(
        statistics.median(ratios(each.times["tvm", 1], each.times["litert", 1])) < 1
        for each in floats
    )
    enough = Goal("at least", min(2, len(floats)))
    report.figure("TVM is ahead of LiteRT on", [leads], "models", enough)
    for threads in _THREADS:
        gains = [each.gains[threads] for each in floats]
        report.figure(
            f"LiteRT / raced choice, {threads} thread(s), geometric mean",
            gains,
            "x",
            Goal("at least", 1.2),
            value=statistics.geometric_mean(gains),
        )
    if 2 in _THREADS:
        name, times, _ = max(floats, key=lambda each: statistics.median(each.times["litert", 1]))
        speed_ups = ratios(times["tvm", 1], times["tvm", 2])
        report.figure(f"TVM, 1 thread / 2, {name}", speed_ups, "x", Goal("at least", 1.5))
