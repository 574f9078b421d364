"""A steady stream of picture jobs, and counts of their answers."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from modeldrop.fleet.client import Client

_PAUSE_S = 0.005


@dataclass
class Tally:
    sent: int = 0
    answered: Counter[str] = field(default_factory=Counter)
    """By version, as is `right`."""
    right: Counter[str] = field(default_factory=Counter)


class Stream:
    """Inside `with`, it sends the pictures in a loop. The first job to fail ends it."""

    def __init__(
        self, client: Client, device: str, model: str, pictures: Sequence[tuple[str, bytes]]
    ) -> None:
        self.tally = Tally()
        self._client, self._device, self._model, self._pictures = client, device, model, pictures
        self._stopping = threading.Event()
        self._thread = ThreadPoolExecutor(1, "stream")

    def __enter__(self) -> Self:
        self._sending = self._thread.submit(self._send)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopping.set()
        # After a failure nobody waits for the last job: closing the client cancels it.
        self._thread.shutdown(wait=False)
        if kind is None:
            self._sending.result()

    def let_run(self, pictures: int) -> None:
        """Return once that many more have been sent."""
        goal = self.tally.sent + pictures
        while self.tally.sent < goal:
            if self._sending.done():
                self._sending.result()
            time.sleep(_PAUSE_S)

    def _send(self) -> None:
        for label, picture in itertools.cycle(self._pictures):
            if self._stopping.wait(_PAUSE_S):
                return
            self.tally.sent += 1
            result = self._client.infer(self._model, picture, device=self._device)
            self.tally.answered[result.model_version] += 1
            self.tally.right[result.model_version] += result.predictions[0]["label"] == label
