"""A fleet is managed under the shipped TLS config and ACL, and no board's file is touched."""

import json

from PIL import Image

from rigs import models
from rigs.admins import Key, command, keys_in, managed, managed_by
from rigs.broker import free_port
from rigs.cameras import PASSWORD, RtspServer, clip
from rigs.fleet import Fleet
from rigs.secured import Secured, login, toml

NAMES = ("pi-7", "pi-8", "pi-9", "pi-10")


def test_keys_broker_and_streams_change_and_a_board_that_slept_catches_up(
    tmp_path, affine, request
):
    a, b, c, d, new = keys_in(tmp_path, "a", "b", "c", "d", "new")
    first = request.getfixturevalue("secured")
    second = Secured(tmp_path / "second", like=first)
    request.addfinalizer(second.broker.stop)
    fleet = Fleet(tmp_path, first.broker, login("operator"), **first.settings("operator"))
    request.addfinalizer(fleet.close)
    (tmp_path / "there").mkdir()
    there = Fleet(tmp_path / "there", second.broker, login("operator"))
    request.addfinalizer(there.close)
    old, here = Key(fleet.key), ["--config", first.config_file("operator")]
    moved = ["--config", second.config_file("operator")]
    (credentials := tmp_path / "credentials").mkdir()
    (credentials / "door").write_text(f"{PASSWORD}\n")

    boards = []
    for name in NAMES:
        config = first.settings(name) | {"credentials_dir": str(credentials)}
        own = toml(config) + "\n" + managed_by(a, b, c, threshold=2)
        boards.append(fleet.daemon(name, own, broker=config["broker"], start=False).start(False))
    for board in boards:
        board.until(lambda board=board: board.health().get("ready"))
    fleet.push(affine(2), version="v2", min_devices=4)
    *awake, sleeper = boards
    sleeper.stop()

    # A release key is rotated and revoked, and the model is not even loaded again.
    workers = [board.workers() for board in awake]
    rotate = ["trust", *here, "--add", new.pub, "--revoke", old.pub, "--resign-with", new.path]
    assert "2 of the admins" in command(*rotate, "--yes", by=[a], expect=1).stderr
    assert f"would drop admin {c.id}" in command(*rotate, by=[a, b], expect=1).stderr
    rotate += [word for key in (a, b, c) for word in ("--admin", key.pub)]
    assert "m on all" in command(*rotate, by=[a, b], expect=1).stderr
    assert "3 done, 1 offline" in command(*rotate, "--yes", by=[a, b]).stdout
    for board in awake:
        assert board.status()["keys"] == [new.id]
        board.until(lambda board=board: board.model("m")["serving"]["key_id"] == new.id)
    assert [board.workers() for board in awake] == workers
    fleet.push(affine(3), version="v3", key=new.path, min_devices=3)

    # The admins are rotated. Settings that the one who leaves has signed stay valid.
    command("configure", *here, "--all", "--set", "update_groups=['canary']", by=[a, b])
    command("trust", *here, "--add-admin", d.pub, "--remove-admin", a.pub, by=[a, b], expect=1)
    command("trust", *here, "--add-admin", d.pub, "--remove-admin", a.pub, by=[a, b, d])
    assert all(set(managed(board)["admins"]) == {b.id, c.id, d.id} for board in awake)
    command("configure", *here, "--all", "--set", "tuning_s=0", by=[a, b], expect=1)

    # A move to a dead broker is undone.
    dead = f"broker=mqtts://localhost:{free_port()}"
    failed = command("configure", *here, "--all", "--set", dead, "--json", by=[b, d], expect=1)
    outcomes = {each["device"]: each["code"] for each in json.loads(failed.stdout)["devices"]}
    assert outcomes == dict.fromkeys(NAMES[:3], "broker_unreachable") | {"pi-10": None}
    assert all(board.status()["state"] == "online" for board in awake)

    # The fleet's documents go to the second broker, and then the devices.
    command("export", *here, "-o", tmp_path / "fleet.bundle")
    url = second.settings("operator")["broker"]
    done = command("configure", *here, "--all", "--set", f"broker={url}", by=[b, d])
    assert f"it moved to {url}" in done.stdout and "3 done, 1 offline" in done.stdout
    for board in awake:
        board.fleet = there
        board.until(lambda board=board: len(managed(board).get("held", ())) == 3)
    command("import", *moved, tmp_path / "fleet.bundle", "--admin", b.pub, "--no-wait")

    # A camera is added, with its password in a file on the board.
    picture = Image.new("RGB", (64, 48), "red")
    camera = RtspServer(door=clip(tmp_path / "door.mp4", [picture], 60))
    request.addfinalizer(camera.kill)
    seeing = models.fixed(tmp_path / "eye.tflite", [1, 8, 8, 3], {"scores": [[0.25, 0.75]]})
    recipe = tmp_path / "eye.toml"
    recipe.write_text('task = "classification"\n[picture]\nmean = [0]\nstd = [1]\n')
    push = ["push", seeing, *moved, "--name", "eye", "--device", "pi-7", "--recipe", recipe]
    command(*push, "--probation", "0", by=[new])
    stream = 'streams=[{name="door", model="eye", source="%s"%s}]'
    add = ["configure", *moved, "--device", "pi-7", "--set"]
    refused = command(*add, stream % (camera.url("door"), ""), by=[b, d], expect=1)
    assert "holds a password" in refused.stderr and "hun" not in refused.stderr
    there.wire.subscribe("modeldrop/devices/pi-7/results/eye/door")
    source = f"rtsp://admin@127.0.0.1:{camera.port}/door"
    command(*add, stream % (source, ', password_file="door"'), by=[b, d])
    result = json.loads(there.wire.first("modeldrop/devices/pi-7/results/eye/door").payload)
    assert result["predictions"][0]["index"] == 1

    # The log reaches back to before the move.
    log = command("logs", *moved, "--device", "pi-7", by=[c, d]).stdout
    assert "m v2: active" in log and "source door" in log and "hun" not in log

    # The board that slept walks the chain, takes the new key's release, and follows the others.
    sleeper.start(ready=False).fleet = there
    sleeper.until(lambda: sleeper.serving("m") == "v3" and managed(sleeper).get("settings"))
    assert managed(sleeper)["trust"] == 2 and sleeper.status()["keys"] == [new.id]
    assert sleeper.status()["groups"] == ["canary"]
