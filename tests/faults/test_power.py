"""Whenever a device dies in an update, it comes back with one whole version, network or not."""

import random
import sys
import time
from pathlib import Path

import pytest

from rigs import models
from rigs.disks import Disk
from rigs.link import PoorLink


class Lost(AssertionError):
    """The promise was broken."""


class Board:
    def __init__(self, fleet, disk, uplink, skipped):
        self.fleet, self.disk, self.uplink = fleet, disk, uplink
        self.fuse, self.version, self.came_back = fleet.folder / "fuse", 0, {"old": 0, "new": 0}
        config = f'update_broker = "{uplink.url}"\nmqtt_version = "5"\nlimits.min_free_bytes = 0'
        self.pi = fleet.daemon("pi", config, start=False, wrapper=disk.wrapper)
        self.pi.state_dir = disk.mount / "state"
        doomed = Path(__file__).with_name("doomed.py")
        self.pi.command = [sys.executable, doomed, disk.mount, self.fuse, skipped]
        self.pi.start()
        # From the third update on, each one also clears an old release.
        self.update()
        self.update()
        self.set_fuse(1000)
        self.update_s = self.update()
        self.steps = 1000 - int(self.fuse.read_text())
        self.fuse.unlink()

    def set_fuse(self, steps):
        self.fuse.with_suffix(".new").write_text(str(steps))
        self.fuse.with_suffix(".new").replace(self.fuse)

    def publish(self):
        """The update begins when this returns."""
        self.version += 1
        path = self.fleet.folder / "model.tflite"
        model = models.affine(path, self.version, 0, padding_bytes=400_000, seed=self.version)
        self.uplink.open.clear()
        self.fleet.push(model, version=str(self.version), wait=None)
        self.uplink.open.set()

    def update(self):
        self.publish()
        began = time.monotonic()
        self.settle()
        return time.monotonic() - began

    def settle(self):
        self.pi.until(lambda: self.pi.serving("m") == str(self.version))
        files = self.disk.outside / "state/models/m/files"
        self.pi.until(lambda: sum(size_of(f) > 400_000 for f in files.iterdir()) <= 2)
        self.pi.until(lambda: len(self.pi.workers()) == 1)

    def restart(self, power_was_cut):
        self.pi.process.wait(60)
        self.fuse.unlink(missing_ok=True)
        self.uplink.open.clear()
        self.uplink.cut()
        promised = int(self.pi.serving("m"))
        if power_was_cut:
            self.disk.power_on()
        self.pi.start(ready=False)
        answer = self.pi.ask("m")
        version = int(answer.get("model_version", -1))
        if version < promised or "is damaged" in self.pi.log():
            raise Lost(f"it had reported version {promised}, and now says {answer}")
        assert answer["outputs"][0]["data"] == [version * x for x in (1, 2, 3, 4)]
        self.came_back["new" if version == self.version else "old"] += 1
        self.uplink.open.set()
        self.settle()

    def cut_after_step(self, step):
        self.set_fuse(step)
        self.publish()
        self.restart(power_was_cut=True)

    def die(self, power):
        if power:
            self.disk.cut_power_to(self.pi.process)
        self.pi.kill()
        self.restart(power)


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@pytest.fixture
def board(fleet, request):
    with Disk(fleet.folder) as disk, PoorLink(fleet.broker.port) as uplink:
        made = Board(fleet, disk, uplink, getattr(request, "param", "nothing"))
        yield made
        made.pi.kill()


def test_power_cut_after_any_step_on_disk_leaves_a_whole_version(board, scale, tally):
    steps = random.Random(1).sample(range(1, board.steps + 1), scale(3, board.steps))
    for step in steps:
        board.cut_after_step(step)
    tally(cuts=len(steps), of_steps=board.steps, **board.came_back)


@pytest.mark.parametrize("power", [True, False], ids=["power cut", "SIGKILL"])
def test_death_at_a_random_moment_leaves_a_whole_version(board, power, scale, tally):
    moments = random.Random(power)
    for _ in range(scale(2, 200)):
        board.publish()
        # Fetching is quick here and loading slow, so the early moments get more than their share.
        time.sleep(1.3 * board.update_s * moments.random() ** 2)
        board.die(power)
        board.update_s = board.update() if moments.random() < 0.1 else board.update_s
    tally(**board.came_back)


@pytest.mark.parametrize("board", ["file", "folder"], indirect=True)
def test_these_tests_notice_a_missing_fsync(board):
    with pytest.raises(Lost):
        board.die(power=True)
