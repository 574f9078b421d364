"""Timing a release's variants, threads and workers on this machine."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modeldrop.pool.activity import Activity, Span
from modeldrop.pool.allocation import Plan
from modeldrop.pool.forking import ForkServer
from modeldrop.pool.machine import Machine, read_line
from modeldrop.pool.pool import Pool
from modeldrop.pool.process import Worker
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.status import Timing
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Kind

_SECONDS_EACH = 0.15
_RUNS_EACH = 5
_GAP_S = 0.002
"""Between jobs a runtime's threads go to sleep, and waking them can cost more than they gain."""
_WAKING_S = 0.0005
"""A thread that wakes waits a little even for an idle CPU, which is no sign of contention."""
_MAX_SLOWDOWN = 2.5
"""A variant this many times slower than another, on one thread, is not timed further."""
_CLOSE = 2.0
"""On a shared host, one timing in ten or twenty comes out nearly this much too slow."""
_MAX_WAITING = 0.2
"""The share of their time that threads may wait for a CPU, in a timing that we keep."""


class _Contended(Exception):
    """Live jobs ran through nearly all of a timing."""


@dataclass
class Findings:
    timings: dict[Plan, Timing] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    """Variants that did not run, and why."""
    uncontended: bool = True
    """False if other programs or live jobs took the CPU: such timings are not worth keeping."""


@dataclass
class Tuner:
    """Each candidate gets new workers, since some runtimes cannot change their thread count."""

    loads: Mapping[str, ipc.Load]
    """By variant."""
    machine: Machine
    sample: str | None = None
    objective: str = "latency"
    threads: int | None = None
    max_workers: int = 256
    budget_s: float = 10.0
    activity: Activity = field(default_factory=Activity)
    background: bool = False
    exhaustive: bool = False
    forks: ForkServer | None = None
    on_timing: Callable[[Timing], None] = lambda timing: None

    async def run(self) -> Findings:
        """The likeliest candidates go first, so that a budget that runs out costs little."""
        findings = Findings()
        try:
            with self.activity.recording(), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.budget_s):
                    await self._race(findings)
        except _Contended:
            return Findings(uncontended=False)
        return findings

    async def _race(self, findings: Findings) -> None:
        for variant in self.loads:
            await self._time(Plan(variant, self.threads or 1), findings)
        by_latency = sorted(findings.timings.values(), key=lambda timing: timing.latency_ms)
        promising = [
            timing.variant
            for timing in by_latency
            if self.exhaustive or timing.latency_ms < _MAX_SLOWDOWN * by_latency[0].latency_ms
        ]
        for threads, workers in self._shapes():
            for variant in promising:
                if Plan(variant, threads, workers) not in findings.timings:
                    await self._time(Plan(variant, threads, workers), findings)
        # Time close plans a second time, so that one noisy timing does not decide.
        for cpus in {plan.cpus for plan in findings.timings}:
            rates = {p: t.jobs_per_s for p, t in findings.timings.items() if p.cpus == cpus}
            close = [plan for plan, rate in rates.items() if rate * _CLOSE > max(rates.values())]
            if len(close) > 1:
                for plan in close:
                    await self._time(plan, findings)

    def _shapes(self) -> list[tuple[int, int]]:
        cpus = self.machine.cpus
        steps = range(1, cpus + 1) if self.exhaustive else (2, 4, 3, 8, 6, 16, 12, 32, 24)
        counts = [n for n in dict.fromkeys((len(self.machine.big), cpus, *steps)) if n <= cpus]
        choices = [self.threads] if self.threads else [1, *counts]
        alone = [(threads, 1) for threads in choices]
        if self.objective != "throughput":
            return alone
        together = [
            (threads, min(busy // threads, self.max_workers))
            for busy in sorted(counts, reverse=True)
            for threads in choices
            if busy >= threads and (threads == choices[0] or busy == cpus)
        ]
        return together + alone

    async def _time(self, plan: Plan, findings: Findings) -> None:
        load = self.loads[plan.variant].copy()
        load["threads"] = plan.threads
        cpus = self.machine.affinity(plan.cpus)
        pool = Pool(load, plan, cpus=cpus, background=self.background, forks=self.forks)
        request = ipc.Time(seconds=_SECONDS_EACH, runs=_RUNS_EACH, sample=self.sample)
        if known := [
            t.latency_ms for p, t in findings.timings.items() if p.variant == plan.variant
        ]:
            request["runs"] = _RUNS_EACH if min(known) < 100 else 2
        try:
            await pool.fill()
            waited_s = _waiting_s(pool)
            timed = await asyncio.gather(*(self._spans(w, request) for w in pool.workers))
            waited_s = _waiting_s(pool) - waited_s
        except ModeldropError as error:
            if not known:
                findings.failed[plan.variant] = str(error)
            return
        finally:
            await pool.stop()
        medians = []
        for all_spans in timed:
            spans = self.activity.undisturbed(all_spans)
            if len(spans) < max(request["runs"], len(all_spans) // 2):
                raise _Contended
            medians.append(max(1e-6, statistics.median(end - start for start, end in spans)))
        busy_s = max(sum(end - start for start, end in spans) for spans in timed)
        busy_s += _WAKING_S * len(timed[0]) * (self.objective == "latency")
        if plan.cpus <= self.machine.cpus and waited_s > _MAX_WAITING * busy_s * plan.cpus:
            findings.uncontended = False
        timing = Timing(
            variant=plan.variant,
            runtime=load["runtime"],
            threads=plan.threads,
            workers=plan.workers,
            latency_ms=round(1000 * statistics.mean(medians), 4),
            jobs_per_s=round(sum(1 / median for median in medians), 2),
        )
        if plan not in findings.timings or timing.latency_ms < findings.timings[plan].latency_ms:
            findings.timings[plan] = timing
        self.on_timing(timing)

    async def _spans(self, worker: Worker, request: ipc.Time) -> list[Span]:
        """For throughput a tight loop. For latency as jobs come: singly, through the socket."""
        timeout_s, spans = self.budget_s + 1, list[Span]()
        if self.objective == "throughput":
            return list((await worker.call(Kind.TIME, request, timeout_s=timeout_s)).meta["spans"])
        once = ipc.Time(seconds=0, runs=1, sample=request["sample"])
        await worker.call(Kind.TIME, once, timeout_s=timeout_s)  # it reads the sample
        stop = time.perf_counter() + request["seconds"]
        while time.perf_counter() < stop or len(spans) < request["runs"]:
            await asyncio.sleep(_GAP_S)
            start = time.perf_counter()
            await worker.call(Kind.TIME, once, timeout_s=timeout_s)
            spans.append((start, time.perf_counter()))
        return spans


def _waiting_s(pool: Pool) -> float:
    """How long the workers' threads have been ready to run with no CPU to run on."""
    paths = (path for w in pool.workers for path in Path(f"/proc/{w.pid}/task").glob("*/schedstat"))
    return sum(int(row[1]) for path in paths if len(row := read_line(path).split()) > 1) / 1e9
