"""Changes the sample rate of a sound. Cutting the spectrum resamples and filters in one step."""

import math

import numpy as np

from modeldrop.runtimes.base import Array

# Fading out the top of the spectrum keeps the filter shorter than the margin around each block.
_FADE = 0.05
_MARGIN_SAMPLES = 256


def resample(wave: Array, rate: int, to_rate: int) -> Array:
    """All of a sound at once."""
    if rate == to_rate:
        return wave
    length = max(round(len(wave) * to_rate / rate), 1)
    return np.asarray(np.fft.irfft(np.fft.rfft(wave), length) * (length / len(wave)), np.float32)


class Resampler:
    """A sound of any length, block by block. It holds back the margin that the next block needs."""

    def __init__(self, rate: int, to_rate: int) -> None:
        self.rate, common = rate, math.gcd(rate, to_rate)
        # This many samples in make a whole number of samples out.
        self._in, self._out = rate // common, to_rate // common
        self._margin = math.ceil(_MARGIN_SAMPLES / min(self._in, self._out))
        self._held = np.zeros(self._margin * self._in, np.float32)

    def feed(self, samples: Array) -> Array:
        if self._in == self._out:
            return samples
        self._held = np.concatenate([self._held, samples])
        periods = len(self._held) // self._in
        if periods <= 2 * self._margin:
            return samples[:0]
        # Powers of two transform fastest. The zeros that fill the block lie beyond its margin.
        padded = 1 << (periods - 1).bit_length()
        spectrum = np.fft.rfft(self._held[: periods * self._in], padded * self._in)
        spectrum = spectrum[: padded * min(self._in, self._out) // 2 + 1]
        fading = max(int(len(spectrum) * _FADE), 1)
        spectrum[-fading:] *= np.cos(np.linspace(0, np.pi / 2, fading)) ** 2
        wave = np.fft.irfft(spectrum, padded * self._out) * (self._out / self._in)
        self._held = self._held[(periods - 2 * self._margin) * self._in :]
        start, stop = self._margin * self._out, (periods - self._margin) * self._out
        return np.asarray(wave[start:stop], np.float32)

    def finish(self) -> Array:
        if self._in == self._out:
            return self._held[:0]
        owed = round((len(self._held) / self._in - self._margin) * self._out)
        return self.feed(np.zeros((self._margin + 1) * self._in, np.float32))[:owed]
