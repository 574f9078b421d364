"""An operator's connection to the broker, and listings of what is retained there."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

from modeldrop.config.settings import Config, Endpoint
from modeldrop.fleet.broker.listing import Listing, ListingProof
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import ALL, PROBE_PAYLOAD, Address, Topics
from modeldrop.transport.blobs import Blobs
from modeldrop.transport.mqtt.codec import MAX_PACKET_BYTES, Message
from modeldrop.transport.mqtt.connect import ClientOptions, check_credentials
from modeldrop.transport.mqtt.session import Session
from modeldrop.transport.prober import Prober

Handler = Callable[[Address, Message], None]

STEP_TIMEOUT_S = 60.0
"""How long the broker may take over one small step, a reconnection included."""
_REQUEST_PATIENCE_S = 0.25
_EXACT_AT_ONCE, _EXACT_ATTEMPTS = 32, 3
QUIET_S = 0.08
OVERFLOWED = (
    "the broker dropped messages for this command: raise its queue for each client (Mosquitto: "
    "max_queued_messages), and try again"
)


class Connection:
    """Make one with `connect`."""

    def __init__(
        self,
        config: Config,
        brokers: Sequence[Endpoint],
        session: str | None = None,
        will_clears: str | None = None,
    ) -> None:
        self.config, self.topics = config, Topics(config.prefix)
        self.name = secrets.token_hex(6)
        persistent_name = session and f"{session}-{digest_of(config.prefix.encode())[:8]}"
        client_id = f"modeldrop-{persistent_name or self.name}"
        will = (lambda: (will_clears, b"")) if will_clears else None
        options = ClientOptions.of(brokers, client_id, persistent=bool(session), will=will)
        self.session = Session(
            config,
            options,
            self._on_message,
            max_payload_bytes=MAX_PACKET_BYTES,
            request_patience_s=_REQUEST_PATIENCE_S,
        )
        self.blobs = Blobs(self.session, self.topics, patience_s=2.0)
        self._handlers: list[Handler] = []
        self._retained = 0
        self._proof: ListingProof | None = None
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
            why = self.session.error or f"{self.session.endpoint} does not answer"
            raise Unavailable(Code.BROKER_UNREACHABLE, str(why)) from None

    async def subscribe(self, filters: Sequence[str], qos: int = 1) -> None:
        self.session.subscribe(filters, qos)
        async with self.deadline():
            await self.session.settled()
        if denied := self.session.denied.intersection(filters):
            error = self.session.denial(min(denied))
            self.session.unsubscribe(filters)
            raise error

    async def listing(self, filters: Sequence[str], quiet_s: float = QUIET_S) -> Listing:
        """Subscribe, and pass the retained messages to the handlers. The subscriptions stay."""
        # QoS 1 suits a slow link. QoS 0 is outside the broker's window and the queue behind it.
        link, overflows = self.session.link, self.session.overflows
        for qos, pause_s in ((1, quiet_s), (0, 4 * quiet_s)):
            listing = await self._list_twice(filters, qos, pause_s)
            if listing.complete or link is not self.session.link:
                return listing
            if self.session.overflows != overflows and len(filters) > 1:
                break  # the queue that drops answers holds QoS 0 messages too
        if len(filters) == 1:
            return listing
        # A broker's limit is on what it has to send at one time.
        parts = [await self.listing([one], quiet_s) for one in filters]
        return Listing({t for part in parts for t in part.topics}, all(p.complete for p in parts))

    async def _list_twice(self, filters: Sequence[str], qos: int, quiet_s: float) -> Listing:
        self._proof = proof = ListingProof()
        try:
            await self._time_round_trip()
            link, overflows = self.session.link, self.session.overflows
            await self.subscribe(filters, qos)
            await self.wait_for_silence(quiet_s)
            if self.session.overflows != overflows:
                return Listing(proof.topics, complete=False)
            if marker := proof.repeat():
                self.session.subscribe(filters, qos)
                await self.subscribe([marker], qos)
                await self.round_trip()
                await self.wait_for_silence(quiet_s, unless=proof.holds)
                if marker not in filters:
                    self.session.unsubscribe([marker])
            # If the marker was asked for again after a lost answer, its arrival proves nothing.
            undisturbed = link is self.session.link and self.session.overflows == overflows
            return Listing(proof.topics, proof.holds() and undisturbed)
        finally:
            self._proof = None

    async def wait_for_silence(
        self, quiet_s: float, unless: Callable[[], bool] = lambda: False
    ) -> None:
        """MQTT does not mark the end of retained messages, so wait until none has come lately."""
        session, count = self.session, None
        while count != self._retained or (session.link and session.link.is_midway):
            count = self._retained
            if not unless():
                await asyncio.sleep(quiet_s + 2 * self._round_trip_s)
            await self.round_trip()

    async def _time_round_trip(self) -> None:
        if not self._round_trip_s:
            await self.round_trip()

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
        await self._time_round_trip()
        for start in range(0, len(wanted), _EXACT_AT_ONCE):
            for _ in range(_EXACT_ATTEMPTS):
                overflows = self.session.overflows
                await self._read_batch(wanted[start : start + _EXACT_AT_ONCE])
                if self.session.overflows == overflows:
                    break
            else:
                raise Unavailable(Code.INCOMPLETE_LISTING, OVERFLOWED)

    async def _read_batch(self, batch: Sequence[str]) -> None:
        before = self._retained
        # What a view follows stays subscribed to, at its QoS.
        followed = [topic for topic in batch if self.session.qos_of(topic) is not None]
        for topic in followed:
            self.session.subscribe([topic], self.session.qos_of(topic) or 0)
        others = [topic for topic in batch if topic not in followed]
        await self.subscribe(others, qos=0)
        await self.wait_for_silence(QUIET_S)
        self.session.unsubscribe(others)
        if per_s := self.config.max_publishes_per_s:  # such a limit holds both ways
            await asyncio.sleep((self._retained - before) / per_s)

    def prober(self) -> Prober:
        """A connection of its own, since a broker may hang up on what a probe tries."""
        return Prober(self.config, self.session.endpoint, f"modeldrop-{self.name}")

    async def retain(self, topic: str, payload: bytes, props: bytes = b"") -> None:
        """An empty payload clears the topic."""
        async with self.deadline():
            await self.session.send(topic, payload, retain=True, props=props)

    def _on_message(self, message: Message) -> None:
        self._retained += message.retain
        if self._proof and not self._proof.record(message):
            return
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
    will_clears: str | None = None,
    handler: Handler = lambda address, message: None,
) -> AsyncIterator[Connection]:
    """The first connection must succeed. After that it reconnects by itself.

    A named `session` outlives it, and what that has kept goes to `handler` at once. The broker
    clears the topic `will_clears` if the connection ends without being closed.
    """
    check_credentials(config)
    connection = Connection(config, config.brokers(updates=not for_jobs), session, will_clears)
    with connection.handling(handler):
        await connection.session.connect()
        running = asyncio.create_task(connection.session.run())
        try:
            yield connection
        finally:
            running.cancel()
            await asyncio.wait([running])
            await connection.session.close()
