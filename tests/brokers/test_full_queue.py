"""When its queue for a client is full, Mosquitto drops every packet, its own answers included."""

import json
import re
import threading
import time
from functools import partial

import pytest

from modeldrop import Client, Unavailable
from rigs import models
from rigs.broker import Mosquitto
from rigs.link import PoorLink
from rigs.load import Load, tensor_job

QUEUE = 40
# The sockets' buffers take some megabytes before the broker's own queue begins to fill.
PADDING = " " * 200_000


@pytest.fixture
def fleet(fleet_on):
    made = fleet_on(partial(Mosquitto, extra=f"max_queued_messages {QUEUE}"))
    yield made
    assert re.search("are being dropped for client (modeldrop|pi)", made.broker.log())


def status_over_a_slow_link(fleet, devices, reports):
    for number in range(devices):
        for kind, report in reports.items():
            topic = f"modeldrop/devices/d{number}/{kind}"
            fleet.wire.publish(topic, json.dumps(report) + PADDING, retain=True)
    with PoorLink(fleet.broker.port, 100e6) as link, Client(link.url) as client:
        return client.status()


def test_fleet_is_listed_whole_if_each_kind_of_report_fits_the_queue(fleet):
    health = {"time": 1, "interval_s": 30, "ready": True}
    reports = {"status": {"state": "offline"}, "health": health, "models/m": {}}
    listed = status_over_a_slow_link(fleet, QUEUE - 5, reports).values()
    assert len(listed) == QUEUE - 5
    assert all(device.status and device.health and device.models for device in listed)


def test_fleet_that_does_not_fit_is_refused_with_the_remedy(fleet):
    with pytest.raises(Unavailable, match="max_queued_messages") as raised:
        status_over_a_slow_link(fleet, 4 * QUEUE, {"status": {"state": "offline"}})
    assert raised.value.code == "incomplete_listing"


def test_device_goes_on_answering_after_a_flood_cost_it_its_confirmations(fleet):
    flowing = threading.Event()
    flowing.set()
    with PoorLink(fleet.broker.port) as link:
        link.tamper = lambda data: flowing.wait() and data
        pi = fleet.daemon("pi", "health_interval_s = 1", broker=link.url)
        fleet.push(models.slow(fleet.folder / "slow.tflite"))
        worker, job = pi.workers()[0], tensor_job("n", "INT32", [1])
        worker.suspend()
        with Load(fleet.broker.port, "pi", "m", lambda _: job, window=30, limit=30) as load:
            pi.until(lambda: pi.health()["models"].get("m", {}).get("queue", 0) > 20)
            flowing.clear()
            # The kernel takes a little more some moments after it first stops, so this repeats.
            for _ in range(4):
                for _ in range(3 * QUEUE):
                    fleet.wire.publish("modeldrop/devices/pi/infer/absent", PADDING, qos=0)
                fleet.wire.publish("elsewhere", b"")
                time.sleep(0.2)
            worker.resume()
            # Mosquitto lets a client have 20 messages in flight, and health takes some of those.
            load.progress(10)
            flowing.set()
        assert not load.errors() and pi.ask("m", job)["outputs"][0]["data"] == [1]
        pi.until(lambda: "messages unconfirmed" in pi.log())
        assert "disconnected" not in pi.log()
