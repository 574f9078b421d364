"""plan and apply, against Mosquitto."""

import shutil
import signal
import tomllib

import pytest

from modeldrop.config.keys import generate_key
from modeldrop.fleet.deploy import preflight, publish
from rigs import models, released
from rigs.operating import deployments, retained, touched, until_served, versions
from rigs.waiting import until

PIN = {"pin": True}
WAVES = {"waves": [1, "100%"]}


def lose_data(fleet, *names, meanwhile=lambda: None):
    """A stock Mosquitto keeps nothing over a restart. Returns once the devices have reported."""
    fleet.broker.stop()
    meanwhile()
    fleet.said.clear()
    fleet.broker.start()
    fleet.rejoin()
    until(lambda: all(fleet.latest(f"devices/{name}/health") for name in names))
    until(lambda: versions(fleet).keys() == set(names))


def documents(fleet):
    return retained(fleet, "all/#") | retained(fleet, "+/+/desired/#")


def test_narrower_entries_win_whatever_was_applied_before(
    fleet, simulate, command, describe, affine, monkeypatch
):
    simulate("a", "p")
    simulate("l", groups=["lab"])
    file = describe({"all": 2, "groups/lab": 3, "devices/p": (4, PIN)})
    planned = command("plan", file, "--check", "--json", expect=1)
    reached = {change["target"]: change["devices"] for change in planned.json["changes"]}
    assert reached == {"all": ["a"], "groups/lab": ["l"], "devices/p": ["p"]}
    assert not documents(fleet) and not retained(fleet, "blobs/#")
    command("apply", file)
    until_served(fleet, {"a": "2", "l": "3", "p": "4"})

    before = documents(fleet)
    with monkeypatch.context() as patch:
        patch.setattr(preflight, "pack", lambda *_, **__: pytest.fail("a release was built"))
        assert command("apply", file).out == "No changes.\n"
        patch.delenv("MODELDROP_KEY")
        assert command("plan", file, "--check").out == "No changes.\n"
    assert documents(fleet) == before

    describe({"all": (5, {"probation_jobs": 1}), "groups/lab": 3, "devices/p": (4, PIN)})
    shown = [line for line in command("apply", file).out.splitlines() if "release =" not in line]
    assert shown[:12] == [
        "~ groups/lab: m 3",
        "    it is signed again, so that it outranks all",
        "    reaches 1 device: l",
        "~ all: m 2 -> 5",
        '    - version = "2"',
        '    + version = "5"',
        "    + probation_jobs = 1",
        "    reaches 1 device: a",
        "    not l: groups/lab has 3",
        "    not p: devices/p is pinned to 4",
        "Plan: 1 to change, 1 to reorder.",
        "m 3 on groups/lab: 1 done",
    ]
    until_served(fleet, {"a": "5", "l": "3", "p": "4"})
    assert touched(fleet, "2") == touched(fleet, "5") == ["a"]

    # A push by hand takes the group with it, and the file takes both back.
    fleet.push(affine(6), version="6")
    assert command("apply", file, "--json").actions == {"groups/lab": "reorder", "all": "change"}
    until_served(fleet, {"a": "5", "l": "3", "p": "4"})

    # What the file no longer names stays, until it is pruned.
    describe({"groups/lab": 3})
    assert "devices/p: m 4, pinned, is not in the file" in command("plan", file, "--check").out
    assert command("apply", file, "--prune", "--json").actions == {
        "groups/lab": "reorder",
        "all": "remove",
        "devices/p": "withdraw",
    }
    until_served(fleet, {"a": None, "l": "3", "p": None})
    assert command("plan", file, "--prune", "--check").out == "No changes.\n"


