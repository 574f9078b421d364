"""Proving that a broker has sent every retained message of a subscription. No I/O.

A broker drops what overflows its queue for a client, and tells nobody. Neither the queue nor the
window ahead of it is announced. So the subscription is made twice, the second time with one of the
listed topics added by name. If the same messages come again, and that one as well, the broker had
room for more than it first sent. A full queue loses one of them, whichever end it drops from.
"""

from collections import Counter
from typing import NamedTuple

from modeldrop.transport.mqtt.codec import Message


class Listing(NamedTuple):
    topics: set[str]
    complete: bool


class ListingProof:
    """Give `record` every message. Call `repeat` between the two subscriptions."""

    def __init__(self) -> None:
        self._first, self._second = Counter[str](), Counter[str]()
        self._current = self._first
        self._payloads: dict[str, int] = {}
        self._written: set[str] = set()
        self._cleared: set[str] = set()
        self._marker: str | None = None

    @property
    def topics(self) -> set[str]:
        return self._first.keys() | self._second.keys()

    def record(self, message: Message) -> bool:
        """False if it only repeats the last message on its topic."""
        topic, digest = message.topic, hash(message.payload)
        if message.retain:
            self._current[topic] += 1
        else:
            (self._written if message.payload else self._cleared).add(topic)
        is_repeat = message.retain and self._payloads.get(topic) == digest
        self._payloads[topic] = digest
        return not is_repeat

    def repeat(self) -> str | None:
        """The topic to add to the second subscription, or None if nothing was listed."""
        self._current = self._second
        self._marker = min(self._first.keys() - self._cleared, default=None)
        return self._marker

    def holds(self) -> bool:
        """Topics that were written or cleared meanwhile may be in one listing and not the other."""
        first, second = self._first, self._second
        return self._marker is None or (
            second[self._marker] > 1
            and first.keys() - second.keys() <= self._cleared
            and second.keys() - first.keys() <= self._written
        )
