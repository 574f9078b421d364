"""An operator's connection to the broker, and listings of what is retained there."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import ALL, PROBE_PAYLOAD, Address, Topics
from modeldrop.transport.blobs import Blobs
from modeldrop.transport.mqtt.codec import MAX_PACKET_BYTES, Message
from modeldrop.transport.mqtt.connect import RECEIVE_MAXIMUM, ClientOptions, check_credentials
from modeldrop.transport.mqtt.session import Session

Handler = Callable[[Address, Message], None]

STEP_TIMEOUT_S = 60.0
"""How long the broker may take over one small step, a reconnection included."""
_EXACT_AT_ONCE = 32
_QUEUE_ON_311 = 1000  # Mosquitto drops what exceeds its queue, and tells nobody


class Connection:
    """Make one with `connect`."""

    def __init__(self, config: Config, broker: str, session: str | None = None) -> None:
        self.config, self.topics = config, Topics(config.prefix)
        self.name = secrets.token_hex(6)
        persistent_name = session and f"{session}-{digest_of(config.prefix.encode())[:8]}"
        client_id = f"modeldrop-{persistent_name or self.name}"
        options = ClientOptions(Endpoint.parse(broker), client_id, persistent=bool(session))
        self.session = Session(
            config, options, self._on_message, max_payload_bytes=MAX_PACKET_BYTES
        )
        self.blobs = Blobs(self.session, self.topics, patience_s=2.0)
        self._handlers: list[Handler] = []
        self._retained = 0
        self._round_trip_s = 0.0

    @contextlib.contextmanager
    def handling(self, handler: Handler) -> Iterator[None]:
        self._handlers.append(handler)
        try:
            yield
        finally:
            self._handlers.remove(handler)

    @contextlib.asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(STEP_TIMEOUT_S):
                yield
        except TimeoutError:
            why = self.session.error or f"{self.session.identity.endpoint} does not answer"
            raise Unavailable(Code.BROKER_UNREACHABLE, str(why)) from None

    async def subscribe(self, filters: Sequence[str], qos: int = 1) -> None:
        self.session.subscribe(filters, qos)
        async with self.deadline():
            await self.session.settled()
        if denied := self.session.denied.intersection(filters):
            self.session.unsubscribe(filters)
            raise Rejected(
                Code.BROKER_REFUSED, f"the broker denies a subscription to {min(denied)}"
            )

    async def listing(self, filters: Sequence[str], quiet_s: float = 0.08) -> bool:
        """Subscribe, and let the retained messages come. False if there may have been more."""
        if await self._list(filters, quiet_s):
            return True
        # The broker's limit is on what it sends at one time.
        return len(filters) > 1 and all([await self._list([one], quiet_s) for one in filters])

    async def _list(self, filters: Sequence[str], quiet_s: float) -> bool:
        if not self._round_trip_s:
            await self.round_trip()
        session, before = self.session, self._retained
        await self.subscribe(filters)
        link, count = session.link, None
        # MQTT does not mark the end of a listing, so silence must.
        while count != self._retained or (session.link and session.link.is_midway):
            count = self._retained
            await asyncio.sleep(quiet_s + 2 * self._round_trip_s)
            await self.round_trip()
        limit = RECEIVE_MAXIMUM if link and link.v5 else _QUEUE_ON_311
        return self._retained - before < limit and link is session.link

    async def round_trip(self) -> None:
        """A broker or a network that has merely stalled answers this only after what it held."""
        began = asyncio.get_running_loop().time()
        self.session.unsubscribe([self.topics.desired(ALL, "-")])
        async with self.deadline():
            await self.session.settled()
        self._round_trip_s = self._round_trip_s or asyncio.get_running_loop().time() - began

    async def read_exact(self, topics: Iterable[str]) -> None:
        """For brokers whose wildcards bring no retained messages, and that limit subscriptions."""
        wanted = list(topics)
        for start in range(0, len(wanted), _EXACT_AT_ONCE):
            batch = wanted[start : start + _EXACT_AT_ONCE]
            before = self._retained
            await self.listing(batch)
            self.session.unsubscribe(batch)
            if per_s := self.config.max_publishes_per_s:  # such a limit holds both ways
                await asyncio.sleep((self._retained - before) / per_s)

    async def retain(self, topic: str, payload: bytes, props: bytes = b"") -> None:
        """An empty payload clears the topic."""
        async with self.deadline():
            await self.session.send(topic, payload, retain=True, props=props)

    def _on_message(self, message: Message) -> None:
        self._retained += message.retain
        if message.payload != PROBE_PAYLOAD and (address := self.topics.parse(message.topic)):
            if address.kind == "blobs":
                self.blobs.arrived(message)
            for handler in self._handlers:
                handler(address, message)


@contextlib.asynccontextmanager
async def connect(
    config: Config,
    *,
    for_jobs: bool = False,
    session: str | None = None,
    handler: Handler = lambda address, message: None,
) -> AsyncIterator[Connection]:
    """The first connection must succeed. After that it reconnects by itself.

    A named `session` outlives it, and what that has kept goes to `handler` at once.
    """
    check_credentials(config)
    broker = config.broker if for_jobs else config.update_broker or config.broker
    connection = Connection(config, broker, session)
    with connection.handling(handler):
        await connection.session.connect()
        running = asyncio.create_task(connection.session.run())
        try:
            yield connection
        finally:
            running.cancel()
            await asyncio.wait([running])
            await connection.session.close()
