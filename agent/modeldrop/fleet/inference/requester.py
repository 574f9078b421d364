"""Sending jobs, and matching answers to them by the tail of the topic."""

import asyncio
import contextlib
import itertools
import math
import time

from modeldrop.fleet.broker.connection import Connection
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.topics import PROBE, Address
from modeldrop.transport.features import NO_SHARED, probe_sharing
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.codec import Message

_MAX_IN_FLIGHT = 512
"""Well under a stock broker's queue of 1,000, past which it drops jobs in silence."""
_MAX_IN_FLIGHT_BYTES = 16 << 20
_PROBE_AFTER_S = 1.0


class JobRequester:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._numbers = itertools.count(1)
        self._answers: dict[str, asyncio.Future[Message]] = {}
        self._listening: set[tuple[str, str]] = set()
        self._bytes = 0
        self._sharing: asyncio.Task[bool | None] | None = None
        # Jobs leave in the order in which they were submitted, which sequences rely on.
        self._send_lock, self._has_room = asyncio.Lock(), asyncio.Event()

    def on_message(self, address: Address, message: Message) -> None:
        answer = self._answers.get(address.tail or "") if address.kind == "results" else None
        if answer and not answer.done():
            answer.set_result(message)

    async def request(
        self, target: str, model: str, payload: bytes, user: dict[str, str], timeout_s: float
    ) -> Message:
        """The time counts from when the job is sent, or from now while the link is down."""
        connection, tail = self._connection, f"{self._connection.name}/{next(self._numbers)}"
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

        def sent(error: ModeldropError | None) -> None:
            if error and not answer.done():
                answer.set_exception(error)

        ends = time.monotonic() + timeout_s

        def time_left_s() -> float:
            return timeout_s if connection.session.link else ends - time.monotonic()

        async with self._send_lock:
            while len(self._answers) >= _MAX_IN_FLIGHT or self._bytes >= _MAX_IN_FLIGHT_BYTES:
                self._has_room.clear()
                await self._has_room.wait()
            try:
                await self._listen(target, model, time_left_s())
            except TimeoutError:
                raise self._unanswered(target, timeout_s) from None
            link = connection.session.link
            if user and link and not link.v5:
                raise Rejected(
                    Code.BAD_INPUT, "on MQTT 3.1.1, only JSON and arrays by name carry parameters"
                )
            self._answers[tail], self._bytes = answer, self._bytes + len(payload)
            props = codec.properties(expiry_s=math.ceil(min(timeout_s, 2**31)) + 1, user=user)
            topic = connection.topics.infer(target, model, tail)
            job = connection.session.publish(topic, payload, props=props, done=sent, max_attempts=3)
        if target.startswith("groups/") and link and not link.v5 and not self._sharing:
            self._sharing = asyncio.create_task(self._probe_sharing(target))
        try:
            async with asyncio.timeout(time_left_s()):
                return await answer
        except TimeoutError:
            raise self._unanswered(target, timeout_s) from None
        finally:
            # Nobody waits for it now, so it must not be kept, or be sent when the link is back.
            if answer.cancelled():
                connection.session.withdraw(job)
            del self._answers[tail]
            self._bytes -= len(payload)
            self._has_room.set()

    async def _listen(self, target: str, model: str, timeout_s: float) -> None:
        connection = self._connection
        if (
            target.startswith("groups/")
            and not connection.session.capabilities.shared_subscriptions
        ):
            raise Rejected(Code.BROKER_REFUSED, NO_SHARED)
        if (target, model) not in self._listening:
            results = connection.topics.results(target, model, f"{connection.name}/+")
            async with asyncio.timeout(timeout_s):
                await connection.subscribe([results])
            self._listening.add((target, model))

    async def _probe_sharing(self, target: str) -> bool | None:
        """MQTT 3.1.1 does not announce shared subscriptions, so try them if an answer is late."""
        connection = self._connection
        await asyncio.sleep(_PROBE_AFTER_S)
        if not self._answers:
            self._sharing = None
            return None
        with contextlib.suppress(ModeldropError):
            async with connection.prober() as prober:
                return await probe_sharing(prober, connection.topics.infer(target, PROBE))
        return None

    def _unanswered(self, target: str, timeout_s: float) -> ModeldropError:
        session, sharing = self._connection.session, self._sharing
        if (
            target.startswith("groups/")
            and sharing
            and sharing.done()
            and sharing.result() is False
        ):
            return Rejected(Code.BROKER_REFUSED, NO_SHARED)
        why = "is it online? (modeldrop status)"
        if session.link is None:
            why = f"the connection to {session.endpoint} is down"
        elif lacks := session.capabilities.lacking(qos=1):
            why = f"{why} Also, {lacks[0]}"
        return Unavailable(Code.TIMEOUT, f"no answer from {target} in {timeout_s:g} s: {why}")
