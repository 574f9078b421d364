"""status, events and forget"""

import json
import os
import pty
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modeldrop import Client, ModeldropError, Rejected
from modeldrop.config.keys import generate_key, load_private_key
from modeldrop.protocol.signing import peek, sign
from modeldrop.protocol.topics import PROBE_PAYLOAD
from rigs import released
from rigs.admins import keys_in, settings, signed
from rigs.fleet import COMMAND, clean_environment
from rigs.link import PoorLink
from rigs.operating import retained
from rigs.reports import HOSTILE, report
from rigs.waiting import until


def lines(process):
    return [json.loads(line) for line in process.out().split("\n")[:-1]]


def test_status_shows_what_a_real_device_serves_and_how_fast(fleet, affine):
    pi = fleet.daemon("pi", "health_interval_s = 0.5")
    fleet.push(affine(2), version="v1")
    pi.ask("m")
    pi.until(lambda: pi.health()["models"].get("m", {}).get("p50_ms"))
    head, row, *_ = fleet.cli("status").stdout.splitlines()

    def under(heading):
        return row[head.index(heading) :].split(" ")[0]

    shown = [under(name) for name in ("device", "state", "version", "wanted", "runtime", "update")]
    assert shown == ["pi", "online", "v1", "", "litert", "active"]
    assert 0 < float(under("p50 ms")) <= float(under("p99 ms")) and under("seen").isdigit()
    assert (under("condition"), under("jobs"), under("errors")) == ("well", "1", "0")


def test_check_fails_on_devices_that_fail_jobs_or_trust_another_key(fleet, affine):
    assert "no device to check" in fleet.cli("status", "--check", expect=1).stderr
    config = "health_interval_s = 0.5"
    new, old = fleet.daemon("new", config), released.daemon(fleet, "old", config)
    fleet.push(affine(2), version="v1")
    fleet.cli("status", "--check")

    def reasons():
        return {name: d.assess().reason for name, d in fleet.client.status().items()}

    for pi in (new, old):
        for _ in range(4):
            pi.ask("m", {"inputs": []})
        pi.until(lambda pi=pi: pi.health()["models"]["m"]["errors"] == 4)
    error = new.health()["models"]["m"]["last_error"]
    failed = fleet.cli("status", "--check", expect=1)
    assert f"new: bad_input: m failed 4 of its last 4 jobs: {error['detail']}" in failed.stdout
    assert "old: jobs_failing" in failed.stdout and "2 of 2 device(s)" in failed.stderr
    for pi in (new, old):
        for _ in range(20):
            pi.ask("m")
    until(lambda: not any(reasons().values()))

    other = generate_key(fleet.folder / "other.key")
    forged = peek(retained(fleet, "all/desired/m")["all/desired/m"])
    forged = sign(
        forged.model_copy(update={"model": "n"}), load_private_key(fleet.folder / "other.key", str)
    )
    fleet.wire.publish("modeldrop/all/desired/n", forged, retain=True)
    for reason in reasons().values():
        assert reason.code == "untrusted_key" and other in reason.detail
    fleet.wire.publish("modeldrop/all/desired/n", b"", retain=True)
    fleet.wire.publish("modeldrop/all/desired/m", b"", retain=True)
    assert [reason.code for reason in reasons().values()] == ["broker_behind"] * 2


def test_filters_and_drift(fleet, simulate, affine):
    simulate("cam-1", "cam-2", groups=["cameras"])
    away = simulate("away")
    fleet.push(affine(2), version="v1")
    away.stop()
    until(lambda: fleet.latest("devices/away/status")["state"] == "offline")
    fleet.push(affine(3), version="v2")
    fleet.push(affine(4), name="other", to="devices/cam-2")

    def listed(*filters):
        devices = json.loads(fleet.cli("status", "--json", *filters).stdout)
        return {device["device"]: sorted(device["models"]) for device in devices}

    assert listed("--device", "cam-*", "--model", "other") == {"cam-2": ["other"]}
    assert listed("--group", "cameras", "--version", "v2") == {"cam-1": ["m"], "cam-2": ["m"]}
    assert listed("--state", "offline", "--state", "silent") == {"away": ["m"]}
    _, row, summary = fleet.cli("status", "--drift").stdout.splitlines()
    assert row.split()[:2] == ["away", "offline"] and " v1 " in row and " v2 " in row
    assert summary == "3 device(s): 1 offline, 2 online; 1 not as wanted; the filters leave 1"
    assert "not as wanted: away" in fleet.cli("status", "--check", expect=1).stderr
    assert sorted(listed("--check", "--condition", "well")) == ["cam-1", "cam-2"]


