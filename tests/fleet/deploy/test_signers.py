"""Several keys, the fleet's keys, and devices that hold updates."""

import json

import pytest

from modeldrop import Client, Rejected
from modeldrop.config.keys import generate_key, load_private_key, load_public_key
from modeldrop.protocol.signing import add_signatures, encode_public_key, sign
from modeldrop.protocol.trust import FleetKeys
from rigs.bundles import Key, fleet_keys
from rigs.operating import deployments, retained, states, until_served


def test_each_key_signs_and_a_device_may_demand_two(fleet, simulate, affine, failure, tmp_path):
    second = tmp_path / "second.key"
    second_id, both = generate_key(second), [fleet.key, second]
    simulate("new", trust=[f"{second}.pub"])
    simulate("strict", trust=[{"key": f"{key}.pub", "signatures": 2} for key in both])
    alone = failure(fleet.push, affine(2), version="v1").outcome
    assert {d.device: d.code for d in alone.devices} == {
        "new": "untrusted_key",
        "strict": "too_few_signatures",
    }
    assert fleet.key_id in alone.devices[0].detail

    options = {"name": "m", "version": "v1", "to": "all", "probation": 0, "timeout": 600}
    halted = failure(fleet.client.rollout, affine(2), key=fleet.key, **options)
    assert halted.code == "too_few_signatures" and "have yet to go back" not in halted.message
    assert states(halted.outcome) == {"new": "skipped", "strict": "failed"}

    keys = ["--key", fleet.key, "--key", second]
    fleet.cli("push", affine(2), "--name", "m", "--version", "v1", "--all", *keys)
    until_served(fleet, {"new": "v1", "strict": "v1"})
    signatures = json.loads(retained(fleet, "all/desired/m")["all/desired/m"])["signatures"]
    assert [each["keyid"] for each in signatures] == [fleet.key_id, second_id]


def test_history_goes_on_under_the_fleets_keys_and_not_under_a_revoked_one(fleet, affine, tmp_path):
    old, new, admin = fleet.key, tmp_path / "new.key", tmp_path / "admin.key"
    generate_key(new), generate_key(admin)

    def publish_keys(version, trusted, by=admin, **fields):
        admins, *keys = (
            encode_public_key(load_public_key(tmp_path / f"{k.name}.pub")) for k in (by, *trusted)
        )
        document = FleetKeys(
            version=version, admins=[admins], threshold=1, keys=[{"key": k} for k in keys], **fields
        )
        envelope = sign(document, load_private_key(by, lambda: None))
        fleet.wire.publish(f"modeldrop/trust/{version}", envelope, retain=True)
        return envelope

    def goes_back_to():
        return client.rollback("m", key=new, to="all", dry_run=True).version

    fleet.push(affine(2), version="v1", wait=None)
    fleet.push(affine(3), version="v2", wait=None)
    with Client(fleet.broker.url, admin=[f"{admin}.pub"]) as client:
        publish_keys(1, [old, new], by=new)
        with pytest.raises(Rejected, match="no release of m that this key signed"):
            goes_back_to()
        publish_keys(1, [old, new])
        assert goes_back_to() == "v1"

        # The broker has lost the revocation, and a device hands it back.
        revocation = publish_keys(2, [new], revoked=[fleet.key_id])
        fleet.wire.publish("modeldrop/trust/2", b"", retain=True)
        managed = {"admins": [], "admin_threshold": 1, "held": [revocation.decode()]}
        status = {"state": "offline", "managed": managed}
        fleet.wire.publish("modeldrop/devices/a/status", status, retain=True)
        with pytest.raises(Rejected, match="no release of m that this key signed"):
            goes_back_to()
        with pytest.raises(Rejected, match=f"key {fleet.key_id} is revoked"):
            client.remove("m", key=[new, old], to="all")

        (envelope,) = retained(fleet, "all/desired/m").values()
        resigned = add_signatures(envelope, load_private_key(new, lambda: None))
        fleet.wire.publish("modeldrop/all/desired/m", resigned, retain=True)
        assert client.rollback("m", key=new, to="all", wait=None).version == "v1"
    assert deployments(fleet)["all"]["versions"].keys() == {"v1", "v2"}


def test_board_that_is_away_is_expected_to_learn_the_fleets_new_key(fleet):
    managed = {"admins": [], "admin_threshold": 1}
    status = {"state": "offline", "keys": ["0" * 16], "managed": managed}
    fleet.wire.publish("modeldrop/devices/a/status", status, retain=True)
    fleet.wire.publish("modeldrop/devices/a/models/m", {"seen": {}}, retain=True)
    options = {"key": fleet.key, "to": "all", "dry_run": True}
    with pytest.raises(Rejected, match="none of the 1 device"):
        fleet.client.remove("m", **options)
    admin = Key()
    envelope = sign(fleet_keys(1, admin, keys=[Key(fleet.key)]), admin)
    fleet.wire.publish("modeldrop/trust/1", envelope, retain=True)
    (board,) = fleet.client.remove("m", **options).devices
    assert (board.state, board.code) == ("offline", None)


def test_device_that_holds_updates_counts_as_offline_and_takes_a_rollback(fleet, simulate, affine):
    simulate("free")
    board = simulate("h1", "h2", "h3")
    fleet.push(affine(2), version="v1")
    fleet.push(affine(3), version="v2")
    board.stop()
    simulate("h1", "h2", "h3", hold_updates=True)
    held = {"free": "done", "h1": "offline", "h2": "offline", "h3": "offline"}

    options = {"name": "m", "key": fleet.key, "to": "all", "probation": 0, "waves": "100%"}
    rolled_out = fleet.client.rollout(affine(4), version="v3", timeout=60, **options)
    for outcome in (rolled_out, fleet.push(affine(5), version="v4")):
        assert states(outcome) == held
        assert all(d.code == "update_held" and d.detail for d in outcome.devices[1:])
    back = fleet.client.rollback("m", key=fleet.key, to="all", version="v1")
    assert states(back) == dict.fromkeys(held, "done")