def test_apply_rebuilds_an_empty_broker_with_no_job_lost_and_no_download_repeated(
    fleet, busy, simulate, command, describe
):
    pi, jobs = busy
    simulate("a")
    simulate("l", "q", groups=["lab"])
    fleet_had = {"a": "2", "l": "3", "q": "5", "busy": "4"}
    file = describe({"all": (2, WAVES), "groups/lab": 3, "devices/q": 5, "devices/busy": (4, PIN)})
    command("apply", file)
    until_served(fleet, fleet_had)
    before, blobs, workers = deployments(fleet), retained(fleet, "blobs/#"), pi.workers()

    def downloads():
        return [m for m in fleet.wire.on("modeldrop/devices/+/events") if b"fetching" in m.payload]

    assert len(downloads()) >= len(fleet_had)
    fleet.wire.messages.clear()
    with jobs() as load:
        load.progress()
        lose_data(fleet, *fleet_had, meanwhile=load.progress)
        assert not documents(fleet)
        text = file.read_text()
        file.write_text(text.replace("x3.tflite", "x2.tflite"))
        assert "choose a new version" in command("apply", file, expect=1).err
        file.write_text(text)
        assert command("apply", file, "--json").actions.keys() == before.keys()
        load.progress()

    assert not load.errors() and len(load.answers) == load.sent
    assert {answer["model_version"] for answer in load.answers.values()} == {"4"}
    assert versions(fleet) == fleet_had and pi.workers() == workers
    assert not downloads()
    assert retained(fleet, "blobs/#") == blobs
    after = deployments(fleet)
    assert {t: (d["release"], d["pin"]) for t, d in after.items()} == {
        t: (d["release"], d["pin"]) for t, d in before.items()
    }
    command("plan", file, "--check")
    simulate("new", groups=["lab"])
    until_served(fleet, fleet_had | {"new": "3"})


def test_apply_gives_a_released_device_its_pin_and_rebuilds_its_broker(fleet, command, describe):
    old = released.daemon(fleet)
    file = describe({"all": 2, "devices/old": (3, PIN)})
    command("apply", file)
    workers = old.workers()
    lose_data(fleet, "old")
    assert command("apply", file, "--json").actions.keys() == {"all", "devices/old"}
    assert (old.ask("m")["model_version"], old.workers()) == ("3", workers)
    command("plan", file, "--check")
    command("apply", describe({"all": 2}), "--prune")
    assert old.ask("m")["model_version"] == "2"


def test_an_entrys_inputs_are_compared_only_with_its_own_devices(
    fleet, simulate, command, describe, tmp_path
):
    simulate("l", groups=["lab"])
    command("apply", describe({"groups/lab": 3}))
    models.affine(tmp_path / "wide.tflite", 2, 0, size=8)
    wide = (2, {"files": "wide.tflite"})
    file = describe({"all": wide, "groups/lab": 3})
    assert command("plan", file, "--json").actions == {"groups/lab": "reorder", "all": "add"}
    assert "interface_changed" in command("plan", describe({"groups/lab": wide}), expect=1).err


def test_one_missing_blob_is_noticed_and_uploaded_with_nothing_signed(fleet, command, tmp_path):
    models.affine(tmp_path / "large.tflite", 2, 0, padding_bytes=300_000)
    file = tmp_path / "fleet.toml"
    file.write_text('[all.models.m]\nfiles = "large.tflite"\n')
    command("apply", file)
    blobs, before = retained(fleet, "blobs/#"), documents(fleet)
    fleet.wire.publish(f"modeldrop/{max(blobs, key=lambda t: len(blobs[t]))}", b"", retain=True)
    command("plan", file, "--check", "--skip-blobs")
    assert command("apply", file, "--json").actions == {"all": "restore"}
    assert (retained(fleet, "blobs/#"), documents(fleet)) == (blobs, before)


def test_one_bad_entry_stops_everything_before_it_is_published(fleet, simulate, command, describe):
    simulate("a", groups=["x", "y"])
    command("apply", describe({"all": 2}))
    before = documents(fleet), retained(fleet, "blobs/#")
    for entries, complaint in [
        ({"all": (3, {"version": "2"})}, "[all.models.m]: version 2 of m already stands for"),
        ({"all": (3, {"version": "7"})}, "version 7 of m already stands for"),
        ({"all": (3, {"files": "lost.tflite"})}, "lost.tflite does not exist"),
        ({"all": (3, {"files": "fleet.toml"})}, "error (bad_model)"),
        ({"groups/x": 2, "groups/y": 3}, "a is in both [groups.x.models.m] and [groups.y"),
        ({"groups/away": (2, WAVES)}, "none of its devices is online to go first"),
    ]:
        file = describe({"devices/other": 7} | entries)
        assert complaint in command("apply", file, expect=1).err
    assert (documents(fleet), retained(fleet, "blobs/#")) == before

    command("apply", describe({"groups/x": (2, {"priority": 1}), "groups/y": 3}))
    assert not touched(fleet, "3")
    command("apply", describe({"groups/x": 2, "groups/y": (3, {"priority": 1})}))
    until_served(fleet, {"a": "3"})


