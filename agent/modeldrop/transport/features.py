"""Finding out, by trying, what a broker lacks and does not announce.

Each probe gives None where this login's rights do not let it tell.
"""

import secrets
from enum import Enum, auto

from modeldrop.protocol.topics import PROBE_PAYLOAD
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.prober import Prober

NO_RETAINED = Capabilities(retain=False).lacking(retain=True)[0].message
NO_SHARED = Capabilities(shared_subscriptions=False).lacking(filters=["$share/g/t"])[0].message
EXACT_ONLY = "the broker gives no retained messages for wildcards"


class Retention(Enum):
    """Which subscriptions bring retained messages."""

    ALL = auto()
    EXACT_ONLY = auto()
    NONE = auto()


async def probe_retention(prober: Prober, topic: str) -> Retention | None:
    """Retain a message on `topic`, read it back, and clear it."""
    if not prober.session.capabilities.retain:
        return Retention.NONE
    if not await _comes_back(prober, topic, topic):
        return None
    if not await prober.publish(topic, PROBE_PAYLOAD, retain=True):
        return Retention.NONE
    try:
        return await read_retained(prober, topic)
    finally:
        await prober.publish(topic, b"", retain=True)


async def read_retained(prober: Prober, topic: str) -> Retention | None:
    """Read a topic on which a message was retained, through a wildcard and then by its name."""
    copies: list[Message] = []
    prober.on_message = lambda m: copies.append(m) if m.retain and m.topic == topic else None
    if not await prober.subscribe(f"{topic.rpartition('/')[0]}/+"):
        return None
    if await prober.until(lambda: copies, prober.gap_s):
        return Retention.ALL
    if not await prober.subscribe(topic):
        return None
    if not await prober.until(lambda: copies, prober.timeout_s):
        return None if prober.link.closed.done() else Retention.NONE
    if await prober.until(lambda: len(copies) > 1, prober.gap_s):
        return Retention.ALL  # the wildcard's copy was only late
    return None if prober.link.closed.done() else Retention.EXACT_ONLY


async def probe_sharing(prober: Prober, topic: str) -> bool | None:
    """Whether a message on `topic` reaches a shared subscription."""
    if not prober.session.capabilities.shared_subscriptions:
        return False
    if await _comes_back(prober, topic, f"$share/{secrets.token_hex(4)}/{topic}"):
        return True
    return False if await _comes_back(prober, topic, topic) else None


async def _comes_back(prober: Prober, topic: str, topic_filter: str) -> bool:
    arrived: list[Message] = []
    prober.on_message = lambda m: arrived.append(m) if m.topic == topic else None
    if not await prober.subscribe(topic_filter):
        return False
    try:
        sent = await prober.publish(topic, PROBE_PAYLOAD)
        return sent and await prober.until(lambda: arrived, prober.timeout_s)
    finally:
        prober.unsubscribe(topic_filter)
