"""Settings apply with no job lost, and requests need no shell."""

import itertools
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from modeldrop.config.stored_settings import SETTINGS_FILE, StoredSettings
from modeldrop.device.storage.durable import write_copies
from rigs.admins import Key, command, keys_in, managed, managed_by, settings, signed
from rigs.broker import Mosquitto
from rigs.fleet import COMMAND, X, clean_environment
from rigs.load import Load


@pytest.fixture
def admin(fleet, tmp_path):
    """admin("logs", ...) runs that command with the admin's key."""
    (key,) = keys_in(tmp_path, "admin")

    def run(name, *arguments, expect=0):
        return command(name, *arguments, "--broker", fleet.broker.url, by=[key], expect=expect)

    run.config, run.key = managed_by(key), key
    return run


def test_settings_lose_no_job_and_last_through_a_start_with_no_network(fleet, admin, affine):
    pi = fleet.daemon("pi", admin.config + 'groups = ["g"]')
    fleet.push(affine(2), version="v2")
    instance, workers, port = pi.status()["instance"], pi.workers(), fleet.broker.port
    with Load(port, "pi", "m", window=2) as own, Load(port, "groups/g", "m", window=2) as shared:
        streams = 'streams=[{topic="cameras/+", model="m"}]'
        admin(
            "configure",
            "--group",
            "new",
            "--set",
            "model.m.job_timeout_s=9",
            "--ahead",
            "--no-wait",
        )
        admin("configure", "--all", "--set", 'groups=["g", "new"]', "--set", streams)
        pi.until(lambda: managed(pi)["settings"].keys() == {"all", "groups/new"})
        assert (pi.status()["instance"], pi.workers()) == (instance, workers)
        fleet.wire.subscribe("modeldrop/devices/pi/results/m/door")
        fleet.wire.publish("cameras/door", X, qos=0)
        fleet.wire.first("modeldrop/devices/pi/results/m/door")

        # These two take a restart, during which the group has no other member.
        admin("configure", "--device", "pi", "--set", "limits.max_job_bytes=2000")
        assert pi.status()["instance"] != instance
        shared.progress()
        admin("restart", "--device", "pi")
        shared.progress()
    assert not own.errors() and not shared.errors()
    assert pi.ask("m", b" " * 3000)["code"] == "too_large"

    pi.kill()
    fleet.broker.stop()
    pi.start(ready=False).until(lambda: pi.log().count("is device pi") == 4 and pi.workers())
    fleet.broker.start()
    fleet.rejoin()
    pi.until(lambda: len(managed(pi).get("held", ())) == 3 and pi.is_ready())
    assert pi.ask("m", b" " * 3000)["code"] == "too_large" and pi.status()["groups"] == ["g", "new"]

    # The broker has lost them all, and a change builds on what the device hands back.
    admin("configure", "--all", "--unset", "groups")
    pi.until(lambda: pi.status()["groups"] == ["g"])
    shown = admin("configure", "--all")
    assert "cameras/+" in shown.stdout and "the broker's word" in shown.stderr
    forged = signed(settings(sequence=2**52, cpus=1), Key(fleet.key))
    fleet.wire.publish("modeldrop/all/settings", forged, retain=True)
    verified = ["configure", "--all", "--admin", admin.key.pub]
    shown = admin(*verified)
    assert "cpus" not in shown.stdout and "not signed by enough" in shown.stderr
    assert "To replace them" in admin(*verified, "--set", "cpus=2", expect=1).stderr
    assert (
        "did you mean groups/g?"
        in admin("configure", "--group", "gg", "--set", "cpus=1", expect=1).stderr
    )


def test_move_to_a_broker_that_does_not_echo_is_undone(fleet, admin, affine, tmp_path, request):
    (tmp_path / "acl").write_text("topic readwrite modeldrop/devices/+/status\n")
    deaf = Mosquitto(tmp_path / "deaf", f"acl_file {tmp_path / 'acl'}")
    request.addfinalizer(deaf.stop)
    pi = fleet.daemon("pi", admin.config + 'health_interval_s = 2\ngroups = ["g"]')
    fleet.push(affine(2), version="v2")
    failed = admin("configure", "--all", "--set", f"broker={deaf.url}", expect=1)
    assert "tried and undone" in failed.stderr and "check the ACL" in failed.stderr
    assert "pi-jobs" in deaf.log() and managed(pi)["settings"] == {}
    assert "pi-restart" not in deaf.log(), "it left a session that takes the group's jobs"
    pi.kill()
    pi.start().until(lambda: managed(pi)["settings_problem"])
    assert deaf.log().count("as pi-jobs") == 1, "it tried again"
    admin("configure", "--all", "--unset", "broker")
    pi.until(lambda: not managed(pi)["settings_problem"])

    # A trial that went down may have left the session that collects the group's jobs.
    pi.kill()
    write_copies(pi.state_dir / SETTINGS_FILE, StoredSettings(attempts=1))
    pi.start(ready=False).until(lambda: "pi-restart" in pi.log().rpartition("is device pi")[2])


