"""Acknowledgements of the QoS 1 messages that we receive, which must go in arrival order."""

from collections import deque
from dataclasses import dataclass

from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.codec import Message

_SAMPLED_BYTES = 256


@dataclass(slots=True, eq=False)
class Receipt:
    packet_id: int
    arrived: float
    fingerprint: int
    """Tells a redelivery from another message under the same id, without keeping the payload."""
    answered: bool = False
    """Its answer is on the way to the broker."""
    settled: bool = False


class Receipts:
    def __init__(self) -> None:
        self.owed: deque[Receipt] = deque()
        self.unsettled = 0
        """How many are still being dealt with, even if they were acknowledged early."""
        self._from_lost_links: dict[int, Receipt] = {}

    def take(self, message: Message, now: float) -> bool:
        """Note an arrival. False if it is a redelivery of one that we are still working on."""
        size = len(message.payload)
        sample = message.payload[:: size // _SAMPLED_BYTES + 1]
        fingerprint = hash((message.topic, message.correlation, size, sample))
        earlier = self._from_lost_links.pop(message.packet_id, None)
        if earlier and message.duplicate and earlier.fingerprint == fingerprint:
            self.owed.append(earlier)
            return False
        message.receipt = Receipt(message.packet_id, now, fingerprint)
        self.owed.append(message.receipt)
        self.unsettled += 1
        return True

    def settle(self, receipt: Receipt) -> None:
        self.unsettled -= not receipt.settled
        receipt.settled = True
        if self._from_lost_links and self._from_lost_links.get(receipt.packet_id) is receipt:
            del self._from_lost_links[receipt.packet_id]

    def due(self, keep: int) -> bytes:
        """PUBACKs for what is settled and, early, for whatever leaves more than `keep` owed."""
        owed, packets = self.owed, bytearray()
        while owed and (owed[0].settled or len(owed) > keep):
            packets += codec.puback(owed.popleft().packet_id)
        return bytes(packets)

    def link_lost(self) -> None:
        self._from_lost_links.update({r.packet_id: r for r in self.owed if not r.settled})
        self.owed.clear()

    def session_lost(self) -> None:
        """The broker has forgotten us, so nothing that comes now is a redelivery."""
        self._from_lost_links.clear()
