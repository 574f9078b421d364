"""Reads a sound file in blocks of mono samples. libsndfile is loaded with the first one."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes.base import Array
from modeldrop.worker.decode import sound_headers
from modeldrop.worker.tensors import bad_input

_MARKS = {b"fLaC": "FLAC", b"OggS": "Ogg", b"ID3": "MP3"}
_BLOCK_VALUES = 1 << 15
# Encoders differ on whether they count an MP3's first frame, and on its padding.
_MP3_SLACK = 2 * 1152


def sound_format(data: bytes) -> str | None:
    if data[:4] in (b"RIFF", b"RIFX", b"RF64") and data[8:12] == b"WAVE":
        return "WAV"
    if data[:4] == b"FORM" and data[8:11] == b"AIF":
        return "AIFF"
    if sound_headers.starts_mp3_frame(data):
        return "MP3"
    return next((kind for mark, kind in _MARKS.items() if data.startswith(mark)), None)


class SoundFile:
    """A job's file. It can be read any number of times, and holds no decoded samples."""

    def __init__(self, data: bytes, kind: str) -> None:
        data = sound_headers.without_id3(data)
        kind = sound_format(data) or kind
        if kind in ("WAV", "AIFF"):
            sound_headers.check_chunks(data, kind)
        elif kind == "Ogg":
            sound_headers.check_ogg(data)
        elif kind == "MP3":
            sound_headers.check_mp3(data)
        self._header, self._low_24_bits = sound_headers.mended_wav_header(data)
        added = sound_headers.missing_xing_frame(data)
        self._data, self._kind = added + data, kind
        with self._open() as file:
            self.rate: int = file.samplerate
            self.channels: int = file.channels
            self.frames: int | None = None if added or file.frames >= 2**62 else file.frames
            """As the file declares it. An encoder that wrote to a pipe could not."""
        if not 1000 <= self.rate <= 384_000:
            raise bad_input(f"the {kind} file has a rate of {self.rate} Hz: send 1000 to 384000 Hz")

    def blocks(self) -> Iterator[Array]:
        """FP32 from -1 to 1, with the channels averaged."""
        count, frames = 0, max(_BLOCK_VALUES // self.channels, 1)
        with self._open() as file:
            while len(block := self._read(file, frames)):
                if not np.isfinite(block).all():
                    raise bad_input(f"the {self._kind} file holds samples that are not numbers")
                count += len(block)
                yield block[:, 0] if self.channels == 1 else block.mean(axis=1)
        if not count:
            raise bad_input(f"the {self._kind} file holds no sound, or is cut short")
        # libsndfile ends a cut MP3 with no error, and its 1.2.0, which Debian 12 has, a FLAC too.
        slack = {"FLAC": 0, "MP3": _MP3_SLACK}.get(self._kind)
        if slack is not None and count + slack < (self.frames or 0):
            raise bad_input(
                f"the {self._kind} file is cut short: it has {count} of {self.frames} samples"
            )

    def _read(self, file: Any, frames: int) -> Array:
        try:
            block: Array = file.read(frames, "int32" if self._low_24_bits else "float32", True)
        except RuntimeError as error:
            raise self._damaged(error) from None
        return (block << 8).astype(np.float32) / np.float32(2**31) if self._low_24_bits else block

    def _open(self) -> Any:
        try:
            import soundfile
        except (ImportError, OSError) as error:
            raise Unavailable(
                Code.RUNTIME_MISSING, f"reading sound takes soundfile and libsndfile: {error}"
            ) from None
        try:
            file = soundfile.SoundFile(_WithHeader(self._data, self._header))
        except RuntimeError as error:
            raise self._damaged(error) from None
        # soundfile would seek after each read, which restarts an MP3's decoder and fails at the
        # end of a FLAC of unknown length.
        file.seekable = lambda: False
        return file

    def _damaged(self, error: RuntimeError) -> Rejected:
        cause = getattr(error, "error_string", error)
        return bad_input(f"the {self._kind} file is cut short, damaged or not readable: {cause}")


class _WithHeader(io.BytesIO):
    """A file with its first bytes replaced, without a copy of the rest."""

    def __init__(self, data: bytes, header: bytes) -> None:
        super().__init__(data)
        self._header = header

    def readinto(self, buffer: Any, /) -> int:
        at, count = self.tell(), super().readinto(buffer)
        replaced = self._header[at : at + count]
        buffer[: len(replaced)] = replaced
        return count

    def seek(self, offset: int, whence: int = 0, /) -> int:
        # An exception could not pass through libsndfile, which asks for this in a damaged file.
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return self.tell()
