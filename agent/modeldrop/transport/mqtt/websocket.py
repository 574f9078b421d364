"""WebSocket frames (RFC 6455) after paho's handshake. It does no I/O.

paho's own framing buffers each frame whole, and answers a ping with an unmasked frame, which it
may write into the middle of another.
"""

import os

from modeldrop.transport.mqtt.codec import Malformed

FRAME_BYTES = 16 * 1024
_FINAL = _MASKED = 0x80
_BINARY, _CLOSE, _PING, _PONG = 0x2, 0x8, 0x9, 0xA
_LENGTH_BYTES = {126: 2, 127: 8}


class WebSocket:
    def __init__(self) -> None:
        self.pong = b""
        """The answer to the last ping, until `frame` has taken it."""
        self.closed = False
        self._head = bytearray()
        """The next frame so far: its header and, for a control frame, its payload."""
        self._data_left = 0

    def frame(self, data: bytes | memoryview) -> bytes:
        """The bytes to send for at most FRAME_BYTES of data, after any pong that is owed."""
        pong, self.pong = self.pong, b""
        return pong + _frame(_BINARY, data) if data else pong

    def unframe(self, received: memoryview) -> int:
        """Move the data in `received` to its start, and return how much there is."""
        at = kept = 0
        while at < len(received) and not self.closed:
            if count := min(self._data_left, len(received) - at):
                received[kept : kept + count] = received[at : at + count]
                at, kept, self._data_left = at + count, kept + count, self._data_left - count
            else:
                self._head.append(received[at])
                at += 1
                self._read_head()
        return kept

    def _read_head(self) -> None:
        head = self._head
        if len(head) < 2:
            return
        opcode, length = head[0] & 0x0F, head[1]
        if length & _MASKED or (opcode >= _CLOSE and length in _LENGTH_BYTES):
            raise Malformed("the broker sent a malformed WebSocket frame")
        if len(head) < 2 + (length if opcode >= _CLOSE else _LENGTH_BYTES.get(length, 0)):
            return
        if opcode == _PING:
            self.pong = _frame(_PONG, bytes(head[2:]))
        elif opcode == _CLOSE:
            self.closed = True
        elif opcode < _CLOSE:
            self._data_left = int.from_bytes(head[2:]) if length in _LENGTH_BYTES else length
        head.clear()


def _frame(opcode: int, data: bytes | memoryview) -> bytes:
    size, key = len(data), os.urandom(4)
    length = bytes([_MASKED | size]) if size < 126 else bytes([_MASKED | 126]) + size.to_bytes(2)
    mask = int.from_bytes((key * (size // 4 + 1))[:size])
    return bytes([_FINAL | opcode]) + length + key + (int.from_bytes(data) ^ mask).to_bytes(size)
