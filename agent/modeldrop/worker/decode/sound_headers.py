"""What libsndfile would refuse in a sound file's headers, or misread without an error.

It ends most files that are cut short, and files that were joined, as if they were complete.
"""

import struct
from collections.abc import Iterator

import numpy as np

from modeldrop.protocol.errors import Rejected
from modeldrop.worker.tensors import bad_input

_MAX_CHUNKS = 64
_PCM, _EXTENSIBLE = 1, 0xFFFE
# A recorder that writes to a pipe cannot go back to fill in the length, and gives 0 or a huge one.
_UNKNOWN_LENGTH = 0x7E000000
_OGG_HEADER_BYTES = 27
_LEAST_FRAME_BYTES = 24


def starts_mp3_frame(data: bytes) -> bool:
    """By the sync word of MPEG layer 3."""
    return int.from_bytes(data[:2]) & 0xFFE6 == 0xFFE2


def check_chunks(data: bytes, kind: str) -> None:
    """For any kind of WAV, and AIFF."""
    long_size = 0
    for name, at, size in _chunks(data):
        if name == b"ds64":  # RF64 has the data's size here.
            long_size = int.from_bytes(data[at + 8 : at + 16], "little")
        if name in (b"data", b"SSND"):
            if len(data) - at < (long_size or size) < _UNKNOWN_LENGTH:
                raise _cut(kind)
            return


def check_ogg(data: bytes) -> None:
    last = data.rfind(b"OggS\0")
    sizes = last + _OGG_HEADER_BYTES
    if sizes > len(data):
        raise _cut("Ogg")
    count = data[sizes - 1]
    if sizes + count + sum(data[sizes : sizes + count]) > len(data):
        raise _cut("Ogg")
    # The flag 2 marks a stream's first page, and such pages come before all others.
    if data.rfind(b"OggS\0\2") > data.find(b"OggS\0\0") > 0:
        raise _joined("Ogg")


def without_id3(data: bytes) -> bytes:
    """Drops the tags before the sound."""
    start = 0
    for _ in range(_MAX_CHUNKS):
        if not data.startswith(b"ID3", start) or start + 10 > len(data):
            break
        flags, *digits = data[start + 5 : start + 10]
        start += 20 if flags & 0x10 else 10  # With or without a footer.
        start += sum(digit << 21 - 7 * place for place, digit in enumerate(digits))
    return data[start:]


def check_mp3(data: bytes) -> None:
    flags, at = _xing_header(data)
    if flags & 3 == 3:  # The count of frames is followed by that of bytes.
        end = int.from_bytes(data[at + 4 : at + 8])
        end += 128 * data.startswith(b"TAG", end)
        # A few bytes more are a tag, or a frame that the encoder did not count.
        rest = data[end : end + 4096]
        if end and len(rest) == 4096 and (starts_mp3_frame(rest) or rest.startswith(b"ID3")):
            raise _joined("MP3")


def missing_xing_frame(mp3: bytes) -> bytes:
    """A frame to put before an MP3 that does not count its frames, as from a pipe.

    libsndfile would estimate the length from the first frame's bit rate, and stop there. This one
    declares more frames than the file can hold.
    """
    flags, at = _xing_header(mp3)
    if len(mp3) < 4 or not starts_mp3_frame(mp3) or (flags & 1 and any(mp3[at : at + 4])):
        return b""
    version, rate_index, is_mono = mp3[1] >> 3 & 3, mp3[2] >> 2 & 3, mp3[3] >> 6 == 3
    if version == 1 or rate_index == 3:  # Reserved values, which libsndfile refuses.
        return b""
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    # The bit rate of index 9 is 128 kbit/s in MPEG 1, and 80 in the later versions.
    size = (144 * 128_000 if version == 3 else 72 * 80_000) // rate
    side_bytes = (17 if is_mono else 32) if version == 3 else (9 if is_mono else 17)
    header = bytes([0xFF, mp3[1] | 1, 9 << 4 | rate_index << 2, mp3[3]])
    counts = struct.pack(">4sII", b"Xing", 1, len(mp3) // _LEAST_FRAME_BYTES + 2)
    return (header + bytes(side_bytes) + counts).ljust(size, b"\0")


def _xing_header(mp3: bytes) -> tuple[int, int]:
    """The flags that say which counts the first frame holds, and where those start."""
    at = max(mp3.find(mark, 0, 44) for mark in (b"Xing", b"Info"))
    return (int.from_bytes(mp3[at + 4 : at + 8]), at + 8) if at >= 0 else (0, 0)


def mended_wav_header(data: bytes) -> tuple[bytes, bool]:
    """The header to show libsndfile, and whether each sample is in the low 24 of 32 bits."""
    format_at = None
    for name, at, size in _chunks(data) if data.startswith(b"RIFF") else ():
        if name == b"fmt " and size >= 16:
            format_at = at
        if name != b"data" or format_at is None:
            continue
        header = bytearray(data[:at])
        if size == 0 or size >= _UNKNOWN_LENGTH:
            size = len(data) - at
            struct.pack_into("<I", header, at - 4, size)
        encoding, channels, _, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", data, format_at)
        if encoding == _EXTENSIBLE and data[format_at + 26 : format_at + 40] == bytes(14):
            # The encoding's number is there, without the rest of its GUID.
            header[format_at : format_at + 2] = data[format_at + 24 : format_at + 26]
        if (encoding, bits, frame_bytes) != (_PCM, 24, 4 * channels):
            return bytes(header), False
        # `arecord -f S24_LE` fills the low three of four bytes. Others leave the lowest one empty.
        struct.pack_into("<H", header, format_at + 14, 32)
        samples = np.frombuffer(data, np.int8, min(size, len(data) - at) // 4 * 4, at).reshape(
            -1, 4
        )
        low, top = samples[:, 0], samples[:, 3]
        top_is_padding = top.min(initial=0) >= -1 and top.max(initial=0) <= 0
        return bytes(header), bool(top_is_padding or low.any())
    return b"", False


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, and where its content starts and how long it claims to be."""
    layout, at = "<4sI" if data.startswith((b"RIFF", b"RF64")) else ">4sI", 12
    for _ in range(_MAX_CHUNKS):
        if at + 8 > len(data):
            return
        name, size = struct.unpack_from(layout, data, at)
        yield name, at + 8, size
        at += 8 + size + size % 2


def _cut(kind: str) -> Rejected:
    return bad_input(f"the {kind} file is cut short or damaged")


def _joined(kind: str) -> Rejected:
    return bad_input(
        f"the {kind} file is several files joined: send each by itself, or encode them as one"
    )
