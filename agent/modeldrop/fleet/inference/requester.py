"""Sending jobs, and matching answers to them by the tail of the topic."""

import asyncio
import itertools
import math

from modeldrop.fleet.broker.connection import Connection
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.topics import Address
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.codec import Message

_MAX_IN_FLIGHT = 512
"""Well under a stock broker's queue of 1,000, past which it drops jobs in silence."""
_MAX_IN_FLIGHT_BYTES = 16 << 20


class JobRequester:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._numbers = itertools.count(1)
        self._answers: dict[str, asyncio.Future[Message]] = {}
        self._listening: set[tuple[str, str]] = set()
        self._bytes = 0
        # Jobs leave in the order in which they were submitted, which sequences rely on.
        self._send_lock, self._has_room = asyncio.Lock(), asyncio.Event()

    def on_message(self, address: Address, message: Message) -> None:
        answer = self._answers.get(address.tail or "") if address.kind == "results" else None
        if answer and not answer.done():
            answer.set_result(message)

    async def request(
        self, target: str, model: str, payload: bytes, user: dict[str, str], timeout_s: float
    ) -> Message:
        """The time counts from when the job is sent, not from when it was submitted."""
        connection, tail = self._connection, f"{self._connection.name}/{next(self._numbers)}"
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

        def sent(error: ModeldropError | None) -> None:
            if error and not answer.done():
                answer.set_exception(error)

        async with self._send_lock:
            await self._listen(target, model)
            while len(self._answers) >= _MAX_IN_FLIGHT or self._bytes >= _MAX_IN_FLIGHT_BYTES:
                self._has_room.clear()
                await self._has_room.wait()
            link = connection.session.link
            if user and link and not link.v5:
                raise Rejected(
                    Code.BAD_INPUT, "on MQTT 3.1.1, only JSON and arrays by name carry parameters"
                )
            self._answers[tail], self._bytes = answer, self._bytes + len(payload)
            props = codec.properties(expiry_s=math.ceil(min(timeout_s, 2**31)) + 1, user=user)
            topic = connection.topics.infer(target, model, tail)
            connection.session.publish(topic, payload, props=props, done=sent, lives=3)
        try:
            async with asyncio.timeout(timeout_s):
                return await answer
        except TimeoutError:
            raise Unavailable(
                Code.TIMEOUT,
                f"no answer from {target} in {timeout_s:g} s: is it online? (modeldrop status)",
            ) from None
        finally:
            del self._answers[tail]
            self._bytes -= len(payload)
            self._has_room.set()

    async def _listen(self, target: str, model: str) -> None:
        connection = self._connection
        if (target, model) not in self._listening:
            await connection.subscribe(
                [connection.topics.results(target, model, f"{connection.name}/+")]
            )
            self._listening.add((target, model))
