"""Each fault is made for real, and doctor has to name it and its remedy."""

import asyncio
import itertools
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from modeldrop.cli import app
from modeldrop.config.keys import generate_key, load_private_key, load_public_key
from modeldrop.config.loading import load_config
from modeldrop.config.model_keys import generate_model_key
from modeldrop.config.settings import Config
from modeldrop.config.stored_settings import SETTINGS_FILE, StoredSettings
from modeldrop.device.management.keys import TRUST_FILE, StoredTrust
from modeldrop.device.storage.durable import write_copies
from modeldrop.protocol.management import Settings
from modeldrop.protocol.signing import encode_public_key, key_id, sign
from modeldrop.protocol.trust import FleetKeys
from modeldrop.tools.doctor import files, hardware, kernel, service
from modeldrop.tools.doctor.broker import check_brokers
from modeldrop.tools.doctor.checks import run_checks
from modeldrop.tools.doctor.findings import from_json
from modeldrop.worker import sandbox
from rigs.broker import Mosquitto, free_port
from rigs.certificates import Authority
from rigs.logins import logins

ACL = (Path(__file__).parents[2] / "configs/mosquitto/broker.acl").read_text()


@pytest.fixture
def mosquitto(tmp_path):
    started = []

    def start(extra="", **options):
        started.append(Mosquitto(tmp_path / f"broker{len(started)}", extra, **options))
        return started[-1]

    yield start
    for broker in started:
        broker.stop()


def examine(url, device="pi-7", operator=None, measure=False, **settings):
    config = Config(broker=url, **settings)
    return asyncio.run(check_brokers(config, device, operator, measure=measure))


def those(verdict, findings):
    return [finding for finding in findings if finding.verdict == verdict]


def the(check, findings):
    (finding,) = (finding for finding in findings if finding.check == check)
    return finding


@pytest.fixture
def guarded(tmp_path, mosquitto, public_key):
    """guarded(line) examines pi-7 on a broker with the shipped ACL, less that line."""

    def login(user):
        return {"username": user, "password_file": tmp_path / user}

    def run(line=None, *, operator=False, **settings):
        assert line is None or f"{line}\n" in ACL
        (tmp_path / "acl").write_text(ACL.replace(f"{line}\n", "", 1))
        lines = f"{logins(tmp_path, 'pi-7', 'operator')}acl_file {tmp_path}/acl"
        url = mosquitto(lines, anonymous=False).url
        witness = Config(**login("operator")) if operator else None
        settings |= {"groups": ["cameras"], "update_groups": ["canary"], "admin": [public_key]}
        return examine(url, operator=witness, **login("pi-7") | settings)

    return run


def test_doctor_beside_a_working_daemon_passes_and_disturbs_nothing(fleet, affine):
    pi = fleet.daemon("pi", 'groups = ["g"]')
    fleet.push(affine(2), wait="active")
    options = ["--config", pi.config_file, "--state-dir", pi.state_dir, "--device", "pi"]
    generate_model_key(secret := fleet.folder / "model.secret")
    report = json.loads(fleet.cli("doctor", *options, "--secret", secret, "--json").stdout)
    passed = {f["check"] for f in report["findings"] if f["verdict"] == "ok"}
    assert "model key" in passed
    assert passed >= {"config", "keys", "clock", "broker", "permission", "message size", "runtime"}
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    assert "WARNING" not in pi.log()
    assert pi.status()["state"] == "online"
    assert "online" in fleet.cli("status").stdout


