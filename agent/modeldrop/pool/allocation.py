"""From timings to plans: which variant, threads and workers each model gets of one CPU budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from modeldrop.protocol.status import Timing

_TIE = 1.06
"""More CPUs must gain this much: timings are noisy, and an idle core is worth something."""


class Plan(NamedTuple):
    variant: str
    threads: int = 1
    workers: int = 1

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

    @property
    def least_cpus(self) -> int:
        return (self.threads or 1) * (self.workers or 1)

    def _speed(self, timing: Timing) -> float:
        return timing.jobs_per_s if self.objective == "throughput" else 1000 / timing.latency_ms


def allocate(demands: Mapping[str, Demand], cpus: int) -> dict[str, Plan]:
    """Each model gets one CPU, even if that is more than there are; the rest go where they help."""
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
    return {name: plan for name, (plan, _) in chosen.items()}
