"""Each user of the shipped ACL can do its work, and nothing else."""

import contextlib
import subprocess
import urllib.request

import pytest

from modeldrop import Client, Rejected
from rigs.broker import Wire
from rigs.fleet import COMMAND, Fleet, clean_environment
from rigs.secured import login, toml
from rigs.waiting import until

DEVICES, STAFF = {"pi-7", "pi-8"}, {"operator", "viewer", "cleaner"}
# By topic: who may write it, and who may read it.
RIGHTS = {
    "trust/2": ({"operator"}, {*DEVICES, *STAFF, "app"}),
    "all/settings": ({"operator"}, DEVICES | STAFF),
    "groups/canary/settings": ({"operator"}, DEVICES | STAFF),
    "groups/canary/desired/m": ({"operator"}, {*DEVICES, *STAFF, "app"}),
    "devices/pi-7/settings": ({"operator", "cleaner"}, {"pi-7", *STAFF}),
    "devices/pi-7/desired/m": ({"operator", "cleaner"}, {"pi-7", *STAFF}),
    "devices/pi-7/requests/1": ({"operator"}, {"pi-7", "operator"}),
    "devices/pi-7/responses/1": ({"pi-7"}, {"operator"}),
    "devices/pi-7/status": ({"pi-7", "cleaner"}, {"pi-7", *STAFF}),
    "devices/pi-7/events": ({"pi-7"}, STAFF),
    "devices/pi-7/infer/m": ({"operator", "app"}, {"pi-7", "operator"}),
    "devices/pi-7/results/m": ({"pi-7"}, {"operator", "app"}),
    "devices/pi-7/captures/m/1": ({"pi-7"}, {"operator"}),
    "devices/viewer/status": ({"cleaner"}, {"operator", "cleaner"}),
    "blobs/m/0": ({"operator"}, {*DEVICES, "operator"}),
    "pending/m/0": ({"operator"}, {"operator", "viewer"}),
}


def test_who_may_write_and_read_each_topic(secured):
    wires = {u: Wire(secured.broker.port, login=login(u)) for u in (*DEVICES, *STAFF, "app")}
    try:
        for wire in wires.values():
            wire.subscribe("modeldrop/#")
        for user, wire in wires.items():
            for topic in RIGHTS:
                wire.publish(f"modeldrop/{topic}", user)
        wires["operator"].publish("modeldrop/all/desired/end", b"")
        for wire in wires.values():
            wire.first("modeldrop/all/desired/end")
        found = {
            topic: (
                {m.payload.decode() for m in wires["operator"].on(f"modeldrop/{topic}")},
                {user for user, wire in wires.items() if wire.on(f"modeldrop/{topic}")},
            )
            for topic in RIGHTS
        }
        assert found == RIGHTS
    finally:
        for wire in wires.values():
            wire.close()


def test_each_user_runs_its_commands(secured, tmp_path, affine):
    def options(user):
        return ["--config", secured.config_file(user), "--broker", secured.settings(user)["broker"]]

    def watching(command, *more, sign):
        output = tmp_path / command
        with output.open("w") as file:
            line = [*COMMAND, command, *more, *options("viewer")]
            process = subprocess.Popen(line, stdout=file, stderr=file, env=clean_environment())
        stack.callback(process.wait)
        stack.callback(process.kill)
        until(lambda: sign in output.read_text(), what=output.read_text)
        return output

    fleet = Fleet(tmp_path, secured.broker, login("operator"), **secured.settings("operator"))
    with contextlib.closing(fleet), contextlib.ExitStack() as stack:
        events = watching("events", sign="\n")
        page = watching("dashboard", "--port", "0", sign="metrics").read_text().split()[-1]
        # No line of the ACL names pi-8 or its group.
        settings = secured.settings("pi-8") | {"update_groups": ["canary"]}
        pi = fleet.daemon("pi-8", toml(settings), broker=settings["broker"])
        fleet.push(affine(2), to="groups/canary", version="v2", wait="active")
        assert pi.health()["problems"] == []

        assert "v2" in fleet.cli("status", *options("viewer")).stdout
        until(lambda: '"deployment"' in events.read_text() and '"pi-8"' in events.read_text())
        until(lambda: b'"v2"' in urllib.request.urlopen(page).read())
        refused = fleet.cli("remove", "m", "--group", "canary", *options("viewer"), expect=1)
        assert "not authorised" in refused.stderr

        pi.stop()
        for user in ("viewer", "operator"):
            with (
                Client(**secured.settings(user)) as client,
                pytest.raises(Rejected, match="must be able to"),
            ):
                client.forget("pi-8")
        assert "is forgotten" in fleet.cli("forget", "pi-8", *options("cleaner")).stdout
        assert fleet.client.status() == {}
