"""What may be published besides a result: its best label as plain text, and the doubtful input."""

import json
import secrets
import time

from modeldrop.config.settings import Capture
from modeldrop.device.jobs.job import Job
from modeldrop.pool.process import Reply
from modeldrop.protocol.topics import Topics
from modeldrop.worker.ipc import ResultInfo

_DAY_S = 86400


class LabelSink:
    def __init__(self, topics: Topics, device: str) -> None:
        self._topics, self._device = topics, device

    def __call__(self, job: Job, reply: Reply) -> None:
        # An empty message says that nothing was found.
        label = ResultInfo(*reply.meta).label or ""
        topic = self._topics.labels(self._device, job.model, job.tail)
        job.reply_to.publish(topic, label.encode(errors="replace"))


class CaptureSink:
    """The budget lives in memory, since the job path never writes: a restart renews it."""

    def __init__(self, topics: Topics, device: str, band: Capture) -> None:
        self._topics, self._device, self._band = topics, device, band
        self._day_ends = self._left_bytes = 0.0

    def __call__(self, job: Job, reply: Reply) -> None:
        (_, label, score), now = ResultInfo(*reply.meta), time.monotonic()
        if score is None or not self._band.min_score <= score <= self._band.max_score:
            return
        if now >= self._day_ends:
            self._day_ends, self._left_bytes = now + _DAY_S, self._band.bytes_per_day
        if len(job.payload) > self._left_bytes or job.reply_to.congested:
            return
        self._left_bytes -= len(job.payload)
        # As JSON, which is ASCII: a broker hangs up over some characters in a property.
        about = {"score": f"{score:.6g}", "label": json.dumps(label and label[:256])}
        topic = self._topics.captures(self._device, job.model, secrets.token_hex(8))
        job.reply_to.publish(topic, job.payload, qos=1, user=about)
