"""Rollouts. `simulate` gives simulated devices, and `fleet.daemon` real ones."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from modeldrop import Client, Rejected
from modeldrop.config.keys import generate_key
from modeldrop.fleet.rollout import steps
from rigs import models
from rigs.load import Load, tensor_job
from rigs.operating import deployments, retained, states, touched, until_served, versions
from rigs.waiting import until

TEN = [f"d{n}" for n in range(10)]


@pytest.fixture
def roll(fleet):
    defaults = {"key": fleet.key, "to": "all", "name": "m", "probation": 0, "timeout": 60}
    return lambda model, **options: fleet.client.rollout(model, **defaults | options)


def first_wave(outcome):
    return [device.device for device in outcome.devices if device.wave == 1]


def test_waves_follow_the_plan_and_each_passes_before_the_next(fleet, simulate, affine, roll):
    simulate(*TEN)
    fleet.push(affine(2), version="v1")
    before = retained(fleet, "blobs/#").keys()
    plan = roll(affine(3), version="v2", waves="1,30%", dry_run=True)
    assert plan.waves == ("1", "30%", "100%") and retained(fleet, "blobs/#").keys() == before
    assert sorted(device.wave for device in plan.devices) == [1, 2, 2, *[3] * 7]
    assert deployments(fleet)["all"]["version"] == "v1" and not touched(fleet, "v2")

    outcome = roll(affine(3), version="v2", waves="1,30%", probation=0.3)
    wave_of = {device.device: device.wave for device in outcome.devices}
    assert wave_of == {device.device: device.wave for device in plan.devices}
    assert states(outcome) == dict.fromkeys(TEN, "done")
    events = [json.loads(m.payload) for m in fleet.wire.on("+/devices/+/events")]
    order = [wave_of[event["device"]] for event in events if event["version"] == "v2"]
    assert order == sorted(order)

    ((target, whole),) = deployments(fleet).items()
    assert (target, [past["version"] for past in whole["history"]]) == ("all", ["v1"])
    assert {d.models["m"].serving.target for d in fleet.client.status().values()} == {"all"}
    assert roll(affine(3), version="v2").sequence == outcome.sequence
    fleet.client.rollback("m", key=fleet.key, to="all")
    until_served(fleet, dict.fromkeys(TEN, "v1"))


def test_release_that_fails_live_jobs_halts_at_the_canary_and_loses_none(fleet, tmp_path):
    a, b = fleet.daemon("a"), fleet.daemon("b")
    fleet.push(models.picky(tmp_path / "1.tflite", rows=8), version="v1")
    bad = models.picky(tmp_path / "2.tflite", rows=4)
    loads = [
        Load(fleet.broker.port, name, "m", lambda n: tensor_job("index", "INT32", [n % 8]), 1)
        for name in "ab"
    ]
    with loads[0], loads[1]:
        done = fleet.cli("rollout", bad, "--all", "--name", "m", "--version", "v2", expect=1)
    assert not loads[0].errors() and not loads[1].errors()
    (canary,) = touched(fleet, "v2")
    assert "halted in wave 1" in done.stderr
    (row,) = (line for line in done.stdout.splitlines() if line.startswith(f"{canary} "))
    assert "failed" in row and "inference_failed" in row
    assert a.serving("m") == b.serving("m") == "v1"
    assert [(e.version, e.state) for e in fleet.client.history("m")] == [
        ("v2", "halted"),
        ("v1", "current"),
    ]


def test_rollback_that_is_meant_as_a_halt_never_costs_the_good_release(
    fleet, simulate, affine, roll, failure
):
    simulate("a", "b")
    simulate("c", groups=["canary"])
    for scale in (1, 2):
        fleet.push(affine(scale), version=f"v{scale}")
    failure(roll, affine(3), to="groups/canary", version="v3", min_jobs=1, timeout=0)
    with pytest.raises(Rejected, match="`modeldrop rollback m --group canary` halts it"):
        fleet.client.rollback("m", key=fleet.key, to="all")
    fleet.client.rollback("m", key=fleet.key, to="groups/canary")
    with pytest.raises(Rejected, match="v3 has halted"):
        fleet.client.rollback("m", key=fleet.key, to="groups/canary")
    until_served(fleet, dict.fromkeys("abc", "v2"))
    fleet.client.rollback("m", key=fleet.key, to="all", version="v1")
    until_served(fleet, dict.fromkeys("abc", "v1"))


def test_promotion_in_waves_begins_with_a_device_that_lacks_the_release(fleet, simulate, affine):
    simulate(*TEN[1:], groups=["canary"])
    simulate("d0")
    fleet.push(affine(1), version="v1")
    fleet.push(affine(2), version="v2", to="groups/canary", wait="active")
    outcome = fleet.client.promote("m", key=fleet.key, from_="groups/canary", to="all", waves="1")
    assert first_wave(outcome) == ["d0"]
    latest = {e.target: e.state for e in fleet.client.history("m") if e.state != "earlier"}
    assert latest == {"all": "current", "groups/canary": "outranked"}


def test_version_that_begins_its_own_digest_is_not_reused(fleet, affine):
    digit = fleet.push(affine(1), wait=None).version[0]
    fleet.push(affine(1), version=digit, wait=None)
    with pytest.raises(Rejected, match="already stands for another"):
        fleet.push(affine(2), version=digit, wait=None)


def test_limits_on_live_jobs_halt_what_probation_lets_through(fleet, tmp_path, roll, failure):
    pi = fleet.daemon("pi", "health_interval_s = 0.5")
    fleet.push(models.slow(tmp_path / "1.tflite"), version="v1")
    # Errors under the old release are not held against the new one.
    assert pi.ask("m", b"nonsense")["code"] == "bad_input"
    newer, steps = models.slow(tmp_path / "2.tflite", 1), tensor_job("n", "INT32", [5000])
    limits = {"version": "v2", "min_jobs": 20, "max_error_rate": 0}

    with Load(fleet.broker.port, "pi", "m", lambda n: steps if n % 4 else b"nonsense", 1):
        error = failure(roll, newer, **limits | {"max_error_rate": 0.1})
    assert error.code == "over_budget" and "jobs ended in an error" in error.message
    assert pi.serving("m") == "v1"
    with Load(fleet.broker.port, "pi", "m", lambda n: steps, 1):
        error = failure(roll, newer, **limits, max_p99_ms=0.001)
        assert "its p99 is" in error.message and pi.serving("m") == "v1"
        assert states(roll(newer, **limits, max_p99_ms=60_000)) == {"pi": "done"}


def test_halt_gives_each_device_back_its_own_and_spares_a_sleeping_canary(
    fleet, simulate, affine, roll, failure
):
    sleeper = simulate("sleeper")
    simulate("own", "plain")
    fleet.push(affine(2), version="v1")
    fleet.push(affine(5), version="special", to="devices/own")
    simulate("empty", models=["other"])
    # A frozen board looks online until the broker notices.
    sleeper.process.send_signal(signal.SIGSTOP)
    error = failure(roll, affine(3), version="bad", waves="100%", probation=60, timeout=1)
    assert (error.outcome.state, error.code) == ("halted", "sample_failed")
    assert "have yet to go back" in error.message
    wanted = {target: d["version"] for target, d in deployments(fleet).items()}
    assert wanted == {"all": "v1", "devices/own": "special"} | {
        f"devices/{name}": "v1" for name in ("plain", "sleeper", "empty")
    }
    sleeper.stop()
    simulate("sleeper")
    simulate("late")
    until(lambda: fleet.latest("devices/sleeper/models/m")["update"]["target"] == "devices/sleeper")
    until_served(fleet, {"own": "special", "plain": "v1", "sleeper": "v1", "late": "v1"})
    assert set(touched(fleet, "bad")) <= {"own", "plain"}

    fleet.push(affine(4), version="v4", wait=None)
    assert [(t, len(d["history"])) for t, d in deployments(fleet).items()] == [("all", 1)]


def test_halt_of_a_first_release_takes_the_model_away(fleet, simulate, affine, roll, failure):
    simulate("a", "b")
    error = failure(roll, affine(2), version="v1", min_jobs=1, timeout=1)
    assert error.outcome.state == "unconfirmed" and "rollback m --all` to halt" in error.message
    (canary,) = first_wave(error.outcome)
    until_served(fleet, {canary: "v1"})
    assert states(fleet.client.rollback("m", key=fleet.key, to="all")) == {canary: "done"}
    until_served(fleet, {canary: None})


def test_offline_and_pinned_devices_are_listed_and_block_nothing(fleet, simulate, affine):
    away = simulate("away")
    simulate("a", "b", "held")
    fleet.push(affine(2), version="v1")
    fleet.push(affine(2), version="v1", to="devices/held", pin=True)
    away.stop()
    until(lambda: fleet.latest("devices/away/status")["state"] == "offline")
    command = ["rollout", affine(3), "--all", "--name", "m", "--version", "v2", "--probation", 0]
    plan = fleet.cli(*command, "--dry-run").stdout
    assert "wave 2 (10%): no further device" in plan and "nothing was published" in plan
    assert "devices/held is pinned to version v1" in plan

    outcome = json.loads(fleet.cli(*command, "--json").stdout)
    listed = {d["device"]: d["state"] for d in outcome["devices"]}
    assert listed == {"a": "done", "b": "done", "away": "offline", "held": "pinned"}
    assert deployments(fleet).keys() == {"all", "devices/held"}
    simulate("away")
    until_served(fleet, {"a": "v2", "b": "v2", "away": "v2", "held": "v1"})


def test_canary_that_goes_offline_is_replaced_and_is_no_success(fleet, simulate, affine, roll):
    boards = {name: simulate(name) for name in "ab"}
    fleet.push(affine(2), version="v1")
    (canary,) = first_wave(roll(affine(3), version="v2", dry_run=True))
    boards[canary].process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(roll, affine(3), version="v2")
        until(lambda: f"devices/{canary}" in deployments(fleet))
        boards[canary].stop()
        outcome = running.result()
    assert first_wave(outcome) == ["a", "b"]
    assert states(outcome) == {"a": "done", "b": "done", canary: "offline"}


def test_release_that_silences_boards_is_given_to_no_more(fleet, simulate, affine, roll, failure):
    simulate(*TEN)
    fleet.push(affine(2), version="v1")
    error = failure(roll, affine(3), version="fatal", timeout=5)
    assert "3 devices fell silent" in error.message and len(touched(fleet, "fatal")) == 3
    assert deployments(fleet)["all"]["version"] == "v1"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_rollout_goes_on_from_another_machine(
    fleet, simulate, affine, background, tmp_path, how
):
    simulate(*TEN[:4])
    fleet.push(affine(2), version="v1")
    first = background(
        *("rollout", affine(3), "--all", "--name", "m", "--version", "v2"),
        *("--waves", "1,2", "--probation", 2),
    )
    until(lambda: touched(fleet, "v2"))
    first.send_signal(how)
    assert first.wait(30) == (130 if how == signal.SIGINT else -how)
    until(lambda: not retained(fleet, "pending/#"))
    step = deployments(fleet)[f"devices/{touched(fleet, 'v2')[0]}"]
    assert "rollout of m v2 to all: unfinished" in fleet.cli("status").stdout

    # There the same version packs to other bytes, and the options are not the same either.
    sample, notices = tmp_path / "sample.json", []
    sample.write_text("[1, 2, 3, 4]")
    key = shutil.copy(fleet.key, tmp_path / "copy.key")
    options = {"name": "m", "version": "v2", "samples": [sample], "on_progress": notices.append}
    with Client(fleet.broker.url) as elsewhere:
        outcome = elsewhere.rollout(affine(3), key=key, to="all", **options)
    assert (outcome.sequence, outcome.release) == (step["sequence"], step["release"])
    assert sorted(device.wave for device in outcome.devices) == [1, 2, 3, 3]
    assert not any(notice.kind == "upload" for notice in notices)
    assert any("it keeps the waves" in notice.text for notice in notices)
    assert list(deployments(fleet)) == ["all"]


def test_interrupted_halt_is_finished_and_not_resumed(
    fleet, simulate, affine, roll, failure, monkeypatch
):
    simulate("a", "b", "c")
    fleet.push(affine(2), version="v1")
    options = {"version": "v2", "waves": "2", "min_jobs": 1}
    assert len(first_wave(failure(roll, affine(3), **options, timeout=0).outcome)) == 2
    with monkeypatch.context() as patch:  # the halt gets no further than its first device
        publish = steps.publish_steps
        patch.setattr(steps, "publish_steps", lambda ctx, back: publish(ctx, list(back)[:1]))
        fleet.client.rollback("m", key=fleet.key, to="all", wait=None)

    error = failure(roll, affine(3), **options)
    assert error.outcome.state == "halted" and "an operator rolled it back" in error.message
    assert sorted(states(error.outcome).values()) == ["rolled_back", "rolled_back", "untouched"]
    assert {d["version"] for d in deployments(fleet).values()} == {"v1"}


def test_newer_push_or_rollout_ends_an_unfinished_one(fleet, simulate, affine, roll, failure):
    simulate("a", "b", "c")
    fleet.push(affine(2), version="v1")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(failure, roll, affine(3), version="v2", probation=600)
        until(lambda: "v2" in versions(fleet).values())
        fleet.push(affine(4), version="v3")
        assert "a newer deployment (version v3 on all)" in running.result().message

    failure(roll, affine(5), version="v4", min_jobs=1, timeout=0)
    until(lambda: "v4" in versions(fleet).values())
    failure(roll, affine(6), version="bad")
    until_served(fleet, dict.fromkeys("abc", "v3"))
    assert [e.version for e in fleet.client.history("m")] == ["bad", "v3", "v1"]


def test_device_that_is_taken_out_of_a_wave_is_replaced(fleet, simulate, affine, roll):
    simulate("a", "b")
    fleet.push(affine(2), version="v1")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(roll, affine(3), version="v2", probation=3)
        (canary,) = until(lambda: touched(fleet, "v2"))
        fleet.client.withdraw("m", key=fleet.key, to=f"devices/{canary}", wait=None)
        assert states(running.result()) == {"a": "done", "b": "done", canary: "outranked"}


def test_finished_rollout_leaves_devices_no_claim_of_their_own(fleet, simulate, affine, roll):
    simulate("a", "b", groups=["g"])
    fleet.push(affine(2), version="v1")
    roll(affine(3), version="v2", to="groups/g")
    fleet.client.withdraw("m", key=fleet.key, to="groups/g")
    until_served(fleet, {"a": "v1", "b": "v1"})


def test_rollout_outlasts_a_restart_of_the_broker(fleet, simulate, affine, roll):
    fleet.broker.extra = f"persistence true\npersistence_location {fleet.broker.folder}/"
    fleet.broker.stop()
    fleet.broker.start()
    fleet.rejoin()
    simulate("a", "b", "c")
    fleet.push(affine(2), version="v1")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(roll, affine(3), version="v2", probation=1.5, min_devices=3)
        until(lambda: "v2" in versions(fleet).values())
        fleet.broker.stop()
        fleet.broker.start()
        assert states(running.result()) == dict.fromkeys("abc", "done")
    assert list(deployments(fleet)) == ["all"]


def test_rollout_that_could_not_be_undone_or_tried_publishes_nothing(
    fleet, simulate, affine, roll, tmp_path
):
    with pytest.raises(Rejected, match=r"can go first.*none is online"):
        roll(affine(2))
    with pytest.raises(Rejected, match="for one device, use push"):
        roll(affine(2), to="devices/a")
    assert not retained(fleet, "#")

    colleague = tmp_path / "colleague.key"
    generate_key(colleague)
    simulate("a", trust=[f"{fleet.key}.pub", f"{colleague}.pub"])
    fleet.push(affine(2), version="v1", key=colleague)
    with pytest.raises(Rejected, match=r"a halt could not bring that back.*--trust"):
        roll(affine(3))
    with Client(fleet.broker.url, trust=[f"{colleague}.pub"]) as trusting:
        trusting.rollout(affine(3), key=fleet.key, to="all", name="m", probation=0)


@pytest.mark.parametrize(
    "waves", ["", "0", "1,,2", "2,1", "101%", "50%,10%", "100%,200", "ten", "-1", "1.5", "1e3", "٣"]
)
def test_bad_waves_are_refused_by_name(waves):
    with Client() as client, pytest.raises(Rejected, match="wave"):
        client.rollout("m.tflite", key="none", to="all", waves=waves)


def test_promote_needs_proof_and_uploads_nothing(fleet, simulate, affine):
    simulate("c", groups=["canary"])
    simulate("a", "b")
    fleet.push(affine(2), version="v1")
    promote = {"key": fleet.key, "from_": "groups/canary", "to": "all"}
    fleet.push(affine(3), version="bad", to="groups/canary", wait=None)
    until(lambda: fleet.latest("devices/c/models/m")["update"]["phase"] == "rejected")
    with pytest.raises(Rejected, match="has not proved version bad of m; c: rejected"):
        fleet.client.promote("m", **promote)
    fleet.push(affine(4), version="v2", to="groups/canary", probation=600)
    with pytest.raises(Rejected, match="c: probation"):
        fleet.client.promote("m", **promote)
    with pytest.raises(Rejected, match="none of its online devices"):
        fleet.client.promote("m", **promote | {"from_": "groups/typo"})

    fleet.push(affine(5), version="v3", to="groups/canary", annotations={"commit": "abc"})
    fleet.wire.subscribe("modeldrop/blobs/#")
    assert "m v3 on all: 3 done" in fleet.cli("promote", "m", "--from", "canary", "--all").stdout
    whole = deployments(fleet)["all"]
    assert (whole["annotations"], whole["history"][0]["version"]) == ({"commit": "abc"}, "v1")
    assert not [message for message in fleet.wire.on("+/blobs/#") if not message.retain]

    fleet.push(affine(6), version="v4", to="groups/canary")
    assert fleet.client.promote("m", **promote, waves="1").waves == ("1", "100%")
    until_served(fleet, dict.fromkeys("abc", "v4"))
