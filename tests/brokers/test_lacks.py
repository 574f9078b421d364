"""What a broker lacks is named, with its remedy, by doctor, health and the failing command."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from modeldrop import Client, ModeldropError, Rejected
from modeldrop.protocol.model_list import MAX_LISTED_MODELS, listed_models
from rigs import released
from rigs.broker import Mosquitto
from rigs.limits import Limited
from rigs.operating import retained
from rigs.other_brokers import Aedes, Nats, RabbitMq
from rigs.waiting import until

LIST = "modeldrop/all/desired/_models"
V311 = 'mqtt_version = "3.1.1"\n'
QUICK = "health_interval_s = 1\n"
NO_STORE = "mqtt.retained_message_store = rabbit_mqtt_retained_msg_store_noop"


def doctor(fleet, *options, expect=0):
    options = [*options, "--trust", f"{fleet.key}.pub", "--state-dir", fleet.folder, "--json"]
    done = fleet.cli("doctor", "--config", fleet.config, *options, expect=expect)
    findings = json.loads(done.stdout)["findings"]
    about_the_broker = ("features", "sharing", "retained", "permission")
    return {
        f["check"]: f"{f['verdict']}: {f['detail']}: {f['remedy']}"
        for f in findings
        if f["verdict"] in ("warning", "failed") and f["check"] in about_the_broker
    }


def problems(daemon):
    return " ".join(problem["detail"] for problem in daemon.health().get("problems", ()))


def until_reported(daemon, words):
    daemon.until(lambda: words in problems(daemon) and words in daemon.log(), timeout=45)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (partial(Mosquitto, extra="retain_available false"), ""),
        (partial(Mosquitto, extra="retain_available false"), V311),
        (partial(RabbitMq, extra=NO_STORE), ""),
    ],
    ids=["announced", "hangs-up", "rabbitmq-without-a-store"],
)
def test_no_retained_messages(fleet_on, affine, kind, settings):
    fleet = fleet_on(kind, settings)
    assert "retain_available true" in doctor(fleet, expect=1)["retained"]
    for command in (fleet.client.status, lambda: fleet.push(affine(2))):
        with pytest.raises(Rejected, match=r"no retained messages.*turn them on"):
            command()
    if not settings:  # on 3.1.1 Mosquitto hangs up on the device's will, and gives no reason
        until_reported(fleet.daemon("a", QUICK), "no retained messages")


def test_maximum_qos_of_0(fleet_on, affine):
    fleet = fleet_on(partial(Mosquitto, extra="max_qos 0"))
    assert "max_qos 1" in doctor(fleet, expect=1)["features"]
    with pytest.raises(Rejected, match="maximum QoS is 0"):
        fleet.push(affine(2))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Nats, V311), (Aedes, ""), (RabbitMq, "")],
    ids=["nats", "aedes", "rabbitmq"],
)
def test_no_shared_subscriptions(fleet_on, affine, kind, settings):
    fleet = fleet_on(kind, settings)
    a = fleet.daemon("a", settings + QUICK, "--group", "g")
    fleet.push(affine(2))
    unanswered = fleet.client.submit("m", b"{}", group="g", timeout=8)
    found = doctor(fleet, "--group", "g")
    assert "send each job to one device" in found["sharing"] and "permission" not in found
    until_reported(a, "no shared subscriptions")
    with pytest.raises(Rejected, match="no shared subscriptions"):
        unanswered.result()


def test_broker_that_lacks_nothing_gets_no_list_and_keeps_no_probe(fleet_on, affine):
    fleet = fleet_on(Mosquitto)
    assert doctor(fleet) == {}
    assert fleet.client.status() == {} and retained(fleet, "#") == {}
    fleet.push(affine(2), wait=None)
    assert list(retained(fleet, "all/#")) == ["all/desired/m"]


@pytest.fixture(params=[Limited, RabbitMq], ids=["imitated", "rabbitmq"])
def exact_only(request, fleet_on):
    """No list of models or of devices is in any config."""
    return fleet_on(request.param, "max_publishes_per_s = 80\n")


def test_late_device_gets_its_models_where_wildcards_bring_nothing(exact_only, affine):
    fleet = exact_only
    a = fleet.daemon("a", QUICK, "--group", "g", start=False).start(ready=False)
    assert "name `devices`" in doctor(fleet)["retained"]
    a.until(a.is_ready)
    until_reported(a, "has no list of models")

    notes = []
    outcome = fleet.push(affine(2), on_progress=notes.append)
    assert [(d.device, d.state) for d in outcome.devices] == [("a", "done")]
    assert "no retained messages for wildcards" in notes[0].text
    a.until(lambda: "list of models" not in problems(a))
    a.stop()
    fleet.push(affine(3), name="other", to="groups/g", wait=None)
    fleet.push(affine(4), name="own", to="devices/b", wait=None)

    b = fleet.daemon("b", "", "--group", "g")
    b.until(lambda: all(map(b.serving, ("m", "other", "own"))))
    assert [b.ask(m)["outputs"][0]["data"][0] for m in ("m", "other", "own")] == [2, 3, 4]

    with ThreadPoolExecutor() as threads:  # each of these mostly waits for silence
        status = threads.submit(fleet.cli, "status", expect=1)
        pruning = threads.submit(fleet.client.prune)
        with Client(fleet.broker.url, devices=["a", "b"]) as client:
            assert sorted(client.status()["b"].models) == ["m", "other", "own"]
    assert "name the fleet's `devices`" in status.result().stderr
    with pytest.raises(ModeldropError, match="blobs cannot be listed"):
        pruning.result()
    assert "modeldrop/devices/a/models/m" in fleet.client.forget("a")


def test_list_is_only_a_hint_and_the_next_push_mends_it(exact_only, affine):
    fleet = exact_only
    a = fleet.daemon("a")
    fleet.push(affine(2), version="1", to="devices/a")
    too_many = {"models": [f"m{n}" for n in range(MAX_LISTED_MODELS + 1)]}
    for payload in (b"\xff", {"models": ["#", "+/x"]}, too_many, {"models": ["nothing"]}):
        fleet.wire.publish(LIST, payload, retain=True)
    fleet.push(affine(3), version="2", to="devices/a")
    assert a.serving("m") == "2" and a.model("nothing") == {}
    assert listed_models(fleet.wire.retained(LIST)) == {"m", "nothing"}
    assert not any(event["event"] == "refused" for event in a.events())


def test_release_0_1_0_works_beside_the_list(exact_only, affine):
    fleet = exact_only
    old, new = released.daemon(fleet), fleet.daemon("new", QUICK)
    fleet.push(affine(2), version="1", min_devices=2)
    new.stop()
    options = ["--name", "m", "--version", "2", "--probation", "0", "--all", "--no-wait"]
    released.cli(fleet, "push", affine(3), *options)
    new.start()
    until(lambda: (old.serving("m"), new.serving("m")) == ("2", "2"))
    assert "WARNING" not in old.log()
