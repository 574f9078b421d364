"""When a session acknowledges what it receives, with no broker."""

import asyncio

import pytest

from modeldrop.config.settings import Config
from rigs.fake_link import FakeSession, WindowedBroker, in_virtual_time


async def connected(config=None, probe_topic="probe"):
    """Messages are dealt with at once, except those that say "slow"."""
    session = FakeSession(config, manual_ack=True, probe_topic=probe_topic)

    def on_message(message):
        session.heard.append(message)
        if message.payload != b"slow":
            session.ack(message.receipt)

    session.on_message = on_message
    await session.connect()
    return session


def count(session, payload):
    return sum(message.payload == payload for message in session.heard)


@in_virtual_time
async def test_acknowledgements_keep_arrival_order():
    session = await connected()
    session.deliver(7, b"slow")
    session.deliver(3)
    assert session.link.acked == []
    session.ack(session.heard[0].receipt)
    assert session.link.acked == [7, 3]


@in_virtual_time
async def test_redelivery_is_not_run_twice_but_another_job_under_its_id_is():
    session = await connected()
    for packet_id in (1, 2):
        session.deliver(packet_id, b"slow")
    link = await session.lose_link()
    session.deliver(1, b"slow", duplicate=True)
    session.deliver(2, b"else", duplicate=True)
    assert [message.payload for message in session.heard] == [b"slow", b"slow", b"else"]
    session.ack(session.heard[0].receipt)
    assert link.acked == [1, 2]


@pytest.mark.parametrize("window", [1, 2, 3, 10, 20, 32, 50, 100, 1000])
@pytest.mark.parametrize("idle_s", [0, 0.05, 60])
@in_virtual_time
async def test_slow_jobs_stop_no_other_whatever_the_window(window, idle_s):
    session = await connected()
    broker = WindowedBroker(session, window)
    broker.send(b"slow")
    await asyncio.sleep(idle_s)
    broker.send(*[b"slow"] * 100, *[b"fast"] * 1500)
    # Where a probe took the last place of an unknown window, the next one finds that out.
    await asyncio.sleep(0.3 if window >= 50 or not idle_s else 2.3)
    assert count(session, b"fast") == 1500


@pytest.mark.parametrize(("window", "jobs"), [(20, 1), (32, 14), (65535, 5000)])
@in_virtual_time
async def test_nothing_is_acknowledged_early_while_the_window_has_room(window, jobs):
    session = await connected()
    WindowedBroker(session, window).send(*[b"slow"] * jobs)
    await asyncio.sleep(30)
    assert count(session, b"slow") == jobs and session.link.acked == []


@in_virtual_time
async def test_probe_that_is_merely_late_costs_a_lone_job_nothing():
    session = await connected()
    session.deliver(1, b"slow")
    await asyncio.sleep(0.02)
    session.link.confirm(0)
    await asyncio.sleep(0.2)
    session.deliver(2, session.link.published[0].payload)
    await asyncio.sleep(1)
    assert session.link.acked == []


@in_virtual_time
async def test_window_that_was_shown_is_used_whole_and_fast_jobs_cost_no_probe():
    session = await connected()
    broker = WindowedBroker(session, 32)
    for _ in range(100):
        broker.send(b"fast")
        await asyncio.sleep(0.02)
    assert broker.probes == 0
    for _ in range(2):
        broker.send(b"slow", *[b"fast"] * 100)
        await asyncio.sleep(5)
    acked = len(session.link.acked)
    broker.send(*[b"slow"] * 29)
    await asyncio.sleep(600)
    assert count(session, b"slow") == 31 and len(session.link.acked) == acked


@pytest.mark.parametrize(("window", "within_s"), [(20, 0.1), (10, 1.2)])
@in_virtual_time
async def test_window_that_shrinks_is_noticed(window, within_s):
    session = await connected()
    broker = WindowedBroker(session, 100)
    broker.send(*[b"fast"] * 100, b"slow", *[b"fast"] * 200)
    await asyncio.sleep(5)
    broker.window = window
    broker.send(b"slow", *[b"fast"] * 200)
    await asyncio.sleep(within_s)
    assert count(session, b"fast") == 500


@pytest.mark.parametrize("probe_topic", ["probe", None])
@in_virtual_time
async def test_jobs_flow_where_no_probe_comes_back(probe_topic):
    session = await connected(probe_topic=probe_topic)
    WindowedBroker(session, 32, echoes=False).send(*[b"slow", *[b"fast"] * 40] * 10)
    await asyncio.sleep(0.2)
    assert count(session, b"fast") == 400


@in_virtual_time
async def test_broker_that_overruns_a_small_window_is_never_owed_a_whole_queue():
    session = await connected()
    WindowedBroker(session, 32).send(b"slow", *[b"fast"] * 100)
    await asyncio.sleep(5)
    link = await session.lose_link()
    WindowedBroker(session, 65535).send(*[b"slow"] * 2000)
    assert len(link.acked) == 1500


@in_virtual_time
async def test_max_unacked_jobs_is_obeyed_with_no_probe():
    session = await connected(Config(limits={"max_unacked_jobs": 5}))
    broker = WindowedBroker(session, 32)
    broker.send(*[b"slow"] * 8)
    await asyncio.sleep(30)
    assert (session.link.acked, broker.probes) == ([1, 2, 3], 0)


@in_virtual_time
async def test_stopping_session_acknowledges_nothing_early():
    session = await connected()
    session.hold_acks()
    WindowedBroker(session, 32).send(*[b"slow"] * 100)
    await asyncio.sleep(30)
    assert session.link.acked == []


@in_virtual_time
async def test_jobs_stay_with_the_broker_while_there_is_no_room_even_to_refuse_them():
    session = await connected()
    session.publish("answer", bytes(5 << 20))
    session.has_room = lambda: False
    session.deliver(1)
    session.has_room = lambda: True
    session.deliver(2)
    link = session.link
    assert not (session.heard or link.acked or link.closed.done())
    link.confirm(0)
    assert "sends again" in await link.closed
    link = await session.lose_link()
    session.deliver(1, duplicate=True)
    assert link.acked == [1]
