"""Sounds in the forms that recorders write."""

import io
import struct

import numpy as np
import soundfile


def tone(rate, seconds, hertz=400):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def saved(wave, rate, kind="WAV", subtype=None, **options):
    stream = io.BytesIO()
    subtype = subtype or ("FLOAT" if kind == "WAV" else None)
    soundfile.write(stream, wave, rate, subtype, format=kind, **options)
    return stream.getvalue()


def plain_wav(samples, rate, bits, length=None):
    """The 44 bytes that arecord writes, and mono samples of any width."""
    width, data = samples.dtype.itemsize, samples.tobytes()
    length = len(data) if length is None else length
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, rate * width, width, bits)
    start = b"RIFF" + struct.pack("<I", length + 36) + b"WAVEfmt "
    return start + layout + b"data" + struct.pack("<I", length) + data
