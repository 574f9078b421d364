"""Always into an image: no test may touch this machine's own service."""

import json
import stat

import pytest

from modeldrop.cli import app
from modeldrop.config.keys import generate_key
from modeldrop.config.loading import load_config
from modeldrop.config.model_keys import generate_model_key, load_model_key
from modeldrop.protocol.errors import Rejected
from modeldrop.tools import enroll, installation
from rigs.broker import Mosquitto
from rigs.logins import logins

NOWHERE = "mqtts://broker.invalid"
"""For tests that never connect."""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "image").mkdir()
    return tmp_path / "image/etc/modeldrop/modeldrop.toml"


def enrol(path, base=None, **flags):
    enroll.prepare(path, base, flags).write()
    return load_config(path, environment={})


def test_image_that_is_not_there_is_not_made(fleet, tmp_path):
    fleet.cli("enroll", "--root", tmp_path / "typo", "--trust", f"{fleet.key}.pub", expect=2)
    assert not (tmp_path / "typo").exists()


def test_daemon_runs_on_what_enroll_wrote_once_the_originals_are_gone(fleet, path):
    done = fleet.cli(
        *("enroll", "--root", path.parents[2], "--trust", f"{fleet.key}.pub"),
        *("--group", "a", "--group", "b", "--json"),
    )
    assert json.loads(done.stdout)["config"] == str(path)
    fleet.key.with_name("release.key.pub").unlink()
    pi = fleet.daemon(start=False)
    pi.config_file, pi.arguments = path, ("--broker", load_config(path, environment={}).broker)
    assert pi.start().status()["groups"] == ["a", "b"]
    assert pi.status()["keys"] == [fleet.key_id]


def test_secrets_are_for_root_alone_even_from_one_pem_file(path, public_key, authority, tmp_path):
    both, password = tmp_path / "both.pem", tmp_path / "password"
    both.write_text("".join(file.read_text() for file in authority.issue("pi")))
    password.write_text("hunter2\n")
    flags = {"username": "pi", "password_file": password, "cert_file": both}
    config = enrol(path, broker=NOWHERE, trust=[public_key], ca_file=authority.certificate, **flags)
    assert config.password_file.read_text() == "hunter2\n"
    assert "PRIVATE KEY" in config.cert_key_file.read_text()
    for file in filter(lambda file: file.is_file(), path.parent.rglob("*")):
        secret = "hunter2" in file.read_text() or "PRIVATE" in file.read_text()
        assert stat.S_IMODE(file.stat().st_mode) == (0o600 if secret else 0o644), file
    assert enrol(path, groups=["g"]).password_file.read_text() == "hunter2\n"


def test_enrolling_again_keeps_edits_comments_and_a_key_s_limits(path, public_key, tmp_path):
    base = tmp_path / "site.toml"
    base.write_text(
        f'broker = "{NOWHERE}"\ncpus = 1  # the rest are the camera\'s\n'
        '[[trust]]\nkey = "signer.pub"\nnative_code = false\n[limits]\njob_timeout_s = 5\n'
    )
    enrol(path, base)
    generate_key(tmp_path / "new")
    config = enrol(path, trust=[public_key, tmp_path / "new.pub"], groups=["g"], device="pi-7")
    assert (config.cpus, config.limits.job_timeout_s) == (1, 5)
    assert (config.groups, config.device) == (("g",), "pi-7")
    assert [entry.native_code for entry in config.trust] == [False, True]
    assert "# the rest are the camera's" in path.read_text()
    assert len(enrol(path, trust=[tmp_path / "new.pub"]).trust) == 1


