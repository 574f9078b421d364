"""Finding the packets that a broker has read and will never answer.

While its queue for a client is full, Mosquitto drops every packet for that client, PUBACK and
SUBACK included, and keeps the connection. A timeout cannot tell that from a slow link. So an answer
counts as lost only some time after the broker has answered a packet that was sent later.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping

from modeldrop import aio

PATIENCE_S = 4.0
_MAX_GRACE_S = 64.0


class LostAnswers:
    """Watches one kind of packet."""

    def __init__(self, patience_s: float, on_lost: Callable[[list[int]], None]) -> None:
        self._patience_s = self._grace_s = patience_s
        self._on_lost = on_lost
        self._lost = deque[int](maxlen=256)
        self._probes: set[int] = set()
        self._probe_answered = asyncio.Event()
        self._slot = aio.Slot()

    def start(self, awaited: Mapping[int, object], send_probe: Callable[[], int]) -> None:
        """For one connection. `awaited` has its unanswered packets by id, and is read live."""
        self._slot.start(lambda: self._watch(awaited, send_probe))

    def stop(self) -> None:
        self._slot.cancel()

    def unexpected_answer(self, packet_id: int) -> None:
        """Call it for each answer to a packet that the session does not await."""
        if packet_id in self._probes:
            self._probe_answered.set()
        elif packet_id in self._lost:
            # This broker answers out of order, so it gets longer from now on.
            self._lost.clear()
            self._grace_s = min(4 * self._grace_s, _MAX_GRACE_S)

    async def _watch(self, awaited: Mapping[int, object], send_probe: Callable[[], int]) -> None:
        while True:
            before = dict(awaited)
            await asyncio.sleep(self._patience_s)
            if _still_awaited(before, awaited):
                await self._round_trip(send_probe)
                await asyncio.sleep(self._grace_s)
                if lost := _still_awaited(before, awaited):
                    self._lost.extend(lost)
                    self._on_lost(lost)

    async def _round_trip(self, send_probe: Callable[[], int]) -> None:
        """A probe's answer may be dropped too, so probes go on until one is answered."""
        self._probes.clear()
        self._probe_answered.clear()
        backoff = aio.Backoff(self._patience_s, PATIENCE_S)
        while not self._probe_answered.is_set():
            self._probes.add(send_probe())
            await aio.wait_for(self._probe_answered, backoff.next_s())


def _still_awaited(before: Mapping[int, object], now: Mapping[int, object]) -> list[int]:
    """A busy session uses an id again within seconds, so the packet must be the same one too."""
    return [packet_id for packet_id, packet in before.items() if now.get(packet_id) is packet]
