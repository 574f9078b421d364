"""A Mosquitto held to AWS IoT Core's published limits. It imitates the limits, not the service.

Mosquitto enforces the message size and the QoS. A proxy in front of it does the rest, and notes
in `breaches` each thing that the real service would have punished.
"""

import asyncio
import contextlib
import threading
import time

from rigs.broker import Mosquitto

MESSAGE_BYTES, TOPIC_LEVELS, SUBSCRIPTIONS, FILTERS_PER_PACKET = 128 * 1024, 8, 50, 8
PUBLISHES_PER_S, BYTES_PER_S = 100, 512 * 1024
_CONNECT, _PUBLISH, _SUBSCRIBE, _UNSUBSCRIBE = 1, 3, 8, 10


class Limited:
    """`url` leads through the proxy, and `port` straight to Mosquitto, for the test's own eyes."""

    def __init__(self, folder):
        self._mosquitto = Mosquitto(folder, f"max_packet_size {MESSAGE_BYTES}\nmax_qos 1")
        self.port, self.log, self.breaches = self._mosquitto.port, self._mosquitto.log, []
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)])
        self._thread.start()
        assert started.wait(30)

    def stop(self):
        self._stop()
        self._thread.join()
        self._mosquitto.stop()

    async def _serve(self, started):
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        self._stop = lambda: loop.call_soon_threadsafe(stopping.set)
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        started.set()
        await stopping.wait()
        server.close()

    async def _relay(self, from_client, to_client):
        from_broker, to_broker = await asyncio.open_connection("127.0.0.1", self.port)
        relay = _Relay(self.breaches, to_client, to_broker)
        tasks = [asyncio.create_task(c) for c in (relay.up(from_client), relay.down(from_broker))]
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        to_client.close()
        to_broker.close()
        for ended in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(ended, Exception) and not isinstance(ended, EOFError | OSError):
                self.breaches.append(repr(ended))


class Breach(Exception):
    """Ends the connection."""


class _Allowance:
    def __init__(self, per_s):
        self._per_s, self._left, self._at = per_s, per_s, time.monotonic()

    def spend(self, amount):
        """Return how many seconds too early this was."""
        now = time.monotonic()
        self._left = min(self._per_s, self._left + (now - self._at) * self._per_s) - amount
        self._at = now
        return max(0, -self._left / self._per_s)


class _Relay:
    def __init__(self, breaches, to_client, to_broker):
        self._breaches, self._to_client, self._to_broker = breaches, to_client, to_broker
        self._v5, self._filters, self._held = False, set(), []

    async def up(self, stream):
        publishes, volume = _Allowance(PUBLISHES_PER_S), _Allowance(BYTES_PER_S)
        while True:
            head, body = await _packet(stream)
            await asyncio.sleep(volume.spend(len(body)))
            kind = head[0] >> 4
            if kind == _CONNECT:
                self._v5 = body[6] == 5
            elif kind in (_SUBSCRIBE, _UNSUBSCRIBE):
                self._note_filters(kind, body)
            elif kind == _PUBLISH:
                topic = _text(body, 0)[0]
                if topic.count("/") >= TOPIC_LEVELS or len(body) > MESSAGE_BYTES or head[0] & 4:
                    raise Breach(f"too deep, too large or QoS 2: {topic}")
                if publishes.spend(1):
                    self._breaches.append(f"published too fast: {topic}")
                    continue
            self._to_broker.write(head + body)

    async def down(self, stream):
        publishes, volume = _Allowance(PUBLISHES_PER_S), _Allowance(BYTES_PER_S)
        while True:
            head, body = await _packet(stream)
            if head[0] >> 4 != _PUBLISH:
                self._release()
                self._to_client.write(head + body)
                continue
            topic, at = _text(body, 0)
            if head[0] & 1 and topic not in self._filters:
                if head[0] & 2:
                    self._to_broker.write(b"\x40\x02" + body[at : at + 2])
            elif publishes.spend(1):
                self._breaches.append(f"asked for messages too fast: {topic}")
            else:
                await asyncio.sleep(volume.spend(len(body)))
                # No order: messages that come within 2 ms of each other leave in reverse.
                if not self._held:
                    asyncio.get_running_loop().call_later(0.002, self._release)
                self._held.append(head + body)

    def _release(self):
        while self._held and not self._to_client.is_closing():
            self._to_client.write(self._held.pop())

    def _note_filters(self, kind, body):
        at, filters = 3 + body[2] if self._v5 else 2, set()
        while at < len(body):
            one, at = _text(body, at)
            filters.add(one)
            at += kind == _SUBSCRIBE
        self._filters = self._filters | filters if kind == _SUBSCRIBE else self._filters - filters
        if len(filters) > FILTERS_PER_PACKET or len(self._filters) > SUBSCRIPTIONS:
            raise Breach(f"{len(filters)} filters at once, and {len(self._filters)} in all")


async def _packet(stream):
    head = await stream.readexactly(2)
    while head[-1] & 0x80:
        head += await stream.readexactly(1)
    size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[1:]))
    return head, await stream.readexactly(size)


def _text(body, at):
    end = at + 2 + int.from_bytes(body[at : at + 2])
    return body[at + 2 : end].decode(), end
