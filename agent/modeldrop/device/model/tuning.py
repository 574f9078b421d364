"""One model's timings: which to believe, and when to take them."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from modeldrop.aio import Backoff
from modeldrop.config.settings import ModelSettings, Objective
from modeldrop.device.model.events import FileDamaged, Report, Timed
from modeldrop.device.model.state import Installed
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.store import Damaged
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.allocation import Demand
from modeldrop.pool.benchmark import Tuner
from modeldrop.protocol.status import Timing, Tuning

log = logging.getLogger(__name__)

QUIET_S = 1.0
_BUSY_FACTOR = 6
"""Under traffic a job will likely disturb a timing, so each try waits this much longer."""


@dataclass
class CandidateVariants:
    """A release's variants that may serve, and what is known of them that is not worth storing."""

    release: StoredRelease
    accepted: tuple[str, ...]
    stateful: bool
    excluded: dict[str, str] = field(default_factory=dict)
    guess: tuple[Timing, ...] = ()
    guess_is_own: bool = False

    @classmethod
    def of(cls, release: StoredRelease, installed: Installed) -> Self:
        return cls(release, installed.variants, bool(installed.interface.get("stateful")))

    def runnable(self) -> tuple[str, ...]:
        host = self.release.host
        names = [
            name
            for name in self.accepted
            if name not in self.excluded
            and not self.release.variant(name).obstacle(host.machine.platform)
        ]
        wanted = host.config.for_model(self.release.model).runtime
        return tuple([n for n in names if self.release.variant(n).runtime == wanted] or names)


class TuningScheduler:
    def __init__(
        self,
        model: str,
        host: ResourceBudget,
        stored: Callable[[], Mapping[str, tuple[Timing, ...]]],
        report: Report,
    ) -> None:
        self._host, self._stored, self._report = host, stored, report
        self._model = model

    @property
    def _settings(self) -> ModelSettings:
        return self._host.config.for_model(self._model)

    @property
    def _objective(self) -> Objective:
        return self._settings.objective or self._host.config.objective

    def demand(self, candidates: CandidateVariants) -> Demand:
        return Demand(
            candidates.runnable(),
            self._remembered(candidates) or candidates.guess,
            self._objective,
            self._settings.threads,
            1 if candidates.stateful else self._settings.workers,
            self._spare_copies(candidates),
        )

    def needs_timing(self, candidates: CandidateVariants) -> bool:
        return not self._is_configured(candidates) and not self._remembered(candidates)

    def inherit(self, new: CandidateVariants, old: CandidateVariants | None) -> None:
        """A retrained model runs as the last one did, until it can be timed itself."""
        if old and old.runnable() and old.runnable() == new.runnable():
            ratio = new.release.size_bytes(new.runnable()) / old.release.size_bytes(old.runnable())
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
        release, variants, host = candidates.release, candidates.runnable(), self._host
        copies = max(host.copies_that_fit(release.copy_bytes(variants)), int(unloaded))
        if not copies:
            return
        async with host.tuning_turn:
            await release.verify(variants)
            key = release.tuning_key(variants)
            findings = await Tuner(
                {name: release.load(name) for name in variants},
                host.machine,
                sample=release.timing_sample(),
                objective=self._objective,
                threads=self._settings.threads,
                max_workers=1 if candidates.stateful else copies,
                budget_s=host.config.tuning_s,
                activity=host.activity,
                background=background,
                forks=host.forks,
            ).run()
        timings = tuple(findings.timings.values())
        if timings and findings.failed:
            candidates.excluded |= findings.failed
            key = release.tuning_key(candidates.runnable())
        if timings and findings.uncontended:
            await self._report(Timed(key, timings))
        elif timings and (not background or not candidates.guess):
            candidates.guess, candidates.guess_is_own = timings, True
        log.debug("%s: timed %s", release.model, findings)

    async def measure_later(
        self, candidates: CandidateVariants, on_measured: Callable[[], None]
    ) -> None:
        """Keep trying, in the gaps between jobs, until there are timings to believe."""
        backoff, due = Backoff(5.0, 3600.0), QUIET_S
        while self.needs_timing(candidates):
            began, pause_s = time.monotonic(), backoff.next_s()
            await asyncio.sleep(due)
            while not self._host.activity.quiet_for(QUIET_S):
                if time.monotonic() - began > _BUSY_FACTOR * pause_s:
                    break
                await asyncio.sleep(QUIET_S)
            if candidates.runnable():
                try:
                    await self.measure(candidates, background=True)
                except Damaged as error:
                    await self._report(FileDamaged(error.release))
                on_measured()
            due = pause_s

    def _spare_copies(self, candidates: CandidateVariants) -> int:
        """A sequence's state is in one copy, so a stateful model has no others."""
        if candidates.stateful or not candidates.runnable():
            return 0
        return self._host.copies_for_borrowing(candidates.release.copy_bytes(candidates.runnable()))

    def _remembered(self, candidates: CandidateVariants) -> tuple[Timing, ...]:
        return self._stored().get(candidates.release.tuning_key(candidates.runnable()), ())

    def _is_configured(self, candidates: CandidateVariants) -> bool:
        settings = self._settings
        workers_known = settings.workers or self._objective == "latency"
        no_choice = settings.threads and workers_known and len(candidates.runnable()) == 1
        return bool(no_choice) or not self._host.config.tuning_s
