"""Settings apply with no job lost, and requests need no shell."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rigs.admins import command, keys_in, managed, managed_by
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
    assert "cameras/+" in admin("configure", "--all").stdout
    assert (
        "did you mean groups/g?"
        in admin("configure", "--group", "gg", "--set", "cpus=1", expect=1).stderr
    )


def test_move_to_a_broker_that_does_not_echo_is_undone(fleet, admin, tmp_path, request):
    (tmp_path / "acl").write_text("topic readwrite modeldrop/devices/+/status\n")
    deaf = Mosquitto(tmp_path / "deaf", f"acl_file {tmp_path / 'acl'}")
    request.addfinalizer(deaf.stop)
    pi = fleet.daemon("pi", admin.config + "health_interval_s = 2")
    failed = admin("configure", "--all", "--set", f"broker={deaf.url}", expect=1)
    assert "tried and undone" in failed.stderr and "check the ACL" in failed.stderr
    assert "pi-jobs" in deaf.log() and managed(pi)["settings"] == {}
    pi.kill()
    pi.start().until(lambda: managed(pi)["settings_problem"])
    assert deaf.log().count("as pi-jobs") == 1, "it tried again"
    admin("configure", "--all", "--unset", "broker")
    pi.until(lambda: not managed(pi)["settings_problem"])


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
        finally:
            following.kill()
    findings = json.loads(admin("doctor", "--remote", "pi", "--json").stdout)["findings"]
    assert any(fleet.broker.url in str(finding) for finding in findings)
    pi.stop()
    assert "is stopped" in admin("logs", "--device", "pi", "--timeout", "0.1", expect=3).stderr
