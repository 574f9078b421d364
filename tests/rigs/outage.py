"""A stream whose frames keep coming while its results cannot reach the broker."""

import contextlib
import json
import queue
import socket
import time

from rigs.fleet import X
from rigs.link import PoorLink, _end, _spawn

RESULTS = "modeldrop/devices/pi/results/m/door"
STREAM = '[[streams]]\ntopic = "cameras/+"\nmodel = "m"\n'


class Uplink(PoorLink):
    """Stalls or cuts only the connection that carries streams' results."""

    def __init__(self, port):
        self.down = False
        self.results = PoorLink(port)
        super().__init__(port)

    def __exit__(self, *_):
        self.results.__exit__()
        super().__exit__()

    def go_down(self):
        self.down = True
        self.results.cut()

    def _join(self, near):
        is_results = b"-streams" in near.recv(256, socket.MSG_PEEK)
        if is_results and self.down:
            near.close()
            return
        far = self._connect(near, self.results.port if is_results else self._port)
        _spawn(_copy, near, far)
        _spawn(_copy, far, near)


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    _end(source, sink)


class Camera:
    """Sends numbered frames for `affine(1)`, each once the one before has been run.

    The model's plain label would not say so, as it is held up with the results. A job on the same
    model does: it is answered after the frame.
    """

    def __init__(self, fleet, daemon):
        self._wire, self._answers, self.times = fleet.wire, queue.SimpleQueue(), []
        self._jobs = f"modeldrop/devices/{daemon.name}/infer/m/after-frame"
        # `Wire.ask` searches every message so far, and would fall behind in a long run.
        answers = self._jobs.replace("/infer/", "/results/")
        self._wire.client.message_callback_add(answers, lambda *got: self._answers.put(got[2]))
        self._wire.subscribe(answers)
        self._wire.subscribe(RESULTS)

    def send(self, count, per_s=1000):
        began = time.monotonic()
        for sent in range(count):
            time.sleep(max(0, began + sent / per_s - time.monotonic()))
            self._wire.publish("cameras/door", json.dumps([len(self.times)] * 4))
            # The frame comes on another connection, so it may be behind the first job.
            for _ in range(2):
                self._wire.publish(self._jobs, X, qos=0, wait=False)
                assert b'"outputs"' in self._answers.get(timeout=60).payload
            self.times.append(time.time())

    def results(self):
        """By frame, in the order of their first arrival: QoS 1 may bring one twice."""
        arrived = (json.loads(message.payload) for message in self._wire.on(RESULTS))
        return {int(result["outputs"][0]["data"][0]): result for result in arrived}
