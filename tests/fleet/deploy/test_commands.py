"""push, pins, rollback, remove and withdraw: what they promise, and how they refuse."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from modeldrop import Client, ModeldropError, Rejected
from modeldrop.config.keys import generate_key
from rigs import models
from rigs.operating import deployments, retained, states, until_served
from rigs.waiting import until


@pytest.fixture
def run(fleet):
    """run("remove", to="all") calls that method of the client, for the model m."""
    return lambda method, **options: getattr(fleet.client, method)(
        "m", **{"key": fleet.key, "to": "all"} | options
    )


def test_exit_status_says_what_became_of_a_push(fleet, simulate, affine):
    push = ["push", affine(2), "--name", "m", "--all"]
    nobody = fleet.cli(*push, "--timeout", 0.2, expect=3)
    assert "no device of all is online" in nobody.stderr and "It stays published" in nobody.stderr
    simulate("a", "b")
    assert fleet.cli(*push).stdout.endswith("on all: 2 done\n")
    assert "either --all" in fleet.cli(*push, "--group", "g", expect=2).stderr

    bad = fleet.cli("push", affine(3), *push[2:], "--version", "bad", "--json", expect=1)
    outcome = json.loads(bad.stdout)
    assert (outcome["state"], outcome["code"]) == ("failed", "sample_failed")
    assert [(d["device"], d["phase"]) for d in outcome["devices"]] == [
        ("a", "rejected"),
        ("b", "rejected"),
    ]


def test_push_waits_for_every_online_device_and_as_long_as_asked(fleet, simulate, affine, failure):
    simulate("a")
    frozen = simulate("frozen")
    frozen.process.send_signal(signal.SIGSTOP)
    assert failure(fleet.push, affine(2), timeout=1).outcome.state == "unconfirmed"
    frozen.stop()
    until(lambda: fleet.latest("devices/frozen/status")["state"] == "offline")
    assert states(fleet.push(affine(2))) == {"a": "done", "frozen": "offline"}
    assert failure(fleet.push, affine(2), min_devices=2, timeout=0.5).code == "timeout"
    assert fleet.push(affine(3), probation=600).devices[0].phase == "probation"
    assert fleet.push(affine(4), probation=0.5, wait="active").devices[0].phase == "active"


def test_offline_device_that_once_served_the_release_confirms_nothing(
    fleet, simulate, affine, failure
):
    board = simulate("a")
    fleet.push(affine(2))
    board.stop()
    until(lambda: fleet.latest("devices/a/status")["state"] == "offline")
    assert states(failure(fleet.push, affine(2), timeout=0.2).outcome) == {"a": "offline"}


def test_refused_push_publishes_nothing(fleet, simulate, affine, tmp_path):
    simulate("a")
    fleet.push(affine(2), version="v1")
    before = retained(fleet, "blobs/#").keys(), deployments(fleet)
    generate_key(tmp_path / "other.key")
    (tmp_path / "notes.tflite").write_text("not a model")
    wider = models.affine(tmp_path / "wider.tflite", 2, 0, size=8)
    for model, options, code, words in [
        (affine(3), {"key": tmp_path / "other.key"}, "untrusted_key", "nothing was published"),
        (affine(3), {"key": f"{fleet.key}.pub"}, "bad_key", "key"),
        (affine(3), {"name": None}, "conflict", "no model named x3"),
        (affine(3), {"name": "a/b"}, "bad_input", "not a valid model name"),
        (affine(3), {"to": "groups/#"}, "bad_input", "not a valid group name"),
        (affine(3), {"to": "everyone"}, "bad_input", "is not a target"),
        (affine(3), {"version": "v1"}, "conflict", "choose a new version"),
        (affine(3), {"version": "v 2"}, "bad_input", "not a valid version"),
        (affine(3), {"probation": -1}, "bad_input", "probation"),
        (affine(3), {"spread": float("nan")}, "bad_input", "spread"),
        (affine(3), {"wait": "forever"}, "bad_input", "wait"),
        (affine(3), {"timeout": float("nan")}, "bad_input", "timeout"),
        (affine(3), {"mirror": "https://m.test"}, "bad_input", "go together"),
        (affine(3), {"annotations": {"log": "x" * 70_000}}, "too_large", "deployment"),
        (wider, {}, "interface_changed", "--allow-interface-change"),
        (tmp_path / "notes.tflite", {}, "bad_model", "notes.tflite"),
        (tmp_path / "absent.tflite", {}, "bad_model", "absent.tflite"),
    ]:
        with pytest.raises(ModeldropError, match=words) as caught:
            fleet.push(model, **options)
        assert caught.value.code == code, options
        assert (retained(fleet, "blobs/#").keys(), deployments(fleet)) == before, options
    with pytest.raises(TypeError, match="'lables'"):
        fleet.push(affine(3), lables="x")


def test_device_that_distrusts_the_key_fails_the_push(fleet, simulate, affine, failure, tmp_path):
    generate_key(tmp_path / "other.key")
    simulate("a")
    simulate("stranger", trust=[str(tmp_path / "other.key.pub")])
    simulate("picky", trust=[{"key": f"{fleet.key}.pub", "models": ["other"]}])
    codes = {d.device: d.code for d in failure(fleet.push, affine(2)).outcome.devices}
    assert codes == {"a": None, "stranger": "untrusted_key", "picky": "not_permitted"}


def test_pin_holds_until_it_is_withdrawn(fleet, simulate, affine, run, failure):
    simulate("a", "b", groups=["g"])
    fleet.push(affine(2), version="v1", to="devices/a", pin=True)
    assert states(fleet.push(affine(3), version="v2")) == {"a": "pinned", "b": "done"}
    assert states(run("remove", to="groups/g")) == {"a": "pinned", "b": "done"}
    until_served(fleet, {"a": "v1", "b": None})
    run("withdraw", to="groups/g")
    run("withdraw", to="devices/a")
    until_served(fleet, {"a": "v2", "b": "v2"})
    for target in ("devices/a", "devices/b"):
        with pytest.raises(Rejected, match="no claim on m to withdraw"):
            run("withdraw", to=target)

    run("rollback", version="v2", pin=True)
    error = failure(fleet.push, affine(4), version="v3", to="groups/g")
    assert error.code == "conflict" and "all is pinned to version v2" in error.message


def test_rollback_walks_back_and_skips_what_failed(fleet, simulate, affine, run, failure):
    simulate("a", "b")
    with pytest.raises(Rejected, match="all has no release of m"):
        run("rollback")
    for number, version in enumerate(["v1", "v2", "v3", "bad", "v4"], 2):
        push = fleet.push if version != "bad" else lambda *a, **o: failure(fleet.push, *a, **o)
        push(affine(number), version=version, annotations={"n": "\x1b[2J"})
    assert [(e.version, e.state, e.serving) for e in fleet.client.history("m")] == [
        ("v4", "current", 2),
        *((version, "earlier", 0) for version in ("v3", "v2", "v1")),
    ]
    table = fleet.cli("history", "m", "--trust", f"{fleet.key}.pub").stdout
    assert table.count(fleet.key_id) == 4 and "\x1b" not in table and "n=\\x1b[2J" in table
    assert {entry.key_id for entry in fleet.client.history("m")} == {None}

    assert run("rollback", to="devices/a").version == "v3"
    until_served(fleet, {"a": "v3", "b": "v4"})
    with pytest.raises(Rejected, match=r"no version bad to go back to \(earlier: v3, v2, v1\)"):
        run("rollback", version="bad")
    fleet.cli("rollback", "m", "--all", "--to", "v2")
    until_served(fleet, {"a": "v2", "b": "v2"})
    assert run("rollback").version == "v1"
    with pytest.raises(Rejected, match="no earlier release"):
        run("rollback")
    with pytest.raises(Rejected, match="choose a new version"):
        fleet.push(affine(9), version="v4")


def test_rollback_undoes_a_change_of_interface(fleet, affine, run, tmp_path):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1")
    wider = models.affine(tmp_path / "wider.tflite", 2, 0, size=8)
    fleet.push(wider, version="v2", allow_interface_change=True)
    run("rollback")
    assert pi.ask("m")["model_version"] == "v1"
    waves = {"name": "m", "key": fleet.key, "to": "all", "allow_interface_change": True}
    with pytest.raises(ModeldropError, match="has not passed in time"):
        fleet.client.rollout(wider, version="v2", probation=0, min_jobs=1, timeout=0, **waves)
    pi.until(lambda: pi.serving("m") == "v2")
    run("rollback")
    assert pi.ask("m")["model_version"] == "v1"


def test_remove_takes_the_model_away_and_ends_its_history(fleet, simulate, affine, run):
    simulate("a")
    with pytest.raises(Rejected, match="there is no model named m"):
        run("remove")
    fleet.push(affine(2), version="v1")
    assert "m on all: 1 done" in fleet.cli("remove", "m", "--all").stdout
    until_served(fleet, {"a": None})
    assert [entry.state for entry in fleet.client.history("m")] == ["removed"]
    fleet.push(affine(3), version="v2")
    assert [entry.version for entry in fleet.client.history("m")] == ["v2"]
    assert "devices keep what they serve" in fleet.cli("withdraw", "m", "--all").stderr
    until_served(fleet, {"a": "v2"})
    assert "no deployment names n (models: m)" in fleet.cli("history", "n", expect=1).stderr


def test_forged_deployment_is_never_signed_again(fleet, simulate, affine, run, tmp_path):
    generate_key(tmp_path / "other.key")
    fleet.push(affine(5), version="forged", key=tmp_path / "other.key", wait=None)
    simulate("a")
    with pytest.raises(Rejected, match="that this key signed"):
        run("rollback", version="forged")
    fleet.push(affine(2), version="v1")
    assert deployments(fleet)["all"]["history"] == []


def test_pushes_side_by_side_leave_the_broker_and_the_device_agreed(fleet, simulate, affine):
    simulate("a")

    def push(model):
        with Client(fleet.broker.url) as client:
            try:
                return client.push(model, key=fleet.key, to="all", name="m", probation=0).version
            except ModeldropError as error:
                assert error.code == "conflict"

    with ThreadPoolExecutor() as pool:
        confirmed = list(pool.map(push, [affine(scale) for scale in (2, 3, 4)]))
    version = deployments(fleet)["all"]["version"]
    assert version in confirmed
    until_served(fleet, {"a": version})
