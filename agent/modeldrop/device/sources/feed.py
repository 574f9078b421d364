"""One stream: the way from a source to one model's queue, and back."""

import itertools
import json
import math
import random
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from modeldrop.config.settings import ModelSettings, Stream
from modeldrop.device.jobs.job import Job, ReplyTo
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.pool.pool import Pool
from modeldrop.protocol.errors import Code
from modeldrop.reader.messages import FULL_SIZE, Picture
from modeldrop.worker.ipc import Failure, JobInfo

OnAnswer = Callable[["Feed", float, Failure | None], None]
"""Takes the time at which a job's input arrived, and its failure if it had one."""
_OBSTACLES = {
    "too_large": "the file is larger than max_job_bytes",
    "not_permitted": "the daemon's user may not read the file, or it links out of the folder",
}


class Feed:
    """It knows when its model takes the next frame, and which of its jobs are unanswered."""

    def __init__(
        self,
        stream: Stream,
        settings: ModelSettings,
        queues: Mapping[str, JobQueue],
        reply_to: ReplyTo,
        done: OnAnswer,
    ) -> None:
        self.stream, self.name, self._settings = stream, stream.name or "", settings
        self._queues, self._reply_to, self._done = queues, reply_to, done
        self._ids = (f"{run}-{n}" for run in [secrets.token_hex(4)] for n in itertools.count(1))
        self._jobs: list[Job] = []
        self._due = 0.0
        # One source's streams fall due together and share frames. Other sources take other turns.
        self._phase_s = random.Random(self.name).random()

    @property
    def pool(self) -> Pool | None:
        queue = self._queues.get(self.stream.model)
        return queue.pool if queue and not queue.closed else None

    @property
    def is_deployed(self) -> bool:
        queue = self._queues.get(self.stream.model)
        return bool(queue and not (queue.closed and queue.closed.code == Code.UNKNOWN_MODEL))

    @property
    def is_loading(self) -> bool:
        """At the start, and in a swap that unloads first. The queue then keeps what it is given."""
        queue = self._queues.get(self.stream.model)
        return bool(queue and not (queue.closed or queue.pool))

    @property
    def takes_pictures(self) -> bool:
        return bool(self.pool and not self.pool.loaded["window"])

    @property
    def least_side(self) -> int:
        """A frame needs no more pixels each way, unless something besides the model looks at it."""
        if not (pool := self.pool) or self._settings.capture:
            return FULL_SIZE
        recipe, inputs = pool.load["recipe"], pool.loaded["inputs"]
        picture = recipe.get("picture") or {}
        if recipe.get("then") or recipe.get("code") or picture.get("resize") == "cover":
            return FULL_SIZE
        # An open size is negative, and only that of the batch does not matter.
        sizes = [size for each in inputs for size in each["shape"][1:]]
        if len(sizes) != 3 or min(sizes) < 1 or picture.get("width"):
            return FULL_SIZE
        side: float = max(sizes) / (picture.get("crop_fraction") or 1)
        return math.ceil(side)

    def has_room(self, most_jobs: int) -> bool:
        # The queue stops counting a job when it answers, replaces or drops it.
        self._jobs = [job for job in self._jobs if job.held_bytes]
        return len(self._jobs) < most_jobs and not self._reply_to.congested

    def next_picture_at(self) -> float:
        """Infinite while a frame would only wait."""
        pool = self.pool
        return self._due if pool and self.has_room(max(len(pool.workers), 1)) else math.inf

    def submit_picture(self, picture: Picture, payload: bytes) -> bool:
        """Whether the queue took it. A file is never replaced by a newer one."""
        if fps := self.stream.fps:
            turn = math.floor((time.monotonic() - self._phase_s) * fps + 1e-6)
            self._due = (turn + 1) / fps + self._phase_s
        job, queue = self._job(payload, picture.arrived, picture.name), self._queue()
        if picture.obstacle:
            job.fail(picture.obstacle, _OBSTACLES[picture.obstacle])
        else:
            (queue.submit if picture.name else queue.submit_frame)(job)
        return bool(job.held_bytes)

    def submit_sound(self, payload: bytes, arrived: float, parameters: dict[str, str]) -> None:
        self._queue().submit(self._job(payload, arrived, None, parameters))

    def _queue(self) -> JobQueue:
        return self._queues[self.stream.model]

    def _job(
        self,
        payload: bytes,
        arrived: float,
        name: str | None,
        parameters: dict[str, str] | None = None,
    ) -> Job:
        info = JobInfo(name or next(self._ids), arrived, None, parameters or None, self.name)
        reply_to = _Observed(self._reply_to, partial(self._done, self, arrived))
        self._jobs.append(Job(self.stream.model, self.name, payload, info, reply_to))
        return self._jobs[-1]


@dataclass(slots=True)
class _Observed:
    """A `ReplyTo` that also tells the source when its job is over."""

    inner: ReplyTo
    done: Callable[[Failure | None], None]

    @property
    def congested(self) -> bool:
        return self.inner.congested

    @property
    def can_publish(self) -> bool:
        return self.inner.can_publish

    def send_result(self, body: bytes, header_length: int) -> None:
        self.inner.send_result(body, header_length)
        self.done(None)

    def send_error(self, body: bytes) -> None:
        self.inner.send_error(body)
        error = json.loads(body)
        self.done(Failure(error["code"], error["error"]))

    def publish(
        self, topic: str, payload: bytes, qos: int | None = None, user: dict[str, str] | None = None
    ) -> None:
        self.inner.publish(topic, payload, qos, user)
