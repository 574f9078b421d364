"""QoS 1 messages from the moment we publish them until the broker has taken them."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.transport import LARGE_PAYLOAD_BYTES
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.connection import Link
from modeldrop.transport.mqtt.rate_limit import TokenBucket

Done = Callable[[ModeldropError | None], None]
_REASONS = {0x87: "not authorised", 0x90: "invalid topic", 0x95: "too large", 0x97: "over quota"}
_MAX_LOST_ANSWERS = 8
_MAX_BACKLOG_BYTES = 4 << 20
"""Behind this much that the socket has not taken, messages wait here, and can be withdrawn."""


@dataclass(slots=True, eq=False)
class Outgoing:
    topic: str
    payload: bytes
    retain: bool
    props: bytes
    done: Done | None
    max_attempts: int
    """How many connections may end with it in flight before it fails."""
    qos: int = 1
    """A QoS 0 message waits here only under a rate limit, or behind a suspect."""
    strict: bool = False
    """Whether to fail where the broker lacks its QoS or retention, in place of doing without."""
    for_job: bool = False
    """Whether a job's sender had a say in its topic or size, so that the broker may hang up."""
    failed_attempts: int = 0
    """How many connections ended while it was in flight. One makes it a suspect."""
    lost_answers: int = 0
    is_obsolete: bool = False
    """Withdrawn in flight, or followed by a retained message on its topic: it is not sent again."""
    size: int = 0
    """The memory that it holds in the outbox, with what `done` keeps to send it elsewhere."""


class Outbox:
    def __init__(
        self, next_id: Callable[[], int], max_packet_bytes: int | None, per_s: float | None = None
    ) -> None:
        self.pace = TokenBucket(per_s)
        self.on_turn: Callable[[], None] = lambda: None
        """Called when the rate limit lets the next message go."""
        self._timer: asyncio.TimerHandle | None = None
        self.size_bytes = 0
        self.is_isolating = False
        """A suspect is in flight, alone, so that only one that ends connections takes the blame."""
        self.wrote_for_job = False
        """Whether such a message went out on this connection."""
        self.in_flight: dict[int, Outgoing] = {}
        self.waiting: deque[Outgoing] = deque()
        self._next_id = next_id
        self._max_packet_bytes = max_packet_bytes or codec.MAX_PACKET_BYTES

    def add(self, message: Outgoing) -> None:
        message.size = len(message.payload) + 2 * (len(message.topic) + len(message.props)) + 1024
        self.size_bytes += message.size
        self.waiting.append(message)

    def withdraw(self, message: Outgoing) -> bool:
        message.done = None
        try:
            self.waiting.remove(message)
        except ValueError:
            message.is_obsolete = True
            return False
        self.size_bytes -= message.size
        return True

    def pump(self, link: Link) -> None:
        waiting, in_flight = self.waiting, self.in_flight
        while waiting and len(in_flight) < link.window and not self.is_isolating:
            if link.backlog_bytes > _MAX_BACKLOG_BYTES and in_flight:
                return
            if self.pace.is_limited and (pause_s := self.pace.take()):
                if self._timer is None:
                    self._timer = asyncio.get_running_loop().call_later(pause_s, self._turn_came)
                return
            message = waiting.popleft()
            packet_id = self._next_id() if message.qos and link.capabilities.max_qos else 0
            if error := self.write(link, message, packet_id):
                self._finish(message, error)
            elif packet_id:
                if message.retain:
                    for earlier in in_flight.values():
                        earlier.is_obsolete |= earlier.retain and earlier.topic == message.topic
                in_flight[packet_id], self.is_isolating = message, message.failed_attempts > 0
            elif message.qos:
                self._finish(message, None)
            else:
                self.size_bytes -= message.size

    def write(self, link: Link, message: Outgoing, packet_id: int) -> ModeldropError | None:
        props, payload, able = (
            message.props if link.v5 else None,
            message.payload,
            link.capabilities,
        )
        if message.strict and (lacks := able.lacking(retain=message.retain, qos=message.qos)):
            return lacks[0]
        retain = message.retain and able.retain
        head = codec.publish_head(message.topic, len(payload), packet_id, retain, props)
        size = len(head) + len(payload)
        if size > able.max_packet_bytes or size > self._max_packet_bytes:
            limit = min(able.max_packet_bytes, self._max_packet_bytes)
            return Capabilities(max_packet_bytes=limit).lacking(packet_bytes=size)[0]
        self.wrote_for_job |= message.for_job
        if size > LARGE_PAYLOAD_BYTES:
            link.write(head)
            link.write(payload)
        else:
            # With nothing else in flight, no other message is likely to join this one.
            link.write(head + payload, at_once=not self.in_flight)
        return None

    def answered(self, packet_id: int, reason: int) -> None:
        message, error = self.in_flight.pop(packet_id, None), None
        if message is None:
            return
        self.is_isolating = False
        if reason >= 0x80:
            why = _REASONS.get(reason, f"reason {reason:#04x}")
            code = Code.TOO_LARGE if reason == 0x95 else Code.BROKER_REFUSED
            error = Rejected(code, f"the broker refused a message on {message.topic}: {why}")
        self._finish(message, error)

    def answers_lost(self, packet_ids: Sequence[int]) -> None:
        """The broker has read these and has not said whether it took them, so they go again."""
        lost = [self.in_flight.pop(packet_id) for packet_id in packet_ids]
        for message in lost:
            message.lost_answers += 1
        self._send_again(lost)

    def link_lost(self) -> None:
        lost, self.in_flight = list(self.in_flight.values()), {}
        self.wrote_for_job = False
        for message in lost:
            message.failed_attempts += 1
        self._send_again(lost)

    def _send_again(self, lost: Sequence[Outgoing]) -> None:
        self.is_isolating = False
        ended: dict[Outgoing, ModeldropError | None] = {}
        for message in lost:
            if message.is_obsolete:
                ended[message] = None
            elif message.failed_attempts >= message.max_attempts:
                why = f"the connection kept ending while a message on {message.topic} was in flight"
                ended[message] = Unavailable(Code.BROKER_UNREACHABLE, why)
            elif message.lost_answers >= _MAX_LOST_ANSWERS:
                why = f"the broker never confirmed a message on {message.topic}"
                ended[message] = Unavailable(Code.BROKER_UNREACHABLE, why)
        self.waiting.extendleft(message for message in reversed(lost) if message not in ended)
        for message, error in ended.items():
            self._finish(message, error)

    def _turn_came(self) -> None:
        self._timer = None
        self.on_turn()

    def _finish(self, message: Outgoing, error: ModeldropError | None) -> None:
        self.size_bytes -= message.size
        if message.done:
            message.done(error)
