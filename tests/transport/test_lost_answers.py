"""What a session does when the broker drops its answers, with no broker."""

import asyncio
import contextlib

from modeldrop.config.settings import Config
from modeldrop.device.jobs.backlog import Backlog
from rigs.fake_link import FakeSession, in_virtual_time


@contextlib.asynccontextmanager
async def running():
    session = FakeSession()
    await session.connect()
    task = asyncio.create_task(session.run())
    yield session, session.link
    task.cancel()
    await asyncio.wait([task])


async def answer_probes(session, until):
    """As a broker whose queue has room again. The answers that it dropped stay dropped."""
    async with asyncio.timeout(600):
        while not until():
            if session.link.unsubscribe_ids:
                session.request_answered(session.link.unsubscribe_ids.pop(), [])
            await asyncio.sleep(0.1)


@in_virtual_time
async def test_nothing_goes_again_while_the_link_is_only_slow():
    async with running() as (session, link):
        session.subscribe(["jobs"])
        session.publish("result", b"x")
        await asyncio.sleep(600)
        assert (link.topics, link.subscribed, session.overflows) == (["result"], ["jobs"], 0)


@in_virtual_time
async def test_session_whose_packets_are_answered_sends_no_probe():
    async with running() as (session, link):
        for number in range(100):
            session.publish("result", b"x")
            await asyncio.sleep(1)
            link.confirm(number)
        assert not link.unsubscribe_ids


@in_virtual_time
async def test_messages_go_again_in_order_and_only_the_broker_decides_their_fate():
    async with running() as (session, link):
        fates = []
        for topic in "abc":
            session.publish(topic, b"x", max_attempts=1, done=fates.append)
        link.confirm(1)
        await answer_probes(session, lambda: len(link.topics) > 3)
        assert link.topics == [*"abc", *"ac"] and fates == [None] and session.overflows == 1
        link.confirm(3, reason=0x87)
        link.confirm(4)
        assert [fate and fate.code for fate in fates] == [None, "broker_refused", None]
        assert session.buffered_bytes == 0


@in_virtual_time
async def test_old_retained_message_never_follows_the_one_that_replaced_it():
    async with running() as (session, link):
        for topic, payload in [("status", b"old"), ("other", b"kept"), ("status", b"new")]:
            session.publish(topic, payload, retain=True)
        link.confirm(2)
        await answer_probes(session, lambda: len(link.topics) > 3)
        assert [message.payload for message in link.published[3:]] == [b"kept"]
        link.confirm(3)
        assert session.buffered_bytes == 0


@in_virtual_time
async def test_subscription_is_made_again_if_still_wanted_and_its_refusal_is_heard():
    async with running() as (session, link):
        session.subscribe(["denied", "left"])
        session.unsubscribe(["left"])
        link.unsubscribe_ids.clear()
        await answer_probes(session, lambda: session.overflows)
        assert link.subscribed == ["denied", "left", "denied"]
        session.request_answered(link.subscribe_ids[-1], [False])
        await asyncio.wait_for(session.settled(), 1)
        assert session.denied == {"denied"}


@in_virtual_time
async def test_broker_that_answers_out_of_order_and_late_is_heard_in_the_end():
    async with running() as (session, link):
        later, fates = asyncio.get_running_loop().call_later, []
        link.on_packet = lambda packet: later(30, session.publish_answered, packet.packet_id, 0)
        session.publish("result", b"x", done=fates.append)
        await answer_probes(session, lambda: fates)
        assert fates == [None]


@in_virtual_time
async def test_withdrawn_message_does_not_go_again():
    async with running() as (session, link):
        session.withdraw(session.publish("job", b"x"))
        await answer_probes(session, lambda: not session.buffered_bytes)
        assert link.topics == ["job"]


@in_virtual_time
async def test_message_that_is_never_confirmed_fails_by_name():
    async with running() as (session, _):
        fates = []
        session.publish("ignored", b"x", done=fates.append)
        await answer_probes(session, lambda: fates)
        assert "never confirmed a message on ignored" in fates[0].message


@in_virtual_time
async def test_streams_results_go_on_after_one_that_is_never_confirmed():
    async with running() as (session, link):
        backlog = Backlog(Config(), session)
        backlog.add("first", b"x", 0)
        await answer_probes(session, backlog.problems)
        assert "never confirmed a message on first" in backlog.problems()[0].message
        link.on_packet = lambda packet: session.publish_answered(packet.packet_id, 0)
        backlog.add("second", b"x", 0)
        await answer_probes(session, lambda: not backlog.health().waiting)
        assert link.topics[-2:] == ["first", "second"] and not backlog.problems()


@in_virtual_time
async def test_replaced_retained_message_does_not_go_again_on_a_new_connection():
    session = FakeSession()
    await session.connect()
    for payload in (b"online", b"stopped"):
        session.publish("status", payload, retain=True)
    session.link.confirm(1)
    assert (await session.lose_link()).topics == [] and session.buffered_bytes == 0
