"""Where a TVM library's time goes, kernel by kernel."""

import statistics
import time
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from modeldrop.compiler.isolation import isolated
from modeldrop.protocol.errors import Code
from modeldrop.runtimes import base
from modeldrop.runtimes.tvm import TVMModel
from modeldrop.worker.synthetic import seeded_inputs

_LEAST_RUNS = 5
_SPARE_S = 600.0


class KernelTime(NamedTuple):
    name: str
    calls: int
    ms: float
    """Of all its calls in one inference."""
    input: tuple[int, ...]
    output: tuple[int, ...]


class Profile(NamedTuple):
    threads: int
    inference_ms: float
    """With no kernel timed."""
    kernels: list[KernelTime]
    """The slowest first."""


def profile(library: base.Source, threads: int, seconds: float) -> Profile:
    call = partial(_profile, library, threads, seconds)
    return isolated("the library", Code.INFERENCE_FAILED, seconds + _SPARE_S, call)


def _profile(library: base.Source, threads: int, seconds: float) -> Profile:
    plain, watched = base.load(library, threads), base.load(library, threads)
    assert isinstance(watched, TVMModel)
    signature = plain.describe().signatures[0]
    inputs, timer = seeded_inputs(signature, None, 0), _Timer()
    watched.watch(timer.observe)
    totals: list[float] = []
    deadline = time.monotonic() + seconds
    while len(totals) < _LEAST_RUNS or time.monotonic() < deadline:
        timer.step = 0
        watched.infer(inputs, signature.name)
        began = time.perf_counter()
        plain.infer(inputs, signature.name)
        totals.append(time.perf_counter() - began)
    return Profile(threads, 1000 * statistics.median(totals), timer.kernels())


class _Timer:
    """Holds the times of each step of the virtual machine, over all runs."""

    def __init__(self) -> None:
        self.step, self._began = 0, 0.0
        self._spans: dict[tuple[int, str], list[float]] = defaultdict(list)
        self._shapes: dict[str, list[tuple[int, ...]]] = {}

    def observe(self, _: Any, name: str, before: bool, __: Any, *arguments: Any) -> None:
        now = time.perf_counter()
        # The machine's own steps allocate memory and check shapes.
        if name.startswith("vm.builtin."):
            return
        if before:
            self._began = time.perf_counter()
            return
        self._spans[self.step, str(name)].append(now - self._began)
        self.step += 1
        if name not in self._shapes:
            shapes = [tuple(each.shape) for each in arguments if hasattr(each, "shape")]
            self._shapes[str(name)] = shapes or [()]

    def kernels(self) -> list[KernelTime]:
        calls: dict[str, list[float]] = defaultdict(list)
        for (_, name), spans in self._spans.items():
            calls[name].append(1000 * statistics.median(spans))
        found = [
            KernelTime(name, len(each), sum(each), self._shapes[name][0], self._shapes[name][-1])
            for name, each in calls.items()
        ]
        return sorted(found, key=lambda kernel: -kernel.ms)
