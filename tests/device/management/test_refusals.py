"""Documents are signed for real, with one thing spoiled in each."""

import io
import json

from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import peek
from rigs import released
from rigs.admins import (
    Key,
    command,
    fleet_keys,
    keys_in,
    managed,
    managed_by,
    refusals,
    request,
    settings,
    signed,
)
from rigs.broker import Mosquitto
from rigs.fleet import Fleet
from rigs.releases import DESIRED
from rigs.waiting import until

SETTINGS, REQUESTS = "modeldrop/all/settings", "modeldrop/devices/pi/requests/"


def test_spoiled_documents_have_no_effect_and_each_gives_an_event(fleet, tmp_path):
    a, b, c, thief = keys_in(tmp_path, "a", "b", "c", "thief")
    release, admins = Key(fleet.key), [a, b, c]
    pi = fleet.daemon("pi", 'locked = ["broker"]\n' + managed_by(*admins, threshold=2))
    first, older = signed(fleet_keys(1, admins, 2), a, b), signed(settings(groups=["x"]), a, b)
    fleet.wire.publish("modeldrop/trust/1", first, retain=True)
    fleet.wire.publish(SETTINGS, signed(settings(groups=["y"]), a, b), retain=True)
    pi.until(lambda: managed(pi)["trust"] == 1 and pi.status()["groups"] == ["y"])
    command("logs", "--device", "pi", "--broker", fleet.broker.url, by=[a, b])
    pi.until(lambda: [e for e in pi.events() if e["event"] == "request"])
    nonce, used = managed(pi)["nonce"], signed(request(pi, "once"), a, b)
    fleet.wire.publish(REQUESTS + "once", used)
    pi.until(lambda: managed(pi)["nonce"] != nonce)
    before = pi.status()

    def evil(version, admins=admins):
        return fleet_keys(version, admins, 2, add=[thief])

    def twice(document):
        envelope = json.loads(signed(document, a))
        again = [*envelope["signatures"], envelope["signatures"][0] | {"keyid": ""}]
        return json.dumps(envelope | {"signatures": again}).encode()

    second, hold = "modeldrop/trust/2", settings(groups=["evil"])
    restart = request(pi, "r", "restart")
    attempts = [
        (second, "too_few_signatures", signed(evil(2), a)),
        (second, "too_few_signatures", signed(evil(2), a, release)),
        (second, "too_few_signatures", twice(evil(2))),
        (second, "untrusted_key", signed(evil(2, [thief, release]), thief, release)),
        (second, "untrusted_key", signed(evil(2, [thief, release]), a, b)),
        (second, "wrong_address", first),
        (second, "malformed", signed(hold, a, b)),
        (second, "unsigned", evil(2).encode()),
        (second, "unsupported", signed(evil(2).model_copy(update={"format": 2}), a, b)),
        ("modeldrop/trust/1", "stale", signed(evil(1), a, b)),
        ("modeldrop/trust/3", "version_skipped", signed(evil(3), a, b)),
        (SETTINGS, "too_few_signatures", signed(hold, b)),
        (SETTINGS, "too_few_signatures", twice(hold)),
        (SETTINGS, "untrusted_key", signed(hold, release)),
        (SETTINGS, "stale", older),
        (SETTINGS, "wrong_address", signed(settings("devices/other", groups=["evil"]), a, b)),
        (SETTINGS, "malformed", signed(evil(2), a, b)),
        (REQUESTS + "once", "stale", used),
        (REQUESTS + "r", "too_few_signatures", signed(restart, c)),
        (REQUESTS + "r", "untrusted_key", signed(restart, release)),
        (REQUESTS + "r", "wrong_address", signed(restart.model_copy(update={"device": "x"}), a, b)),
        (REQUESTS + "r", "unsupported", signed(request(pi, "r", "shell"), a, b)),
        (REQUESTS + "r", "malformed", older),
    ]
    for topic, _, envelope in attempts:
        fleet.wire.publish(topic, envelope)
    for topic in (second, SETTINGS, REQUESTS + "r"):
        fleet.wire.publish(topic, b" " * 100_000)
    expected = {(digest_of(envelope), code) for _, code, envelope in attempts}
    until(lambda: expected <= refusals(pi), what=lambda: expected - refusals(pi))
    pi.until(lambda: [event["code"] for event in pi.events()].count("too_large") == 3)
    assert pi.status() | {"managed": managed(pi) | {"held": []}} == before

    # These are genuine, and the device refuses each set whole.
    for code, values in [
        ("setting_locked", {"broker": "mqtt://127.0.0.1:1"}),
        ("setting_locked", {"admin": [thief.pub]}),
        ("setting_locked", {"username": "x", "password_file": "../../etc/shadow"}),
        ("bad_config", {"limits": {"max_job_bytes": -1}}),
        ("bad_config", {"alpn": "\N{SNOWMAN}"}),  # the schema takes it, and `ssl` raises
        ("bad_config", {"streams": [{"topic": "#", "model": "m"}]}),
    ]:
        count, document = len(pi.events()), settings(groups=["evil"], **values)
        fleet.wire.publish(SETTINGS, signed(document, a, b))
        pi.until(lambda count=count: len(pi.events()) > count)
        assert (pi.events()[-1]["event"], pi.events()[-1]["code"]) == ("settings", code)
        assert pi.status()["groups"] == ["y"] and pi.status()["instance"] == before["instance"]


