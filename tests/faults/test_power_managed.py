"""After a power cut in a change of keys or settings, the device comes back and finishes it."""

import contextlib
import random
import sys
from pathlib import Path

import pytest

from rigs.admins import fleet_keys, keys_in, managed, managed_by, settings, signed
from rigs.broker import Mosquitto
from rigs.disks import Disk
from rigs.fleet import Fleet


class Board:
    """It moves back and forth between two brokers, and takes new versions of the keys."""

    def __init__(self, fleets, disk, skipped):
        self.fleets, self.disk, self.version = fleets, disk, 0
        (self.admin,), self.fuse = keys_in(fleets[0].folder, "admin"), fleets[0].folder / "fuse"
        config = managed_by(self.admin)
        self.pi = fleets[0].daemon("pi", config, start=False, wrapper=disk.wrapper)
        self.pi.state_dir = disk.mount / "state"
        doomed = Path(__file__).with_name("doomed.py")
        self.pi.command = [sys.executable, doomed, disk.mount, self.fuse, skipped]
        self.pi.start()

    def new_keys(self):
        self.version += 1
        keys = fleet_keys(self.version, [self.admin], revoke=[f"{self.version:016x}"])
        self.publish(f"modeldrop/trust/{self.version}", keys)
        return lambda: managed(self.pi).get("trust") == self.version

    def move(self):
        there = self.fleets[self.pi.fleet is self.fleets[0]]
        document = settings(broker=there.broker.url)
        self.publish("modeldrop/all/settings", document)
        self.pi.fleet = there
        return lambda: managed(self.pi).get("settings") == {"all": document.sequence}

    def publish(self, topic, document):
        self.last = topic
        self.pi.fleet.wire.publish(topic, signed(document, self.admin), retain=True)

    def steps_of(self, change):
        self.fuse.write_text("1000")
        self.pi.until(change())
        steps = 1000 - int(self.fuse.read_text())
        self.fuse.unlink()
        return steps

    def power_on(self):
        self.pi.process.wait(60)
        self.fuse.unlink(missing_ok=True)
        self.disk.power_on()
        before = [fleet.latest("devices/pi/status").get("instance") for fleet in self.fleets]
        self.pi.start(ready=False)
        return lambda: self.pi.status().get("instance") not in before


@pytest.fixture
def board(fleet, tmp_path, request):
    (tmp_path / "there").mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback((broker := Mosquitto(tmp_path / "there/broker")).stop)
        stack.callback((there := Fleet(tmp_path / "there", broker)).close)
        disk = stack.enter_context(Disk(fleet.folder))
        made = Board([fleet, there], disk, getattr(request, "param", "nothing"))
        yield made
        made.pi.kill()


def keeps_what_it_reported(board, change):
    """The broker withholds the document afterwards, so only the disk can have it."""
    here = board.pi.fleet
    board.pi.until(is_done := change())
    board.disk.cut_power_to(board.pi.process)
    board.pi.kill()
    here.wire.publish(board.last, b"", retain=True)
    board.pi.until(board.power_on())
    return is_done()


def test_power_cut_after_any_step_on_disk_leaves_the_device_managed(board, scale, tally):
    counts = {}
    for change in (board.new_keys, board.move):
        total = board.steps_of(change)
        for step in random.Random(1).sample(range(1, total + 1), scale(1, total)):
            board.fuse.write_text(str(step))
            is_done = change()
            is_back = board.power_on()
            board.pi.until(lambda: is_back() and is_done())  # noqa: B023
        counts[change.__name__] = f"{scale(1, total)} of {total} steps"
        assert keeps_what_it_reported(board, change)
    assert "damaged" not in board.pi.log()
    tally(**counts)


def test_power_cut_in_a_trial_brings_back_the_old_broker(board, tmp_path, request):
    (tmp_path / "acl").write_text("topic readwrite modeldrop/devices/+/status\n")
    deaf = Mosquitto(tmp_path / "deaf", f"acl_file {tmp_path / 'acl'}")
    request.addfinalizer(deaf.stop)
    board.publish("modeldrop/all/settings", settings(broker=deaf.url))
    board.pi.until(lambda: "as pi-jobs" in deaf.log())
    board.disk.cut_power_to(board.pi.process)
    board.pi.kill()
    deaf.stop()
    board.pi.until(board.power_on())
    board.pi.until(lambda: managed(board.pi)["settings_problem"] and board.pi.is_ready())
    assert managed(board.pi)["settings"] == {}


@pytest.mark.parametrize("board", ["folder"], indirect=True)
def test_this_notices_a_missing_fsync(board):
    assert not keeps_what_it_reported(board, board.new_keys)
