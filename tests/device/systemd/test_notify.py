"""A real daemon, with the test in systemd's place. scripts/test-vm has the real one."""

import signal
import socket
import tempfile
import time
from types import SimpleNamespace

import pytest

from modeldrop.config.keys import generate_key
from modeldrop.config.settings import Config
from modeldrop.device.systemd.watchdog import Watchdog
from rigs.hooks import as_workers_start
from rigs.logins import logins

# Every Python process of the daemon's runs this first. While the file exists, the step hangs.
HANGS = """
import os, shutil, sys, time

def hang(name):
    while os.path.exists(os.path.join(os.path.dirname(__file__), name)):
        time.sleep(0.01)

usage = shutil.disk_usage
shutil.disk_usage = lambda path: hang("disk") or usage(path)
""" + as_workers_start('hang("load")')


class Supervisor:
    def __init__(self, folder, address):
        self._socket, self._lines = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), []
        self._socket.bind(address)
        self._socket.setblocking(False)
        self.hangs = folder / "hangs"
        self.hangs.mkdir()
        (self.hangs / "sitecustomize.py").write_text(HANGS)
        self.wrapper = ["env", f"NOTIFY_SOCKET={address}", "WATCHDOG_USEC=400000"]
        self.wrapper += [f"PYTHONPATH={self.hangs}"]

    def heard(self):
        try:
            while True:
                self._lines += self._socket.recv(4096).decode().split("\n")
        except BlockingIOError:
            return self._lines

    def feeds(self):
        return self.heard().count("WATCHDOG=1")

    def status(self):
        lines = [line for line in self.heard() if line.startswith("STATUS=")]
        return lines[-1].removeprefix("STATUS=") if lines else ""

    def close(self):
        self._socket.close()


@pytest.fixture
def systemd(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has 107 characters at most
        supervisor = Supervisor(tmp_path, f"{short}/notify")
        yield supervisor
        supervisor.close()


def test_ready_waits_for_a_slow_load_but_not_for_the_broker(fleet, systemd, affine):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v2")
    pi.stop()
    fleet.broker.stop()
    (systemd.hangs / "load").touch()
    pi.wrapper = systemd.wrapper
    pi.start(ready=False)
    pi.until(lambda: systemd.feeds() > 8 and "loading m" in systemd.status())
    assert "READY=1" not in systemd.heard()
    assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in systemd.heard())

    (systemd.hangs / "load").unlink()
    pi.until(lambda: "READY=1" in systemd.heard())
    assert systemd.status() == f"pi: serving m v2 (litert); not connected to {fleet.broker.url}"
    assert not any("NOTIFY_SOCKET" in worker.environ() for worker in pi.workers())
    fleet.broker.start()
    pi.until(lambda: systemd.status() == "pi: serving m v2 (litert)")

    pi.process.terminate()
    pi.process.wait(60)
    assert (pi.process.returncode, "STOPPING=1" in systemd.heard()) == (0, True)


def test_hung_disk_starves_the_watchdog_until_it_recovers(fleet, systemd):
    config = "health_interval_s = 0.2\n[limits]\nload_timeout_s = 0.5"
    pi = fleet.daemon("pi", config, wrapper=systemd.wrapper, start=False).start(ready=False)
    pi.until(systemd.feeds)
    (systemd.hangs / "disk").touch()

    def quiet():
        before = systemd.feeds()
        time.sleep(0.5)  # five turns of the feeder
        return systemd.feeds() == before and "the health loop has not turned" in pi.log()

    pi.until(quiet)
    (systemd.hangs / "disk").unlink()
    before = systemd.feeds()
    pi.until(lambda: systemd.feeds() > before)


def test_sighup_takes_a_new_key_and_survives_a_broken_config(fleet, systemd, tmp_path):
    pi = fleet.daemon(wrapper=systemd.wrapper)
    pi.until(lambda: "READY=1" in systemd.heard())
    pi.configure("trust = [")
    pi.process.send_signal(signal.SIGHUP)
    pi.until(lambda: systemd.heard().count("READY=1") == 2)
    assert "ERROR nothing was reloaded" in pi.log()
    assert pi.status()["keys"] == [fleet.key_id]

    other = generate_key(tmp_path / "other")
    pi.configure(f'trust = ["{tmp_path}/other.pub"]\ngroups = ["new"]')
    pi.process.send_signal(signal.SIGHUP)
    pi.until(lambda: systemd.heard().count("READY=1") == 3 and pi.status()["keys"] == [other])
    assert systemd.heard().count("RELOADING=1") == 2
    assert "a change of groups takes a restart" in pi.log()


def test_credential_stands_in_for_a_password_file_that_cannot_be_read(fleet, tmp_path):
    fleet.broker.stop()
    fleet.broker.extra = logins(tmp_path / "logins", "pi")
    fleet.broker.start()
    fleet.rejoin()
    (tmp_path / "logins/pi").rename(tmp_path / "broker_password")
    # An inherited JOURNAL_STREAM that is not our stderr must not take the log away.
    wrapper = ["env", f"CREDENTIALS_DIRECTORY={tmp_path}", "JOURNAL_STREAM=0:0"]
    pi = fleet.daemon("pi", 'username = "pi"\npassword_file = "absent"', wrapper=wrapper)
    assert "u'pi'" in fleet.broker.log()
    assert "INFO pi-jobs: connected" in pi.log()


@pytest.mark.parametrize(
    ("change", "stalled"),
    [
        ({}, True),
        ({"health": SimpleNamespace(jobs=1)}, False),
        ({"answer_due_s": None}, False),
    ],
)
def test_jobs_that_could_run_and_get_no_answer_are_a_stall(change, stalled):
    model = SimpleNamespace(health=SimpleNamespace(jobs=0), answer_due_s=30)
    daemon = SimpleNamespace(
        host=SimpleNamespace(config=Config()),
        presence=SimpleNamespace(last_check=1000),
        intake=SimpleNamespace(sessions=[]),
        snapshots=lambda: {"m": model},
    )
    watchdog = Watchdog(daemon)
    assert watchdog.stall(800) is None
    assert watchdog.stall(870) is None  # a job may time out twice
    vars(model).update(change)
    assert bool(watchdog.stall(1000)) == stalled
