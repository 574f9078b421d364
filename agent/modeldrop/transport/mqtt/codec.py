"""PUBLISH and PUBACK, the two packets on the job path.

paho builds every other packet. These two are ours because it buffers any message whole, drops the
connection over properties that a broker lets through, and spends more time on a message than a
small model does.
"""

import struct
from dataclasses import dataclass
from typing import Any

PUBLISH, PUBACK, PINGRESP, DISCONNECT = 0x30, 0x40, 0xD0, 0xE0
PINGREQ = b"\xc0\x00"
MAX_PACKET_BYTES = 268_435_455

_EXPIRY, _CONTENT_TYPE, _RESPONSE_TOPIC, _CORRELATION, _SUBSCRIPTION, _USER = 2, 3, 8, 9, 11, 38
_FIXED_WIDTHS = {1: 1, 35: 2}  # payload format, topic alias
_ACK = struct.Struct(">BBH")


class Malformed(Exception):
    """The broker broke the protocol."""


@dataclass(slots=True, eq=False)
class Message:
    topic: str
    payload: bytes
    qos: int = 0
    retain: bool = False
    packet_id: int = 0
    duplicate: bool = False
    discarded_bytes: int = 0
    """The size of a payload that was over the limit. Only its start is in `payload`."""
    head_bytes: int = 0
    """The size of its topic and properties."""
    expiry_s: int | None = None
    response_topic: str | None = None
    correlation: bytes | None = None
    user: dict[str, str] | None = None
    receipt: Any = None


def read_length(data: memoryview, at: int, end: int) -> tuple[int, int] | None:
    """A variable-length integer and the position after it, or None if it is cut short."""
    if at < end and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for shift in (0, 7, 14, 21):
        if at >= end:
            return None
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise Malformed("a length has more than four bytes")


def read_publish(
    flags: int, data: memoryview, at: int, end: int, v5: bool
) -> tuple[Message, int] | None:
    """Everything before the payload, and where that begins; None if `end` comes first."""
    if at + 2 > end:
        return None
    start, qos = at + 2, flags >> 1 & 3
    at = start + (data[at] << 8 | data[at + 1])
    if at + (2 if qos else 0) > end:
        return None
    message = Message(str(data[start:at], "utf-8", "replace"), b"", qos, bool(flags & 1))
    if qos:
        message.packet_id = data[at] << 8 | data[at + 1]
        message.duplicate = bool(flags & 8)
        at += 2
    if v5 and at < end and not data[at]:
        at += 1
    elif v5:
        found = read_length(data, at, end)
        if found is None or found[0] + found[1] > end:
            return None
        size, at = found
        if size:
            _read_properties(message, data[at : at + size])
            at += size
    return message, at


def _read_properties(message: Message, data: memoryview) -> None:
    """The framing is known without them, so a damaged property costs only those after it."""
    at = 0

    def field() -> bytes:
        nonlocal at
        start = at + 2
        at = start + int.from_bytes(data[at:start])
        return bytes(data[start:at])

    while at < len(data):
        kind = data[at]
        at += 1
        if kind == _USER:
            if message.user is None:
                message.user = {}
            name = field().decode(errors="replace")
            message.user[name] = field().decode(errors="replace")
        elif kind == _CORRELATION:
            message.correlation = field()
        elif kind == _RESPONSE_TOPIC:
            message.response_topic = field().decode(errors="surrogateescape")
        elif kind == _EXPIRY:
            message.expiry_s = int.from_bytes(data[at : at + 4])
            at += 4
        elif kind == _CONTENT_TYPE:
            field()
        elif kind in _FIXED_WIDTHS:
            at += _FIXED_WIDTHS[kind]
        elif kind == _SUBSCRIPTION and (found := read_length(data, at, len(data))):
            at = found[1]
        else:
            return


def properties(
    *,
    correlation: bytes | None = None,
    response_topic: str | None = None,
    expiry_s: int | None = None,
    user: dict[str, str] | None = None,
) -> bytes:
    packed = b""
    if correlation is not None:
        packed += bytes([_CORRELATION]) + _field(correlation)
    if response_topic is not None:
        packed += bytes([_RESPONSE_TOPIC]) + _field(response_topic.encode())
    if expiry_s is not None:
        packed += bytes([_EXPIRY]) + expiry_s.to_bytes(4)
    for name, value in (user or {}).items():
        packed += bytes([_USER]) + _field(name.encode()) + _field(value.encode())
    return packed


def publish_head(
    topic: str, payload_bytes: int, packet_id: int, retain: bool, props: bytes | None
) -> bytes:
    """Everything before the payload. QoS is 1 if there is a packet id; 3.1.1 has no `props`."""
    name = topic.encode()
    head = len(name).to_bytes(2) + name
    if packet_id:
        head += packet_id.to_bytes(2)
    if props is not None:
        head += _length(len(props)) + props if props else b"\0"
    first, size = PUBLISH | (2 if packet_id else 0) | retain, len(head) + payload_bytes
    if 0x80 <= size < 0x4000:
        return bytes((first, size & 0x7F | 0x80, size >> 7)) + head
    return first.to_bytes() + _length(size) + head


def puback(packet_id: int) -> bytes:
    return _ACK.pack(PUBACK, 2, packet_id)


def _field(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def _length(value: int) -> bytes:
    packed = b""
    while value > 0x7F:
        packed += (value & 0x7F | 0x80).to_bytes()
        value >>= 7
    return packed + value.to_bytes()
