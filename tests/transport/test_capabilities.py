"""A session on a Mosquitto that lacks things, or that keeps few messages in flight."""

import asyncio

import pytest

from modeldrop import Rejected
from modeldrop.config.settings import Config, Endpoint
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.session import Session
from rigs.broker import Mosquitto
from rigs.corpus import ROOT
from rigs.link import PoorLink


async def connected(url, heard, config=None, **options):
    identity = ClientOptions(Endpoint.parse(url), "c", will=lambda: ("gone", b"yes"))
    session = Session(config or Config(), identity, heard.append, max_payload_bytes=999, **options)
    session.subscribe(["t/#"])
    await session.connect()
    await session.settled()
    return session


async def round_trip(session):
    session.unsubscribe(["nothing"])
    await session.settled()


@pytest.mark.parametrize(
    ("setting", "announced", "remedy"),
    [
        ("retain_available false", {"retain": False}, "retain_available true"),
        ("max_qos 0", {"max_qos": 0}, "max_qos 1"),
        ("max_packet_size 300", {"max_packet_bytes": 300}, "max_packet_size"),
    ],
)
def test_what_the_broker_lacks_is_named_and_ends_no_connection(
    tmp_path, setting, announced, remedy
):
    async def main():
        heard = []
        session = await connected(broker.url, heard)
        assert session.capabilities == Capabilities(**announced)
        with pytest.raises(Rejected, match=remedy):
            await session.send("t/strict", bytes(400), retain=True)
        session.publish("t/lenient", b"x", retain=True)
        await session.flushed()
        await round_trip(session)
        assert [message.topic for message in heard] == ["t/lenient"]
        named = [remedy in str(problem) for problem in session.problems()]
        assert named == ([] if "max_packet_bytes" in announced else [True])
        await session.close()

    broker = Mosquitto(tmp_path, setting)
    try:
        asyncio.run(asyncio.wait_for(main(), 30))
    finally:
        broker.stop()


def test_shipped_config_lifts_the_packet_limit_of_mosquitto_2_1(tmp_path):
    async def main():
        heard = []
        session = await connected(broker.url, heard)
        await session.send("t/large", bytes(17 << 20), retain=False)
        await round_trip(session)
        await session.close()
        return heard[0].discarded_bytes

    shipped = (ROOT / "configs/mosquitto/broker.conf").read_text().splitlines()
    # The first line gives Mosquitto 2.0 the default of 2.1.
    limits = ["max_packet_size 2000000", *(line for line in shipped if line.startswith("max_"))]
    broker = Mosquitto(tmp_path, "\n".join(limits))
    try:
        assert asyncio.run(asyncio.wait_for(main(), 30)) == 17 << 20
    finally:
        broker.stop()


def test_proxy_holds_the_broker_to_its_window(broker):
    async def main():
        heard, config = [], Config(limits={"max_unacked_jobs": 1000})
        session = await connected(link.url, heard, config, manual_ack=True)
        for _ in range(100):
            session.publish("t/a", b"x")
        await session.flushed()
        await round_trip(session)
        await session.close()
        return len(heard)

    with PoorLink(broker.port, window=32, delay_s=0.005) as link:
        assert asyncio.run(asyncio.wait_for(main(), 30)) == 32
