"""An MQTT session with a broker, over as many connections as it takes."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence

from modeldrop import aio
from modeldrop.aio import Backoff
from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.transport.mqtt.acks import Receipt, Receipts
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import RECEIVE_MAXIMUM, ClientOptions
from modeldrop.transport.mqtt.connection import Link
from modeldrop.transport.mqtt.dialer import Dialer
from modeldrop.transport.mqtt.lost_answers import PATIENCE_S, LostAnswers
from modeldrop.transport.mqtt.outbox import Done, Outbox, Outgoing
from modeldrop.transport.mqtt.window import Window

log = logging.getLogger(__name__)

_FILTERS_PER_PACKET = 8  # AWS IoT Core takes no more
_CONGESTED_BYTES = 4 << 20
_FIRST_RETRY_S, _LAST_RETRY_S, _STABLE_S = 0.25, 30.0, 10.0
_FIRST_RETURN_S = 1.0
_DRAIN_POLL_S = 0.02
_QUEUE_WAS_FULL = (
    "%s: the broker left %d messages unconfirmed, so they go again. Its queue for this client may "
    "have been full (Mosquitto: max_queued_messages), and then it dropped incoming messages too"
)


class Session:
    """Subscriptions and QoS 1 messages outlive a connection.

    It connects to the first of its brokers that takes it. On a fallback it goes on trying those
    before it, and moves when one is back. A message is acknowledged only to the broker that sent
    it.

    With `manual_ack`, pass each message's `receipt` to `ack` once it is dealt with. Where
    that stops the broker from sending more, the oldest are acknowledged early: see `Window`, which
    needs a `probe_topic` that this session may publish on and subscribes to at QoS 1.

    What the broker drops its answer to is sent again: see `LostAnswers`. A lower
    `request_patience_s` finds that sooner for subscriptions, and wakes an idle session more often.
    """

    def __init__(
        self,
        config: Config,
        identity: ClientOptions,
        on_message: Callable[[Message], None],
        *,
        max_payload_bytes: int,
        manual_ack: bool = False,
        probe_topic: str | None = None,
        request_patience_s: float = PATIENCE_S,
    ) -> None:
        self.identity = identity
        self.max_payload_bytes = max_payload_bytes
        self.endpoint = identity.endpoint
        """The broker of `link`, or of the last one."""
        self.link: Link | None = None
        self.error: ModeldropError | None = None
        """Why the last attempt to connect failed."""
        self.capabilities = Capabilities()
        """What the broker announced on the last connection."""
        self.denied: set[str] = set()
        """Filters that the broker refused or cannot serve. `denial` says why."""
        self.overflows = 0
        """How often the broker has dropped its answers to us, and so perhaps messages too."""
        self.congested = False
        """While set, producers should wait: QoS 0 messages may be dropped."""
        self.min_retry_s = 0.0
        self.on_message = on_message
        self.on_connect: Callable[[], None] = lambda: None
        self.on_settled: Callable[[], None] = lambda: None
        """Called when the broker has answered every subscription."""
        self.on_disconnect: Callable[[], None] = lambda: None
        self.on_writable: Callable[[], None] = lambda: None
        self.has_room: Callable[[], bool] = lambda: True
        """Asked while congested. If not, the broker keeps messages until the outbox is empty."""
        self.peers: Iterable[Session] = ()
        """Sessions that are told when we reach a broker, so that a device's all return together."""
        self.window: Window | None = None
        self._config, self._manual_ack, self._probe_topic = config, manual_ack, probe_topic
        self._outbox = Outbox(
            self.next_packet_id, config.max_packet_bytes, config.max_publishes_per_s
        )
        self._outbox.on_turn = self._pump
        self._receipts = Receipts()
        self._keep = config.limits.max_unacked_jobs or 0
        self._holding = self._deferring = self._leaving = False
        self._endpoints = [identity.endpoint, *identity.fallbacks]
        self._dialer = Dialer(config, identity, self)
        self._return_backoff = Backoff(_FIRST_RETURN_S, _LAST_RETRY_S)
        self._reconnect_due, self._return_due = asyncio.Event(), asyncio.Event()
        self._retains = False
        self._most_owed: int | None = None
        self._now: Callable[[], float] = time.monotonic
        self._ids = itertools.count()
        self._filters: dict[str, int] = {}
        self._unused_filter = f"{identity.client_id}/none"
        """Unsubscribing from it is a round trip that changes nothing."""
        self._requests: dict[int, Sequence[str]] = {}
        self._lost_publishes = LostAnswers(PATIENCE_S, self._publish_again)
        self._lost_requests = LostAnswers(request_patience_s, self._request_again)
        self._settled, self._flushed = asyncio.Event(), asyncio.Event()

    @property
    def buffered_bytes(self) -> int:
        """What is published, and is still to be written or confirmed."""
        return self._outbox.size_bytes + (self.link.backlog_bytes if self.link else 0)

    async def connect(self, preferred: Sequence[Endpoint] = ()) -> None:
        """One attempt on each broker, in order, until one takes the connection."""
        self._reconnect_due.clear()
        endpoint, link = await self._dialer.first_of(dict.fromkeys((*preferred, *self._endpoints)))
        if self._dialer.errors:
            why = "; ".join(error.message for error in self._dialer.errors)
            log.warning("using the fallback %s: %s", endpoint, why)
        self._adopt(endpoint, link)

    def reconnect(self) -> None:
        """Have `run` disconnect cleanly, and connect to the same broker again at once.

        The broker then holds a fresh will, and sends the retained messages again.
        """
        self._reconnect_due.set()

    async def run(self) -> None:
        """Stay connected until cancelled."""
        name, backoff = self.identity.client_id, Backoff(_FIRST_RETRY_S, _LAST_RETRY_S)
        preferred: Sequence[Endpoint] = ()
        try:
            while True:
                try:
                    if self.link is None:
                        await self.connect(preferred)
                except ModeldropError as error:
                    if str(error) != str(self.error):
                        log.warning("%s: %s", name, error, extra={"code": error.code})
                    self.error = error
                preferred = ()
                if link := self.link:
                    version, since = "5" if link.v5 else "3.1.1", time.monotonic()
                    log.info("%s: connected to %s (MQTT %s)", name, self.endpoint, version)
                    if earlier := await self._serve(link):
                        await self._move(link, *earlier)
                        continue
                    if not link.closed.done():
                        await self.close()
                        self._link_lost()
                        preferred = [self.endpoint]
                        continue
                    log.warning("%s: disconnected: %s", name, link.closed.result())
                    maybe_our_answer = self._outbox.wrote_for_job
                    self._link_lost()
                    # A CONNACK alone proves little: two clients with one id get one each time.
                    if maybe_our_answer or time.monotonic() - since > _STABLE_S:
                        backoff.reset()
                    if time.monotonic() - since > _STABLE_S:
                        self._return_backoff.reset()
                    # Other answers must not wait. Each try uses up an answer's attempt, so it ends.
                    if maybe_our_answer and not self.min_retry_s:
                        continue
                await aio.wait_for(self._reconnect_due, backoff.next_s(self.min_retry_s))
        except asyncio.CancelledError:
            await self.close()
            raise

    def _adopt(self, endpoint: Endpoint, link: Link) -> None:
        # Packet ids are one broker's: what another sends under the same id is another message.
        if not link.resumed or endpoint != self.endpoint:
            self._receipts.session_lost()
        self._now = asyncio.get_running_loop().time
        self.endpoint, self.capabilities = endpoint, link.capabilities
        self.link, self.error, link.drained = link, None, self._check_relief
        if self._manual_ack and self._config.limits.max_unacked_jobs is None:
            probe = self._send_probe if self._probe_topic else None
            self.window = Window(
                self._receipts.owed, probe, self._is_busy, self._send_acks, self._most_owed
            )
        self.denied.clear()
        self._request(list(self._filters), subscribe=True)
        self._outbox.pump(link)
        for peer in self.peers:
            if peer.endpoint != endpoint:
                peer._return_due.set()
        self.on_connect()
        link.start()

    async def _serve(self, link: Link) -> tuple[Endpoint, Link] | None:
        """Until the link ends, `reconnect` is called, or an earlier broker takes a connection."""
        asked = asyncio.create_task(self._reconnect_due.wait())
        earlier = asyncio.create_task(self._dial_earlier())
        probe = functools.partial(link.unsubscribe, [self._unused_filter])
        self._lost_publishes.start(self._outbox.in_flight, probe)
        self._lost_requests.start(self._requests, probe)
        try:
            await asyncio.wait((link.closed, asked, earlier), return_when="FIRST_COMPLETED")
        finally:
            asked.cancel()
            earlier.cancel()
            self._lost_publishes.stop()
            self._lost_requests.stop()
        return earlier.result() if earlier.done() else None

    async def _dial_earlier(self) -> tuple[Endpoint, Link]:
        """Under our own client id, since a broker's policy may allow no other."""
        while earlier := self._endpoints[: self._endpoints.index(self.endpoint)]:
            await aio.wait_for(self._return_due, self._return_backoff.next_s(self.min_retry_s))
            self._return_due.clear()
            with contextlib.suppress(ModeldropError):
                endpoint, link = await self._dialer.first_of(earlier)
                if endpoint in self._endpoints:  # unless `send` has tied us down meanwhile
                    return endpoint, link
                link.close("we stay")
        return await asyncio.Future()

    async def _move(self, old: Link, endpoint: Endpoint, new: Link) -> None:
        """The new link delivers nothing until the old one is done with."""
        log.info("%s: %s is back, so leaving %s", self.identity.client_id, endpoint, self.endpoint)
        try:
            await self._drain(old)
            if self.identity.will:
                old.close("we left")  # with no DISCONNECT, so that this broker publishes the will
            await self.close()
        except asyncio.CancelledError:
            await new.disconnect()
            new.close("we closed it")
            raise
        self._link_lost()
        if endpoint in self._endpoints:
            self._adopt(endpoint, new)
        else:
            new.close("we stay")

    async def _drain(self, link: Link) -> None:
        """Answer and acknowledge what this broker has sent, since the senders listen there."""
        if not self.identity.persistent:
            self._request(list(self._filters), subscribe=False)
        # The new link sends no pings meanwhile, so both steps must fit into its keep-alive.
        step_s = min(self._config.limits.drain_timeout_s, self._config.keepalive_s) / 2
        for take_no_more in (False, True):
            self._deferring |= take_no_more
            self._leaving = take_no_more
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(step_s):
                    return await self._until_idle(link)
        return None

    async def _until_idle(self, link: Link) -> None:
        """Our last acknowledgement may release more messages, so a round trip follows it."""
        was_idle = False
        while not link.closed.done():
            is_idle = not (self._requests or self._receipts.unsettled or self._outbox.size_bytes)
            if is_idle and was_idle:
                return
            if is_idle:
                self._request([self._unused_filter], subscribe=False)
            was_idle = is_idle or (was_idle and not self._receipts.unsettled)
            await asyncio.sleep(_DRAIN_POLL_S)

    async def close(self) -> None:
        if self.window:
            self.window.close()
            self._send_acks()
        if link := self.link:
            self.link = None
            try:
                await link.disconnect()
            finally:
                link.close("we closed it")

    def subscribe(self, filters: Iterable[str], qos: int = 1) -> None:
        """Subscribing again brings the retained messages again."""
        wanted = dict.fromkeys(filters, qos)
        self._filters.update(wanted)
        self._request(list(wanted), subscribe=True)

    def unsubscribe(self, filters: Iterable[str]) -> None:
        unwanted = list(filters)
        for topic_filter in unwanted:
            self._filters.pop(topic_filter, None)
            self.denied.discard(topic_filter)
        self._request(unwanted, subscribe=False)

    def qos_of(self, topic_filter: str) -> int | None:
        """None unless it is subscribed to."""
        return self._filters.get(topic_filter)

    def denial(self, topic_filter: str) -> Rejected:
        """Why a filter is in `denied`."""
        if lacks := self.capabilities.lacking(filters=[topic_filter]):
            return lacks[0]
        return Rejected(Code.BROKER_REFUSED, f"the broker denies a subscription to {topic_filter}")

    def problems(self) -> list[ModeldropError]:
        """Why it cannot connect, and what the broker lacks or denies of what it was asked for."""
        qos = max(self._filters.values(), default=0)
        errors = [self.error, *self.capabilities.lacking(retain=self._retains, qos=qos)]
        errors += map(self.denial, sorted(self.denied))
        return list({str(error): error for error in errors if error}.values())

    async def settled(self) -> None:
        """Wait until the broker has answered every subscription. It sets no deadline."""
        await self._settled.wait()

    async def flushed(self) -> None:
        """Wait until the broker has taken every QoS 1 message. It sets no deadline."""
        while self._outbox.size_bytes:
            self._flushed.clear()
            await self._flushed.wait()

    def publish(
        self,
        topic: str,
        payload: bytes,
        *,
        qos: int = 1,
        retain: bool = False,
        props: bytes = b"",
        done: Done | None = None,
        max_attempts: int = 5,
        strict: bool = False,
        for_job: bool = False,
    ) -> Outgoing:
        """`done` learns the fate of a QoS 1 message, and of a QoS 0 one that is too large.

        Where the broker lacks QoS 1 or retained messages, a `strict` message fails by name.
        Any other goes without them, so that a device can still say what is wrong.
        """
        message = Outgoing(topic, payload, retain, props, done, max_attempts, qos, strict, for_job)
        link, outbox = self.link, self._outbox
        self._retains |= retain
        if qos or (link and (outbox.pace.is_limited or outbox.is_isolating) and not self.congested):
            outbox.add(message)
            if link:
                outbox.pump(link)
        elif link and link.backlog_bytes < 4 * _CONGESTED_BYTES and not outbox.pace.take():
            error = outbox.write(link, message, 0)
            if error and done:
                done(error)
        if self._outbox.size_bytes > _CONGESTED_BYTES or (
            link and link.backlog_bytes > _CONGESTED_BYTES
        ):
            self.congested = True
        return message

    def withdraw(self, message: Outgoing) -> bool:
        """Take back what `publish` returned: it is not sent from now on, and `done` is not called.

        False if it is already on its way, or with the broker.
        """
        withdrawn = self._outbox.withdraw(message)
        self._check_relief()
        return withdrawn

    async def send(self, topic: str, payload: bytes, *, retain: bool, props: bytes = b"") -> None:
        """Publish at QoS 1, and wait until the broker has taken it.

        After a retained message the session stays with that broker. Otherwise a push could leave
        its blobs on one broker and its deployment on another.
        """
        if retain:
            self._endpoints = [self.endpoint]
        fate: asyncio.Future[ModeldropError | None] = asyncio.get_running_loop().create_future()
        self.publish(
            topic,
            payload,
            retain=retain,
            props=props,
            done=lambda error: None if fate.done() else fate.set_result(error),
            strict=True,
        )
        if error := await fate:
            raise error

    def ack(self, receipt: Receipt) -> None:
        self._receipts.settle(receipt)
        self._send_acks()

    def hold_acks(self) -> None:
        """Acknowledge nothing early from now on: what is not dealt with stays with the broker."""
        self._holding = True

    def next_packet_id(self) -> int:
        while True:
            packet_id = next(self._ids) % 0xFFFF + 1
            if packet_id not in self._outbox.in_flight and packet_id not in self._requests:
                return packet_id

    def message_arrived(self, message: Message) -> None:
        if self.congested and not self.has_room():
            # Acknowledgements go in order, so those after it must stay with the broker too.
            self._deferring |= bool(message.qos)
            return
        if not message.qos:
            self.on_message(message)
        elif not self._deferring:
            now, window, owed = self._now(), self.window, self._receipts.owed
            is_new = self._receipts.take(message, now)
            if window:
                window.arrived(message.payload, now)
            if is_new:
                if not self._manual_ack:
                    self._receipts.settle(message.receipt)
                self.on_message(message)
            if owed and (owed[0].settled or len(owed) > (window.keep if window else self._keep)):
                self._send_acks()

    def publish_answered(self, packet_id: int, reason: int) -> None:
        if packet_id not in self._outbox.in_flight:
            self._lost_publishes.unexpected_answer(packet_id)
        self._outbox.answered(packet_id, reason)
        if self._outbox.waiting:
            self._pump()
        elif self.congested or not self._outbox.size_bytes:
            self._check_relief()

    def _pump(self) -> None:
        if self.link:
            self._outbox.pump(self.link)
        self._check_relief()

    def request_answered(self, packet_id: int, granted: Sequence[bool]) -> None:
        if (filters := self._requests.pop(packet_id, None)) is None:
            self._lost_publishes.unexpected_answer(packet_id)
            self._lost_requests.unexpected_answer(packet_id)
            return
        self.denied.update(f for f, ok in zip(filters, granted, strict=False) if not ok)
        if not self._requests:
            self._settled.set()
            self.on_settled()

    def _publish_again(self, packet_ids: Sequence[int]) -> None:
        log.warning(_QUEUE_WAS_FULL, self.identity.client_id, len(packet_ids))
        self.overflows += 1
        self._outbox.answers_lost(packet_ids)
        self._pump()

    def _request_again(self, packet_ids: Sequence[int]) -> None:
        """Only subscriptions are repeated, since the broker may have refused them."""
        self.overflows += 1
        asked = dict.fromkeys(f for packet_id in packet_ids for f in self._requests.pop(packet_id))
        self._request([f for f in asked if f in self._filters], subscribe=True)
        if not self._requests:
            self.on_settled()

    def _send_acks(self) -> None:
        window = self.window
        if window and window.is_probing:
            return
        keep = window.keep if window else self._keep
        # While answers cannot leave, a full window spares our memory.
        if self.congested or self._holding:
            keep = RECEIVE_MAXIMUM
        if self.link and (packets := self._receipts.due(keep)):
            self.link.write(packets)

    def _send_probe(self, payload: bytes, taken: Callable[[], None]) -> None:
        assert self._probe_topic
        self.publish(self._probe_topic, payload, done=lambda _: taken(), max_attempts=1)

    def _is_busy(self) -> bool:
        """Whether something other than the broker's window explains why no message arrives."""
        midway = self.link is None or self.link.is_midway
        return midway or self.congested or self._holding or self._deferring

    def _check_relief(self) -> None:
        if not self._outbox.size_bytes:
            self._flushed.set()
            if self._deferring and self.link and not (self._holding or self._leaving):
                why = "we closed it, so that the broker sends again what there was no room for"
                asyncio.get_running_loop().call_soon(self.link.close, why)
        if self.congested:
            backlog_bytes = self.link.backlog_bytes if self.link else 0
            if max(self._outbox.size_bytes, backlog_bytes) < _CONGESTED_BYTES // 2:
                self.congested = False
                self._send_acks()
                self.on_writable()

    def _request(self, filters: Sequence[str], *, subscribe: bool) -> None:
        if self.link is None:
            return
        # A broker hangs up on a kind of filter that it has said it lacks.
        unserved = {f for f in filters if self.capabilities.lacking(filters=[f])}
        filters = [f for f in filters if f not in unserved]
        if subscribe:
            self.denied |= unserved
        for start in range(0, len(filters), _FILTERS_PER_PACKET):
            batch = filters[start : start + _FILTERS_PER_PACKET]
            if subscribe:
                self._requests[self.link.subscribe([(f, self._filters[f]) for f in batch])] = batch
            else:
                self._requests[self.link.unsubscribe(batch)] = []
        if self._requests:
            self._settled.clear()
        else:
            self._settled.set()

    def _link_lost(self) -> None:
        if self.window:
            self.window.close()
            self._most_owed = self.window.most_owed
        self.link = self.window = None
        self._deferring = self._leaving = False
        self._settled.clear()
        self._requests.clear()
        self._receipts.link_lost()
        self._outbox.link_lost()
        self._check_relief()
        self.on_disconnect()
