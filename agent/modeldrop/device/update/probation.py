"""Watching a release after its swap: reporting its faults and its progress to the policy."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from modeldrop.aio import uninterrupted, wait_for
from modeldrop.device.jobs.job import Job
from modeldrop.device.model import events as ev
from modeldrop.device.model.events import Previous
from modeldrop.device.model.state import Installed
from modeldrop.device.model.supervisor import Handover, WorkerSupervisor, failed_check
from modeldrop.device.model.tuning import CandidateVariants
from modeldrop.device.storage.store import Damaged
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.allocation import Plan
from modeldrop.pool.process import Reply
from modeldrop.protocol.errors import FAULTS, Code, ModeldropError
from modeldrop.worker.ipc import Failure, Kind

_MAX_FAILED_JOBS = 16
_CHECKPOINT_S = 10.0
_POLL_S = 0.1
_RETRY_S = 1.0


class Probation:
    """Holds the jobs that the release fails, and the workers of the release that is asked."""

    def __init__(
        self,
        supervisor: WorkerSupervisor,
        serving: Callable[[], Installed],
        has_fallback: Callable[[], bool],
        report: ev.Report,
    ) -> None:
        self._supervisor, self._queue = supervisor, supervisor.queue
        self._serving, self._has_fallback, self._report = serving, has_fallback, report
        self._release = serving().release
        self._failed: deque[tuple[Job, Failure]] = deque()
        self._unreported: Failure | None = None
        """The failure of a job that was not held, since there is no release to give it to."""
        self._to_ask: Installed | None = None
        self._previous: Handover | None = None
        self._wake = asyncio.Event()
        self._since, self._jobs, self._samples_run = time.monotonic(), 0, 0
        self._queue.on_fault = self._on_fault
        self._queue.observers.append(self._on_answer)

    def ask(self, previous: Installed) -> None:
        self._to_ask = previous

    def take(self, release: str) -> Handover | None:
        previous = self._previous
        if previous and previous.pool.release == release:
            self._previous = None
            return previous
        return None

    def dismiss(self) -> None:
        """Jobs that have not been judged go to whichever release serves now."""
        self._queue.observers.remove(self._on_answer)
        self._queue.on_fault, self._queue.held = None, False
        while self._failed:
            self._queue.requeue(self._failed.popleft()[0])
        self._queue.pump()

    async def run(self) -> None:
        """Until cancelled."""
        checkpoint_s = _CHECKPOINT_S
        try:
            while left := self._serving().trial:
                self._wake.clear()
                left_s = left.seconds - left.clean_s
                wait_s = self._since + min(left_s, checkpoint_s) - time.monotonic()
                if self._failed or self._unreported:
                    await self._report_fault()
                elif wait_s > 0:
                    await wait_for(self._wake, wait_s)
                elif left_s <= 0 and left.failure and not self._jobs:
                    await wait_for(self._wake, _RETRY_S)
                else:
                    lacks_jobs = left.good_jobs + self._jobs < left.jobs
                    await self._tick(lacks_jobs and left_s <= 0 and not left.failure)
                    # Time served survives a power cut, at the price of about ten writes in all.
                    checkpoint_s = max(_CHECKPOINT_S, left.period_s / 10)
        finally:
            await uninterrupted(self._stop_previous())

    def _on_answer(self, job: Job, reply: Reply) -> None:
        self._jobs += 1

    def _on_fault(self, job: Job, failure: Failure) -> bool:
        self._wake.set()
        if not self._has_fallback():
            self._unreported = failure
            return False
        self._failed.append((job, failure))
        self._queue.held = len(self._failed) >= _MAX_FAILED_JOBS
        return True

    async def _tick(self, run_sample: bool) -> None:
        pool, now = self._queue.pool, time.monotonic()
        if not (pool and pool.workers):
            return await wait_for(self._wake, _POLL_S)
        # A job that hangs is a fault of this period, although its timeout comes later.
        await pool.settled()
        samples = await self._run_sample() if run_sample else 0
        if not (self._failed or self._unreported):
            tick = ev.ProbationTick(self._release, now - self._since, self._jobs, samples)
            self._since, self._jobs = now, 0
            await self._report(tick)
        return None

    async def _run_sample(self) -> int:
        """An idle device finishes on the samples. Gives the number that passed."""
        pool, variants = self._queue.pool, self._supervisor.variants
        worker = pool.pick(pool.depth + 1) if pool else None
        if not (worker and variants):
            await wait_for(self._wake, _POLL_S)
            return 0
        if not (checks := variants.release.checks()):
            return 1
        name, check = checks[self._samples_run % len(checks)]
        self._samples_run += 1
        try:
            await worker.call(Kind.CHECK, check, timeout_s=self._queue.timeout_s)
            return 1
        except ModeldropError as error:
            await self._check_files()
            if error.code != Code.WORKER_CRASHED:
                await self._report(
                    ev.CheckFailed(self._release, error.code, f"sample {name}: {error}")
                )
            # The worker may have died of a live job ahead of the sample, which is judged apart.
            elif not (self._failed or self._unreported):
                await self._report(ev.WorkerDied(self._release, error.code, error.message))
        await wait_for(self._wake, _RETRY_S)
        return 0

    async def _report_fault(self) -> None:
        """Report the oldest fault, and give its job to the release that the policy names."""
        job_waits = not self._unreported
        failure, self._unreported = self._unreported or self._failed[0][1], None
        if job_waits:
            await self._check_files()
        failed = partial(ev.JobFailed, self._release, failure.code, failure.error)
        await self._report(failed())
        while previous := self._to_ask:
            self._to_ask, outcome = None, Previous.CANNOT_JUDGE
            try:
                if job_waits:
                    outcome, job_waits = await self._ask_previous(previous), False
            except ModeldropError as error:
                # If this drops that release, the policy names the next one, if there is any.
                await self._report(failed_check(previous.release, error))
            await self._report(failed(previous.release, outcome))
        if job_waits:
            self._queue.fail(*self._failed.popleft())
        self._queue.held = len(self._failed) >= _MAX_FAILED_JOBS
        self._queue.pump()
        if (left := self._serving().trial) and left.failure:
            self._since, self._jobs = time.monotonic(), 0

    async def _ask_previous(self, previous: Installed) -> Previous:
        """Give the oldest failed job its answer or error. Raises if `previous` does not load."""
        job, timeout_s = self._failed[0][0], self._queue.timeout_s
        async with contextlib.AsyncExitStack() as stack:
            worker = (await self._start_previous(previous, stack)).pool.workers[0]
            # The time that the failed run took is not the previous release's doing.
            info = job.info._replace(received=time.monotonic(), deadline=None)
            try:
                reply = await worker.call(Kind.JOB, info, job.payload, timeout_s=timeout_s)
            except ModeldropError as error:
                self._queue.fail(*self._failed.popleft())
                return Previous.FAILED if error.code in FAULTS else Previous.CANNOT_JUDGE
            self._queue.answer(self._failed.popleft()[0], reply)
            return Previous.ANSWERED

    async def _start_previous(
        self, previous: Installed, stack: contextlib.AsyncExitStack
    ) -> Handover:
        supervisor, running = self._supervisor, self._previous
        if running and running.pool.release == previous.release and running.pool.pick(1):
            return running
        await self._stop_previous()
        release = await StoredRelease.open(previous, supervisor.store, supervisor.host)
        variants = CandidateVariants.of(release, previous)
        if not supervisor.has_room_for(release, previous.variants):
            await stack.enter_async_context(supervisor.unloaded())
            stack.push_async_callback(self._stop_previous)
        plan = Plan((variants.runnable() or variants.accepted)[0])
        self._previous = Handover(await release.start(plan), variants)
        return self._previous

    async def _stop_previous(self) -> None:
        previous, self._previous = self._previous, None
        if previous:
            await previous.pool.stop()

    async def _check_files(self) -> None:
        """A release is not blamed for what a damaged file made it do."""
        if variants := self._supervisor.variants:
            try:
                await variants.release.verify(variants.accepted)
            except Damaged:
                await self._report(ev.FileDamaged(self._release))
