"""The reader's end of the socket: what the parent has asked for, and sending to it."""

import json
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from modeldrop.reader import messages
from modeldrop.reader.messages import Alive, Kind, Picture
from modeldrop.worker.ipc import HEADER

ALIVE_S = 0.25
Buffers = Sequence[bytes | memoryview]


class Parent:
    """Any thread may use it. `changed` guards `wanted_at`, and is notified when that changes."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._incoming, self._sending = self._socket.makefile("rb"), threading.Lock()
        self.changed = threading.Condition()
        self.wanted_at: float | None = None
        self.least_side, self.listening = messages.FULL_SIZE, False
        self._frames, self._said_alive = 0, 0.0

    def receive(self) -> tuple[int, Any]:
        if len(header := self._incoming.read(HEADER.size)) < HEADER.size:
            raise ConnectionError
        kind, meta_bytes, _ = HEADER.unpack(header)
        return kind, json.loads(self._incoming.read(meta_bytes))

    def follow_requests(self) -> None:
        """Until the parent closes its end."""
        while True:
            kind, meta = self.receive()
            if kind == Kind.LISTEN:
                self.listening = meta
            else:
                with self.changed:
                    self.wanted_at, self.least_side = meta
                    self.changed.notify_all()

    def wants_picture(self) -> bool:
        return self.wanted_at is not None and self.wanted_at <= time.monotonic()

    def wait_until_wanted(self, timeout_s: float) -> bool:
        with self.changed:
            if not self.wants_picture():
                due_s = timeout_s if self.wanted_at is None else self.wanted_at - time.monotonic()
                self.changed.wait(min(due_s, timeout_s))
            return self.wants_picture()

    def alive(self, frames: int = 0) -> None:
        """Call it whenever the source delivers, from the one thread that reads it."""
        self._frames += frames
        if (now := time.monotonic()) - self._said_alive >= ALIVE_S:
            self.send(Kind.ALIVE, Alive(self._frames))
            self._frames, self._said_alive = 0, now

    def send_picture(self, about: Picture, parts: Buffers) -> None:
        with self.changed:
            self.wanted_at = None
            self.changed.notify_all()
        self.send(Kind.PICTURE, about, parts)

    def send(self, kind: Kind, meta: Any, parts: Buffers = ()) -> None:
        with self._sending:
            for part in (messages.head(kind, meta, sum(map(len, parts))), *parts):
                self._socket.sendall(part)
