"""Which of the signed documents that a device keeps the broker has lost."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from modeldrop.protocol.signed import Signed
from modeldrop.protocol.signing import envelope_of
from modeldrop.transport.mqtt.session import Session

_DELIVERY_S = 1.0
"""MQTT does not mark the end of the retained messages, so they get this long to arrive."""
_MAX_BYTES = 96 * 1024
"""Of the envelopes in one report. AWS IoT Core takes messages of 128 KB."""
_OTHER_BYTES = 4096


class BrokerCopies:
    """The verified documents that the broker has shown on the present connection."""

    def __init__(
        self, session: Session, on_change: Callable[[], None], max_packet_bytes: int | None
    ) -> None:
        self._session, self._on_change, self._max_bytes = session, on_change, max_packet_bytes
        self._shown: dict[str, tuple[int, str]] = {}
        self._is_known = False
        self._connected = asyncio.Event()

    def connected(self) -> None:
        self._shown.clear()
        self._is_known = False
        self._connected.set()

    def replaced(self, address: str) -> None:
        """Call it for each message, and then `shown` if the message is genuine."""
        if self._shown.pop(address, None) and self._is_known:
            self._on_change()

    def shown(self, signed: Signed[Any]) -> None:
        self._shown[signed.document.address()] = signed.order_key
        if self._is_known:
            self._on_change()

    def lacking(self, kept: Iterable[Signed[Any]]) -> tuple[str, ...]:
        """The envelopes of those of which the broker has an older one or none."""
        # A report that is too large is not sent at all. Its other fields need room too.
        limit = self._session.capabilities.max_packet_bytes
        limit = min(limit, self._max_bytes or limit)
        envelopes, room = [], min(_MAX_BYTES, limit * 7 // 8 - _OTHER_BYTES)
        for signed in kept if self._is_known else ():
            shown = self._shown.get(signed.document.address())
            if signed.signatures and (shown is None or shown < signed.order_key):
                envelope = envelope_of(signed).decode()
                if (room := room - len(envelope)) >= 0:
                    envelopes.append(envelope)
        return tuple(envelopes)

    async def run(self) -> None:
        while True:
            await self._connected.wait()
            self._connected.clear()
            await self._session.settled()
            await asyncio.sleep(_DELIVERY_S)
            self._is_known = not self._connected.is_set()
            self._on_change()