def test_an_apply_that_ends_after_any_deployment_is_finished_by_the_next(
    fleet, simulate, command, describe, monkeypatch
):
    simulate("a")
    simulate("l", "q", groups=["lab"])
    command("apply", describe({"all": 2, "groups/lab": 3, "devices/q": 4}))
    real = publish.publish
    for allowed, scale in ((1, 5), (2, 6)):
        file, left = describe({"all": scale, "groups/lab": 3, "devices/q": 4}), [real] * allowed

        async def publish_some(*arguments, left=left):
            if not left:
                raise OSError("the machine is switched off")
            return await left.pop()(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(publish, "publish", publish_some)
            command("apply", file, expect=1)
        command("apply", file)
        until_served(fleet, {"a": str(scale), "l": "3", "q": "4"})
        assert touched(fleet, str(scale)) == ["a"]


def test_a_killed_rollout_goes_on_and_a_halted_one_stops_the_rest(
    fleet, simulate, command, describe, background
):
    simulate("a")
    lab = simulate("l1", "l2", groups=["lab"])
    command("apply", describe({"all": 2, "groups/lab": 3}))
    file = describe({"all": 4, "groups/lab": (5, WAVES)})

    def begin(version):
        """The first wave stays open for as long as its devices are frozen."""
        lab.process.send_signal(signal.SIGSTOP)
        applying = background("apply", file)
        until(
            lambda: any(
                d["rollout"] and d["version"] == version for d in deployments(fleet).values()
            )
        )
        applying.kill()
        applying.wait()
        lab.process.send_signal(signal.SIGCONT)
        until(lambda: version in versions(fleet).values())

    begin("5")
    assert sorted(versions(fleet).values()) == ["2", "3", "5"]
    assert command("apply", file, "--json").actions == {"groups/lab": "resume", "all": "change"}
    until_served(fleet, {"a": "4", "l1": "5", "l2": "5"})
    assert touched(fleet, "4") == ["a"] and deployments(fleet).keys() == {"all", "groups/lab"}
    command("plan", file, "--check")

    # The file goes back in the middle of a rollout.
    describe({"all": 4, "groups/lab": (6, WAVES)})
    begin("6")
    describe({"all": 4, "groups/lab": (5, WAVES)})
    assert command("apply", file, "--json").actions == {"groups/lab": "halt"}
    until_served(fleet, {"a": "4", "l1": "5", "l2": "5"})
    command("plan", file, "--check")

    # The broker is lost in the middle of a rollout.
    describe({"all": 4, "groups/lab": (9, WAVES)})
    begin("9")
    lose_data(fleet, "a", "l1", "l2")
    assert command("apply", file, "--json").actions == {"groups/lab": "resume", "all": "restore"}
    until_served(fleet, {"a": "4", "l1": "9", "l2": "9"})
    assert touched(fleet, "4") == ["a"]

    describe({"all": 7, "groups/lab": (8, WAVES | {"version": "bad"})})
    assert "were not published" in command("apply", file, expect=1).err
    assert len(touched(fleet, "bad")) == 1 and deployments(fleet)["all"]["version"] == "4"


def test_a_refused_release_fails_the_second_apply_too(fleet, simulate, command, describe):
    simulate("a")
    file = describe({"all": (2, {"version": "bad"})})
    command("apply", file, expect=1)
    before = documents(fleet)
    assert (
        "m bad was refused (sample_failed) by 1 device: a" in command("apply", file, expect=1).out
    )
    assert documents(fleet) == before


def test_the_written_file_shows_no_difference_and_rebuilds_the_fleet(
    fleet, simulate, command, affine, tmp_path
):
    simulate("a", "p.local", "overtaken")
    simulate("both", groups=["x", "y"])
    fleet.push(affine(7), version="7", to="devices/overtaken")
    fleet.push(affine(2, padding_bytes=200_000), annotations={"a b": 'c"\n'}, probation_jobs=2)
    fleet.push(affine(3), version="3", to="groups/y")
    fleet.push(affine(4), version="4", to="groups/x")
    fleet.push(affine(5), version="5", to="devices/p.local", pin=True)
    had, blobs = versions(fleet), retained(fleet, "blobs/#")
    assert (had["both"], had["overtaken"]) == ("4", had["a"])

    file = tmp_path / "written" / "fleet.toml"
    assert "devices/overtaken is left out" in command("plan", file, "--write").err
    assert "never overwritten" in command("plan", file, "--write", expect=1).err
    assert tomllib.loads(file.read_text())["devices"]["p.local"]["models"]["m"]["pin"] is True
    file = shutil.move(file.parent, tmp_path / "clone") / "fleet.toml"
    command("plan", file, "--check")

    lose_data(fleet, *had)
    piece = max((file.parent / "releases").iterdir(), key=lambda path: path.stat().st_size)
    whole = piece.read_bytes()
    piece.write_bytes(whole[:-1])
    assert "was changed" in command("apply", file, expect=1).err and not documents(fleet)
    piece.write_bytes(whole)
    command("apply", file)
    assert versions(fleet) == had and retained(fleet, "blobs/#").items() < blobs.items()
    simulate("new", groups=["x", "y"])
    until_served(fleet, had | {"new": "4"})


def test_an_encrypted_fleet_goes_through_a_bundle_and_a_mirror_gets_its_files(
    fleet, command, describe, tmp_path, monkeypatch
):
    command("keygen", tmp_path / "model.key", "--secret")
    mirror = {"mirror": "https://mirror.invalid/m", "mirror_dir": "upload"}
    secret = {"encrypt": "model.key"}
    file = describe({"all": (2, secret), "groups/far": (3, secret | mirror)})
    with monkeypatch.context() as patch:
        patch.delenv("MODELDROP_KEY")
        command("apply", file, "--out", tmp_path / "changes")
    assert not documents(fleet) and not retained(fleet, "blobs/#")
    command("sign", tmp_path / "changes", "--key", fleet.key, "--yes")
    command("import", tmp_path / "changes", "--no-wait")
    command("plan", file, "--check")
    assert (tmp_path / "upload" / deployments(fleet)["groups/far"]["release"]).is_file()
    assert not any(b"TFL3" in blob for blob in retained(fleet, "blobs/#").values())

    command("plan", tmp_path / "written.toml", "--write")
    command("plan", tmp_path / "written.toml", "--check")
    describe({"groups/near": (4, WAVES | secret)})
    assert "--no-waves" in command("apply", file, "--out", tmp_path / "waves", expect=1).err
    command("apply", file, "--no-waves")
    assert "is encrypted with model key" in command("apply", describe({"all": 5}), expect=1).err


def test_settings_need_an_admin_only_when_they_change_and_outlast_the_broker(
    fleet, command, describe, tmp_path
):
    admin = tmp_path / "admin.key"
    generate_key(admin)
    as_admin = ["--key", fleet.key, "--key", admin]
    pi = fleet.daemon("pi", f'admin = ["{admin}.pub"]')
    file = describe({"all": 2})
    models_only = file.read_text()
    file.write_text(models_only + "[all.settings]\nhealth_interval_s = 41\n")
    assert "must sign" in command("apply", file, expect=1).err and not documents(fleet)
    shown = command("apply", file, *as_admin).out
    assert "+ all: settings\n    + health_interval_s = 41\n    reaches 1 device: pi\n" in shown
    pi.until(lambda: pi.health()["interval_s"] == 41 and pi.serving("m") == "2")
    assert command("apply", file).out == "No changes.\n"

    written = tmp_path / "written.toml"
    command("plan", written, "--write", "--admin", f"{admin}.pub")
    assert tomllib.loads(written.read_text())["all"]["settings"] == {"health_interval_s": 41}
    command("plan", written, "--check", "--prune")

    generate_key(tmp_path / "next.key")
    command("trust", "--add", tmp_path / "next.key.pub", "--key", admin)
    before = retained(fleet, "all/settings") | retained(fleet, "trust/#")
    lose_data(fleet, "pi")
    pi.until(lambda: len(pi.status()["managed"]["held"]) == 2)
    command("apply", file, "--admin", f"{admin}.pub")
    assert retained(fleet, "all/settings") | retained(fleet, "trust/#") == before
    assert len(before) == 2
    command("plan", file, "--check", "--admin", f"{admin}.pub")

    file.write_text(models_only + "[devices.pi.settings]\nhealth_interval_s = 42\n")
    assert command("plan", file, "--json").actions == {"devices/pi": "add"}
    emptied = command("apply", file, "--prune", "--json", *as_admin).json["changes"][0]
    assert (emptied["target"], emptied["action"]) == ("all", "remove")
    assert emptied["passed_over"] == {"devices/pi sets the same keys": ["pi"]}
    pi.until(lambda: pi.health()["interval_s"] == 42)
    command("plan", file, "--check", "--prune")
