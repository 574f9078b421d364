"""Acknowledgements of the QoS 1 messages that we receive, which must go in arrival order."""

from collections import deque
from dataclasses import dataclass

from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connection import Link


@dataclass(slots=True, eq=False)
class Receipt:
    packet_id: int
    unanswered: tuple[str, bytes] | None
    """The topic and payload, until the message is dealt with."""


class Receipts:
    def __init__(self) -> None:
        self._owed: deque[Receipt] = deque()
        self._from_lost_links: dict[int, Receipt] = {}

    def take(self, message: Message) -> bool:
        """Note an arrival. False if it is a redelivery of one that we are still working on."""
        content = (message.topic, message.payload)
        earlier = self._from_lost_links.pop(message.packet_id, None)
        if earlier and message.duplicate and earlier.unanswered == content:
            self._owed.append(earlier)
            return False
        message.receipt = Receipt(message.packet_id, content)
        self._owed.append(message.receipt)
        return True

    def settle(self, receipt: Receipt) -> None:
        receipt.unanswered = None
        if self._from_lost_links.get(receipt.packet_id) is receipt:
            del self._from_lost_links[receipt.packet_id]

    def send(self, link: Link, keep: int) -> None:
        """Acknowledge what is settled, and, early, whatever else leaves more than `keep` owed."""
        owed = self._owed
        while owed and (owed[0].unanswered is None or len(owed) > keep):
            link.write(codec.puback(owed.popleft().packet_id))

    def link_lost(self) -> None:
        self._from_lost_links.update({r.packet_id: r for r in self._owed if r.unanswered})
        self._owed.clear()
