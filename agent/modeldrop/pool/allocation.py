"""From timings to plans: which variant, threads and workers each model gets of one CPU budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from modeldrop.protocol.status import Timing

_TIE = 1.06
"""More CPUs must gain this much: timings are noisy, and an idle core is worth something."""
_WORTH_BORROWING = 1.15
"""Borrowed threads must gain more, since a runtime needs a copy of the model for each count."""


class Plan(NamedTuple):
    variant: str
    threads: int = 1
    workers: int = 1
    wider: tuple[int, ...] = ()
    """Larger counts of threads, for a job that finds other models' cores idle. Largest first."""

    @property
    def cpus(self) -> int:
        return self.threads * self.workers


@dataclass(frozen=True)
class Demand:
    variants: tuple[str, ...]
    """Those that may serve. Without timings the first does, on one thread."""
    timings: tuple[Timing, ...] = ()
    objective: str = "latency"
    threads: int | None = None
    workers: int | None = None
    spare_copies: int = 0
    """How many more copies of the model a worker may hold, in order to borrow cores."""

    def best(self, cpus: int) -> tuple[Plan, float]:
        """The plan for `cpus`, and its speed in jobs a second. What is configured is kept."""
        options = [
            (Plan(t.variant, self.threads or t.threads, self.workers or t.workers), self._speed(t))
            for t in self.timings
            if t.variant in self.variants and self.threads in (None, t.threads)
        ]
        cpus = max(cpus, self.least_cpus)
        options = [(plan, speed) for plan, speed in options if plan.cpus <= cpus]
        if not options:
            return Plan(self.variants[0], self.threads or 1, self.workers or 1), 1.0
        fastest = max(speed for _, speed in options)
        return min(
            (option for option in options if option[1] * _TIE >= fastest),
            key=lambda option: (option[0].cpus, option[0].threads, -option[1]),
        )

    def widened(self, plan: Plan, cpus: int) -> Plan:
        if plan.workers > 1 or self.threads or not self.spare_copies:
            return plan
        latencies = {
            t.threads: t.latency_ms
            for t in self.timings
            if t.variant == plan.variant and t.workers == 1 and plan.threads <= t.threads <= cpus
        }
        counts = [plan.threads]
        for threads in sorted(latencies):
            if latencies[threads] * _WORTH_BORROWING <= latencies.get(counts[-1], 0):
                counts.append(threads)
        return plan._replace(wider=tuple(counts[:0:-1][: self.spare_copies]))

    @property
    def least_cpus(self) -> int:
        return (self.threads or 1) * (self.workers or 1)

    def _speed(self, timing: Timing) -> float:
        return timing.jobs_per_s if self.objective == "throughput" else 1000 / timing.latency_ms


def allocate(demands: Mapping[str, Demand], cpus: int) -> dict[str, Plan]:
    """Each model's share, and the counts of threads that its jobs may borrow up to.

    Each gets one CPU, even if that is more than there are. The rest go where they help most.
    """
    chosen = {name: demand.best(1) for name, demand in sorted(demands.items())}
    while (spare := cpus - sum(plan.cpus for plan, _ in chosen.values())) > 0:
        offers = [
            ((faster / speed - 1) / (bigger.cpus - plan.cpus), name, (bigger, faster))
            for name, (plan, speed) in chosen.items()
            for bigger, faster in (demands[name].best(plan.cpus + n + 1) for n in range(spare))
            if bigger.cpus > plan.cpus
        ]
        if not offers:
            break
        _, name, offer = max(offers)
        chosen[name] = offer
    return {name: demands[name].widened(plan, cpus) for name, (plan, _) in chosen.items()}