def test_admin_keys_model_keys_and_credentials_are_copied_and_replaced(path, public_key, tmp_path):
    given = tmp_path / "given"
    for name in "ab":
        generate_key(given / name)
    first, second = (generate_model_key(given / name) for name in ("first", "second"))
    for name in ("camera", "next-broker"):
        (given / name).write_text("hunter2\n")
    (given / "site.toml").write_text(
        '[[streams]]\nsource = "rtsp://u@127.0.0.1:1"\nmodel = "m"\npassword_file = "camera"'
    )
    command = ["enroll", "--force", "--root", path.parents[2]]
    options = ["--broker", NOWHERE, "--trust", public_key, "--config", given / "site.toml"]
    options += ["--admin", given / "a.pub", "--admin", given / "b.pub", "--admin-threshold", 2]
    options += ["--secret", given / "first", "--credential", given / "next-broker"]
    options += ["--trust-version", 3]
    assert app.run(list(map(str, [*command, *options, "--update-group", "canary"]))) == 0
    admins = [(given / name).read_text() for name in ("a.pub", "b.pub")]
    given.rename(gone := tmp_path / "gone")
    assert load_model_key(enrol(path, groups=["g"]).secret[0]).id == first

    config = enrol(path, secret=[gone / "second"])
    assert [key.read_text() for key in config.admin] == admins
    assert (config.admin_threshold, config.trust_version) == (2, 3)
    assert config.update_groups == ("canary",)
    assert config.streams[0].password_file.read_text() == "hunter2"
    modes = {file.name: file.stat().st_mode & 0o777 for file in config.credentials_dir.iterdir()}
    assert modes == dict.fromkeys([f"{second}.secret", "next-broker", "stream-1.password"], 0o600)
    with pytest.raises(Rejected, match="rename"):
        enroll.prepare(path, None, {}, config.secret)


def test_group_that_the_shipped_acl_refuses_is_pointed_to_update_group(
    secured, path, public_key, capsys, monkeypatch
):
    monkeypatch.setattr("modeldrop.transport.prober._SILENCE_S", 1.0)
    command = ["enroll", "--root", path.parents[2], "--config", secured.config_file("pi-8")]
    command = list(map(str, [*command, "--trust", public_key, "--device", "pi-8"]))
    assert app.run([*command, "--group", "canary"]) == 1
    assert "--update-group canary" in capsys.readouterr().err
    assert app.run([*command, "--update-group", "canary", "--admin", str(public_key)]) == 0


def test_text_with_quotes_stays_one_setting(path, public_key):
    name = 'a"\nlog_level = "debug'
    config = enrol(path, broker=NOWHERE, trust=[public_key], username=name)
    assert (config.username, config.log_level) == (name, "info")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"broker": None}, "name the broker"),
        ({"broker": "broker.invalid"}, "expected a URL"),
        ({"trust": None}, "trusts no key"),
        ({"trust": ["signer"]}, "is a private key"),
        ({"admin": ["signer"]}, "is a private key"),
        ({"admin": ["signer.pub", "./signer.pub"], "admin_threshold": 2}, "only 1 different"),
        ({"secret": ["signer.pub"]}, "not a model key"),
        ({"groups": ["a/b"]}, "group"),
        ({"username": "pi", "password_file": "absent"}, "cannot read the password"),
        ({"ca_file": "signer.pub"}, "not in PEM form"),
    ],
)
def test_bad_settings_write_nothing(path, public_key, monkeypatch, flags, complaint):
    monkeypatch.chdir(public_key.parent)
    with pytest.raises(Rejected, match=complaint):
        enrol(path, **{"broker": NOWHERE, "trust": [public_key]} | flags)
    assert not path.parent.exists()


def test_refused_login_writes_nothing_unless_forced(fleet, path, tmp_path):
    strict = Mosquitto(tmp_path / "strict", logins(tmp_path, "pi"), anonymous=False)
    try:
        command = ["enroll", "--root", path.parents[2], "--trust", f"{fleet.key}.pub"]
        command += ["--broker", strict.url]
        assert "check username and password_file" in fleet.cli(*command, expect=1).stdout
        assert not path.exists()
        fleet.cli(*command, "--force")
        assert path.exists()
    finally:
        strict.stop()


def test_absent_broker_stops_a_change_but_not_a_first_enrolment(fleet, path):
    fleet.broker.stop()
    command = ["enroll", "--root", path.parents[2], "--trust", f"{fleet.key}.pub"]
    assert "warning" in fleet.cli(*command).stdout
    before = path.read_text()
    fleet.cli(*command, "--group", "g", expect=1)
    assert path.read_text() == before


@pytest.mark.parametrize(
    ("user", "systemd", "unit", "remedy"),
    [(1000, True, "loaded", "sudo"), (0, False, "", "--root"), (0, True, "not-found", ".deb")],
)
def test_system_that_cannot_run_the_service_is_told_why(monkeypatch, user, systemd, unit, remedy):
    monkeypatch.setattr(enroll.os, "geteuid", lambda: user)
    monkeypatch.setattr(installation, "has_systemd", lambda: systemd)
    monkeypatch.setattr(installation, "unit_facts", lambda: {"LoadState": unit})
    with pytest.raises(Rejected, match=remedy):
        enroll.check_system()