def test_broken_config_and_runtime_are_reported_and_the_rest_is_still_checked(
    fleet, tmp_path, monkeypatch
):
    (tmp_path / "bad.toml").write_text("grops = []")
    (tmp_path / "site/onnxruntime").mkdir(parents=True)
    (tmp_path / "site/onnxruntime/__init__.py").write_text("raise ImportError('libfoo is absent')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    said = fleet.cli("doctor", "--config", tmp_path / "bad.toml", expect=1).stdout
    assert "did you mean groups?" in said
    assert "libfoo is absent" in said
    assert "ok       runtime      LiteRT" in said
    assert "2 failed" in said


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_shipped_acl_gives_a_device_every_right(guarded, version):
    findings = guarded(operator=True, mqtt_version=version)
    assert {finding.verdict for finding in findings} == {"ok"}, findings


def test_right_that_one_login_cannot_prove_is_not_called_ok(guarded):
    findings = guarded()
    assert not those("failed", findings)
    assert any(
        "blobs" in f.detail and "--operator" in f.remedy for f in those("unproved", findings)
    )


@pytest.mark.parametrize(
    ("line", "version"),
    [
        ("pattern write modeldrop/devices/%u/health", "5"),
        ("pattern write modeldrop/devices/%u/results/#", "3.1.1"),
        ("pattern read modeldrop/devices/%u/infer/#", "5"),
        ("pattern read modeldrop/blobs/+/+", "5"),
        ("pattern read modeldrop/all/desired/+", "3.1.1"),
        ("topic read modeldrop/groups/cameras/infer/#", "5"),
        ("pattern read modeldrop/trust/+", "5"),
        ("pattern write modeldrop/devices/%u/responses/+", "5"),
    ],
)
def test_missing_acl_line_is_named(guarded, line, version):
    (fault,) = those("failed", guarded(line, operator=True, mqtt_version=version))
    rule = line.partition(" ")[2].replace("%u", "pi-7")
    assert f"`topic {rule}` under `user pi-7`" in fault.remedy


def test_device_that_is_not_named_after_its_user_is_told_so(guarded):
    faults = those("failed", guarded(device="raspberrypi-1a2b3c4d"))
    assert any("name this device pi-7" in fault.remedy for fault in faults)


def test_wrong_password_is_a_login_fault(guarded, tmp_path):
    (tmp_path / "wrong").write_text("wrong")
    assert the("login", guarded(password_file=tmp_path / "wrong")).verdict == "failed"


def test_closed_port_names_the_listener(mosquitto):
    broker = mosquitto()
    broker.stop()
    assert f"listener {broker.port}" in the("broker", examine(broker.url)).remedy


def test_each_fallback_is_checked_and_one_that_is_down_is_a_warning(mosquitto):
    down = [f"mqtt://127.0.0.1:{free_port()}" for _ in range(2)]
    up, closed = mosquitto().url, mosquitto(anonymous=False).url
    findings = examine([down[0], up, closed])
    assert [down[0] in f.detail for f in those("warning", findings)] == [True]
    assert [(f.check, closed in f.detail) for f in those("failed", findings)] == [("login", True)]
    assert len(those("failed", examine(down))) == 2


def test_admin_and_model_keys(public_key, tmp_path):
    def verdicts(**settings):
        config = Config(trust=[public_key], **settings)
        return [f.verdict for f in (*files.check_admins(config), *files.check_model_keys(config))]

    generate_key(tmp_path / "admin")
    generate_model_key(secret := tmp_path / "secret")
    admin = tmp_path / "admin.pub"
    assert verdicts() == []
    assert verdicts(admin=[admin], secret=[secret, admin]) == ["ok", "ok", "failed"]
    assert verdicts(admin=[admin, admin], admin_threshold=2) == ["failed"]
    assert verdicts(admin=[secret]) == ["failed"]
    assert verdicts(admin=[admin, public_key]) == ["ok", "warning"]
    assert verdicts(admin=[admin, public_key], admin_threshold=2) == ["ok"]


def test_stored_settings_and_revocations_count(broker, public_key, tmp_path, capsys):
    generate_key(tmp_path / "admin")
    admin, state = load_private_key(tmp_path / "admin", str), tmp_path / "state"
    revoked = (key_id(load_public_key(public_key)),)
    admins = (encode_public_key(admin.public_key()),)
    envelope = sign(FleetKeys(version=1, admins=admins, threshold=1, revoked=revoked), admin)
    moved = Settings(target="all", sequence=1, values={"broker": broker.url})
    state.mkdir()
    write_copies(state / TRUST_FILE, StoredTrust(versions={1: envelope.decode()}))
    write_copies(state / SETTINGS_FILE, StoredSettings(good=(moved,)))
    site, old = tmp_path / "site.toml", f"mqtt://127.0.0.1:{free_port()}"
    site.write_text('trust = ["signer.pub"]\nadmin = "admin.pub"\nstate_dir = "state"')

    checks = run_checks(lambda: load_config(site, {"broker": old}), is_service=False)
    found = {f.check: f for f in itertools.takewhile(lambda f: f.check != "sharing", checks)}
    assert "revoked" in found["keys"].detail
    assert broker.url in found["broker"].detail
    enroll = ["enroll", "--force", "--root", tmp_path, "--config", site, "--broker", old]
    assert app.run(list(map(str, enroll))) == 0
    assert "this broker has no effect" in capsys.readouterr().out


def test_checks_for_a_daemon_leave_its_camera_alone_and_show_no_secret(
    broker, public_key, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as camera:
        source = f"rtsp://u:hunter2@127.0.0.1:{camera.getsockname()[1]}/hunter2"
        settings = {"trust": [public_key], "device": "pi", "state_dir": tmp_path}
        config = Config(broker=f"{broker.url}/?hunter2", streams=[f"{source}=m"], **settings)
        child = [sys.executable, "-m", "modeldrop.tools.doctor"]
        said = subprocess.check_output(child, input=config.model_dump_json(), text=True)
        camera.setblocking(False)
        with pytest.raises(BlockingIOError):
            camera.accept()
    findings = list(map(from_json, said.splitlines()))
    assert not those("failed", findings) and "hunter2" not in said
    assert the("source", findings).verdict == "unproved"
    assert {"keys", "broker", "runtime"} <= {f.check for f in those("ok", findings)}
    assert from_json('{"check": "c", "verdict": "splendid", "detail": ""}').verdict == "failed"


def test_stall_is_blamed_on_set_tcp_nodelay_only_where_that_is_off(mosquitto):
    stalled = the("round trip", examine(mosquitto().url, measure=True))
    assert "set_tcp_nodelay" in stalled.remedy
    cured = mosquitto("set_tcp_nodelay true")
    assert the("round trip", examine(cured.url, measure=True)).verdict == "ok"


@pytest.mark.parametrize(
    ("limit", "version", "verdict"),
    [
        ("max_packet_size 20000", "5", "failed"),
        ("message_size_limit 20000", "5", "failed"),
        ("message_size_limit 20000", "3.1.1", "failed"),
        ("max_packet_size 131072", "3.1.1", "warning"),
        ("max_packet_size 2000000", "5", "ok"),
    ],
)
def test_size_limit_is_found_whether_or_not_it_is_stated(mosquitto, limit, version, verdict):
    findings = examine(mosquitto(limit).url, measure=True, mqtt_version=version)
    assert the("message size", findings).verdict == verdict


@pytest.mark.parametrize(
    ("days", "trusted", "host", "verdict", "words"),
    [
        (365, True, "127.0.0.1", "ok", "TLSv1.3"),
        (5, True, "127.0.0.1", "warning", "renew"),
        (-1, True, "127.0.0.1", "failed", "renew the broker's certificate"),
        (365, False, "127.0.0.1", "failed", "--ca-file"),
        (365, True, "localhost", "failed", "a host name that the certificate lists"),
    ],
)
def test_certificate_faults(mosquitto, authority, tmp_path, days, trusted, host, verdict, words):
    port = mosquitto(authority.listener(days=days)).port
    ca_file = (authority if trusted else Authority(tmp_path / "other")).certificate
    finding = the("tls", examine(f"mqtts://{host}:{port}", ca_file=ca_file))
    assert finding.verdict == verdict
    assert words in f"{finding.detail} {finding.remedy}"


def test_scheme_that_does_not_fit_the_port_is_named(mosquitto, authority):
    plain, secure = mosquitto(), mosquitto(authority.listener())
    assert "speaks TLS" in the("tls", examine(f"mqtts://127.0.0.1:{plain.port}")).remedy
    assert "scheme" in the("connection", examine(secure.url)).remedy


def test_client_certificate_that_is_missing_or_has_ended_is_named(mosquitto, authority):
    lines = f"{authority.listener()}cafile {authority.certificate}\nrequire_certificate true"
    url, ca_file = f"mqtts://127.0.0.1:{mosquitto(lines).port}", authority.certificate
    (fault,) = those("failed", examine(url, ca_file=ca_file))
    assert "cert_file" in fault.remedy
    certificate, key = authority.issue("pi", days=-1)
    findings = examine(url, ca_file=ca_file, cert_file=certificate, cert_key_file=key)
    assert "this device's certificate ended" in those("failed", findings)[0].detail


def test_missing_and_private_keys_fail(public_key):
    assert files.check_keys(Config()).verdict == "failed"
    assert "private key" in files.check_keys(Config(trust=[public_key.with_suffix("")])).detail
    assert files.check_keys(Config(trust=[public_key])).verdict == "ok"


def test_state_folder_that_is_a_file_or_has_no_room_fails(tmp_path):
    (tmp_path / "file").touch()
    (fault,) = files.check_state_folder(tmp_path / "file/state", Config())
    assert (fault.check, fault.verdict) == ("state folder", "failed")
    greedy = Config(limits={"min_free_bytes": 1 << 60})
    assert the("free space", files.check_state_folder(tmp_path / "new", greedy)).verdict == "failed"
    assert not (tmp_path / "new").exists()


def test_clock_in_1970_fails_only_where_tls_needs_it(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 60.0)
    assert hardware.check_clock(Config()).verdict == "warning"
    assert hardware.check_clock(Config(broker="mqtts://broker.invalid")).verdict == "failed"


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({"LoadState": "masked"}, "unmask"),
        ({"ActiveState": "activating", "SubState": "auto-restart"}, "journalctl"),
        ({"UnitFileState": "disabled"}, "systemctl enable"),
    ],
)
def test_unit_that_is_not_running_or_not_enabled(facts, remedy):
    fine = {"LoadState": "loaded", "ActiveState": "active", "UnitFileState": "enabled"}
    assert remedy in service.check_unit(fine | facts).remedy


@pytest.mark.parametrize(
    ("controllers", "groups", "verdict"),
    [
        ("cpuset cpu io memory pids", "0::/user.slice", "ok"),
        ("cpuset cpu io pids", "0::/memory", "warning"),  # as Raspberry Pi OS ships
        ("", "4:memory:/\n0::/", "ok"),
        ("", "", "warning"),
    ],
)
def test_missing_memory_cgroup_is_named(system, controllers, groups, verdict):
    root = system({"sys/fs/cgroup/cgroup.controllers": controllers, "proc/self/cgroup": groups})
    finding = kernel.check_memory_cgroup(root)
    assert finding.verdict == verdict
    assert verdict == "ok" or "cgroup_enable=memory" in finding.remedy


def test_landlock_is_reported_as_a_worker_finds_it(public_key):
    confine = "import sys, modeldrop.worker.sandbox as s; print(s.forbid_reading(sys.argv[1]))"
    confined = subprocess.check_output([sys.executable, "-c", confine, public_key], text=True)
    finding = kernel.check_landlock(sandbox.has_landlock())
    assert finding.verdict == {"True\n": "ok", "False\n": "warning"}[confined]
    assert "lsm=" in kernel.check_landlock(False).remedy
