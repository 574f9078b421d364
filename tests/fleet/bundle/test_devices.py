"""Bundles on their way to real devices."""

import json

import pytest

from modeldrop.fleet.bundle.file import open_bundle
from modeldrop.protocol.errors import Rejected
from rigs.admins import command, managed, managed_by
from rigs.bundles import Key, actions, imported, run
from rigs.operating import retained, until_served


def documents(fleet):
    return retained(fleet, "all/desired/+") | retained(fleet, "+/+/desired/+")


def downloads(*daemons):
    return [
        event for daemon in daemons for event in daemon.events() if event["phase"] == "fetching"
    ]


def lose_the_brokers_data(fleet, *daemons, meanwhile=lambda: None):
    fleet.broker.stop()
    meanwhile()
    fleet.broker.start()
    fleet.rejoin()
    topics = {f"devices/{daemon.name}/models/m" for daemon in daemons}
    daemons[0].until(lambda: topics <= retained(fleet, "devices/+/models/m").keys())


def test_import_with_no_key_brings_back_a_fleet_whose_broker_lost_its_data(
    fleet, busy, affine, tmp_path
):
    pi, (pinned, jobs) = fleet.daemon("pi"), busy
    url, backup, older = fleet.broker.url, tmp_path / "backup.tar", tmp_path / "older.tar"
    fleet.push(affine(1), version="1")
    run("export", "-o", older, "--broker", url)
    fleet.push(affine(2), version="2", to="devices/busy", pin=True)
    fleet.push(affine(3), version="3")
    run("export", "-o", backup, "--broker", url)
    before, blobs = documents(fleet), retained(fleet, "blobs/m/+")
    workers = [daemon.workers() for daemon in (pi, pinned)]
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/state/models/m/files/*")}
    began = downloads(pi, pinned)

    with jobs() as load:
        load.progress()
        lose_the_brokers_data(fleet, pi, pinned, meanwhile=load.progress)
        done = run("import", older, "--broker", url, "--json")
        assert actions(json.loads(done.stdout)) == {"m on all": "outdated"}
        assert "the broker stays behind its devices" in done.stderr and not documents(fleet)
        result = imported(url, backup, "--min-devices", 2)
        load.progress()
    assert not load.errors() and len(load.answers) == load.sent
    assert {answer["model_version"] for answer in load.answers.values()} == {"2"}
    assert {(d["device"], d["address"], d["state"]) for d in result["devices"]} == {
        ("pi", "m on all", "done"),
        ("busy", "m on all", "pinned"),
        ("busy", "m on devices/busy", "done"),
    }
    assert (documents(fleet), retained(fleet, "blobs/m/+")) == (before, blobs)
    assert [daemon.workers() for daemon in (pi, pinned)] == workers
    assert files and files == {path: path.stat().st_mtime_ns for path in files}
    assert began and downloads(pi, pinned) == began

    # The history came back too, with its files.
    assert fleet.client.rollback("m", key=fleet.key, to="all").version == "1"
    until_served(fleet, {"pi": "1", "busy": "2"})


def test_import_fails_if_every_device_has_moved_on(fleet, simulate, affine, tmp_path):
    simulate("a")
    fleet.push(affine(2), version="2", out=tmp_path / "late.tar")
    fleet.push(affine(3), version="3", to="devices/a")
    done = run("import", tmp_path / "late.tar", "--broker", fleet.broker.url, expect=1)
    assert "devices/a has moved on to version 3" in done.stderr


def test_a_release_is_built_with_no_key_signed_by_two_and_published_by_a_third(
    fleet, affine, tmp_path
):
    ann, bob, path = Key(tmp_path / "ann"), Key(tmp_path / "bob"), tmp_path / "release.tar"
    entries = ", ".join(f'{{ key = "{key.pub}", signatures = 2 }}' for key in (ann, bob))
    pi, url = fleet.daemon("pi", f"trust = [{entries}]"), fleet.broker.url
    push = ["push", affine(2), "--name", "m", "--version", "2", "--all", "--probation", 0]
    command(*push, "--out", path, "--broker", url)
    with open_bundle(path) as bundle:
        assert [entry.key_ids for entry in bundle.entries] == [()]
    with pytest.raises(Rejected, match="nobody has signed it"):
        imported(url, path)
    assert not retained(fleet, "blobs/#") and not documents(fleet)

    run("sign", path, "--key", ann.path, "--yes")
    done = run("import", path, "--broker", url, expect=1)
    assert "pi" in done.stdout and "too_few_signatures" in done.stderr and not pi.serving("m")

    run("sign", path, "--key", bob.path, "--yes")
    assert "m on all  version 2  published  1 done" in run("import", path, "--broker", url).stdout
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    assert len(json.loads(documents(fleet)["all/desired/m"])["signatures"]) == 2


def test_keys_and_settings_are_signed_offline_and_come_back_from_a_device(fleet, affine, tmp_path):
    ann, bob, new = (Key(tmp_path / name) for name in ("ann", "bob", "new"))
    pi, path = fleet.daemon("pi", managed_by(ann, bob, threshold=2)), tmp_path / "change.tar"
    here, admins = ["--broker", fleet.broker.url], ["--admin", ann.pub, "--admin", bob.pub]
    (config := tmp_path / "operator.toml").write_text(managed_by(ann, bob, threshold=2))
    for change in (
        ["trust", "--add", new.pub],
        ["configure", "--all", "--set", "hold_updates=false"],
    ):
        command(*change, "--out", path, "--config", config, *here)
        run("sign", path, "--key", ann.path, "--yes")
        with pytest.raises(Rejected, match="needs the signatures of 2"):
            run("import", path, *here)
        run("sign", path, "--key", bob.path, "--yes")
        assert "published  1 done" in run("import", path, *here).stdout
    assert managed(pi)["trust"] == 1 and managed(pi)["settings"]
    fleet.push(affine(2), key=new.path)

    def all_documents():
        return documents(fleet) | retained(fleet, "trust/+") | retained(fleet, "all/settings")

    before = all_documents()
    lose_the_brokers_data(fleet, pi)
    pi.until(lambda: len(managed(pi)["held"]) == 2 and pi.model("m")["held"])
    with pytest.raises(Rejected, match="with --admin"):
        run("export", "-o", path, *here)
    done = run("export", "-o", path, "--allow-missing", *admins, *here)
    assert "MISSING:\n  the files of m" in done.stderr
    run("import", path, "--allow-missing", *here)
    assert len(before) == 3 and all_documents() == before