def test_hostile_or_malformed_reports_stay_text_and_spoil_only_their_row(fleet):
    report(fleet, "good")
    report(fleet, "hostile", text=HOSTILE, number=10**400)
    report(fleet, "stale", seen=time.time() - 3600)
    for name, payload in enumerate([b"{", b"[]", b"\xff", b'{"state": 7}', b"[" * 5000]):
        for topic in ("status", "health", "models/m"):
            fleet.wire.publish(f"modeldrop/devices/junk{name}/{topic}", payload, retain=True)
    fleet.wire.publish("modeldrop/all/desired/m", b"junk", retain=True)

    text = fleet.cli("status", "--tuning").stdout
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\\x1b[2J" in text and "[bold]" in text and text.count("cannot be read") == 14
    assert ["*", "litert", "1", "1", "1.5", "600"] in [line.split() for line in text.split("\n")]
    assert "8 device(s): 2 online, 1 silent, 5 unknown" in text
    devices = json.loads(fleet.cli("status", "--json").stdout, parse_constant=pytest.fail)
    assert [bool(d["unreadable"]) for d in devices] == [False, False, *[True] * 5, False]


def test_listing_is_complete_beyond_the_brokers_queue(fleet):
    def fill(numbers):
        for number in numbers:
            report(fleet, f"d{number}", wait=number == numbers[-1])

    with Client(fleet.broker.url, mqtt_version="3.1.1") as old:
        fill(range(600))
        assert len(old.status()) == 600
        fill(range(600, 1100))
        assert sum(bool(d.status and d.health and d.models) for d in old.status().values()) == 1100
    assert (
        sum(bool(d.status and d.health and d.models) for d in fleet.client.status().values())
        == 1100
    )


def test_stall_in_the_middle_of_a_listing_does_not_end_it(fleet):
    for number in range(50):
        report(fleet, f"d{number}")
    with (
        PoorLink(fleet.broker.port) as link,
        Client(link.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        stalled = []

        def stall_after_the_first_reports(data):
            if b"/status" in data and not stalled:
                stalled.append(True)
                link.open.clear()
            return data

        link.tamper = stall_after_the_first_reports
        listing = pool.submit(client.status)
        until(lambda: stalled)
        time.sleep(1)  # the stall itself, far longer than the silence that ends a listing
        link.open.set()
        assert sum(bool(device.models) for device in listing.result().values()) == 50


def test_watch_follows_changes_and_a_broker_that_restarts(fleet, background):
    report(fleet, "a")
    watching = background("status", "--watch", "--json")

    def last():
        return [device["device"] for device in (lines(watching) or [[]])[-1]]

    until(lambda: last() == ["a"])
    fleet.wire.publish("modeldrop/devices/a/status", PROBE_PAYLOAD)  # as `doctor` does
    report(fleet, "b")
    until(lambda: last() == ["a", "b"])
    assert lines(watching)[-1][0]["state"] == "online"
    fleet.broker.stop()
    until(lambda: "out of date" in watching.err())
    fleet.broker.start()
    fleet.rejoin()
    report(fleet, "c")
    until(lambda: last() == ["c"])
    watching.terminate()
    assert watching.wait(30) == 0


def test_watch_in_a_terminal_says_what_does_not_fit(fleet):
    for number in range(30):
        report(fleet, f"d{number}")
    ours, theirs = pty.openpty()
    environment = clean_environment() | {"TERM": "xterm", "LINES": "12", "COLUMNS": "120"}
    command = [*COMMAND, "status", "--watch", "--broker", fleet.broker.url]
    with subprocess.Popen(command, stdout=theirs, stdin=theirs, env=environment) as watching:
        os.close(theirs)
        screen = b""
        while b"more lines do not fit" not in screen:
            screen += os.read(ours, 65536)
        watching.send_signal(signal.SIGINT)
    os.close(ours)
    assert watching.returncode == 0 and b"30 device(s): 30 online" in screen


def test_events_log_deployments_phases_refusals_and_gaps(fleet, simulate, affine, background):
    simulate("a", "b")
    log = background("events", "--device", "a", "--trust", f"{fleet.key}.pub")
    until(lambda: "listening" in log.err())
    fleet.push(affine(2), version="v1", annotations={"commit": "abc"})
    fleet.wire.publish("modeldrop/all/desired/m", b"forged")
    until(lambda: any(record["event"] == "refused" for record in lines(log)))
    spoof = {"time": 1, "device": "b", "model": "m", "event": "phase", "detail": HOSTILE}
    for payload in (b"{", spoof | {"event": "deployment"}, spoof):
        fleet.wire.publish("modeldrop/devices/a/events", payload)
    until(lambda: lines(log)[-1].get("detail") == HOSTILE)
    fleet.broker.stop()
    fleet.broker.start()
    until(lambda: lines(log)[-1]["event"] == "gap")

    first, *rest = lines(log)
    assert (first["version"], first["key_id"]) == ("v1", fleet.key_id)
    assert first["annotations"] == {"commit": "abc"} and log.out().replace("\n", "").isprintable()
    assert [record.get("phase") or record["event"] for record in rest] == [
        *("fetching", "testing", "tuning", "active"),
        *("unreadable", "refused", "unreadable", "unreadable", "phase", "gap"),
    ]
    assert {record["device"] for record in rest if "device" in record} == {"a"}


def test_events_with_a_session_misses_nothing_between_runs(fleet, simulate, affine, background):
    simulate("a")
    log = background("events", "--session", "audit")
    until(lambda: "listening" in log.err())
    log.terminate()
    assert log.wait(30) == 0
    fleet.push(affine(2), version="v1")
    records = fleet.client.events(session="audit")
    kinds = [next(records)["event"] for _ in range(5)]
    assert kinds == ["deployment", *["phase"] * 4]


def test_forget_clears_a_retired_device_and_no_other(fleet, simulate, affine):
    old, _ = simulate("old"), simulate("older")
    fleet.push(affine(2), to="devices/old", pin=True)
    with pytest.raises(Rejected, match="old is online"):
        fleet.client.forget("old")
    old.stop()
    until(lambda: fleet.latest("devices/old/status")["state"] == "offline")
    assert "4 topic(s) cleared" in fleet.cli("forget", "old").stdout
    assert not retained(fleet, "devices/old/#") and list(fleet.client.status()) == ["older"]
    for name, words in [("old", "knows no device named old"), ("+", "not a valid device name")]:
        with pytest.raises(Rejected, match=words):
            fleet.client.forget(name)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_forget_says_so_if_the_acl_stops_it(fleet, tmp_path, version):
    (tmp_path / "acl").write_text("topic readwrite #\nuser reader\ntopic read #\n")
    fleet.broker.extra = f"acl_file {tmp_path / 'acl'}"
    fleet.broker.stop()
    fleet.broker.start()
    fleet.rejoin()
    report(fleet, "old", seen=1)
    with Client(fleet.broker.url, username="reader", mqtt_version=version) as reader:
        with pytest.raises(ModeldropError, match="devices/old/health") as caught:
            reader.forget("old")
        assert caught.value.code == "broker_refused"


def test_condition_follows_a_hold_and_a_revoked_key(fleet, affine):
    admin = fleet.folder / "admin.key"
    generate_key(admin)
    fleet.daemon("pi", f'admin = ["{admin}.pub"]')
    fleet.push(affine(2), version="v1")

    def becomes(condition, code):
        def now():
            found = fleet.client.status()["pi"].assess()
            return found.condition, found.reason and found.reason.code

        until(lambda: now() == (condition, code), what=now)

    fleet.cli("configure", "--all", "--set", "hold_updates=true", "--key", admin)
    becomes("well", None)
    fleet.push(affine(3), version="v2", wait=None)
    becomes("waiting", "update_held")
    fleet.cli("trust", "--revoke", f"{fleet.key}.pub", "--key", admin, "--no-wait")
    becomes("trouble", "key_revoked")
    assert "version 1 of the fleet's keys" in fleet.cli("status", "--details").stdout

    (stranger,) = keys_in(fleet.folder, "stranger")
    fleet.wire.publish(
        "modeldrop/devices/pi/settings", signed(settings("devices/pi"), stranger), retain=True
    )
    findings = fleet.client.status()["pi"].assess().findings
    assert [each.code for each in findings if stranger.id in each.detail] == ["untrusted_key"]
