"""Cutting a broker's stream of bytes into packets. It does no I/O."""

import io

from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.codec import Malformed, Message

BUFFER_BYTES = 256 * 1024
"""Also the most that a message's topic and properties may take."""
_KEPT_BYTES = 512
"""The start of a discarded payload, which may hold the job's id."""


Puback = tuple[int, int]
"""Its packet id and reason code."""


class Decoder:
    """Write into `space()`, report the count to `advance`, then call `next` until it gives None.

    It holds a fixed buffer and at most one payload, which is received in place with no copy.
    """

    def __init__(self, v5: bool, max_payload_bytes: int) -> None:
        self._v5, self._max_payload_bytes = v5, max_payload_bytes
        self._buffer = memoryview(bytearray(BUFFER_BYTES))
        self._at = self._filled = 0
        self._message: Message | None = None
        """One whose payload is still arriving, to be kept in `_payload` or else skipped."""
        self._payload: io.BytesIO | None = None
        self._missing = 0

    @property
    def is_midway(self) -> bool:
        """Whether a packet has begun to arrive and not ended."""
        return self._at < self._filled or self._message is not None

    def space(self) -> memoryview:
        if self._payload:
            return self._payload.getbuffer()[-self._missing :]
        if self._at:
            left = self._filled - self._at
            if left:
                self._buffer[:left] = self._buffer[self._at : self._filled]
            self._at, self._filled = 0, left
        return self._buffer[self._filled :] if self._filled else self._buffer

    def advance(self, count: int) -> None:
        if self._payload:
            self._missing -= count
        else:
            self._filled += count

    def next(self) -> Message | Puback | bytes | None:
        """The next whole packet. Those that are not on the job path come as their bytes."""
        if self._message:
            return self._rest_of_message()
        buffer, start, filled = self._buffer, self._at, self._filled
        found = codec.read_length(buffer, start + 1, filled) if start < filled else None
        if found is None:
            return None
        first, (size, body) = buffer[start], found
        end, kind = body + size, first & 0xF0
        if kind == codec.PUBLISH:
            return self._publish(first, body, end)
        if size > BUFFER_BYTES // 2:
            raise Malformed("the reply is not MQTT")
        if end > filled:
            return None
        self._at = end
        if kind == codec.PUBACK and size >= 2:
            return buffer[body] << 8 | buffer[body + 1], buffer[body + 2] if size > 2 else 0
        if kind == codec.DISCONNECT:
            reason = buffer[body] if size else 0
            raise Malformed(f"the broker disconnected with reason {reason:#04x}")
        return bytes(buffer[start:end])

    def _publish(self, first: int, body: int, end: int) -> Message | None:
        buffer, filled = self._buffer, self._filled
        if end > filled and filled - self._at < BUFFER_BYTES:
            return None
        there = end if end < filled else filled
        head = codec.read_publish(first, buffer, body, there, self._v5)
        readable = head is not None
        if head is None and end > filled:
            # The properties overflow the buffer. The topic and the id are enough to refuse it.
            head = codec.read_publish(first, buffer, body, filled, False)
        if head is None:
            raise Malformed("the broker sent a message that is cut short")
        message, at = head
        message.head_bytes = at - body
        self._at = there
        if end - at > self._max_payload_bytes or not readable:
            message.discarded_bytes = end - at
            message.payload = bytes(buffer[at : min(at + _KEPT_BYTES, there)])
        elif end == there:
            message.payload = buffer[at:end].tobytes()
        else:
            # BytesIO gives its buffer away as bytes, where a bytearray would have to be copied.
            self._payload = io.BytesIO(bytes(end - at))
            self._payload.write(buffer[at:there])
        if end == there:
            return message
        self._message, self._missing = message, end - there
        return None

    def _rest_of_message(self) -> Message | None:
        skipped = min(self._missing, self._filled - self._at)
        self._at, self._missing = self._at + skipped, self._missing - skipped
        if self._missing:
            return None
        message, self._message = self._message, None
        if message and self._payload:
            message.payload, self._payload = self._payload.getvalue(), None
        return message
