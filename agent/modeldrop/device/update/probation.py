"""Watching a release after its swap. A job that it fails and the previous one answers ends it."""

import asyncio
import contextlib
import time
from collections import deque
from typing import TYPE_CHECKING

from modeldrop.aio import wait_for
from modeldrop.device.jobs.job import Job
from modeldrop.device.model.state import Installed, ProbationLeft
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.allocation import Plan
from modeldrop.pool.pool import Pool
from modeldrop.pool.process import Reply
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.phases import Trigger
from modeldrop.worker.ipc import Failure, Kind

if TYPE_CHECKING:
    from modeldrop.device.model.supervisor import WorkerSupervisor

_MAX_IDLE_DEATHS = 3
_MAX_SUSPECTS = 16
_FIRST_CHECKPOINT_S = 10.0
_SAMPLE_RETRY_S = 5.0


class Probation:
    def __init__(
        self, service: "WorkerSupervisor", installed: Installed, bundle: StoredRelease
    ) -> None:
        assert installed.trial
        self._service, self._route, self._ledger = service, service.route, service.ledger
        self._release, self._trial, self._checks = bundle.digest, installed.trial, bundle.checks()
        self._good = self._idle_deaths = 0
        self._verdict: Failure | None = None
        self._suspects: deque[tuple[Job, Failure]] = deque()
        self._previous: Pool | None = None
        self._news = asyncio.Event()
        self._route.on_fault = self._suspect
        self._route.observers.append(self._count)

    def worker_died_idle(self, failure: Failure) -> None:
        self._idle_deaths += 1
        if self._idle_deaths >= _MAX_IDLE_DEATHS:
            self._verdict = failure
            self._news.set()

    async def run(self) -> None:
        try:
            await self._watch()
        finally:
            self.dismiss()
            if self._previous:
                await self._previous.stop()

    def dismiss(self) -> None:
        if self._count in self._route.observers:
            self._route.observers.remove(self._count)
            self._route.on_fault, self._route.held = None, False
        while self._suspects:
            self._route.requeue(self._suspects.popleft()[0])
        self._route.pump()

    async def _watch(self) -> None:
        now = time.monotonic()
        ends, checkpoint = now + self._trial.seconds, now + _FIRST_CHECKPOINT_S
        while True:
            self._news.clear()
            now = time.monotonic()
            if self._verdict and self._has_fallback():
                return await self._roll_back(self._verdict)
            if self._suspects:
                if await self._ask_previous():
                    return None
            elif now < min(ends, checkpoint):
                await wait_for(self._news, min(ends, checkpoint) - now)
            elif now < ends:
                # Time served survives a power cut, at the price of about ten writes in all.
                await self._save(ProbationLeft(seconds=ends - now, jobs=self._trial.jobs))
                checkpoint = now + max(_FIRST_CHECKPOINT_S, self._trial.seconds / 10)
            elif self._good < self._trial.jobs and self._checks:
                await self._run_sample()
            else:
                if (serving := self._ledger.state.serving) and serving.release == self._release:
                    self._ledger.announce(serving.attempt().after(Trigger.PASSED))
                return await self._save(None)

    def _has_fallback(self) -> bool:
        installed = self._ledger.state.installed
        return len(installed) > 1 and installed[0].release == self._release

    def _count(self, job: Job, reply: Reply) -> None:
        self._good += 1

    def _suspect(self, job: Job, failure: Failure) -> bool:
        if not self._has_fallback():
            return False
        self._suspects.append((job, failure))
        self._route.held = len(self._suspects) >= _MAX_SUSPECTS
        self._news.set()
        return True

    async def _run_sample(self) -> None:
        pool = self._route.pool
        worker = pool.pick(pool.depth + 1) if pool and pool.release == self._release else None
        if worker is None:
            return await wait_for(self._news, 0.1)
        name, check = self._checks[self._good % len(self._checks)]
        try:
            await worker.call(Kind.CHECK, check, timeout_s=self._route.timeout_s)
            self._good += 1
        except ModeldropError as error:
            # The worker may have died of a live job ahead of the sample, which is judged apart.
            if error.code == Code.WORKER_CRASHED and not self._suspects:
                self.worker_died_idle(Failure(error.code, error.message))
            elif error.code != Code.WORKER_CRASHED:
                self._verdict = Failure(error.code, f"sample {name}: {error}")
            if not self._has_fallback():
                await wait_for(self._news, _SAMPLE_RETRY_S)
        return None

    async def _ask_previous(self) -> bool:
        """Give the oldest failed job to the previous release. True if that ended the probation."""
        job, failure = self._suspects[0]
        async with contextlib.AsyncExitStack() as stack:
            try:
                worker = (await self._start_previous(stack)).workers[0]
                timeout_s = self._route.timeout_s
                info = job.info._replace(deadline=None)
                reply = await worker.call(Kind.JOB, info, job.payload, timeout_s=timeout_s)
            except ModeldropError:
                self._route.fail(*self._suspects.popleft())
                self._route.held = len(self._suspects) >= _MAX_SUSPECTS
                self._route.pump()
                return False
            self._route.answer(self._suspects.popleft()[0], reply)
            await self._roll_back(failure)
            return True

    async def _start_previous(self, stack: contextlib.AsyncExitStack) -> Pool:
        service, installed = self._service, self._ledger.state.installed[1:2]
        if self._previous and self._previous.pick(1):
            return self._previous
        await self._stop_previous()
        bundle, store = None, self._ledger.store
        if installed:
            bundle = await on_disk(
                lambda: StoredRelease.verified(service.model, installed[0], store, service.host)
            )
        if not bundle:
            raise ModeldropError(Code.MODEL_UNAVAILABLE, "there is no previous release to ask")
        variants = installed[0].variants
        if not service.host.copies_that_fit(service.copy_bytes(bundle, variants)):
            await stack.enter_async_context(service.unloaded())
            stack.push_async_callback(self._stop_previous)
        self._previous = await bundle.start(Plan(variants[0]))
        return self._previous

    async def _stop_previous(self) -> None:
        previous, self._previous = self._previous, None
        if previous:
            await previous.stop()

    async def _roll_back(self, failure: Failure) -> None:
        previous, self._previous = self._previous, None
        await self._service.roll_back(self._release, failure.code, failure.error, previous)

    async def _save(self, trial: ProbationLeft | None) -> None:
        await self._ledger.record(lambda state: state.with_changed(self._release, trial=trial))
