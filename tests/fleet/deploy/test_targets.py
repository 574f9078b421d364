"""Several targets, a misspelt one, a dry run, and what a command prints."""

import json
import os
import pty
import subprocess

import pytest

from modeldrop import Client, Rejected
from modeldrop.cli.deploy import report
from modeldrop.fleet.deploy.confirm import DeviceOutcome, DeviceState, Outcome
from rigs.fleet import COMMAND, clean_environment
from rigs.operating import deployments, retained, states, until_served


def test_every_named_target_is_reached_or_none(fleet, simulate, affine, failure, tmp_path):
    simulate("a", "b", groups=["cameras"])
    simulate("c", "d")
    push = ["push", affine(2), "--name", "m", "--version", "v1", "--probation", 0, "--pin"]
    done = fleet.cli(*push, "--device", "a", "--device", "c")
    assert done.stdout == "m v1 on devices/a,devices/c: 2 done\n"
    assert [line for line in done.stderr.splitlines() if line.startswith(("a", "c"))] == [
        "a, c: litert, 1 thread(s), 1 worker(s)"
    ]

    before = deployments(fleet), retained(fleet, "blobs/#").keys()
    to = ["groups/cameras", "devices/d"]
    plan = fleet.push(affine(3), version="v2", to=to, dry_run=True)
    assert (plan.state, states(plan)) == ("planned", {"a": "pinned", "b": "queued", "d": "queued"})
    assert states(fleet.client.remove("m", to=to, dry_run=True)) == states(plan)
    with pytest.raises(Rejected, match="devices/b has no claim"):
        fleet.client.withdraw("m", key=fleet.key, to=["devices/a", "devices/b"])
    with pytest.raises(Rejected, match="either all"):
        fleet.push(affine(3), to=["all", "devices/a"])
    assert (deployments(fleet), retained(fleet, "blobs/#").keys()) == before

    late = failure(fleet.push, affine(3), version="v2", to=[*to, "devices/later"], timeout=0)
    assert late.outcome.state == "unconfirmed"
    until_served(fleet, {"a": "v1", "b": "v2", "c": "v1", "d": "v2"})
    fleet.push(affine(4), version="v3", to="groups/cameras")
    fleet.push(affine(2), version="v1", to="devices/b")
    with pytest.raises(Rejected, match="b would go back to version v3 by devices/b, and to v2"):
        fleet.client.rollback("m", key=fleet.key, to=["devices/b", "groups/cameras"])
    gone = fleet.client.remove("m", key=fleet.key, to=["devices/c", "devices/d"])
    assert states(gone) == {"c": "done", "d": "done"}


def test_rollout_takes_its_groups_in_turn_and_a_halt_spares_the_rest(
    fleet, simulate, affine, failure
):
    simulate("a", groups=["first"])
    simulate("b", groups=["second"])
    options = {"name": "m", "key": fleet.key, "probation": 0}
    to = ["groups/first", "groups/second"]
    with pytest.raises(Rejected, match="no device of groups/third can go first"):
        fleet.client.rollout(affine(2), to=[*to, "groups/third"], **options)
    assert not deployments(fleet)
    outcome = fleet.client.rollout(affine(2), version="v1", to=to, **options)
    assert states(outcome) == {"a": "done", "b": "done"}
    halted = failure(fleet.client.rollout, affine(3), version="bad", to=to, **options).outcome
    assert (halted.state, states(halted)) == ("halted", {"a": "failed"})
    now = deployments(fleet)
    assert now["devices/a"]["rollback"] is True and "devices/b" not in now


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_target_that_the_acl_denies_stops_the_others_too(fleet, tmp_path, version):
    rules = (
        "topic readwrite #\nuser site\ntopic read #\ntopic write modeldrop/devices/a/desired/+\n"
    )
    (tmp_path / "acl").write_text(rules)
    fleet.broker.extra = f"acl_file {tmp_path / 'acl'}"
    fleet.broker.stop()
    fleet.broker.start()
    fleet.rejoin()
    fleet.wire.publish("modeldrop/devices/a/models/m", b"{}", retain=True)
    status = {"state": "offline", "keys": [fleet.key_id]}
    fleet.wire.publish("modeldrop/devices/a/status", status, retain=True)
    with (
        Client(fleet.broker.url, username="site", mqtt_version=version) as client,
        pytest.raises(Rejected, match=r"nothing was changed.*devices/b/desired"),
    ):
        client.remove("m", key=fleet.key, to=["devices/a", "devices/b"], wait=None)
    assert not deployments(fleet)


def test_misspelt_target_names_the_nearest_and_a_person_is_asked(fleet):
    status = {"state": "offline", "groups": ["cameras"], "keys": [fleet.key_id]}
    fleet.wire.publish("modeldrop/devices/dock-1/status", status, retain=True)
    fleet.wire.publish("modeldrop/all/desired/m", b"any", retain=True)
    options = {"key": fleet.key, "wait": None}
    for target, hint in [
        ("groups/camreas", "; did you mean groups/cameras?"),
        ("devices/Dock1", "; did you mean devices/dock-1?"),
        ("groups/dock-1", "; did you mean devices/dock-1?"),
        ("groups/zzz", ""),
    ]:
        notes = []
        fleet.client.remove("m", to=target, on_progress=notes.append, **options)
        assert notes[0].text == f"no device of {target} has ever reported{hint}"
        assert retained(fleet, f"{target}/desired/m")

    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    command = ["remove", "m", "--group", "camers", "--key", fleet.key, "--broker", fleet.broker.url]
    asked = subprocess.run(
        [*COMMAND, *command],
        stdin=theirs,
        stdout=theirs,
        stderr=subprocess.PIPE,
        text=True,
        env=clean_environment(),
        timeout=60,
    )
    os.close(ours), os.close(theirs)
    assert asked.returncode == 1 and "did you mean groups/cameras?" in asked.stderr
    assert not retained(fleet, "groups/camers/#")


def test_report_has_a_line_for_each_outcome(capsys):
    devices = [
        *(DeviceOutcome(f"ok{n}", DeviceState.DONE, detail="litert") for n in range(9)),
        *(DeviceOutcome(n, DeviceState.OFFLINE, None, "update_held", "until 02:00") for n in "ab"),
        *(DeviceOutcome(f"s{n}", DeviceState.FAILED, None, "slow", f"{n} ms") for n in range(5)),
    ]
    outcome = Outcome("failed", "m", "all", 1, "v1", None, tuple(devices))
    report(outcome, None, json=False)
    printed = capsys.readouterr()
    assert printed.err == "ok0, ok1, ok2, ok3 and 5 more: litert\n"
    assert printed.out.splitlines() == [
        "device              state   why",
        "s0, s1, s2, s3, s4  failed  slow: for one, s0: 0 ms",
        "a, b                held    update_held: until 02:00",
        "m v1 on all: 9 done, 5 failed, 2 held",
    ]
    report(outcome, None, json=True)
    assert len(json.loads(capsys.readouterr().out)["devices"]) == 16
