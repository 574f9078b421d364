"""Cuts a source's sound into jobs for one model, in order, and counts what is lost."""

import io
import math
import time
import wave

from modeldrop.device.sources.feed import Feed
from modeldrop.pool.pool import Pool
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.reader.messages import Sound

_MAX_BACKLOG_S = 5.0
_RESULTS_PER_S = 4.0
"""For a model that keeps state, unless the stream has an `fps`."""


class Listener:
    """It holds the samples that are not yet in a job.

    A model that keeps state gets each sample once, as one sequence. Any other gets one whole window
    in each job, so that any of its workers can answer it.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.gaps, self.lost_s = 0, 0.0
        self.is_listening = False
        """It stays set while the model has no workers, so that a swap loses no sound."""
        self.problem: Rejected | None = None
        self._samples, self._rate, self._arrived = bytearray(), 0, 0.0
        self._job_s = 0.0
        self._holds_state: tuple[Pool, int] | None = None
        """The pool, and the process id of the worker, that has our sequence."""
        self._interrupted = False

    def add(self, sound: Sound, samples: bytes) -> None:
        if not self.is_listening:
            return
        missing_s = sound.missing_s
        if self._interrupted:
            missing_s += max(sound.arrived - len(samples) / 2 / sound.rate - self._arrived, 0)
        is_behind = self._held_s() > self._job_s + _MAX_BACKLOG_S
        if self._rate and (missing_s or is_behind or self._interrupted or sound.rate != self._rate):
            self._count_gap(missing_s + self._held_s())
            self._samples.clear()
        self._samples += samples
        self._rate, self._arrived, self._interrupted = sound.rate, sound.arrived, False

    def source_lost(self) -> None:
        self._interrupted = True

    def job_failed(self) -> None:
        if self.is_listening:
            self._count_gap(self._job_s)

    def submit(self) -> None:
        """Start the next job, if there is sound enough and the last one is answered."""
        pool = self._feed.pool
        if not (pool and pool.workers):
            return
        window, is_stateful = pool.loaded["window"], pool.loaded["stateful"]
        self.problem = _obstacle(self._feed.stream.model, pool)
        self.is_listening = bool(window and not self.problem)
        if not (window and self.is_listening):
            self._samples, self._rate = bytearray(), 0
            return
        model_rate, length, hop, _ = window
        if is_stateful:
            hops = model_rate / hop / (self._feed.stream.fps or _RESULTS_PER_S)
            length = hop = hop * max(round(hops), 1)
        size, step = (2 * math.ceil(n * self._rate / model_rate) for n in (length, hop))
        self._job_s = length / model_rate
        if not (0 < size <= len(self._samples) and self._feed.has_room(1)):
            return
        payload = _wav(self._samples[:size], self._rate)
        arrived = self._arrived - (len(self._samples) - size) / 2 / self._rate
        del self._samples[:step]
        parameters = self._sequence(pool) if is_stateful else {}
        self._feed.submit_sound(payload, min(arrived, time.monotonic()), parameters)

    def _sequence(self, pool: Pool) -> dict[str, str]:
        holder = (pool, pool.workers[0].pid)
        if self._holds_state not in (None, holder):
            # No sound is lost, but the new worker has not heard what came before.
            self._count_gap(0.0)
        starts, self._holds_state = self._holds_state is None, holder
        return {"sequence_id": f"source {self._feed.name}", "sequence_start": str(starts)}

    def _held_s(self) -> float:
        return len(self._samples) / 2 / self._rate if self._rate else 0.0

    def _count_gap(self, lost_s: float) -> None:
        self.gaps, self.lost_s, self._holds_state = self.gaps + 1, self.lost_s + lost_s, None


def _obstacle(model: str, pool: Pool) -> Rejected | None:
    if not (window := pool.loaded["window"]):
        return None
    _, length, _, context = window
    if not length:
        why = "takes a sound of any length, so its recipe needs sound.window_s"
    elif context and not pool.loaded["stateful"]:
        why = "keeps no state, so its recipe needs a longer sound.window_s in place of context_s"
    else:
        return None
    return Rejected(Code.BAD_RECIPE, f"{model} {why}")


def _wav(samples: bytearray, rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, len(samples) // 2, "NONE", ""))
        sound.writeframes(samples)
    return file.getvalue()
