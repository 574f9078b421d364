"""The load generator: QoS 1 jobs to any contender, one at a time, in a window or at a set rate."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import paho.mqtt.client as paho

from benchmarks.mqtt import QOS, QuickClient
from benchmarks.timing import time_calls

IN_FLIGHT = 16
_LONG_S, _PATIENCE_S = 1.0, 60.0
_HEAD_BYTES = 300


class Job(NamedTuple):
    device: str
    model: str
    payload: bytes


class Answer(NamedTuple):
    """Times are `time.perf_counter()`."""

    sent: float
    arrived: float
    payload: bytes

    def is_from(self, version: str) -> bool:
        return f'"model_version":"{version}"'.encode() in self.payload[:_HEAD_BYTES]


class Load:
    """It runs in the caller's thread. A job that fails or is lost ends the benchmark."""

    def __init__(self, port: int, check: Callable[[], None]) -> None:
        """`check` is called during any long wait, and raises if the wait is hopeless."""
        self._check = check
        self.retained: dict[str, bytes] = {}
        """The latest message on each topic, apart from results."""
        self._on_answer: Callable[[Answer], None] | None = None
        self._waiting: dict[str, float] = {}
        self._numbers = itertools.count()
        self._last = Answer(0, 0, b"")
        self._client = QuickClient(port)
        self._client.on_message = self._arrived
        for kind in ("results/#", "models/+", "health"):
            self.subscribe(f"modeldrop/devices/+/{kind}")

    def subscribe(self, topic: str) -> None:
        granted: list[object] = []
        self._client.on_subscribe = lambda *reply: granted.append(reply)
        self._client.subscribe(topic, QOS)
        self.wait(lambda: granted, "the broker")

    @contextlib.contextmanager
    def watching(self, topic: str) -> Iterator[list[Answer]]:
        """The results of a stream, as they arrive. They have no job, so `sent` is 0."""
        results: list[Answer] = []
        self._client.message_callback_add(
            topic, lambda _c, _d, m: results.append(Answer(0, time.perf_counter(), m.payload))
        )
        yield results
        self._client.message_callback_remove(topic)

    def retain(self, topic: str, payload: bytes) -> None:
        self.wait(self._client.publish(topic, payload, QOS, retain=True).is_published, "the broker")

    def wait(self, condition: Callable[[], object], what: str, step_s: float = 0.01) -> None:
        began = time.perf_counter()
        while not condition():
            waited_s = time.perf_counter() - began
            if waited_s > _LONG_S:
                self._check()
            if waited_s > _PATIENCE_S or self._client.loop(step_s):
                raise SystemExit(f"gave up waiting for {what}")

    def pause(self, seconds: float) -> None:
        """Go on reading answers for that long."""
        end = time.perf_counter() + seconds
        while (left := end - time.perf_counter()) > 0:
            self._client.loop(left)

    def report(self, device: str, kind: str) -> dict[str, Any]:
        payload = self.retained.get(f"modeldrop/devices/{device}/{kind}")
        return dict(json.loads(payload or "{}"))

    def send(self, job: Job, due: float | None = None) -> str:
        tail = str(next(self._numbers))
        self._waiting[tail] = due or time.perf_counter()
        topic = f"modeldrop/devices/{job.device}/infer/{job.model}/{tail}"
        self._client.publish(topic, job.payload, QOS)
        return tail

    def drain(self, down_to: int = 0) -> Answer:
        """Wait until no more than that many jobs are unanswered. Return the latest answer."""
        self.wait(lambda: len(self._waiting) <= down_to, "an answer", step_s=1.0)
        return self._last

    def ask(self, job: Job) -> Answer:
        self.send(job)
        return self.drain()

    def round_trip_ms(self, job: Job, seconds: float) -> float:
        return time_calls(lambda: self.ask(job), seconds).median_ms

    def flood(self, job: Job, enough: Callable[[int], bool]) -> int:
        """Keep the window full until `enough` of the count so far. Return the count."""
        count = 0
        while count < IN_FLIGHT or not enough(count):
            self.drain(IN_FLIGHT - 1)
            self.send(job)
            count += 1
        self.drain()
        return count

    def jobs_per_s(self, job: Job, seconds: float) -> float:
        began = time.perf_counter()
        count = self.flood(job, lambda _: time.perf_counter() - began > seconds)
        return count / (time.perf_counter() - began)

    def counts_per_s(self, jobs: Sequence[Job], seconds: float, window: int) -> list[float]:
        """Keep so many of each job in flight, and give the rate at which each is answered."""
        counts, began = [0] * len(jobs), time.perf_counter()
        tails = [[self.send(job) for _ in range(window)] for job in jobs]
        while (elapsed_s := time.perf_counter() - began) < seconds:
            self.drain(len(jobs) * window - 1)
            for index, job in enumerate(jobs):
                counts[index] += sum(tail not in self._waiting for tail in tails[index])
                tails[index] = [t if t in self._waiting else self.send(job) for t in tails[index]]
        self.drain()
        return [count / elapsed_s for count in counts]

    def pace(self, job: Job, per_s: float, enough: Callable[[list[Answer]], bool]) -> list[Answer]:
        """Send by the clock. A job's time runs from when it was due, so a stall counts in full."""
        answers: list[Answer] = []
        self._on_answer, due = answers.append, time.perf_counter()
        while not enough(answers):
            self.send(job, due)
            due += 1 / per_s
            self.drain(10 * IN_FLIGHT + int(per_s))
            self.pause(due - time.perf_counter())
        self.drain()
        self._on_answer = None
        return answers

    def _arrived(self, _client: Any, _data: Any, message: paho.MQTTMessage) -> None:
        now, topic, payload = time.perf_counter(), message.topic, bytes(message.payload)
        if "/results/" not in topic:
            self.retained[topic] = payload
        elif b'"error":' in payload[:_HEAD_BYTES]:
            raise SystemExit(f"a job failed: {payload.decode(errors='replace')}")
        elif sent := self._waiting.pop(topic.rpartition("/")[2], None):
            self._last = Answer(sent, now, payload)
            if self._on_answer:
                self._on_answer(self._last)
