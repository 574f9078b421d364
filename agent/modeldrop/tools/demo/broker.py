"""The embedded broker: amqtt on a free loopback port, in a thread of its own."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from modeldrop.protocol.errors import Code, Rejected

HOST = "127.0.0.1"
MQTT_VERSION = "3.1.1"
"""The only one that amqtt speaks. It leaves a client that tries MQTT 5 waiting."""
_SETTINGS = {
    # We open the socket ourselves, to learn which port was free.
    "listeners": {"default": {"type": "external"}},
    "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
}


@contextlib.contextmanager
def embedded_broker() -> Iterator[int]:
    """Yields its port."""
    try:
        from amqtt.broker import Broker
    except ImportError:
        raise Rejected(
            Code.NOT_FOUND, "the demo needs its embedded broker: pip install 'amqtt>=0.12,<0.13'"
        ) from None
    # It warns of every client that comes and goes.
    logging.getLogger("amqtt").setLevel(logging.CRITICAL)
    listening: Future[Any] = Future()
    finished = threading.Event()

    async def serve() -> None:
        broker = Broker(_SETTINGS)
        await broker.start()

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # amqtt lets this escape when a client hangs up first.
            with contextlib.suppress(OSError):
                await broker.stream_connected(reader, writer, "default")

        server = await asyncio.start_server(accept, HOST, 0)
        listening.set_result(server.sockets[0].getsockname()[1])
        await asyncio.to_thread(finished.wait)
        server.close()
        await broker.shutdown()

    with ThreadPoolExecutor(1, "broker") as thread:
        serving = thread.submit(asyncio.run, serve())
        try:
            wait([listening, serving], return_when=FIRST_COMPLETED)
            if serving.done():
                serving.result()
            yield listening.result()
        finally:
            finished.set()
