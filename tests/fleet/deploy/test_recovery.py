"""Commands after a broker has lost its data or was restored, as docs/recovery.md describes."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from modeldrop import Client, Rejected
from modeldrop.fleet.deploy import draft
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.signing import sign
from rigs import released
from rigs.operating import deployments, retained, states, touched, until_served
from rigs.waiting import until

YEAR_MS = 365 * 86_400_000


def restart(fleet, database=None):
    """Restart the broker, which keeps its data unless it is given another `database`."""
    broker, store = fleet.broker, fleet.broker.folder / "mosquitto.db"
    broker.stop()
    saved = store.read_bytes() if store.exists() else None
    if database is not None:
        store.write_bytes(database) if database else store.unlink(missing_ok=True)
    fleet.said.clear()
    broker.extra = f"persistence true\npersistence_location {broker.folder}/"
    broker.start()
    fleet.rejoin()
    return saved


def saved_now(fleet):
    """A backup of the running broker, in which its devices are online."""
    store = fleet.broker.folder / "mosquitto.db"
    store.unlink(missing_ok=True)
    fleet.broker.process.send_signal(signal.SIGUSR1)
    until(store.exists)  # Mosquitto writes another file, and renames it
    return store.read_bytes()


def until_back(fleet, *names, holding=False):
    def is_back(name):
        report = fleet.latest(f"devices/{name}/models/m")
        ready = fleet.latest(f"devices/{name}/health").get("ready")
        return ready and report and (report.get("held") or not holding)

    until(lambda: all(map(is_back, names)))


def push_a_year_ahead(fleet, monkeypatch, model, **options):
    with monkeypatch.context() as patch:
        ahead = SimpleNamespace(time_ns=lambda: time.time_ns() + YEAR_MS * 1_000_000)
        patch.setattr(draft, "time", ahead)
        return fleet.push(model, **options)


def test_rollback_after_a_restore_goes_back_from_what_serves(fleet, simulate, affine):
    restart(fleet)
    boards = simulate("a", "b")
    fleet.push(affine(2), version="2.0")
    fleet.push(affine(4), version="4.0")
    boards.stop()
    until(lambda: all(d.state == "offline" for d in fleet.client.status().values()))
    backup = restart(fleet)
    boards = simulate("a", "b")
    fleet.push(affine(12), version="12", min_devices=2)
    fleet.push(affine(13), version="13", min_devices=2)
    restart(fleet, backup)
    until_back(fleet, "a", "b", holding=True)
    assert deployments(fleet)["all"]["version"] == "4.0"

    with Client(fleet.broker.url, trust=[f"{fleet.key}.pub"]) as client:
        entries = client.history("m")
    assert [e.version for e in entries] == ["13", "12", "4.0", "2.0"]
    assert "has lost" in entries[0].reason and entries[0].key_id == fleet.key_id
    assert [(e.version, e.state) for e in fleet.client.history("m")][:2] == [
        ("13", "on_devices"),
        ("4.0", "current"),
    ]

    # Restored again, and this time the command is ahead of the devices.
    boards.stop()
    restart(fleet, backup)
    notes = []
    with ThreadPoolExecutor() as pool:
        options = {"key": fleet.key, "to": "all", "min_devices": 2, "on_progress": notes.append}
        going_back = pool.submit(fleet.client.rollback, "m", **options)
        until(lambda: any("waiting up to" in notice.text for notice in notes))
        simulate("a", "b")
        outcome = going_back.result()
    assert outcome.version == "12" and states(outcome) == {"a": "done", "b": "done"}
    said = "\n".join(notice.text for notice in notes)
    assert "the broker has version 4.0, but a" in said and "version 13" in said
    assert "lacks the files of version 12" in said
    assert deployments(fleet)["all"]["rollback"] is True


def test_rollback_is_not_misled_by_a_backup_that_shows_devices_as_online(fleet, simulate, affine):
    restart(fleet)
    boards = simulate("a")
    fleet.push(affine(2), version="2.0")
    fleet.push(affine(4), version="4.0")
    backup = saved_now(fleet)
    fleet.push(affine(12), version="12")
    fleet.push(affine(13), version="13")
    boards.stop()
    restart(fleet, backup)
    assert fleet.client.status()["a"].state == "online"

    with ThreadPoolExecutor() as pool:
        going_back = pool.submit(fleet.client.rollback, "m", key=fleet.key, to="all")
        until(lambda: deployments(fleet)["all"]["version"] == "2.0")
        fleet.wire.messages.clear()
        simulate("a")
        outcome = going_back.result()
    assert outcome.version == "12" and states(outcome) == {"a": "done"}
    assert touched(fleet, "12") == ["a"] and not touched(fleet, "2.0")


def test_versions_pins_and_a_wrong_clock_outlast_the_brokers_disk(
    fleet, simulate, affine, monkeypatch
):
    simulate("a", "b")
    fleet.push(affine(2), version="v1", to="devices/a", pin=True)
    ahead = push_a_year_ahead(fleet, monkeypatch, affine(3), version="v2")
    blobs = retained(fleet, "blobs/#")
    restart(fleet, b"")
    until_back(fleet, "a", "b", holding=True)

    # With the blobs back and no deployment, only what devices hold keeps `prune` off them.
    for topic, data in blobs.items():
        fleet.wire.publish(f"modeldrop/{topic}", data, retain=True)
    assert [(each.cleared, each.skipped) for each in fleet.client.prune()] == [(0, None)]

    with pytest.raises(Rejected, match="version v2 of m already stands for another model"):
        fleet.push(affine(4), version="v2")
    assert not deployments(fleet)
    outcome = fleet.push(affine(4), version="v3")
    assert outcome.sequence == ahead.sequence + 1
    assert states(outcome) == {"a": "pinned", "b": "done"}
    assert [past["version"] for past in deployments(fleet)["all"]["history"]] == ["v2"]
    fleet.client.withdraw("m", key=fleet.key, to="devices/a")
    until_served(fleet, {"a": "v3", "b": "v3"})
    earlier = f"modeldrop/blobs/m/{ahead.release}"
    fleet.wire.publish(earlier, b"", retain=True)
    assert fleet.client.prune()[0].skipped is None


def test_what_a_released_device_cannot_prove_is_refused_with_its_remedy(fleet, affine, monkeypatch):
    released.daemon(fleet)
    ahead = push_a_year_ahead(fleet, monkeypatch, affine(2), version="v1", pin=True)
    restart(fleet, b"")
    until_back(fleet, "old")

    with pytest.raises(Rejected, match=f"add --outrank {ahead.sequence}") as caught:
        fleet.push(affine(3), version="v2")
    assert caught.value.code == "stale" and not retained(fleet, "blobs/#")
    settled = {"key": fleet.key, "to": "all", "outrank": ahead.sequence}
    with pytest.raises(Rejected, match=r"old has version v1, pinned .* \(--to\)"):
        fleet.client.rollback("m", **settled)
    assert not deployments(fleet)
    assert states(fleet.client.withdraw("m", **settled)) == {"old": "done"}
    assert states(fleet.push(affine(3), version="v2")) == {"old": "done"}


def claim_as(fleet, name, sequence, version, held=()):
    """Publish the reports of a device that says it serves what the broker has never had."""
    about = {"version": version, "release": "0" * 64, "target": "all", "sequence": sequence}
    plan = {"runtime": "litert", "variant": "litert", "threads": 1, "workers": 1}
    serving = about | plan | {"key_id": fleet.key_id, "inputs": [], "outputs": []}
    report = {"serving": serving, "update": about | {"phase": "active"}, "seen": {"all": sequence}}
    for topic, payload in [
        ("status", {"state": "offline", "keys": [fleet.key_id]}),
        ("models/m", report | {"held": list(held)}),
    ]:
        fleet.wire.publish(f"modeldrop/devices/{name}/{topic}", json.dumps(payload), retain=True)


def test_one_devices_word_neither_steers_a_push_nor_stops_it_in_silence(fleet, affine):
    huge, notes = 2**53 - 1, []
    forged = Deployment(target="all", model="m", sequence=huge, release="0" * 64, version="v9")
    held = sign(forged, Ed25519PrivateKey.generate()).decode()
    claim_as(fleet, "faulty", huge, "v9", held=["junk", held])
    idle = {"state": "offline", "keys": [fleet.key_id]}
    fleet.wire.publish("modeldrop/devices/idle/status", idle, retain=True)
    options = {"wait": None, "allow_interface_change": True, "on_progress": notes.append}

    outcome = fleet.push(affine(2), version="v1", **options)
    assert outcome.sequence <= time.time() * 1000
    assert not deployments(fleet)["all"]["history"]
    assert any("faulty will pass this over" in n.text and str(huge) in n.text for n in notes)
    with pytest.raises(Rejected, match="no clock gives"):
        fleet.push(affine(2), outrank=huge)

    claim_as(fleet, "faulty", outcome.sequence + 1, "v9")
    with pytest.raises(Rejected, match="faulty says that it serves another release") as caught:
        fleet.push(affine(3), version="v9", **options)
    remedy = int(caught.value.message.rpartition("--outrank ")[2])
    assert fleet.push(affine(3), version="v9", outrank=remedy, **options).state == "published"