def test_revocation_outlasts_a_restart_and_a_broker_that_withholds_it(fleet, affine, tmp_path):
    admin, spare = keys_in(tmp_path, "admin", "spare")
    pi, on = fleet.daemon("pi", managed_by(admin)), ["--broker", fleet.broker.url]
    fleet.push(affine(2), version="v2")
    stolen = peek(fleet.wire.retained(DESIRED)).model_copy(update={"sequence": 2**52})
    forged = signed(stolen, Key(fleet.key))
    fleet.wire.publish(DESIRED, forged, retain=True)
    fleet.wire.publish(SETTINGS, signed(settings(hold_updates=True), admin), retain=True)
    pi.until(lambda: pi.update("m")["sequence"] == 2**52 and managed(pi)["settings"])

    revoke = ["trust", *on, "--add", spare.pub, "--revoke", fleet.key_id]
    typo = command("trust", *on, "--revoke", "0" * 16, by=[admin], expect=1)
    assert "no device trusts a key" in typo.stderr
    command(*revoke, by=[admin])
    problem = pi.until(lambda: pi.health()["problems"])[0]
    assert problem["code"] == "key_revoked" and fleet.key_id in problem["detail"]
    assert "version 1 " in command(*revoke, by=[admin]).stdout, "a second run changed something"

    fleet.wire.publish("modeldrop/trust/1", b"", retain=True)
    pi.kill()
    pi.start()
    assert pi.status()["keys"] == [spare.id] and pi.ask("m")["model_version"] == "v2"
    # The hold does not keep a release whose key is revoked in service.
    fleet.push(affine(3), version="v3", key=spare.path)
    fleet.wire.publish(DESIRED, forged)
    pi.until(lambda: not pi.health()["problems"] and managed(pi)["held"])
    assert pi.ask("m")["model_version"] == "v3"

    # The next version builds on the one that the device hands back, and restores that too.
    assert (
        "for good"
        in command("trust", *on, "--add", f"{fleet.key}.pub", by=[admin], expect=1).stderr
    )
    command("trust", *on, "--add", spare.pub, "--model", "m*", by=[admin])
    shown = json.loads(command("trust", *on, "--admin", admin.pub, "--json").stdout)
    assert shown["version"] == 2 and shown["keys"]["revoked"] == [fleet.key_id]
    assert fleet.wire.retained("modeldrop/trust/1")


def test_declined_deployment_is_not_signed_again_and_the_remedy_is_named(
    fleet, affine, tmp_path, monkeypatch
):
    admin, new = keys_in(tmp_path, "admin", "new")
    for name in ("ours", "theirs"):
        fleet.push(affine(2), name=name, wait=None)
    answers = io.StringIO("y\nn\n")
    answers.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", answers)
    rotate = ["--add", new.pub, "--revoke", f"{fleet.key}.pub", "--resign-with", new.path]
    done = command("trust", "--broker", fleet.broker.url, *rotate, "--no-wait", by=[admin])
    assert "keeps theirs on all until" in done.stderr and "keeps ours" not in done.stderr
    for name, is_signed in (("ours", True), ("theirs", False)):
        envelope = fleet.wire.retained(f"modeldrop/all/desired/{name}")
        assert (new.id.encode() in envelope) == is_signed


def test_board_starts_at_the_version_that_its_config_names(fleet, tmp_path):
    (admin,) = keys_in(tmp_path, "admin")
    for version in (1, 2):
        envelope = signed(fleet_keys(version, [admin]), admin)
        fleet.wire.publish(f"modeldrop/trust/{version}", envelope, retain=True)
    pi = fleet.daemon("pi", f"trust_version = 2\n{managed_by(admin)}")
    pi.until(lambda: managed(pi)["trust"] == 2)
    assert list(json.loads((pi.state_dir / "trust.json").read_text())["versions"]) == ["2"]
    assert not refusals(pi)


def test_boards_without_admins_subscribe_to_nothing_new_and_go_on(tmp_path, affine, request):
    broker = Mosquitto(tmp_path / "broker", "log_type subscribe\nlog_type information")
    request.addfinalizer(broker.stop)
    request.addfinalizer((fleet := Fleet(tmp_path, broker)).close)
    admin, new = keys_in(tmp_path, "admin", "new")
    old, plain, on = released.daemon(fleet), fleet.daemon("plain"), ["--broker", broker.url]
    fleet.push(affine(2), version="v2", min_devices=2)
    rotate = ["trust", *on, "--add", new.pub, "--revoke", f"{fleet.key}.pub"]
    assert "not managed" in command(*rotate, by=[admin], expect=1).stderr

    pi = fleet.daemon("pi", managed_by(admin))
    for change in (
        [*rotate, "--resign-with", new.path, "--yes"],
        ["configure", *on, "--all", "--set", "log_level=debug"],
    ):
        (line,) = [s for s in command(*change, by=[admin]).stdout.splitlines() if "old" in s]
        assert "old, plain" in line and "not managed" in line
    assert "not managed" in command("logs", *on, "--device", "old", by=[admin], expect=1).stderr
    assert "not managed" in command("trust", *on).stdout

    # With both signatures, one deployment reaches the boards that trust either key.
    fleet.push(affine(3), version="v3", key=[fleet.key, new.path], min_devices=3)
    assert [board.ask("m")["model_version"] for board in (old, plain, pi)] == ["v3"] * 3
    for name, expected in (("plain", set()), ("pi", {"trust", "settings", "requests"})):
        lines = [line for line in broker.log().splitlines() if f" {name}-updates " in line]
        levels = {level for line in lines for level in line.split()[-1].split("/")}
        assert "desired" in levels and levels & {"trust", "settings", "requests"} == expected
