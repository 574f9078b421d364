"""Finding the packets that a broker has read and will never answer.

While its queue for a client is full, Mosquitto drops every packet for that client, PUBACK and
SUBACK included, and keeps the connection. A timeout cannot tell that from a slow link. So an answer
counts as lost only some time after the broker has answered a packet that was sent later.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NoReturn

from modeldrop import aio

PATIENCE_S = 4.0


class LostAnswers:
    """Watches one kind of packet. Pass the id of every SUBACK and UNSUBACK to `answered`."""

    def __init__(self, patience_s: float, on_lost: Callable[[list[int]], None]) -> None:
        self._patience_s, self._on_lost = patience_s, on_lost
        self._probes: set[int] = set()
        self._probe_answered = asyncio.Event()

    def answered(self, packet_id: int) -> None:
        if packet_id in self._probes:
            self._probe_answered.set()

    async def run(self, awaited: Mapping[int, object], send_probe: Callable[[], int]) -> NoReturn:
        """For one connection. `awaited` has its unanswered packets by id, and is read live."""
        grace_s = self._patience_s
        while True:
            before, lost = dict(awaited), []
            await asyncio.sleep(self._patience_s)
            if _still_awaited(before, awaited):
                await self._round_trip(send_probe)
                await asyncio.sleep(grace_s)
                if lost := _still_awaited(before, awaited):
                    self._on_lost(lost)
            # A broker that is only slow to give this kind of answer must get to give one.
            grace_s = 2 * grace_s if lost else self._patience_s

    async def _round_trip(self, send_probe: Callable[[], int]) -> None:
        """A probe's answer may be dropped too, so probes go on until one is answered."""
        self._probes.clear()
        self._probe_answered.clear()
        while not self._probe_answered.is_set():
            self._probes.add(send_probe())
            await aio.wait_for(self._probe_answered, self._patience_s)


def _still_awaited(before: Mapping[int, object], now: Mapping[int, object]) -> list[int]:
    """A busy session uses an id again within seconds, so the packet must be the same one too."""
    return [packet_id for packet_id, packet in before.items() if now.get(packet_id) is packet]
