"""Round-trip time and message size, measured with messages that the device sends to itself."""

import contextlib
import secrets
import time

from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.release import MAX_BLOB_BYTES
from modeldrop.tools.doctor.findings import Finding, failed, ok, size, unproved, warning
from modeldrop.transport.mqtt.codec import MAX_PACKET_BYTES
from modeldrop.transport.prober import Prober

_PIECE_BYTES = MAX_BLOB_BYTES + 256  # with a blob's longer topic
_SIZES = (_PIECE_BYTES, 256 << 10, 1 << 20)
_QUICK_S = 0.5
"""If a size takes longer, no larger one is tried: the daemon receives it too, before jobs."""
_TRANSFER_S = 120.0
_ROUNDS = 7
_STALL_S = 0.025  # a delayed ACK takes 40 ms
_REMEDY = (
    "raise the broker's limit (Mosquitto: message_size_limit and max_packet_size), "
    "and max_packet_bytes if the config sets it"
)


class Echoes:
    """QoS 0 throughout, so that nothing is queued for a daemon that is away."""

    def __init__(self, prober: Prober, topic: str) -> None:
        self._prober, self._topic = prober, topic

    async def work(self) -> bool:
        with contextlib.suppress(Unavailable):
            return await self._prober.subscribe(self._topic) and await self._round_trip_s() > 0
        return False

    async def check_round_trip(self) -> Finding:
        """The stall shows as the difference between acknowledging at once and as others do."""
        times: dict[bool, list[float]] = {True: [], False: []}
        for _ in range(_ROUNDS):
            for quick in times:
                self._prober.link.quick_acks = quick
                await self._round_trip_s()  # lets the setting take effect
                times[quick].append(await self._round_trip_s())
        self._prober.link.quick_acks = True
        quick_s, usual_s = (sorted(times[quick])[_ROUNDS // 3] for quick in (True, False))
        if usual_s - quick_s < _STALL_S:
            return ok("round trip", f"{1000 * quick_s:.1f} ms")
        return warning(
            "round trip",
            f"{1000 * quick_s:.1f} ms for modeldrop, but {1000 * usual_s:.0f} ms for other MQTT "
            "clients: the broker holds small packets back",
            "add `set_tcp_nodelay true` to mosquitto.conf, or turn on your broker's TCP_NODELAY",
        )

    async def check_size(self) -> Finding:
        prober, passed = self._prober, 0
        for count in _SIZES:
            began = time.monotonic()
            if not await self._comes_back(count):
                return self._limited(passed, count)
            passed = count
            if time.monotonic() - began > _QUICK_S:
                break
        stated = prober.link.max_packet_bytes
        limit = f"the broker takes {size(stated)}" if stated < MAX_PACKET_BYTES else "no more tried"
        return ok("message size", f"{size(passed)} went through; {limit}")

    async def _comes_back(self, count: int) -> bool:
        prober, sizes, small = self._prober, set[int](), count.bit_length() + 100
        prober.on_message = lambda message: sizes.add(
            message.discarded_bytes or len(message.payload)
        )
        prober.session.publish(self._topic, bytes(count), qos=0)
        # A broker may drop it in silence. A small one behind it shows when to stop waiting.
        prober.session.publish(self._topic, bytes(small), qos=0)
        await prober.until(lambda: sizes & {count, small}, _TRANSFER_S)
        return await prober.until(lambda: count in sizes, prober.timeout_s)

    def _limited(self, passed: int, refused: int) -> Finding:
        stated = self._prober.link.max_packet_bytes
        limit = size(stated) if stated <= refused + 256 else f"less than {size(refused)}"
        if not passed:
            detail = f"a message may have {limit}, and a model comes in pieces of 60 KiB"
            return failed("message size", detail, _REMEDY)
        detail = f"a message may have {limit}: enough for models, but a larger job gets no answer"
        return warning("message size", detail, f"send smaller jobs, or {_REMEDY}")

    async def _round_trip_s(self) -> float:
        """Two messages: the broker holds the second back until the first is acknowledged."""
        prober, began, last = self._prober, time.monotonic(), secrets.token_bytes(8)
        back: list[bytes] = []
        prober.on_message = lambda message: back.append(message.payload)
        # This opens a batch. Sent apart, the second could carry the first echo's acknowledgement.
        prober.link.write(b"")
        prober.session.publish(self._topic, b"-", qos=0)
        prober.session.publish(self._topic, last, qos=0)
        if not await prober.until(lambda: last in back, prober.timeout_s):
            raise Unavailable(Code.BROKER_UNREACHABLE, "a message to ourselves was lost")
        return time.monotonic() - began


def check_stated_size(prober: Prober) -> Finding:
    """For a broker on which the device may send itself nothing."""
    stated = prober.link.max_packet_bytes
    if stated < _PIECE_BYTES:
        detail = f"the broker takes {size(stated)}, and a model comes in pieces of 60 KiB"
        return failed("message size", detail, _REMEDY)
    return unproved(
        "message size",
        "with no message to itself, the device cannot measure this or the round trip",
        "let it read and write its `infer/_probe` topic",
    )
