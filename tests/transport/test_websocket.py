"""WebSocket frames against the `websockets` library, which closes on any breach of RFC 6455."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st
from websockets.asyncio.server import serve
from websockets.frames import Frame, Opcode

from modeldrop.config.settings import Config, Endpoint
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.session import Session
from modeldrop.transport.mqtt.websocket import WebSocket


@given(st.lists(st.sampled_from([0, 1, 125, 126, 65535, 65536]), max_size=4), st.integers(1, 9000))
def test_data_comes_whole_between_pings_however_the_stream_is_cut(sizes, chunk_bytes):
    parts = [(bytes(range(251)) * 300)[:size] for size in sizes]
    frames = [f for part in parts for f in (Frame(Opcode.BINARY, part), Frame(Opcode.PING, b"hi"))]
    stream = memoryview(bytearray(b"".join(frame.serialize(mask=False) for frame in frames)))
    websocket, data, chunk_bytes = WebSocket(), b"", max(chunk_bytes, len(stream) // 200)
    for at in range(0, len(stream), chunk_bytes):
        chunk = stream[at : at + chunk_bytes]
        data += chunk[: websocket.unframe(chunk)]
    assert data == b"".join(parts) and bool(websocket.pong) == bool(sizes)


def test_strict_gateway_gets_its_pongs_when_idle_and_amid_a_large_message(broker):
    pongs, payload = [], bytes(range(256)) * 16_000

    async def gateway(client):
        reader, writer = await asyncio.open_connection("127.0.0.1", broker.port)

        async def down():
            while data := await reader.read(1 << 20):
                await client.send(data)

        async def ping():
            while True:
                pongs.append(await (await client.ping()))

        tasks = [asyncio.create_task(work()) for work in (down, ping)]
        async for data in client:
            writer.write(data)
        for task in tasks:
            task.cancel()
        writer.close()

    async def main():
        async with serve(gateway, "127.0.0.1", 0, subprotocols=["mqtt"]) as server:
            url, heard = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", asyncio.Queue()
            identity = ClientOptions(Endpoint.parse(url), "c")
            session = Session(Config(), identity, heard.put_nowait, max_payload_bytes=1 << 24)
            session.subscribe(["t"])
            await session.connect()
            while len(pongs) < 3:
                await asyncio.sleep(0.01)
            await session.send("t", payload, retain=False)
            assert (await heard.get()).payload == payload and not session.link.closed.done()
            await session.close()

    asyncio.run(asyncio.wait_for(main(), 30))
