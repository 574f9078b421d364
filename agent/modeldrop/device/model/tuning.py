"""One model's timings: which to believe, and when to take them."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.state_file import Ledger
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.allocation import Demand
from modeldrop.pool.benchmark import Tuner
from modeldrop.protocol.status import Timing, Tuning

log = logging.getLogger(__name__)

QUIET_S = 1.0
_FIRST_RETRY_S, _LAST_RETRY_S = 5.0, 3600.0
_BUSY_FACTOR = 6
"""Under traffic a try will likely be spoiled, so it waits this much longer."""


@dataclass
class CandidateVariants:
    """A release's variants that may serve, and what is known of them that is not worth storing."""

    bundle: StoredRelease
    accepted: tuple[str, ...]
    stateful: bool
    excluded: dict[str, str] = field(default_factory=dict)
    guess: tuple[Timing, ...] = ()
    guess_is_own: bool = False

    def runnable(self) -> tuple[str, ...]:
        host = self.bundle.host
        names = [
            name
            for name in self.accepted
            if name not in self.excluded
            and not self.bundle.variant(name).obstacle(host.machine.platform)
        ]
        wanted = host.config.for_model(self.bundle.model).runtime
        return tuple([n for n in names if self.bundle.variant(n).runtime == wanted] or names)


class TuningScheduler:
    def __init__(self, ledger: Ledger, host: ResourceBudget) -> None:
        self._ledger, self._host = ledger, host
        self._settings = host.config.for_model(ledger.model)
        self._objective = self._settings.objective or host.config.objective

    def demand(self, candidates: CandidateVariants) -> Demand:
        return Demand(
            candidates.runnable(),
            self._remembered(candidates) or candidates.guess,
            self._objective,
            self._settings.threads,
            1 if candidates.stateful else self._settings.workers,
        )

    def needs_timing(self, candidates: CandidateVariants) -> bool:
        return not self._is_configured(candidates) and not self._remembered(candidates)

    def inherit(self, new: CandidateVariants, old: CandidateVariants | None) -> None:
        """A retrained model runs as the last one did, until it can be timed itself."""
        if old and old.runnable() and old.runnable() == new.runnable():
            ratio = new.bundle.size_bytes(new.runnable()) / old.bundle.size_bytes(old.runnable())
            if 0.9 < ratio < 1.1 and not new.guess:
                new.guess = self.demand(old).timings

    def describe(self, candidates: CandidateVariants, dropped: dict[str, str]) -> Tuning:
        remembered = self._remembered(candidates)
        unmeasured = "configured" if self._is_configured(candidates) else "provisional"
        return Tuning(
            objective=self._objective,
            basis="measured" if remembered else unmeasured,
            timings=remembered or (candidates.guess if candidates.guess_is_own else ()),
            dropped=dropped | candidates.excluded,
        )

    async def measure(
        self, candidates: CandidateVariants, *, background: bool, unloaded: bool = False
    ) -> None:
        bundle, variants, host = candidates.bundle, candidates.runnable(), self._host
        copies = max(host.copies_that_fit(bundle.copy_bytes(variants)), int(unloaded))
        if not copies:
            return
        async with host.tuning_turn:
            key = bundle.tuning_key(variants)
            findings = await Tuner(
                {name: bundle.load(name) for name in variants},
                host.machine,
                sample=bundle.timing_sample(),
                objective=self._objective,
                threads=self._settings.threads,
                max_workers=1 if candidates.stateful else copies,
                budget_s=host.config.tuning_s,
                activity=host.activity,
                background=background,
            ).run()
        timings = tuple(findings.timings.values())
        if timings and findings.failed:
            candidates.excluded |= findings.failed
            key = bundle.tuning_key(candidates.runnable())
        if timings and findings.uncontended:
            await self._ledger.record(lambda state: state.with_tuning(key, timings))
        elif timings and (not background or not candidates.guess):
            candidates.guess, candidates.guess_is_own = timings, True
        log.debug("%s: timed %s", bundle.model, findings)

    async def measure_later(
        self, candidates: CandidateVariants, on_measured: Callable[[], None]
    ) -> None:
        """Keep trying, in the gaps between jobs, until there are timings to believe."""
        pause_s, due = _FIRST_RETRY_S, QUIET_S
        while self.needs_timing(candidates):
            began = time.monotonic()
            await asyncio.sleep(due)
            while not self._host.activity.quiet_for(QUIET_S):
                if time.monotonic() - began > _BUSY_FACTOR * pause_s:
                    break
                await asyncio.sleep(QUIET_S)
            if candidates.runnable():
                await self.measure(candidates, background=True)
                on_measured()
            due, pause_s = pause_s, min(pause_s * 2, _LAST_RETRY_S)

    def _remembered(self, candidates: CandidateVariants) -> tuple[Timing, ...]:
        return self._ledger.state.tunings.get(
            candidates.bundle.tuning_key(candidates.runnable()), ()
        )

    def _is_configured(self, candidates: CandidateVariants) -> bool:
        settings = self._settings
        workers_known = settings.workers or self._objective == "latency"
        no_choice = settings.threads and workers_known and len(candidates.runnable()) == 1
        return bool(no_choice) or not self._host.config.tuning_s
