"""Turns a WAV file into a waveform at the model's rate.

The standard library's `wave` reads neither floats nor, before Python 3.12, the extensible header
that recorders write for 24 bits.
"""

import math
import struct

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Sound
from modeldrop.runtimes.base import DTYPES, Array, Signature
from modeldrop.worker.tensors import bad_input, check_size, described, smallest

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_MAX_CHUNKS = 64


def is_wav(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data[8:12] == b"WAVE"


class SoundInput:
    def __init__(self, signature: Signature, recipe: Sound | None, limit_bytes: int) -> None:
        self._rate, self._limit_bytes = recipe and recipe.rate, limit_bytes
        if recipe is None:
            return
        for spec in signature.inputs:
            shape = spec.shape[1:] if len(spec.shape) > 1 and spec.shape[0] == -1 else spec.shape
            sizes = [size for size in shape if size != 1]
            is_real = DTYPES[spec.datatype].kind == "f" or spec.scale
            if len(signature.inputs) == len(sizes) == 1 and (is_real or spec.datatype == "INT16"):
                self._samples, self._is_real = sizes[0], is_real
                leading = (1,) * (len(spec.shape) - len(shape))
                self._shape = (*leading, *shape)
                return
        takes = ", ".join(map(described, signature.inputs))
        raise Rejected(Code.BAD_RECIPE, f"the recipe has [sound], but {takes} is not a waveform")

    def read(self, data: bytes) -> Array:
        """Mono, from -1 to 1. A fixed length is filled with silence, or cut from the start."""
        if not self._rate:
            raise bad_input(
                "this release takes no sound: a model that takes a waveform needs a recipe with "
                "[sound] and its rate, and any other needs its features as a tensor"
            )
        samples, rate, encoding, channels, width = _parse(data)
        frame_bytes = channels * width
        if self._samples > 0:
            samples = samples[: math.ceil(self._samples * rate / self._rate) * frame_bytes]
        count = len(samples) // frame_bytes
        if not count:
            raise bad_input("the WAV file holds no sound")
        length = max(round(count * self._rate / rate), 1)
        # The transforms work in complex doubles.
        check_size(max(count * channels, length) * 16, self._limit_bytes)
        wave = _decode(samples[: count * frame_bytes], encoding, width)
        wave = wave.reshape(count, channels).mean(axis=1)
        if rate != self._rate:
            # Cutting the spectrum resamples and filters out aliases in one step.
            wave = np.fft.irfft(np.fft.rfft(wave), length) * (length / count)
        if self._samples > 0:
            wave = np.pad(wave[: self._samples], (0, max(self._samples - length, 0)))
        if not self._is_real:
            wave = np.rint(wave * 32768).clip(-32768, 32767).astype(np.int16)
        return wave.reshape(smallest(self._shape) if self._samples > 0 else self._shape)


def _parse(data: bytes) -> tuple[memoryview, int, int, int, int]:
    chunks: dict[bytes, memoryview] = {}
    at = 12
    for _ in range(_MAX_CHUNKS):
        if at + 8 > len(data) or b"data" in chunks:
            break
        name, size = struct.unpack_from("<4sI", data, at)
        # A recorder that writes to a pipe cannot go back to fill in the length.
        unknown = name == b"data" and (size == 0 or size >= 0x7FFF0000)
        if not unknown and at + 8 + size > len(data):
            break
        chunks[name] = memoryview(data)[at + 8 : None if unknown else at + 8 + size]
        at += 8 + size + size % 2
    layout = chunks.get(b"fmt ", memoryview(b""))
    if len(layout) < 16 or b"data" not in chunks:
        raise bad_input("the WAV file is cut short or damaged")
    encoding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", layout)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(layout[24:26], "little")
    if bits not in {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}.get(encoding, ()):
        raise bad_input(
            f"the WAV file has encoding {encoding} with {bits} bits: send PCM of 8 to 32 bits, "
            "or floats"
        )
    if not channels or not 1000 <= rate <= 384_000:
        raise bad_input(
            f"the WAV file has {channels} channels at {rate} Hz: send 1000 to 384000 Hz"
        )
    return chunks[b"data"], rate, encoding, channels, bits // 8


def _decode(samples: memoryview, encoding: int, width: int) -> Array:
    if encoding == _FLOAT:
        wave = np.frombuffer(samples, f"<f{width}").astype(np.float32)
        if not np.isfinite(wave).all():
            raise bad_input("the WAV file holds samples that are not numbers")
        return wave
    if width == 1:
        return (np.frombuffer(samples, np.uint8).astype(np.float32) - 128) / 128
    # Each sample becomes the high bytes of a 32-bit one.
    wide = np.zeros((len(samples) // width, 4), np.uint8)
    wide[:, 4 - width :] = np.frombuffer(samples, np.uint8).reshape(-1, width)
    return wide.view("<i4").astype(np.float32) / np.float32(2**31)
