"""Keeping one model's workers as its state says they should be.

Boot, a new plan, a rollback and a worker's death all take the one path through `_reconcile`.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from modeldrop.aio import Slot, uninterrupted, wait_for
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.model.state import Installed
from modeldrop.device.model.tuning import CandidateVariants, TuningScheduler
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.state_file import Ledger
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.device.update.probation import Probation
from modeldrop.pool.pool import Pool
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.phases import Trigger
from modeldrop.protocol.status import Serving
from modeldrop.worker.ipc import Failure

log = logging.getLogger(__name__)

_LAST_RETRY_S = 60.0
_DEATHS_TO_LOSE = 2
"""With no answer between them, after which a rival variant takes over."""


class WorkerSupervisor:
    def __init__(self, ledger: Ledger, host: ResourceBudget, on_change: Callable[[], None]) -> None:
        self.ledger, self.host, self.model = ledger, host, ledger.model
        self.route = JobQueue(ledger.model, host)
        self.planner = TuningScheduler(ledger, host)
        self.candidates: CandidateVariants | None = None
        self.problem: ModeldropError | None = None
        self.booted = asyncio.Event()
        """Set once the stored release has loaded, or has failed to."""
        self._on_change = on_change
        self._wake, self._lock = asyncio.Event(), asyncio.Lock()
        self._paused = False
        self._retiring: set[asyncio.Task[None]] = set()
        self._probation: Probation | None = None
        self._trial, self._tuning = Slot(), Slot()
        self._deaths, self._last_death = 0, 0.0

    def wake(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        pause_s = 0.5
        try:
            while True:
                self._wake.clear()
                before = self.problem
                try:
                    async with self._lock:
                        while not self._paused and not await self._reconcile():
                            pass
                    self.problem, pause_s = None, 0.5
                except ModeldropError as error:
                    self._suffer(error)
                    pause_s = min(2 * pause_s, _LAST_RETRY_S)
                self.booted.set()
                if self.problem or before:
                    self._on_change()
                await wait_for(self._wake, pause_s if self.problem else None)
                if self._deaths > 3:
                    await asyncio.sleep(min(0.05 * self._deaths, 1.0))
        finally:
            await uninterrupted(self._stop())

    async def install(
        self, installed: Installed, candidates: CandidateVariants, pool: Pool
    ) -> None:
        """Commit a swap, and take `pool` over. The old pool finishes the jobs that it has."""
        async with self._lock:
            await self.ledger.commit(lambda state: state.with_installed(installed))
            self.candidates = candidates
            await self._tuning.clear()
            await self._watch(installed, candidates.bundle)
            self._switch(pool)

    async def roll_back(self, release: str, code: str, detail: str, pool: Pool | None) -> None:
        """Go back to the previous release, whose `pool` may be running already."""
        try:
            await self._lock.acquire()
        except asyncio.CancelledError:
            if pool:
                await pool.stop()
            raise
        try:
            await uninterrupted(self._roll_back(release, code, detail, pool))
        finally:
            self._lock.release()

    @contextlib.asynccontextmanager
    async def unloaded(self) -> AsyncIterator[None]:
        """Free the model's memory for the while. Its jobs are held."""
        while self._paused:
            await asyncio.sleep(0.05)
        self._paused = True
        try:
            async with self._lock:
                await self._tuning.clear()
                await self._unload()
            yield
        finally:
            self._paused = False
            self.wake()

    def copy_bytes(self, bundle: StoredRelease, variants: tuple[str, ...]) -> int:
        """What one more worker needs. A running one knows more of activations than a file does."""
        pool = self.route.pool
        running = pool.memory_bytes("RssAnon") // len(pool.workers) if pool and pool.workers else 0
        return max(bundle.copy_bytes(variants), running)

    def is_serving(self) -> bool:
        """Whether a job would be run, now or after a short hold."""
        return self.candidates is not None and not self.route.closed

    def describe(self) -> Serving | None:
        pool, candidates = self.route.pool, self.candidates
        installed = next(
            (i for i in self.ledger.state.installed if pool and i.release == pool.release), None
        )
        if not (pool and installed):
            return None
        current = candidates and candidates.bundle.digest == pool.release
        return Serving(
            **installed.model_dump(include={"version", "release", "target", "sequence", "key_id"}),
            **pool.plan._asdict(),
            **installed.interface,
            runtime=pool.load["runtime"],
            tuning=self.planner.describe(candidates, installed.dropped)
            if candidates and current
            else None,
        )

    async def _reconcile(self) -> bool:
        """Take one step, and say whether the workers are now as they should be."""
        installed = self.ledger.state.serving
        if installed is None:
            await self._serve_nothing()
            return True
        if self.candidates is None or self.candidates.bundle.digest != installed.release:
            await self._open(installed)
            return False
        candidates = self.candidates
        await self._watch(installed, candidates.bundle)
        try:
            await self._match_plan(candidates)
        except ModeldropError as error:
            await self._after_failed_start(installed, candidates, error)
            return False
        if self.planner.needs_timing(candidates):
            key = candidates.bundle.tuning_key(candidates.runnable())
            await self._tuning.keep(
                key, lambda: self.planner.measure_later(candidates, self._timed)
            )
        elif self._tuning.key:
            await self._tuning.clear()
            self._on_change()
        return True

    async def _watch(self, installed: Installed | None, bundle: StoredRelease | None) -> None:
        """Have the right probation in place before its release sees a job."""
        wanted = installed.release if installed and installed.trial else None
        if self._trial.key == wanted:
            return
        await self._trial.clear()
        if self._probation:
            self._probation.dismiss()
        self._probation = None
        if installed and installed.trial and bundle:
            self._probation = Probation(self, installed, bundle)
            await self._trial.keep(wanted, self._probation.run)

    async def _serve_nothing(self) -> None:
        self.candidates = None
        await self._watch(None, None)
        await self._tuning.clear()
        self.host.release(self.model)
        if self.route.pool:
            await self._finish_group_jobs()
            self._switch(None)
        absent = f"{self.host.device} serves no model named {self.model} at present"
        self.route.close(Rejected(Code.UNKNOWN_MODEL, absent))
        self._on_change()

    async def _finish_group_jobs(self) -> None:
        """Their senders asked a group that still serves the model, so they are owed a result."""
        if not self.host.config.groups:
            return
        self._on_change()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.host.config.limits.drain_timeout_s):
                await self.host.groups_left()
                last = self.route.jobs + self.route.unanswered
                while self.route.unanswered and self.route.jobs < last:
                    await asyncio.sleep(0.01)

    async def _open(self, installed: Installed) -> bool:
        """Verify a release's files. A damaged release gives way, and so is fetched again."""
        store = self.ledger.store
        bundle = await on_disk(
            lambda: StoredRelease.verified(self.model, installed, store, self.host)
        )
        if bundle is None:
            detail = "a stored file is damaged"
            self.ledger.announce(
                installed.attempt().after(Trigger.DAMAGED, Code.DISK_ERROR, detail)
            )
            self.candidates = None
            await self.ledger.record(lambda state: state.without(installed.release))
        elif self.candidates is None or self.candidates.bundle.digest != bundle.digest:
            stateful = bool(installed.interface.get("stateful"))
            self.candidates = CandidateVariants(bundle, installed.variants, stateful)
        return bundle is not None

    async def _match_plan(self, candidates: CandidateVariants) -> None:
        bundle, pool = candidates.bundle, self.route.pool
        if not candidates.runnable():
            why = bundle.variant(candidates.accepted[0]).obstacle(self.host.machine.platform)
            raise Unavailable(Code.RUNTIME_MISSING, why or "no variant runs")
        plan = self.host.plan(self.model, self.planner.demand(candidates))
        if pool and pool.release == bundle.digest:
            idle_s = time.monotonic() - self.route.last_answer
            # New workers would cost running sequences their state.
            in_use = candidates.stateful and idle_s < self.host.config.limits.sequence_idle_s
            if pool.plan == plan or (in_use and pool.workers):
                await pool.fill()
                self.route.closed = None
                self.route.pump()
                return
        if self.host.copies_that_fit(self.copy_bytes(bundle, candidates.accepted)) < plan.workers:
            await self._unload()
        self._switch(await bundle.start(plan))

    async def _after_failed_start(
        self, installed: Installed, candidates: CandidateVariants, error: ModeldropError
    ) -> None:
        if not await self._open(installed):
            return
        if len(candidates.runnable()) > 1:
            failed = self.host.plan(self.model, self.planner.demand(candidates)).variant
            candidates.excluded[failed] = str(error)
            return
        candidates.excluded.clear()
        its_fault = error.code not in (Code.RUNTIME_MISSING, Code.MODEL_UNAVAILABLE)
        if not (installed.trial and its_fault and len(self.ledger.state.installed) > 1):
            raise error
        await self._roll_back(installed.release, error.code, error.message, None)

    async def _roll_back(self, release: str, code: str, detail: str, pool: Pool | None) -> None:
        state = self.ledger.state
        if not state.serving or state.serving.release != release:
            if pool:
                await pool.stop()
            return
        attempt = state.serving.attempt().after(Trigger.FAILED, code, detail)
        failed = self.route.switch(None)
        if pool:
            self._switch(pool)
        if failed:
            await failed.stop()
        await self.ledger.record(lambda now: now.without(release).with_refusal(attempt))
        self.ledger.announce(attempt)

    def _switch(self, pool: Pool | None) -> None:
        if pool:
            pool.on_death = lambda failure, busy: self._mourn(pool, failure, busy)
        if old := self.route.switch(pool):
            task = asyncio.create_task(old.retire())
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)
        self._deaths = 0
        self.wake()
        self._on_change()

    async def _unload(self) -> None:
        if self.route.pool:
            self._switch(None)
        if self._retiring:
            await asyncio.wait(self._retiring)

    def _mourn(self, pool: Pool, failure: Failure, busy: bool) -> None:
        fields = {"model": self.model, "version": pool.load["model_version"], "code": failure.code}
        log.warning("%s: %s", self.model, failure.error, extra=fields)
        if pool is not self.route.pool:
            return
        self.route.restarts += 1
        self._deaths = 1 if self.route.last_answer > self._last_death else self._deaths + 1
        self._last_death = time.monotonic()
        candidates = self.candidates
        if candidates and self._deaths >= _DEATHS_TO_LOSE and len(candidates.runnable()) > 1:
            candidates.excluded[pool.plan.variant] = failure.error
        elif self._probation and not busy:
            self._probation.worker_died_idle(failure)
        self.wake()

    def _suffer(self, error: ModeldropError) -> None:
        if str(error) != str(self.problem):
            fields = {"model": self.model, "code": error.code}
            log.error("%s cannot be loaded: %s", self.model, error, extra=fields)
        self.problem = error
        if not (self.route.pool and self.route.pool.workers):
            why = f"{self.model} cannot be loaded: {error}"
            self.route.close(Unavailable(Code.MODEL_UNAVAILABLE, why))

    def _timed(self) -> None:
        self.wake()
        self._on_change()

    async def _stop(self) -> None:
        await self._trial.clear()
        await self._tuning.clear()
        for task in self._retiring:
            task.cancel()
        pool = self.route.switch(None)
        await asyncio.gather(*self._retiring, return_exceptions=True)
        if pool:
            await pool.stop()
