"""Cuts a sound into the windows that a model takes, holding no more than one at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Sound
from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.decode.audio import SoundFile
from modeldrop.worker.decode.resampling import Resampler, resample
from modeldrop.worker.tensors import bad_input, described

# A sound that is one window is transformed whole, in complex doubles.
_BYTES_WHOLE, _BYTES_SLIDING = 16, 4


class Window(NamedTuple):
    samples: Array
    start_s: float
    end_s: float
    weight: float = 1.0
    """In a mean over windows: less for a last one that adds less than a hop of sound."""


class Samples(NamedTuple):
    """Sound that is decoded already, in place of a `SoundFile`."""

    wave: Array
    rate: int

    def blocks(self) -> Iterator[Array]:
        yield self.wave


Recording = SoundFile | Samples


class Windowing:
    """The recipe's [sound] table, fitted to the model. Lengths are samples at the model's rate."""

    def __init__(
        self, recipe: Sound, signature: Signature | None, stateful: bool, limit_bytes: int
    ) -> None:
        """`signature` is None where the user's code turns each window into the model's inputs."""
        assert recipe.rate
        self.rate, self.stateful, self._limit_bytes = recipe.rate, stateful, limit_bytes
        self.context = round((recipe.context_s or 0) * self.rate)
        asked, hop = (round((s or 0) * self.rate) or None for s in (recipe.window_s, recipe.hop_s))
        self.length: int | None = asked or hop
        """Without the context. None where the whole sound is one window."""
        if signature:
            self.spec, self._shape = _waveform(signature)
            if -1 not in self._shape:
                self.length = math.prod(self._shape) - self.context
            if self.length is not None and (self.length < 1 or asked not in (None, self.length)):
                raise _misfit(
                    f"sound.window_s and sound.context_s do not fit input {described(self.spec)}"
                )
            if stateful and -1 in self._shape and self.length and recipe.context_s is None:
                raise _misfit(
                    "the model keeps state, so it may expect each window to begin with the end of "
                    "the last: set sound.context_s (0.004 for Silero VAD), or 0 if it does not"
                )
        if self.context and not self.length:
            raise _misfit("sound.context_s needs windows: set sound.hop_s or sound.window_s")
        self.hop = hop or self.length or 0
        if self.length and self.hop > self.length:
            raise _misfit(
                f"sound.hop_s would skip sound: a window is {self.length / self.rate:g} s long"
            )
        tensors.check_size((self.context + (self.length or 0)) * _BYTES_WHOLE, limit_bytes)

    def narrowed_input(self) -> TensorSpec | None:
        """An input of open length, with the length that the recipe gives its windows."""
        if not self.length or -1 not in self._shape:
            return None
        spec = self.spec
        shape = tuple(self.context + self.length if size == -1 else size for size in self._shape)
        return TensorSpec(spec.name, spec.datatype, shape, spec.scale, spec.zero_point)

    def inputs(self, window: Window) -> dict[str, Array]:
        wave = window.samples
        if self.spec.datatype == "INT16" and not self.spec.scale:
            wave = np.rint(wave * 32768).clip(-32768, 32767).astype(np.int16)
        return {self.spec.name: tensors.fit(wave.reshape(self._shape), self.spec)}

    def new_samples(self, inputs: dict[str, Array]) -> Samples | None:
        """A tensor that lacks the context is sound, to which the device adds it."""
        array, whole = inputs[self.spec.name], (self.narrowed_input() or self.spec).shape
        if array.size == self.length:
            scale = 32768 if self.spec.datatype == "INT16" and not self.spec.scale else 1
            wave = tensors.dequantize(array, self.spec).ravel() / scale
            return Samples(wave.astype(np.float32), self.rate)
        size = abs(math.prod(whole))
        if not array.size or size not in (array.size, math.prod(array.shape[1:])):
            raise bad_input(
                f"input {self.spec.name} takes {self.length} new samples, or {size} "
                f"that begin with their context, and not {list(array.shape)}"
            )
        return None

    def opening(self, sound: Recording) -> Samples | None:
        """The sound of the first window, if there is more than that."""
        if self.length is None:
            return None
        frames = math.ceil(self.length * sound.rate / self.rate)
        wave = self._start_of(sound, frames + 1)
        return Samples(wave[:frames], sound.rate) if len(wave) > frames else None

    def windows(self, sound: Recording) -> Iterator[Window]:
        """Of a sound that is complete."""
        if self.context or self.opening(sound):
            yield from Slider(self).windows(sound, last=True)
            return
        # Acceptance samples of earlier releases were recorded with exactly these numbers.
        wave = resample(self._start_of(sound, math.inf), sound.rate, self.rate)[: self.length]
        end_s = len(wave) / self.rate
        yield Window(np.pad(wave, (0, (self.length or len(wave)) - len(wave))), 0.0, end_s)

    def _start_of(self, sound: Recording, frames: float) -> Array:
        blocks, count = [], 0
        for block in sound.blocks():
            blocks.append(block)
            if (count := count + len(block)) >= frames:
                break
            self.check_length(sound, count, _BYTES_WHOLE)
        return np.concatenate(blocks)

    def check_length(self, sound: Recording, frames: int, bytes_each: int) -> None:
        """A small compressed file can hold hours of silence."""
        most = self._limit_bytes // bytes_each * min(sound.rate / self.rate, 1)
        if frames > most:
            raise Rejected(
                Code.TOO_LARGE,
                f"the sound lasts {frames / sound.rate:.0f} s or more, and at its rate the limit "
                f"is {most / sound.rate:.0f} s: send it in parts",
            )


class Slider:
    """Slides along one sound, which may come in several jobs. It owns the samples not yet used."""

    def __init__(self, windowing: Windowing) -> None:
        assert windowing.length
        self._plan, self._length = windowing, windowing.length
        self._resampler: Resampler | None = None
        self._held = np.zeros(windowing.context, np.float32)
        # Positions in the whole sound: of the next window, and of the ends of all that is held and
        # of all that windows have covered.
        self._start = self._end = self._covered = 0

    def windows(self, sound: Recording, last: bool) -> Iterator[Window]:
        plan, frames = self._plan, 0
        resampler = self._resampler = self._resampler or Resampler(sound.rate, plan.rate)
        if sound.rate != resampler.rate:
            raise bad_input(f"the sequence began at {resampler.rate} Hz, and this is {sound.rate}")
        plan.check_length(sound, getattr(sound, "frames", None) or 0, _BYTES_SLIDING)
        for block in sound.blocks():
            plan.check_length(sound, frames := frames + len(block), _BYTES_SLIDING)
            yield from self._feed(resampler.feed(block))
        if last:
            yield from self._feed(resampler.finish())
            if self._end > self._covered:
                yield self._tail()

    def _feed(self, samples: Array) -> Iterator[Window]:
        kept = self._held[-(self._plan.context + self._length) :]
        self._held, self._end = np.concatenate([kept, samples]), self._end + len(samples)
        while self._start + self._length <= self._end:
            yield self._window(self._start)
            self._start += self._plan.hop

    def _tail(self) -> Window:
        # A window of mostly added silence would be heard as silence, so it is moved back to end
        # with the sound. A model that keeps state must not hear anything twice.
        if self._plan.stateful or 2 * (self._end - self._start) >= self._length:
            return self._window(self._start)
        return self._window(max(self._end - self._length, 0))

    def _window(self, start: int) -> Window:
        plan, end = self._plan, min(start + self._length, self._end)
        size, at = plan.context + self._length, len(self._held) - (self._end - start) - plan.context
        samples = self._held[at : at + size]
        if len(samples) < size:
            samples = np.pad(samples, (0, size - len(samples)))
        weight, self._covered = min((end - self._covered) / plan.hop, 1.0), end
        return Window(samples, start / plan.rate, end / plan.rate, weight)


def _waveform(signature: Signature) -> tuple[TensorSpec, tensors.Shape]:
    """The input, and the shape of one window in it, where -1 is the length if that is open."""
    takes = ", ".join(map(described, signature.inputs))
    if len(signature.inputs) > 1:
        raise _misfit(
            f"a sound fills one input, and the model takes {takes}: give each of the others a "
            'value in [constants] (INPUT = 1), or an output in [state] (INPUT = "OUTPUT")'
        )
    for spec in signature.inputs:
        shape = (-1,) if spec.any_rank else spec.shape
        if len(shape) > 1 and shape[0] == -1 and set(shape[1:]) != {1}:
            shape = (1, *shape[1:])
        is_real = DTYPES[spec.datatype].kind == "f" or spec.scale
        if sum(size != 1 for size in shape) == 1 and (is_real or spec.datatype == "INT16"):
            return spec, shape
    raise _misfit(
        f"the recipe has [sound], but {takes} is not a waveform: compute its features in [code]"
    )


def _misfit(message: str) -> Rejected:
    return Rejected(Code.BAD_RECIPE, message)
