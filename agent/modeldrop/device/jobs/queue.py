"""One model's jobs: a bounded queue in front of whichever pool serves it now."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from modeldrop.device.jobs.histogram import RECENT, histogram
from modeldrop.device.jobs.job import Job
from modeldrop.device.resources import ResourceBudget
from modeldrop.pool.cores import Share
from modeldrop.pool.pool import Pool
from modeldrop.pool.process import Outcome, Reply, Worker
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.status import RECENT_JOBS, ModelHealth, Problem
from modeldrop.protocol.text import printable
from modeldrop.transport import LARGE_PAYLOAD_BYTES
from modeldrop.worker.ipc import Failure, Kind

FAULTS = frozenset({Code.WORKER_CRASHED, Code.TIMEOUT, Code.INFERENCE_FAILED})
"""The errors that may be a release's fault."""
_MAX_SOURCES = 256
_MAX_DEPTH = 16
_MAX_ERROR_CHARS = 300
_PIPELINE_S = 0.002
"""About this much work waits at a worker; a slow model still gets two jobs."""
_MAX_PIPELINED_BYTES = 1 << 20
"""A larger job waits for an idle worker: it does not fit the socket, and would wait as a copy."""
_JOB_BYTES = 1024
"""The objects that make up any job."""


class JobQueue:
    """A job counts against the device's memory from `submit` until `answer` or `fail`."""

    def __init__(self, model: str, host: ResourceBudget) -> None:
        self.pool: Pool | None = None
        self.held = False
        self.closed: ModeldropError | None = None
        """While set, jobs get this error. Otherwise they wait for a pool."""
        self.on_fault: Callable[[Job, Failure], bool] | None = None
        """May take over a failed job, and says whether it did."""
        self.observers: list[Callable[[Job, Reply], None]] = []
        self.queue_of: Callable[[str], JobQueue | None] = lambda model: None
        """Finds the model that a recipe's `[then]` names."""
        self._chained: list[str | None] = []
        """The source of each job that waits for a second model."""
        self._recent: deque[tuple[str | None, float | None]] = deque(maxlen=RECENT)
        self.jobs = self.restarts = self._errors = self._faults = self._skipped = 0
        self.last_answer = 0.0
        self._release: str | None = None
        self._jobs_before = self._errors_before = 0
        self._failed_jobs: deque[int] = deque(maxlen=RECENT_JOBS)
        """The number of each job that the release failed, so that a good job costs nothing."""
        self._last_error: Failure | None = None
        self._activity, self._limits = host.activity, host.config.limits
        self.timeout_s = host.config.for_model(model).job_timeout_s or self._limits.job_timeout_s
        self._queue: deque[Job] = deque()
        self._frames: dict[str, Job] = {}
        self._memory, self._share = host.job_memory, Share(host.cores, self.pump)
        self._queued_bytes = self._held_bytes = self._running = 0
        self._frame_is_next = False
        self._latencies: deque[float] = deque(maxlen=512)

    @property
    def unanswered(self) -> int:
        return len(self._queue) + len(self._frames) + self._running + len(self._chained)

    def submit(self, job: Job) -> None:
        if self.closed:
            self.fail(job, Failure(self.closed.code, self.closed.message))
        elif why := self._admit(job):
            self.fail(job, Failure(Code.OVERLOADED, f"{why}: send more slowly"))
        else:
            self._queue.append(job)
            self.pump()

    def submit_frame(self, job: Job) -> None:
        """A frame replaces the one from its source that is still waiting, if there is room."""
        source = job.info.source or ""
        if older := self._frames.get(source):
            self._skipped += 1
            self._queued_bytes -= len(older.payload)
            self._release_memory(older)
            if self._admit(job):
                job = older
                self._admit(older, always=True)
        elif self.closed or len(self._frames) >= _MAX_SOURCES or self._admit(job):
            self._skipped += 1
            return
        self._frames[source] = job
        self.pump()

    def requeue(self, job: Job) -> None:
        """Put back a job that was started. Those from one worker come back in their order."""
        if self.closed:
            return self.submit(job)
        earlier = 0
        for waiting in self._queue:
            if waiting.info.received > job.info.received:
                break
            earlier += 1
        self._queue.insert(earlier, job)
        self._queued_bytes += len(job.payload)
        return self.pump()

    def switch(self, pool: Pool | None) -> Pool | None:
        """Send jobs to `pool` from now on, and return the pool that had them."""
        old, self.pool, self.closed = self.pool, pool, None
        if pool and (old is None or old.release != pool.release):
            self._latencies.clear()
            self._recent.clear()
        if pool and pool.release != self._release:
            self._release = pool.release
            self._jobs_before, self._errors_before = self.jobs, self._errors
            self._failed_jobs.clear()
            self._last_error = None
        self.pump()
        return old

    def close(self, error: ModeldropError) -> None:
        self.closed, self._queued_bytes = error, 0
        self._skipped += len(self._frames)
        while self._frames:
            self._release_memory(self._frames.popitem()[1])
        while self._queue:
            self.submit(self._queue.popleft())

    def pump(self) -> None:
        pool, queue, frames = self.pool, self._queue, self._frames
        while (queue or frames) and pool and not self.held:
            # A frame goes only to an idle worker, so that it is the newest when it starts.
            source = self._next_source() if frames and (self._frame_is_next or not queue) else None
            if source is not None:
                if not ((worker := pool.pick(1)) and self._share.may_start(pool.plan)):
                    return
                job, self._frame_is_next = frames.pop(source), False
            elif queue and not queue[0].reply_to.congested:
                depth = pool.depth if len(queue[0].payload) <= _MAX_PIPELINED_BYTES else 1
                if not ((worker := pool.pick(depth)) and self._share.may_start(pool.plan)):
                    return
                job, self._frame_is_next = queue.popleft(), True
            else:
                return
            self._queued_bytes -= len(job.payload)
            self._start(job, pool, worker)

    def answer(self, job: Job, reply: Reply) -> None:
        header_length, label, score, found, crops = reply.meta
        if not crops:
            self._release_memory(job)
            job.answer(reply.body, header_length)
        self.jobs += 1
        self.last_answer = time.monotonic()
        self._latencies.append(self.last_answer - job.info.received)
        if found is not None:
            self._recent.extend(found or [(None, None)])
        elif score is not None or label is not None:
            self._recent.append((label, score))
        if crops:
            self._chain(job, reply)
            return
        for observe in self.observers:
            observe(job, reply)

    def fail(self, job: Job, failure: Failure) -> None:
        self.jobs += 1
        self._errors += 1
        self._failed_jobs.append(self.jobs)
        self._last_error = failure
        self._faults += failure.code in FAULTS or failure.code == Code.MODEL_UNAVAILABLE
        self._release_memory(job)
        job.fail(*failure)

    def health(self) -> ModelHealth:
        ranked = [round(1000 * seconds, 3) for seconds in sorted(self._latencies)]
        return ModelHealth(
            release=self.pool.release if self.pool else None,
            jobs=self.jobs,
            errors=self._errors,
            faults=self._faults,
            release_jobs=self.jobs - self._jobs_before,
            release_errors=self._errors - self._errors_before,
            recent_errors=sum(number > self.jobs - RECENT_JOBS for number in self._failed_jobs),
            last_error=_as_problem(*self._last_error[:2]) if self._last_error else None,
            skipped=self._skipped,
            queue=len(self._queue) + len(self._frames),
            restarts=self.restarts,
            histogram=histogram(self._recent) if self._recent else None,
            p50_ms=ranked[len(ranked) // 2] if ranked else None,
            p99_ms=ranked[len(ranked) * 99 // 100] if ranked else None,
        )

    def _next_source(self) -> str | None:
        """A source waits for a second model too, so that its results stay new and in order."""
        for source, frame in self._frames.items():
            if source not in self._chained and not frame.reply_to.congested:
                return source
        return None

    def _chain(self, job: Job, reply: Reply) -> None:
        from modeldrop.device.jobs.chain import Chain

        def done(body: bytes, header_length: int) -> None:
            self._chained.remove(job.info.source)
            self._release_memory(job)
            job.answer(body, header_length)
            own = reply._replace(body=reply.body[: len(reply.body) - crops.picture_bytes])
            for observe in self.observers:
                observe(job, own)
            self.pump()

        crops = reply.meta.crops
        self._chained.append(job.info.source)
        chain = Chain(job, reply, self._limits.max_result_bytes, done)
        chain.start(job, reply, self.queue_of(crops.model))

    def _admit(self, job: Job, always: bool = False) -> str | None:
        """Count the job as waiting, or say why there is no room for it."""
        limits, memory, size = self._limits, self._memory, len(job.payload)
        held = size + job.extra_bytes + _JOB_BYTES
        if not always:
            if (
                len(self._queue) >= limits.max_queue_jobs
                or 0 < self._queued_bytes > limits.max_queue_bytes - size
            ):
                return f"{len(self._queue)} jobs of {self._queued_bytes} bytes are waiting"
            if not memory.fits_job(held, self._held_bytes):
                return memory.describe()
        job.held_bytes = held
        self._queued_bytes += size
        self._held_bytes += held
        memory.job_bytes += held
        return None

    def _release_memory(self, job: Job) -> None:
        size, job.held_bytes = job.held_bytes, 0
        self._held_bytes -= size
        self._memory.job_bytes -= size

    def _start(self, job: Job, pool: Pool, worker: Worker) -> None:
        self._running += 1
        self._activity.begin()
        alone_since = 0.0 if worker.pending else time.monotonic()
        loan = self._share.begin(pool.plan)
        info = job.info._replace(threads=pool.plan.threads + loan) if loan else job.info
        done = partial(self._finish, job, pool, alone_since, loan)
        worker.send(Kind.JOB, info, job.payload, self.timeout_s, done)

    def _finish(
        self, job: Job, pool: Pool, alone_since: float, loan: int, outcome: Outcome
    ) -> None:
        self._running -= 1
        self._activity.end()
        self._share.end(loan)
        if isinstance(outcome, Reply):
            size = len(outcome.body)
            if size > LARGE_PAYLOAD_BYTES and not self._memory.fits_result(size - job.held_bytes):
                why = f"a result of {size} bytes was dropped, as {self._memory.describe()}"
                outcome = Failure(Code.OVERLOADED, why)
        if isinstance(outcome, Reply):
            self.answer(job, outcome)
            if alone_since:
                fitting = int(_PIPELINE_S / max(self.last_answer - alone_since, 1e-6))
                pool.depth = min(_MAX_DEPTH, max(2, fitting))
        elif outcome is None:
            self.requeue(job)
        elif outcome.code in FAULTS:
            self._after_fault(job, pool, outcome)
        else:
            self.fail(job, outcome)
        if self._queue or self._frames:
            self.pump()

    def _after_fault(self, job: Job, pool: Pool, failure: Failure) -> None:
        superseded = self.pool is None or self.pool.release != pool.release
        if not superseded and self.on_fault and self.on_fault(job, failure):
            return
        # A crash may have been the kernel's doing; a timeout or a runtime error would only recur.
        if not job.retried and (superseded or failure.code == Code.WORKER_CRASHED):
            job.retried = True
            self.requeue(job)
        else:
            self.fail(job, failure)


def _as_problem(code: str, message: str) -> Problem:
    # The message may quote a sender's text, and JSON cannot carry half of a surrogate pair.
    return Problem(code=code, detail=printable(message[:_MAX_ERROR_CHARS]))
