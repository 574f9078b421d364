"""Handing a result's boxes to a second model, and joining the two answers.

The picture and its boxes become one job in the second model's own queue. So that model's worker
does the cutting, and its limits, its health and its probation apply as to any job.
"""

import asyncio
import json
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from modeldrop.device.jobs.job import Job
from modeldrop.device.jobs.predictions import predictions_in
from modeldrop.pool.process import Reply
from modeldrop.protocol.errors import Code
from modeldrop.worker.ipc import Box, JobInfo

_GRACE_S = 1.0
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Queue(Protocol):
    timeout_s: float

    def submit(self, job: Job) -> None: ...


class Chain:
    """The second job's way to reply. It calls `done` once, with the first job's whole result."""

    congested = False

    def __init__(
        self, first: Job, reply: Reply, max_bytes: int, done: Callable[[bytes, int], None]
    ) -> None:
        self._crops, self._header_length = reply.meta.crops, reply.meta.header_length
        self._result = reply.body[: len(reply.body) - self._crops.picture_bytes]
        self._max_bytes = max_bytes
        self._timer: asyncio.TimerHandle | None = None
        self._done: Callable[[bytes, int], None] | None = done
        self._first_reply, self.publish = first.reply_to, first.reply_to.publish
        above = first.reply_to.models if isinstance(first.reply_to, Chain) else ()
        self.models: tuple[str, ...] = (*above, first.model)

    @property
    def can_publish(self) -> bool:
        return self._first_reply.can_publish

    def start(self, first: Job, reply: Reply, queue: Queue | None) -> None:
        model = self._crops.model
        try:
            predictions = predictions_in(self._result, self._header_length)[0]
            boxes = [_box(predictions[at]["box"]) for at in self._crops.positions]
        except _UNREADABLE:
            return self._finish(self._result, self._header_length)
        if model in self.models:
            cycle = " -> ".join([*self.models, model])
            return self._fail(Code.BAD_RECIPE, f"[then] makes a cycle: {cycle}")
        if queue is None:
            return self._fail(Code.UNKNOWN_MODEL, f"the device has no model {model!r}")
        # The boxes must come even if the job never leaves the queue.
        wait_s, now = queue.timeout_s + _GRACE_S, time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(
            wait_s, self._fail, Code.TIMEOUT, f"{model} gave no answer in {wait_s:g} s"
        )
        info = JobInfo(first.info.id, now, now + wait_s, None, first.info.source, boxes)
        picture = reply.body[len(self._result) :] or first.payload
        return queue.submit(Job(model, first.tail, picture, info, self, len(reply.body)))

    def send_result(self, body: bytes, header_length: int) -> None:
        try:
            second = json.loads(body)
            names = {key: second[key] for key in ("model_name", "model_version")}
            answers = [names | {"predictions": []} | rest for rest in second["crops"]]
            for each in second["predictions"]:
                answers[each.pop("item")]["predictions"].append(each)
            joined = self._joined(answers)
        except _UNREADABLE:
            return self._fail(Code.INFERENCE_FAILED, "its answer cannot be read")
        if len(joined[0]) > self._max_bytes:
            return self._fail(Code.RESULT_TOO_LARGE, f"the limit is {self._max_bytes} bytes")
        return self._finish(*joined)

    def send_error(self, body: bytes) -> None:
        error = json.loads(body)
        self._fail(error["code"], error["error"])

    def _fail(self, code: str, error: str) -> None:
        answer = {"model_name": self._crops.model, "code": code, "error": error[:300]}
        self._finish(*self._joined([answer] * len(self._crops.positions)))

    def _joined(self, answers: list[dict[str, Any]]) -> tuple[bytes, int]:
        result, length = self._result, self._header_length
        predictions, start, end = predictions_in(result, length)
        for position, answer in zip(self._crops.positions, answers, strict=True):
            predictions[position]["then"] = answer
        text = json.dumps(predictions, separators=(",", ":")).encode()
        return result[:start] + text + result[end:], length and length + len(text) - (end - start)

    def _finish(self, body: bytes, header_length: int) -> None:
        done, self._done = self._done, None
        if self._timer:
            self._timer.cancel()
        if done:
            done(body, header_length)


def _box(box: dict[str, Any]) -> Box:
    xmin, ymin, xmax, ymax = (float(box[key]) for key in ("xmin", "ymin", "xmax", "ymax"))
    if not math.isfinite(1e6 * (abs(xmin) + abs(ymin) + abs(xmax) + abs(ymax))):
        raise ValueError("the box is not within the picture")
    return xmin, ymin, xmax, ymax
