"""Reads a sound file in blocks of mono samples. libsndfile is loaded with the first one."""

import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes.base import Array
from modeldrop.worker.tensors import bad_input

_MARKS = {b"fLaC": "FLAC", b"OggS": "Ogg", b"ID3": "MP3"}
_BLOCK_VALUES = 1 << 15
_MAX_CHUNKS = 64
_PCM, _EXTENSIBLE = 1, 0xFFFE
_UNKNOWN_LENGTH = 0x7FFF0000


def sound_format(data: bytes) -> str | None:
    if data[:4] in (b"RIFF", b"RIFX", b"RF64") and data[8:12] == b"WAVE":
        return "WAV"
    if data[:4] == b"FORM" and data[8:11] == b"AIF":
        return "AIFF"
    # The sync word of a frame of MPEG layer 3.
    if int.from_bytes(data[:2]) & 0xFFE6 == 0xFFE2:
        return "MP3"
    return next((kind for mark, kind in _MARKS.items() if data.startswith(mark)), None)


class SoundFile:
    """A job's file. It can be read any number of times, and holds no decoded samples."""

    def __init__(self, data: bytes, kind: str) -> None:
        self._data, self._kind = data, kind
        self._header, self._low_24_bits = (
            _mended_wav_header(data) if kind == "WAV" else (b"", False)
        )
        with self._open() as file:
            self.rate: int = file.samplerate
            self.channels: int = file.channels
            self.frames: int | None = file.frames if file.frames < 2**62 else None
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
        # libsndfile 1.2.0, which Debian 12 has, ends a cut FLAC file with no error.
        if self._kind == "FLAC" and count < (self.frames or 0):
            raise bad_input(f"the FLAC file is cut short: it has {count} of {self.frames} samples")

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


def _mended_wav_header(data: bytes) -> tuple[bytes, bool]:
    """Handles the kinds of WAV that libsndfile refuses, or misreads without an error.

    Returns the header to show it, and whether each sample is in the low 24 of 32 bits.
    """
    if not data.startswith(b"RIFF"):
        return b"", False
    at, format_at = 12, None
    for _ in range(_MAX_CHUNKS):
        if at + 8 > len(data):
            break
        name, size = struct.unpack_from("<4sI", data, at)
        at += 8
        if name == b"fmt " and size >= 16:
            format_at = at
        if name != b"data" or format_at is None:
            at += size + size % 2
            continue
        header = bytearray(data[:at])
        if size == 0 or size >= _UNKNOWN_LENGTH:
            # A recorder that writes to a pipe cannot go back to fill in the length.
            size = len(data) - at
            struct.pack_into("<I", header, at - 4, size)
        elif at + size > len(data):
            raise bad_input("the WAV file is cut short or damaged")
        encoding, channels, _, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", data, format_at)
        if encoding == _EXTENSIBLE and data[format_at + 26 : format_at + 40] == bytes(14):
            # The encoding's number is there, without the rest of its GUID.
            header[format_at : format_at + 2] = data[format_at + 24 : format_at + 26]
        if (encoding, bits, frame_bytes) != (_PCM, 24, 4 * channels):
            return bytes(header), False
        # `arecord -f S24_LE` fills the low three of four bytes. Others leave the lowest one empty.
        struct.pack_into("<H", header, format_at + 14, 32)
        samples = np.frombuffer(data, np.int8, size // 4 * 4, at).reshape(-1, 4)
        low, top = samples[:, 0], samples[:, 3]
        top_is_padding = top.min(initial=0) >= -1 and top.max(initial=0) <= 0
        return bytes(header), bool(top_is_padding or low.any())
    return b"", False
