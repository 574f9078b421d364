"""A session on a connection that only records what is written, for tests with no broker."""

import asyncio
import collections
import functools
import itertools

from modeldrop.config.settings import Config, Endpoint
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.decoder import Decoder
from modeldrop.transport.mqtt.session import Session


class FakeLink:
    v5, resumed, is_midway, backlog_bytes = True, True, False, 0

    def __init__(self, session, window=20, **capabilities):
        self.window, self.capabilities = window, Capabilities(**capabilities)
        self.published, self.acked, self.subscribed = [], [], []
        self.subscribe_ids, self.unsubscribe_ids = [], []
        self.closed = asyncio.get_running_loop().create_future()
        self.on_packet = lambda packet: None
        self._session, self._decoder = session, Decoder(True, 1 << 30)

    def start(self):
        pass

    def close(self, why):
        if not self.closed.done():
            self.closed.set_result(why)

    async def disconnect(self):
        pass

    def subscribe(self, filters):
        self.subscribed += [topic_filter for topic_filter, _ in filters]
        self.subscribe_ids.append(self._session.next_packet_id())
        return self.subscribe_ids[-1]

    def unsubscribe(self, filters):
        self.unsubscribe_ids.append(self._session.next_packet_id())
        return self.unsubscribe_ids[-1]

    def write(self, data, at_once=False):
        while data:
            count = min(len(data), len(self._decoder.space()))
            self._decoder.space()[:count], data = data[:count], data[count:]
            self._decoder.advance(count)
            while packet := self._decoder.next():
                if isinstance(packet, tuple):
                    self.acked.append(packet[0])
                else:
                    self.published.append(packet)
                asyncio.get_running_loop().call_soon(self.on_packet, packet)

    @property
    def topics(self):
        return [message.topic for message in self.published]

    def confirm(self, position, reason=0):
        self._session.publish_answered(self.published[position].packet_id, reason)


class FakeSession(Session):
    """`links` are the connections that it opened, and `heard` the messages that it passed on."""

    def __init__(self, config=None, link=None, **options):
        self.heard, self.links, self.link_options = [], [], link or {}
        identity = ClientOptions(Endpoint.parse("mqtt://broker"), "c")
        super().__init__(
            config or Config(), identity, self.heard.append, max_payload_bytes=1 << 30, **options
        )
        self._dialer._open = self._open

    async def _open(self, endpoint, v5, trial):
        self.links.append(FakeLink(self, **self.link_options))
        return self.links[-1]

    async def lose_link(self):
        self._link_lost()
        await self.connect()
        return self.link

    def deliver(self, packet_id, payload=b"job", **fields):
        self.message_arrived(Message("jobs", payload, 1, packet_id=packet_id, **fields))


class WindowedBroker:
    """Sends a session no more than `window` unacknowledged messages, its own probes included."""

    def __init__(self, session, window, echoes=True):
        self.window, self.probes = window, 0
        self._session, self._echoes = session, echoes
        self._queue, self._in_flight, self._ids = collections.deque(), set(), itertools.count(1)
        session.link.on_packet = self._received

    def send(self, *payloads):
        self._queue += payloads
        while self._queue and len(self._in_flight) < self.window:
            self._in_flight.add(packet_id := next(self._ids))
            self._session.deliver(packet_id, self._queue.popleft())

    def _received(self, packet):
        if isinstance(packet, tuple):
            self._in_flight.remove(packet[0])
            return self.send()
        self.probes += 1
        self._session.publish_answered(packet.packet_id, 0)
        return self.send(*[packet.payload] * self._echoes)


class _Skipping(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer in place of waiting."""

    def __init__(self):
        super().__init__()
        self.now, select = 0.0, self._selector.select

        def skip(timeout):
            assert timeout is not None, "it would wait for ever"
            self.now += timeout
            return select(0)

        self._selector.select = skip

    def time(self):
        return self.now


def in_virtual_time(test):
    """Runs an async test, in which sleeping takes no real time."""

    @functools.wraps(test)
    def run(*arguments, **options):
        bugs = []
        with asyncio.Runner(loop_factory=_Skipping) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: bugs.append(context))
            runner.run(test(*arguments, **options))
        assert not bugs

    return run
