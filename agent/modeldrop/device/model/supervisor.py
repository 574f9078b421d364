"""Keeping one model's workers running on the release that it is told to serve.

Boot, a new plan, a rollback and a worker's death all take the one path through `_reconcile`.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import NamedTuple

from modeldrop.aio import Backoff, Slot, wait_for
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.model import events as ev
from modeldrop.device.model.state import Installed
from modeldrop.device.model.tuning import CandidateVariants, TuningScheduler
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.store import Damaged, Store
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.pool import Pool
from modeldrop.protocol.chains import second_model
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.status import Serving
from modeldrop.worker.ipc import Failure

log = logging.getLogger(__name__)

_VERIFY_S = 86400.0
"""A running worker maps its files, so they are checked this often even if it never restarts."""
_DEATHS_TO_EXCLUDE = 2
"""With no answer between them, after which another variant takes over."""


class Handover(NamedTuple):
    """Workers that are loaded already."""

    pool: Pool
    variants: CandidateVariants


def failed_check(release: str, error: ModeldropError) -> ev.Event:
    if isinstance(error, Damaged):
        return ev.FileDamaged(release)
    return ev.CheckFailed(release, error.code, error.message)


class WorkerSupervisor:
    """Owns the model's queue and the pool behind it. It reports faults, and judges none."""

    def __init__(
        self,
        store: Store,
        host: ResourceBudget,
        tuner: TuningScheduler,
        report: ev.Report,
        post: Callable[[ev.Event], None],
        on_change: Callable[[], None],
        groups_left: Callable[[], Awaitable[None]],
    ) -> None:
        """`groups_left` returns once the broker sends no more group jobs for a removed model."""
        self.store, self.host, self.tuner, self.model = store, host, tuner, store.model
        self.queue = JobQueue(store.model, host)
        self.variants: CandidateVariants | None = None
        self.problem: ModeldropError | None = None
        self.booted = asyncio.Event()
        """Set once the stored release has loaded, or has failed to."""
        self._report, self._post = report, post
        self._on_change, self._groups_left = on_change, groups_left
        self._installed: Installed | None = None
        self._repairing = False
        self._retry_due = 0.0
        self._wake, self._unloading = asyncio.Event(), asyncio.Lock()
        self._loading, self._tuning = Slot(), Slot()
        self._backoff = Backoff(1.0, 60.0)
        self._retiring: dict[asyncio.Task[None], Pool] = {}
        self._deaths, self._last_death = 0, 0.0
        self._verify_due = time.monotonic() + _VERIFY_S

    def wake(self) -> None:
        self._wake.set()

    def verify_soon(self) -> None:
        self._verify_due = 0.0
        self.wake()

    def serve(self, order: ev.Serve, handover: Handover | None) -> None:
        """Move jobs to this release in one step. They wait if its workers have yet to load."""
        before, installed, drain = self._installed, order.installed, order.drain
        self._installed, self._repairing = installed, order.repairing
        if (before and before.release) != (installed and installed.release):
            self.cancel_tasks()
            self.variants, self.problem = handover.variants if handover else None, None
            if installed or not drain:
                self._switch(handover.pool if handover else None, drain)
        self.wake()

    async def run(self) -> None:
        """Until cancelled. Call `cancel_tasks` and `stop` then."""
        while True:
            self._wake.clear()
            # Trying each variant changes the plan, which wakes this loop, so a wake-up is no reason
            # to try again before the pause is over.
            pause_s = self._retry_due - time.monotonic() if self.problem else 0
            if pause_s <= 0 and not self._unloading.locked():
                self._loading.start(self._converge)
                await self._loading.wait()
                pause_s = self._retry_due - time.monotonic()
            await wait_for(self._wake, max(pause_s, 0.1) if self.problem else _VERIFY_S)
            if self._deaths > 3:
                await asyncio.sleep(min(0.05 * self._deaths, 1.0))

    def cancel_tasks(self) -> None:
        self._loading.cancel()
        self._tuning.cancel()

    async def stop(self) -> None:
        await self._loading.wait()
        await self._tuning.wait()
        self._switch(None)
        for pool in self._retiring.values():
            pool.kill()
        await self._unload()

    @contextlib.asynccontextmanager
    async def unloaded(self) -> AsyncIterator[None]:
        """Free the model's memory for the duration. Its jobs are held."""
        async with self._unloading:
            try:
                await self._loading.clear()
                await self._tuning.clear()
                await self._unload()
                yield
            finally:
                self.wake()

    def has_room_for(
        self, release: StoredRelease, variants: Iterable[str], workers: int = 1
    ) -> bool:
        """A running worker shows what activations take, which the size of a file does not."""
        pool = self.queue.pool
        running = pool.memory_bytes("RssAnon") // len(pool.workers) if pool and pool.workers else 0
        return self.host.copies_that_fit(max(release.copy_bytes(variants), running)) >= workers

    def takes_jobs(self) -> bool:
        return self._installed is not None and not self.queue.closed

    def describe(self, releases: Iterable[Installed]) -> Serving | None:
        pool, variants = self.queue.pool, self.variants
        installed = next((i for i in releases if pool and i.release == pool.release), None)
        if not (pool and installed and variants):
            return None
        encryption = variants.release.release.encryption
        return Serving(
            **installed.model_dump(include={"version", "release", "target", "sequence", "key_id"}),
            **pool.plan._asdict(),
            **installed.interface,
            runtime=pool.load["runtime"],
            then=second_model(pool.load["recipe"]),
            secret=encryption.key_id if encryption else None,
            tuning=self.tuner.describe(variants, installed.dropped),
        )

    async def _converge(self) -> None:
        before = self.problem
        try:
            if self._installed:
                await self._reconcile(self._installed)
            else:
                await self._serve_nothing()
            self.problem = None
            self._backoff.reset()
        except ModeldropError as error:
            if self._installed:
                await self._report(failed_check(self._installed.release, error))
            self._on_load_error(error)
        self.booted.set()
        if self.problem or before:
            self._on_change()

    async def _reconcile(self, installed: Installed) -> None:
        if self.variants is None:
            release = await StoredRelease.open(installed, self.store, self.host)
            self.variants = CandidateVariants.of(release, installed)
        variants = self.variants
        await self._start_best_variant(variants)
        if self.queue.pool and time.monotonic() >= self._verify_due:
            await variants.release.verify([self.queue.pool.plan.variant])
            self._verify_due = time.monotonic() + _VERIFY_S
        if self.tuner.needs_timing(variants):
            key = variants.release.tuning_key(variants.runnable())
            if key != self._tuning.key:
                self._tuning.start(lambda: self.tuner.measure_later(variants, self._timed), key)
        elif self._tuning.key:
            await self._tuning.clear()
            self._on_change()

    async def _start_best_variant(self, variants: CandidateVariants) -> None:
        """A variant that does not load is excluded, unless it is the last."""
        while True:
            try:
                return await self._match_plan(variants)
            except Damaged:
                raise
            except ModeldropError as error:
                if len(variants.runnable()) < 2:
                    variants.excluded.clear()
                    raise
                failed = self.host.plan(self.model, self.tuner.demand(variants)).variant
                variants.excluded[failed] = str(error)

    async def _match_plan(self, variants: CandidateVariants) -> None:
        release, pool = variants.release, self.queue.pool
        if not variants.runnable():
            why = release.variant(variants.accepted[0]).obstacle(self.host.machine.platform)
            raise Unavailable(Code.RUNTIME_MISSING, why or "no variant runs")
        plan = self.host.plan(self.model, self.tuner.demand(variants))
        if pool and pool.release == release.digest:
            idle_s = time.monotonic() - self.queue.last_answer
            # New workers would cost running sequences their state.
            in_use = variants.stateful and idle_s < self.host.config.limits.sequence_idle_s
            if pool.plan == plan or (in_use and pool.workers):
                await release.fill(pool)
                self.queue.closed = None
                self.queue.pump()
                return
        if not self.has_room_for(release, variants.accepted, plan.workers + len(plan.wider)):
            await self._unload()
        self._switch(await release.start(plan))

    async def _serve_nothing(self) -> None:
        self.host.release(self.model)
        if self.queue.pool:
            await self._finish_group_jobs()
            self._switch(None)
        why = f"{self.host.device} serves no model named {self.model} at present"
        if self._repairing:
            self.queue.close(Unavailable(Code.MODEL_UNAVAILABLE, f"{why}: it repairs its files"))
        else:
            self.queue.close(Rejected(Code.UNKNOWN_MODEL, why))
        self._on_change()

    async def _finish_group_jobs(self) -> None:
        """Their senders asked a group that still serves the model, so they are owed a result."""
        if not self.host.config.groups:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.host.config.limits.drain_timeout_s):
                await self._groups_left()
                last = self.queue.jobs + self.queue.unanswered
                while self.queue.unanswered and self.queue.jobs < last:
                    await asyncio.sleep(0.01)

    def _switch(self, pool: Pool | None, drain: bool = True) -> None:
        if pool:
            pool.on_death = lambda failure, busy: self._on_worker_exit(pool, failure, busy)
        if old := self.queue.switch(pool):
            if not drain:
                old.kill()
            task = asyncio.create_task(old.retire())
            self._retiring[task] = old
            task.add_done_callback(self._retiring.pop)
        self._deaths = 0
        self.wake()
        self._on_change()

    async def _unload(self) -> None:
        if self.queue.pool:
            self._switch(None)
        if self._retiring:
            await asyncio.wait(self._retiring)

    def _on_worker_exit(self, pool: Pool, failure: Failure, busy: bool) -> None:
        fields = {"model": self.model, "version": pool.load["model_version"], "code": failure.code}
        log.warning("%s: %s", self.model, failure.error, extra=fields)
        if pool is not self.queue.pool:
            return
        self.queue.restarts += 1
        self._deaths = 1 if self.queue.last_answer > self._last_death else self._deaths + 1
        self._last_death = time.monotonic()
        variants = self.variants
        if variants and self._deaths >= _DEATHS_TO_EXCLUDE and len(variants.runnable()) > 1:
            variants.excluded[pool.plan.variant] = failure.error
        elif not busy:
            self._post(ev.WorkerDied(pool.release, failure.code, failure.error))
        self.wake()

    def _on_load_error(self, error: ModeldropError) -> None:
        if str(error) != str(self.problem):
            fields = {"model": self.model, "code": error.code}
            log.error("%s cannot be loaded: %s", self.model, error, extra=fields)
        self.problem, self._retry_due = error, time.monotonic() + self._backoff.next_s()
        if not (self.queue.pool and self.queue.pool.workers):
            why = f"{self.model} cannot be loaded: {error}"
            self.queue.close(Unavailable(Code.MODEL_UNAVAILABLE, why))

    def _timed(self) -> None:
        self.wake()
        self._on_change()
