"""Disks, clocks, twins and brokers that misbehave. After each, the next job is served."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from rigs.broker import Mosquitto
from rigs.disks import Disk
from rigs.fleet import Fleet
from rigs.load import Load


@pytest.fixture
def on_disk(fleet, affine):
    with Disk(fleet.folder, 16) as disk:
        pi = fleet.daemon(
            "pi", "limits.min_free_bytes = 1000000", start=False, wrapper=disk.wrapper
        )
        pi.state_dir = disk.mount / "state"
        pi.start()
        fleet.push(affine(2), version="v2")
        yield pi, disk
        pi.kill()


def stalls_until_cured(fleet, pi, model, code, cure):
    fleet.push(model, version="v3", wait=None)
    pi.until(lambda: pi.update("m").get("code") == code)
    assert pi.ask("m")["model_version"] == "v2"
    pi.kill()
    pi.start()
    assert pi.ask("m")["model_version"] == "v2"
    cure()
    pi.until(lambda: pi.serving("m") == "v3")
    assert pi.ask("m")["outputs"][0]["data"] == [3, 6, 9, 12]


@pytest.mark.parametrize("free_bytes", [0, 2_000_000])
def test_full_disk_holds_the_update_until_there_is_room(fleet, affine, on_disk, free_bytes):
    pi, disk = on_disk
    filler = disk.outside / "filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k"], capture_output=True)
    os.truncate(filler, filler.stat().st_size - free_bytes)
    stalls_until_cured(fleet, pi, affine(3, padding_bytes=3_000_000), "no_space", filler.unlink)


def test_read_only_disk_holds_the_update_until_it_is_writable(fleet, affine, on_disk):
    pi, disk = on_disk
    pi.until(lambda: pi.update("m")["phase"] == "active")
    disk.remount("ro")
    stalls_until_cured(fleet, pi, affine(3), "disk_error", lambda: disk.remount("rw"))


def test_serving_and_idling_write_nothing_to_disk(fleet, affine):
    pi = fleet.daemon("pi", "health_interval_s = 0.2")
    fleet.push(affine(2), wait="active")
    pi.stop()

    def snapshot():
        return {path: path.stat().st_ctime_ns for path in [pi.state_dir, *pi.state_dir.rglob("*")]}

    before = snapshot()
    pi.start()
    pi.ask("m")
    processes = [psutil.Process(pi.process.pid), *pi.workers()]
    pi.until(lambda: pi.log().count("connected to") == 4)
    written, log = [p.io_counters().write_bytes for p in processes], pi.log()
    with Load(fleet.broker.port, "pi", "m", limit=200):
        uptime = pi.health()["uptime_s"]
        pi.until(lambda: pi.health()["uptime_s"] > uptime + 1.5)
    assert [p.io_counters().write_bytes for p in processes] == written and pi.log() == log
    assert snapshot() == before


def test_clock_in_1970_or_jumping_changes_nothing(fleet, affine):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    assert library, "libfaketime is not installed: run scripts/test"
    clock = fleet.folder / "clock"

    def set_clock(when):
        clock.with_suffix(".new").write_text(f"@{when} 00:00:00")
        clock.with_suffix(".new").replace(clock)

    set_clock("1970-01-02")
    faked = [
        "FAKETIME_NO_CACHE=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
        "FAKETIME_FORCE_MONOTONIC_FIX=0",
    ]
    wrapper = ["env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={clock}", *faked]
    pi = fleet.daemon("pi", "health_interval_s = 0.3", wrapper=wrapper)
    assert pi.health()["time"] is None
    fleet.push(affine(2))
    fleet.push(affine(3), version="v3", probation=3600)
    with Load(fleet.broker.port, "pi", "m", window=2) as load:
        set_clock("2090-01-01")
        pi.until(lambda: (pi.health()["time"] or 0) > 3.7e9)
        assert pi.update("m")["phase"] == "probation"
        set_clock("1970-01-02")
        pi.until(lambda: pi.health()["time"] is None)
        fleet.push(affine(4), version="v4")
    assert not load.errors() and pi.ask("m")["model_version"] == "v4"


def test_two_devices_with_one_id_both_say_so_and_back_off(fleet, affine):
    first = fleet.daemon("pi", "keepalive_s = 4")
    fleet.push(affine(2))
    twin = fleet.daemon("pi", start=False, folder=fleet.folder / "twin").start(ready=False)
    for daemon in (first, twin):
        daemon.until(lambda daemon=daemon: "another device is also named pi" in daemon.log())
    first.until(lambda: [p["code"] for p in first.health()["problems"]] == ["duplicate_id"])
    twin.stop()
    assert first.log().count("connected to") < 30
    first.until(lambda: first.status()["state"] == "online" and first.is_ready())
    assert first.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]


def test_second_daemon_on_one_state_folder_is_refused(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2))
    done = fleet.cli("run", "--config", pi.config_file, "--state-dir", pi.state_dir, expect=1)
    assert "another modeldrop is using" in done.stderr
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]


def test_denied_subscription_is_not_ready(tmp_path, affine):
    rules = tmp_path / "acl"
    rules.write_text("topic readwrite #\nuser pi\ntopic readwrite #\ntopic deny +/+/+/infer/#\n")
    broker = Mosquitto(tmp_path / "broker", f"acl_file {rules}")
    fleet = Fleet(tmp_path, broker)
    try:
        pi = fleet.daemon("pi", 'username = "pi"\nhealth_interval_s = 0.4', start=False)
        pi.start(ready=False)
        pi.until(lambda: pi.status() and pi.health().get("problems"))
        assert not pi.health()["ready"] and "infer" in pi.health()["problems"][0]["detail"]
        fleet.push(affine(2))
        rules.write_text("topic readwrite #\nuser pi\ntopic readwrite #\n")
        broker.reload()
        pi.until(lambda: pi.health()["ready"])
        assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    finally:
        fleet.close()
        broker.stop()
