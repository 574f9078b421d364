import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modeldrop import Client, Rejected
from modeldrop.fleet.broker.connection import Connection
from modeldrop.transport.mqtt import session
from rigs.link import PoorLink
from rigs.operating import retained, until_served
from rigs.waiting import until


@pytest.fixture
def big(affine):
    return lambda scale, seed=None: affine(scale, padding_bytes=300_000, seed=seed or scale)


def test_prune_keeps_what_a_deployment_a_history_or_a_device_reaches(fleet, simulate, big):
    sleeper = simulate("sleeper")
    fleet.push(big(2), version="served")
    sleeper.stop()
    fleet.push(big(3), version="gone", wait=None)
    fleet.client.remove("m", key=fleet.key, to="all", wait=None)
    fleet.push(big(4), version="earlier", wait=None)
    fleet.push(big(5), version="current", wait=None)
    before = retained(fleet, "blobs/#")
    assert "to clear" in fleet.cli("prune", "--dry-run").stdout
    assert retained(fleet, "blobs/#") == before

    (result,) = fleet.client.prune()
    after = retained(fleet, "blobs/#")
    assert (result.kept, result.cleared) == (len(after), len(before) - len(after))
    assert 300_000 < result.cleared_bytes < 310_000
    assert all(
        before[topic][-1000:] in big(3).read_bytes()
        for topic in before.keys() - after.keys()
        if len(before[topic]) > 10_000
    )
    simulate("new")
    until_served(fleet, {"sleeper": "served", "new": "current"})
    fleet.client.rollback("m", key=fleet.key, to="all")


def test_prune_leaves_alone_a_push_that_is_uploading(fleet, simulate, big):
    simulate("a")
    uploading, pruned = threading.Event(), threading.Event()

    def stall(notice):
        if notice.kind == "upload" and notice.done == notice.total:
            uploading.set()
            assert pruned.wait(60)

    with ThreadPoolExecutor() as pool:
        pushing = pool.submit(fleet.push, big(2), on_progress=stall)
        assert uploading.wait(60)
        try:
            assert "a push is running" in fleet.cli("prune", expect=1).stdout
        finally:
            pruned.set()
        assert pushing.result().state == "done"
    assert not retained(fleet, "pending/#") and fleet.client.prune()[0].cleared == 0


def test_push_that_begins_as_prune_clears_its_blobs_gets_them_back(
    fleet, simulate, big, monkeypatch
):
    fleet.push(big(2), version="v1", wait=None)
    fleet.client.remove("m", key=fleet.key, to="all", wait=None)
    retain, begun = Connection.retain, []

    async def at_the_worst_moment(connection, topic, payload, props=b""):
        # Past prune's last look for a push, and ahead of its first clearing.
        if "/blobs/" in topic and not payload and not begun:
            begun.append(True)
            fleet.push(big(2), version="v1", wait=None)
        await retain(connection, topic, payload, props)

    monkeypatch.setattr(Connection, "retain", at_the_worst_moment)
    with Client(fleet.broker.url) as other:
        (result,) = other.prune()
    assert begun and (result.cleared, result.skipped) == (0, "a push is running")
    simulate("a")
    until_served(fleet, {"a": "v1"})


def unheard_push(fleet, link, model):
    """Push while nothing passes to `link`'s client, as when Mosquitto's queue for it is full."""
    link.tamper = lambda data: b""

    def push():
        fleet.push(model, version="new", wait=None)
        link.tamper = lambda data: data

    return asyncio.get_running_loop().run_in_executor(None, push)


def test_prune_puts_blobs_back_if_the_broker_drops_its_confirmations_and_word_of_a_push(
    fleet, simulate, big, monkeypatch
):
    fleet.push(big(2), version="old", wait=None)
    fleet.client.remove("m", key=fleet.key, to="all", wait=None)
    retain, pushes = Connection.retain, []

    async def overflow(connection, topic, payload, props=b""):
        if "/blobs/" in topic and not payload and not pushes:
            pushes.append(unheard_push(fleet, link, big(2)))
        await retain(connection, topic, payload, props)

    monkeypatch.setattr(Connection, "retain", overflow)
    monkeypatch.setattr(session, "PATIENCE_S", 0.5)
    with PoorLink(fleet.broker.port) as link, Client(link.url) as other:
        (result,) = other.prune()
    assert result.cleared == 0 and "max_queued_messages" in result.skipped
    simulate("a")
    until_served(fleet, {"a": "new"})


@pytest.mark.parametrize("listed", ["blobs", "pending"])
def test_prune_keeps_a_push_that_it_missed_during_a_listing(
    fleet, simulate, big, monkeypatch, listed
):
    fleet.push(big(2), version="old", wait=None)
    subscribe, pushes = Connection.subscribe, []

    async def overflow(connection, filters, qos=1):
        if f"modeldrop/{listed}/+/+" in filters and not pushes:
            pushes.append(unheard_push(fleet, link, big(3)))
        await subscribe(connection, filters, qos)

    monkeypatch.setattr(Connection, "subscribe", overflow)
    with PoorLink(fleet.broker.port) as link, Client(link.url) as other:
        (result,) = other.prune()
    assert pushes and result.cleared == 0
    simulate("a")
    until_served(fleet, {"a": "new"})


def test_prune_clears_what_it_saw_of_more_blobs_than_the_broker_lists(fleet, big, monkeypatch):
    fleet.push(big(2), wait=None)
    fleet.client.remove("m", key=fleet.key, to="all", wait=None)
    before, subscribe = retained(fleet, "blobs/#"), Connection.subscribe

    async def overflow(connection, filters, qos=1):
        connection.session.overflows += filters == ["modeldrop/blobs/+/+"]
        await subscribe(connection, filters, qos)

    monkeypatch.setattr(Connection, "subscribe", overflow)
    result, rest = fleet.client.prune()
    assert result.cleared == len(before) > 0 and "prune again" in rest.skipped
    assert not retained(fleet, "blobs/#")


def test_prune_refuses_what_it_cannot_be_sure_of(fleet, big):
    fleet.push(big(2), wait=None)
    before = retained(fleet, "blobs/#")
    for topic, payload, why in [
        ("devices/a/models/m", b"{", "the report of a cannot be read"),
        ("all/desired/m", b"junk", "the deployment on all"),
    ]:
        fleet.wire.publish(f"modeldrop/{topic}", payload, retain=True)
        assert why in fleet.client.prune()[0].skipped
        fleet.wire.publish(f"modeldrop/{topic}", b"", retain=True)
    assert "no deployment or device is in sight" in fleet.client.prune()[0].skipped
    with (
        Client(fleet.broker.url, models=["m"]) as listed,
        pytest.raises(Rejected, match="wildcard"),
    ):
        listed.prune()
    until(lambda: retained(fleet, "blobs/#") == before)


def test_killed_push_does_not_block_prune(fleet, background, affine):
    push = background("push", affine(2), "--name", "m", "--all", "--timeout", 600)
    until(lambda: retained(fleet, "all/desired/m"), what=push.err)
    assert retained(fleet, "pending/m/+")
    push.kill()
    until(lambda: not retained(fleet, "pending/#"))
    assert fleet.client.prune()[0].skipped is None
