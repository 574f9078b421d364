"""A list of brokers, of which the first goes away and comes back."""

import asyncio
import json

import pytest

from modeldrop import Client, Unavailable
from modeldrop.config.settings import Config, Endpoint
from modeldrop.transport.mqtt import session as sessions
from modeldrop.transport.mqtt.connect import ClientOptions
from rigs.broker import Mosquitto, Wire, free_port
from rigs.waiting import until


@pytest.fixture
def spare(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_FIRST_RETURN_S", 0.05)
    mosquitto = Mosquitto(tmp_path / "spare")
    mosquitto.wire = Wire(mosquitto.port)
    yield mosquitto
    mosquitto.wire.close()
    mosquitto.stop()


async def eventually(condition):
    await asyncio.to_thread(until, condition)


async def running(urls, heard, drain_s=60, **options):
    config = Config(limits={"drain_timeout_s": drain_s, "max_unacked_jobs": 100})
    identity = ClientOptions.of([Endpoint.parse(url) for url in urls], "c", **options)
    session = sessions.Session(
        config, identity, heard.append, max_payload_bytes=999, manual_ack=True
    )
    session.subscribe(["jobs"])
    session.task = asyncio.create_task(session.run())
    await eventually(lambda: session.link)
    await session.settled()
    return session


def test_jobs_from_the_fallback_are_answered_and_acknowledged_there(broker, spare):
    async def main():
        heard = []
        session = await running([broker.url, spare.url], heard, persistent=True)
        assert str(session.endpoint) == spare.url
        spare.wire.publish("jobs", b"in hand")
        await eventually(lambda: heard)
        broker.start()
        await eventually(lambda: " as c " in broker.log())
        spare.wire.publish("jobs", b"while leaving")
        await eventually(lambda: len(heard) == 2)
        for job in heard:
            session.publish("answers", job.payload, done=lambda _, j=job: session.ack(j.receipt))
        await eventually(lambda: session.link and str(session.endpoint) == broker.url)
        await eventually(lambda: len(spare.wire.on("answers")) == 2)

        # The fallback sends nothing twice, and has kept what came while we were away.
        spare.wire.publish("jobs", b"while away")
        broker.stop()
        await eventually(lambda: len(heard) > 2)
        assert [job.payload for job in heard] == [b"in hand", b"while leaving", b"while away"]

    broker.stop()
    spare.wire.subscribe("answers")
    asyncio.run(main())


def test_job_that_outlasts_the_move_is_not_acknowledged_to_the_other_broker(broker, spare):
    async def main():
        heard = []
        session = await running([broker.url, spare.url], heard, 0.1, persistent=True)
        spare.wire.publish("jobs", b"slow")
        await eventually(lambda: heard)
        broker.start()
        await eventually(lambda: session.link and str(session.endpoint) == broker.url)
        await session.send("jobs", b"new", retain=False)
        await eventually(lambda: len(heard) == 2)
        assert heard[0].packet_id == heard[1].packet_id
        session.ack(heard[0].receipt)
        session.task.cancel()
        await asyncio.wait([session.task])
        for mosquitto, unanswered in ((broker, b"new"), (spare, b"slow")):
            again = []
            await running([mosquitto.url], again, persistent=True)
            await eventually(lambda again=again: again)
            assert again[0].payload == unanswered

    broker.stop()
    asyncio.run(main())


def test_reconnect_renews_the_will_without_publishing_it_and_brings_retained_again(spare):
    async def main():
        heard, wills = [], [b"old"]
        session = await running([spare.url], heard, will=lambda: ("will", wills[-1]))
        await eventually(lambda: len(heard) == 1)
        wills.append(b"new")
        session.reconnect()
        await eventually(lambda: len(heard) == 2)
        session.link.close("cut")
        assert (await asyncio.to_thread(spare.wire.first, "will")).payload == b"new"

    spare.wire.publish("jobs", b"kept", retain=True)
    spare.wire.subscribe("will")
    asyncio.run(main())


def test_session_that_has_retained_something_stays_with_that_broker(broker, spare):
    async def main():
        session = await running([broker.url, spare.url], [])
        await session.send("blob", b"1", retain=True)
        broker.stop()
        await eventually(lambda: session.error)
        assert (session.link, str(session.endpoint)) == (None, broker.url)

    asyncio.run(main())


def test_session_returns_as_soon_as_a_peer_has_reached_the_first_broker(broker, spare, monkeypatch):
    async def main():
        session = await running([broker.url, spare.url], [])
        broker.start()
        identity = ClientOptions(Endpoint.parse(broker.url), "peer")
        peer = sessions.Session(Config(), identity, print, max_payload_bytes=0)
        peer.peers = [peer, session]
        await peer.connect()
        await eventually(lambda: str(session.endpoint) == broker.url)
        await peer.close()

    monkeypatch.setattr(sessions, "_FIRST_RETURN_S", 3600)
    broker.stop()
    asyncio.run(main())


def test_error_gives_the_reason_for_each_broker():
    urls = [f"mqtt://127.0.0.1:{free_port()}" for _ in range(2)]
    with Client(urls) as client, pytest.raises(Unavailable, match=".*".join(urls)):
        client.status()


def test_device_serves_on_the_fallback_and_returns(fleet, spare, affine):
    urls = [fleet.broker.url, spare.url]
    pi = fleet.daemon(broker=",".join(urls))
    fleet.broker.stop()
    spare.wire.subscribe(status := "modeldrop/devices/pi/status")
    spare.wire.first(status)
    with Client(urls) as client:
        client.push(affine(2), key=fleet.key, to="all", name="m", probation=0, wait="active")
        assert client.infer("m", b"[1,2,3,4]", device="pi").outputs["y"].sum() == 20
    fleet.broker.start()
    fleet.rejoin()
    pi.until(lambda: pi.serving("m"))
    pi.until(lambda: pi.log().count(f"pi-jobs: connected to {urls[0]}") == 2)
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    until(lambda: json.loads(spare.wire.on(status)[-1].payload)["state"] == "offline")
