"""What a session does with the messages that it publishes, with no broker."""

import asyncio

import pytest

from modeldrop.config.settings import Config
from rigs.fake_link import FakeSession, in_virtual_time


async def connected(config=None, **link):
    session = FakeSession(config, link)
    await session.connect()
    return session, session.link


@in_virtual_time
async def test_no_more_are_in_flight_than_the_broker_takes_and_order_is_kept():
    session, link = await connected(window=2)
    for topic in "abcd":
        session.publish(topic, b"x")
    assert link.topics == ["a", "b"]
    link.confirm(1)
    assert link.topics == ["a", "b", "c"]


@in_virtual_time
async def test_message_that_is_too_large_or_refused_fails_alone():
    (session, link), fates = await connected(Config(max_packet_bytes=2000)), []
    for topic, size in (("large", 2000), ("refused", 1), ("fine", 1)):
        session.publish(topic, bytes(size), done=fates.append)
    link.confirm(0, reason=0x87)
    link.confirm(1)
    assert [fate and fate.code for fate in fates] == ["too_large", "broker_refused", None]
    assert link.topics == ["refused", "fine"] and session.buffered_bytes == 0


@in_virtual_time
async def test_only_the_message_that_ends_connections_takes_the_blame():
    (session, link), fates = await connected(), {}
    for topic in ("before", "poison", "after"):
        session.publish(topic, b"x", max_attempts=2, done=lambda e, t=topic: fates.update({t: e}))
    link = await session.lose_link()
    session.publish("at most once", b"x", qos=0)
    assert link.topics == ["before"]
    link.confirm(0)
    assert link.topics == ["before", "poison"]
    link = await session.lose_link()
    link.confirm(0)
    assert link.topics == ["after", "at most once"]
    assert [topic for topic, error in fates.items() if error] == ["poison"] and len(fates) == 3


@pytest.mark.parametrize(("for_job", "at_once"), [(True, True), (False, False)])
@in_virtual_time
async def test_hang_up_over_an_answer_causes_no_back_off(for_job, at_once):
    session, _ = await connected()
    running = asyncio.create_task(session.run())
    session.publish("poison", b"x", max_attempts=3, for_job=for_job)
    for _ in range(10):
        if session.link:
            session.link.close("the broker hung up")
        await asyncio.sleep(0.001)
    running.cancel()
    # Once the answer is given up, a connection that ends is waited for as usual.
    assert len(session.links) == (4 if at_once else 1)


@in_virtual_time
async def test_withdrawn_message_is_never_sent_again_and_frees_its_memory():
    (session, link), fates = await connected(window=1), []
    sent, unsent = (session.publish(topic, bytes(5 << 20), done=fates.append) for topic in "ab")
    assert session.withdraw(unsent) and not session.withdraw(sent)
    link = await session.lose_link()
    assert (link.topics, fates, session.buffered_bytes, session.congested) == ([], [], 0, False)


@in_virtual_time
async def test_producers_wait_while_megabytes_are_unconfirmed():
    (session, link), woken = await connected(), []
    session.on_writable = lambda: woken.append(True)
    session.publish("a", bytes(5 << 20))
    assert session.congested and not woken
    link.confirm(0)
    assert not session.congested and woken


@pytest.mark.parametrize(
    ("lacks", "refused"),
    [("shared_subscriptions", "$share/g/a"), ("wildcard_subscriptions", "a/+")],
)
@in_virtual_time
async def test_filter_that_the_broker_cannot_serve_is_named_and_not_sent(lacks, refused):
    session, link = await connected(**{lacks: False})
    session.subscribe([refused, "plain"])
    assert link.subscribed == ["plain"] and session.denied == {refused}
    (problem,) = session.problems()
    assert f"no {lacks.replace('_', ' ')}" in problem.message


@in_virtual_time
async def test_message_behind_a_stalled_socket_can_still_be_withdrawn():
    session = FakeSession()
    await session.connect()
    link = session.link
    session.publish("first", b"x")
    link.backlog_bytes = 5 << 20
    unwanted = session.publish("unwanted", b"x")
    session.publish("last", b"x")
    assert session.withdraw(unwanted)
    link.backlog_bytes = 0
    link.confirm(0)
    assert link.topics == ["first", "last"]
