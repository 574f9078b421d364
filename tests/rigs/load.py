"""A steady stream of numbered QoS 1 jobs, and what became of each."""

import io
import json
import threading

import numpy as np

from rigs.broker import Wire
from rigs.waiting import until


def tensor_job(name, datatype, values, shape=None, **parameters):
    tensor = {"name": name, "shape": shape or [len(values)], "datatype": datatype, "data": values}
    return {"inputs": [tensor], "parameters": parameters}


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def affine_job(number):
    return tensor_job("x", "FP32", [number % 1000, 1, 2, 3], [1, 4])


class Load:
    """Keeps `window` jobs unanswered. Its session outlives a restart of the broker.

    `device` is a name, or `groups/G`.
    """

    def __init__(self, port, device, model, job=affine_job, window=8, limit=None, **options):
        self.sent, self.answers, self.repeats = 0, {}, 0
        self._job, self._window, self._limit = job, window, limit
        target = device if "/" in device else f"devices/{device}"
        self._topic = f"modeldrop/{target}/infer/{model}"
        self._lock = threading.Lock()
        self._wire = Wire(port, persistent=True, **options)
        self._wire.client.on_message = self._answered
        self._wire.subscribe(f"modeldrop/{target}/results/{model}/load/+")

    def __enter__(self):
        self._top_up()
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                with self._lock:
                    self._limit = self._limit or self.sent
                while len(self.answers) < self._limit:
                    self.progress(1000)
        finally:
            self._wire.close()

    def progress(self, jobs=20):
        """Wait for this many more answers, or for the last one."""
        goal = min(len(self.answers) + jobs, self._limit or float("inf"))
        until(lambda: len(self.answers) >= goal, 120, what=self._missing)

    def errors(self):
        return [answer for answer in self.answers.values() if "error" in answer]

    def _missing(self):
        return f"no answer to {[n for n in range(self.sent) if n not in self.answers][:20]}"

    def _answered(self, _client, _data, message):
        number = int(message.topic.rpartition("/")[2])
        self.repeats += number in self.answers
        self.answers[number] = json.loads(message.payload)
        self._top_up()

    def _top_up(self):
        with self._lock:
            while self.sent - len(self.answers) < self._window and self.sent != self._limit:
                number, self.sent = self.sent, self.sent + 1
                self._wire.publish(f"{self._topic}/load/{number}", self._job(number), wait=False)
