"""A listing has every device, or its command says that it may not."""

import asyncio
import json
import threading

import pytest

from modeldrop import Unavailable
from modeldrop.fleet.broker.connection import Connection
from modeldrop.fleet.broker.listing import ListingProof
from modeldrop.transport.mqtt.session import Session
from rigs.broker import Mosquitto
from rigs.other_brokers import Windowed

STATUS = json.dumps({"state": "offline"})


def fill(fleet, count):
    for number in range(count):
        topic = f"modeldrop/devices/d{number}/status"
        fleet.wire.publish(
            topic, STATUS, retain=True, wait=number % 200 == 0 or number == count - 1
        )


@pytest.mark.parametrize("fleet", ["mosquitto-3.1.1", "window-32", "nats", "aedes"], indirect=True)
def test_status_lists_3002_devices(fleet):
    fill(fleet, 3002)
    assert len(json.loads(fleet.cli("status", "--json", "--config", fleet.config).stdout)) == 3002


def test_fleet_that_changes_during_the_listing_is_still_proved_complete(fleet_on):
    fleet, stop = fleet_on(Windowed), threading.Event()
    fill(fleet, 300)

    def churn():
        for number in range(10**9):
            fleet.wire.publish(f"modeldrop/devices/new{number}/status", STATUS, retain=True)
            fleet.wire.publish(f"modeldrop/devices/new{number - 5}/status", b"", retain=True)
            if stop.wait(0.005):
                return

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert sum(name.startswith("d") for name in fleet.client.status()) == 300
    finally:
        stop.set()
        thread.join()


class Message:
    def __init__(self, topic):
        self.topic, self.payload, self.retain = topic, b"-", True


DROPS = {
    "newest": lambda sent, room: sent[:room],
    # EMQX drops from the head of the queue, behind the messages that are in flight.
    "oldest": lambda sent, room: sent[:2] + sent[2:][-(room - 2) :],
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
@pytest.mark.parametrize("stored", range(13))
def test_proof_holds_only_if_the_queue_had_room_to_spare(drop, stored):
    topics, proof = [f"t{n}" for n in range(stored)], ListingProof()
    for topic in drop(topics, 10):
        proof.record(Message(topic))
    if marker := proof.repeat():
        for topic in drop([*topics, marker], 10):
            proof.record(Message(topic))
    assert proof.holds() == (stored < 10)


@pytest.fixture
def capped(fleet_on, monkeypatch):
    """30 devices, on an imitated broker that sends 10 retained messages at once, at any QoS."""
    fleet, receive, round_trip = fleet_on(Mosquitto), Connection._on_message, Connection.round_trip
    room = [10]

    def drop_the_rest(self, message):
        room[0] -= message.retain
        if room[0] >= 0 or not message.retain:
            receive(self, message)

    async def drain(self):
        await round_trip(self)
        room[0] = 10

    monkeypatch.setattr(Connection, "_on_message", drop_the_rest)
    monkeypatch.setattr(Connection, "round_trip", drain)
    monkeypatch.setattr("modeldrop.fleet.admin.prune._QUIET_S", 0.02)
    monkeypatch.setattr(Connection.listing, "__defaults__", (0.02,))
    fill(fleet, 30)
    return fleet


@pytest.mark.parametrize(
    "command",
    [
        lambda client, key, model: client.status(),
        lambda client, key, model: client.history("m"),
        lambda client, key, model: client.prune(),
        lambda client, key, model: client.rollback("m", key=key, to="all"),
        lambda client, key, model: client.promote("m", key=key, from_="groups/g", to="all"),
        lambda client, key, model: client.rollout(model, name="m", key=key, to="all"),
    ],
    ids=["status", "history", "prune", "rollback", "promote", "rollout"],
)
def test_command_that_needs_every_device_refuses_a_cut_listing(capped, affine, command):
    with pytest.raises(Unavailable, match="cut its listing short") as raised:
        command(capped.client, capped.key, affine(2))
    assert raised.value.code == "incomplete_listing"


def test_watch_and_push_say_that_a_listing_is_cut(capped, affine):
    assert "cut its listing short" in next(capped.client.watch()).problem
    notes = []
    capped.push(affine(2), wait=None, on_progress=notes.append)
    assert "cut its listing short" in notes[0].text


def test_broker_whose_subacks_come_late_and_out_of_order_is_listed(fleet_on, monkeypatch):
    fleet, answered = fleet_on(Mosquitto), Session.request_answered

    def delay_subacks(session, packet_id, granted):
        delay_s = 0.8 if session._requests.get(packet_id) else 0
        asyncio.get_running_loop().call_later(delay_s, answered, session, packet_id, granted)

    monkeypatch.setattr(Session, "request_answered", delay_subacks)
    fill(fleet, 3)
    assert len(fleet.client.status()) == 3


def test_marker_that_comes_after_an_overflow_proves_nothing(fleet_on, monkeypatch):
    fleet, subscribe = fleet_on(Mosquitto), Connection.subscribe

    async def overflow_at_marker(self, filters, qos=1):
        self.session.overflows += filters == ["modeldrop/devices/d0/status"]
        await subscribe(self, filters, qos)

    monkeypatch.setattr(Connection, "subscribe", overflow_at_marker)
    fill(fleet, 3)
    with pytest.raises(Unavailable, match="max_queued_messages"):
        fleet.client.status()
