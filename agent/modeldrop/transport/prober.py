"""A connection for trying things that a broker may refuse, ignore or hang up on."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Self

from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import Code, ModeldropError, Unavailable
from modeldrop.transport.mqtt.codec import Message, properties
from modeldrop.transport.mqtt.connect import CONNECT_TIMEOUT_S, ClientOptions
from modeldrop.transport.mqtt.connection import Link
from modeldrop.transport.mqtt.session import Session

_SILENCE_S = 3.0
_MAX_PAYLOAD_BYTES = 64 * 1024
_MAX_TOPICS = 1024
_EXPIRY_S = 60


class Prober:
    """A clean session with no will, under a client id of its own."""

    session: Session
    link: Link

    def __init__(self, config: Config, endpoint: Endpoint, device: str) -> None:
        self.received: dict[tuple[str, bool], Message] = {}
        """The last message, by topic and by whether it was retained."""
        self.on_message: Callable[[Message], None] = lambda message: None
        self._config = config
        self._options = ClientOptions(endpoint, f"{device}-doctor-{secrets.token_hex(4)}")
        self._granted: list[str] = []
        self._changed = asyncio.Event()
        self._slowest_s = 0.0

    @property
    def timeout_s(self) -> float:
        """After this much silence, nothing is coming."""
        return _SILENCE_S + 4 * self._slowest_s

    @property
    def gap_s(self) -> float:
        """The longest pause between two messages that the broker sends together."""
        return 0.5 + 4 * self._slowest_s

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def _open(self) -> None:
        self.session = Session(
            self._config, self._options, self._arrived, max_payload_bytes=_MAX_PAYLOAD_BYTES
        )
        self.session.subscribe(self._granted, qos=0)
        await self.session.connect()
        assert self.session.link
        self.link = self.session.link
        self.link.closed.add_done_callback(lambda _: self._changed.set())

    async def subscribe(self, topic_filter: str) -> bool:
        """False if the broker refuses. True proves nothing: it may grant, and never deliver."""
        self.session.subscribe([topic_filter], qos=0)
        if not await self._answered(self.session.settled()) or topic_filter in self.session.denied:
            return False
        self._granted.append(topic_filter)
        return True

    def unsubscribe(self, topic_filter: str) -> None:
        self._granted = [granted for granted in self._granted if granted != topic_filter]
        self.session.unsubscribe([topic_filter])

    async def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        """False if the broker refuses. On MQTT 3.1.1, or at QoS 0, it has no way to say so."""
        props = properties(expiry_s=_EXPIRY_S)
        if not self.session.capabilities.max_qos:
            self.session.publish(topic, payload, qos=0, retain=retain, props=props)
            return True
        return await self._answered(self.session.send(topic, payload, retain=retain, props=props))

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition() and not self.link.closed.done():
                    self._changed.clear()
                    await self._changed.wait()
        return bool(condition())

    async def _answered(self, request: Awaitable[None]) -> bool:
        began, answer = time.monotonic(), asyncio.ensure_future(request)
        either = (answer, self.link.closed)
        await asyncio.wait(either, timeout=CONNECT_TIMEOUT_S, return_when="FIRST_COMPLETED")
        if answer.done():
            self._slowest_s = max(self._slowest_s, time.monotonic() - began)
            with contextlib.suppress(ModeldropError):
                answer.result()
                return True
            return False
        answer.cancel()
        if not self.link.closed.done():
            raise Unavailable(Code.BROKER_UNREACHABLE, "the broker stopped answering")
        await self._open()  # some brokers refuse by hanging up
        return False

    def _arrived(self, message: Message) -> None:
        if len(self.received) < _MAX_TOPICS:
            self.received[message.topic, message.retain] = message
        self.on_message(message)
        self._changed.set()