def test_settings_under_which_a_model_does_not_load_are_undone(fleet, admin, affine):
    pi = fleet.daemon("pi", admin.config + "max_packet_bytes = 12000")
    fleet.push(affine(2), version="v2")
    failed = admin("configure", "--all", "--set", "limits.load_timeout_s=0.0001", expect=1)
    assert "tried and undone: m does not load" in failed.stderr
    assert pi.ask("m")["model_version"] == "v2"

    # The broker loses two documents, and the status has room to hand back only the small one.
    large = settings("devices/pi", model={f"model-{n}": {"threads": 1} for n in range(400)})
    fleet.wire.publish("modeldrop/devices/pi/settings", signed(large, admin.key))
    pi.until(lambda: "devices/pi" in managed(pi)["settings_seen"])
    for target in ("devices/pi", "all"):
        fleet.wire.publish(f"modeldrop/{target}/settings", b"", retain=True)
    pi.until(lambda: len(managed(pi)["held"]) == 1)


def test_trial_that_a_power_cut_ends_is_not_blamed_for_a_missing_network(fleet, admin):
    pi = fleet.daemon("pi", admin.config, start=False)
    wanted = settings(broker=fleet.broker.url.replace("127.0.0.1", "localhost"))
    stored = StoredSettings(seen={"all": signed(wanted, admin.key).decode()}, tried=(wanted,))
    write_copies(pi.state_dir / SETTINGS_FILE, stored.model_copy(update={"attempts": 1}))
    fleet.broker.stop()
    pi.start(ready=False).until(lambda: "not in effect" in pi.log())
    fleet.broker.start()
    fleet.rejoin()
    pi.until(lambda: managed(pi).get("settings") == {"all": wanted.sequence})


def test_held_update_says_why_and_a_rollback_does_not_wait(fleet, admin, affine):
    pi, free = fleet.daemon("pi", admin.config), fleet.daemon("free")
    for version in (2, 3):
        fleet.push(affine(version), version=f"v{version}", min_devices=2)
    admin("configure", "--all", "--set", "hold_updates=true")
    outcome = {each.device: each for each in fleet.push(affine(4), version="v4").devices}
    assert (outcome["pi"].state, outcome["pi"].code) == ("offline", "update_held")
    assert "hold_updates" in outcome["pi"].detail and free.serving("m") == "v4"

    hour = time.localtime().tm_hour
    later = f"update_window={(hour + 3) % 24}:00-{(hour + 4) % 24}:00"
    admin("configure", "--all", "--unset", "hold_updates", "--set", later)
    pi.until(lambda: "update_window" in pi.update("m")["detail"])
    assert pi.serving("m") == "v3"
    fleet.client.rollback("m", key=fleet.key, to="all", version="v2", min_devices=2)
    fleet.push(affine(5), version="v5")
    assert pi.serving("m") == "v2"
    admin("configure", "--all", "--set", f"update_window={(hour - 1) % 24}:00-{(hour + 2) % 24}:00")
    pi.until(lambda: pi.serving("m") == "v5")


def test_log_has_a_workers_last_words_and_follows_and_the_doctor_answers(fleet, admin, affine):
    pi = fleet.daemon("pi", admin.config)
    fleet.push(affine(2), version="v2")
    options = ["--device", "pi", "--key", admin.key.path, "--broker", fleet.broker.url]
    with subprocess.Popen(
        [*COMMAND, "logs", "--follow", *options], stdout=subprocess.PIPE, env=clean_environment()
    ) as following:
        try:
            assert any(b"asked for logs" in line for line in following.stdout)
            (worker,) = pi.workers()
            Path(f"/proc/{worker.pid}/fd/2").write_text(
                "kernel \x1b[31mfailed\nat rtsp://admin:hunter2@camera/a\n"
            )
            os.kill(worker.pid, signal.SIGKILL)
            assert any(b"kernel \\x1b[31mfailed" in x for x in following.stdout)
            assert b"at rtsp://" in (line := next(following.stdout)) and b"hunter2" not in line
            admin("restart", "--device", "pi")
            since = itertools.takewhile(lambda x: b"is device pi" not in x, following.stdout)
            assert any(b"asked for restart" in x for x in since), "it printed the old lines again"
        finally:
            following.kill()
    findings = json.loads(admin("doctor", "--remote", "pi", "--json").stdout)["findings"]
    assert any(fleet.broker.url in str(finding) for finding in findings)
    Path(f"{fleet.key}.pub").write_text("spoiled")
    for change in (["restart"], ["configure", "--set", "cpus=1"]):
        assert "would not start again" in admin(*change, "--device", "pi", expect=1).stderr
    pi.stop()
    assert "is stopped" in admin("logs", "--device", "pi", "--timeout", "0.1", expect=3).stderr
