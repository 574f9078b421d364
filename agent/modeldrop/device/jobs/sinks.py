"""What may be published besides a result: its best label as plain text, and the doubtful input."""

import contextlib
import json
import random
import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from modeldrop.config.settings import Capture
from modeldrop.device.jobs.job import Job, ReplyTo
from modeldrop.device.jobs.predictions import predictions_in
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.pool.process import Outcome, Reply
from modeldrop.protocol.topics import Topics
from modeldrop.worker.ipc import FRAME_PREFIX, Kind, ResultInfo

_DAY_S = 86400
_MAX_SUMMARY_BYTES = 24_000
_VERSION = re.compile(rb',"model_version":"([\w.+-]{1,64})"')
_KEPT, _SIDES = ("label", "index", "score", "box"), ("xmin", "ymin", "xmax", "ymax")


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

    def __init__(self, topics: Topics, device: str, rule: Capture, queue: JobQueue) -> None:
        self._topics, self._device, self._rule, self._queue = topics, device, rule, queue
        self._day_ends = self._left_bytes = 0.0
        self._encoding, self._jpeg_bytes = False, 0

    def __call__(self, job: Job, reply: Reply) -> None:
        info, rule, now = ResultInfo(*reply.meta), self._rule, time.monotonic()
        found = [(info.label, info.score)] if info.found is None else info.found
        doubtful = [
            (n, s) for n, s in found if s is not None and rule.min_score <= s <= rule.max_score
        ]
        if not (doubtful or (not found and random.random() < rule.empty_share)):
            return
        if not job.reply_to.can_publish:
            return
        if now >= self._day_ends:
            self._day_ends, self._left_bytes = now + _DAY_S, rule.bytes_per_day
            self._jpeg_bytes = 0
        is_frame = job.payload.startswith(FRAME_PREFIX)
        if (self._jpeg_bytes if is_frame else len(job.payload)) > self._left_bytes:
            return
        # As JSON, which is ASCII: a broker hangs up over some characters in a property.
        about = {"result": _summary(job, reply)}
        for label, score in doubtful[:1]:
            about |= {"score": f"{score:.6g}", "label": json.dumps(label and label[:256])}
        publish = partial(self._publish, job.reply_to, job.model, about)
        if not is_frame:
            publish(job.payload)
        elif not self._encoding and (pool := self._queue.pool) and (w := pool.pick(pool.depth + 1)):
            self._encoding = True
            w.send(
                Kind.JPEG, None, job.payload, self._queue.timeout_s, partial(self._encoded, publish)
            )

    def _encoded(self, publish: Callable[[bytes], None], outcome: Outcome) -> None:
        self._encoding = False
        if isinstance(outcome, Reply):
            self._jpeg_bytes = len(outcome.body)
            publish(outcome.body)
        self._queue.pump()

    def _publish(self, reply_to: ReplyTo, model: str, about: dict[str, str], data: bytes) -> None:
        if len(data) <= self._left_bytes and reply_to.can_publish:
            self._left_bytes -= len(data)
            topic = self._topics.captures(self._device, model, secrets.token_hex(8))
            reply_to.publish(topic, data, qos=1, user=about)


def _summary(job: Job, reply: Reply) -> str:
    """The version, the source and the boxes. Boxes that do not all fit are all left out."""
    version = _VERSION.search(reply.body, 0, 4096)
    source = job.info.source and job.info.source[:256]
    about: dict[str, Any] = {"model_version": version and version[1].decode(), "source": source}
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        predictions, crops = predictions_in(reply.body, reply.meta[0])[0], job.info.crops
        boxes = [each for each in predictions if "box" in each]
        more: dict[str, Any] = {}
        if crops and not boxes:
            best = {each["item"]: each for each in reversed(predictions)}
            boxes = [
                each | {"box": dict(zip(_SIDES, crops[n], strict=True))}
                for n, each in sorted(best.items())
            ]
            more["crops"] = True
        if boxes or not predictions:
            more["boxes"] = [{key: each[key] for key in _KEPT} for each in boxes]
        if len(text := json.dumps(about | more, separators=(",", ":"))) <= _MAX_SUMMARY_BYTES:
            return text
    return json.dumps(about | {"boxes": None})
