"""Real daemons around a broker, with a key and the commands that an operator would use."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict

import psutil

from modeldrop import Client
from modeldrop.config.keys import generate_key
from modeldrop.worker.ipc import PROCESS_NAME
from rigs.broker import Wire
from rigs.waiting import until

COMMAND = [sys.executable, "-m", "modeldrop"]
X = {"inputs": [{"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}]}
"""A job for `models.affine`."""


def clean_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(("MODELDROP_", "NOTIFY_"))}


def is_fork_server(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return (
            process.name() != PROCESS_NAME and "modeldrop.worker.fork_server" in process.cmdline()
        )
    return False


def is_ending(process):
    """It has lost its command line, so a fork server that ends would pass for a worker."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() != PROCESS_NAME and not process.cmdline()
    return True


class Daemon:
    """`config` is TOML. Tuning is off unless it sets `tuning_s`, which makes tests quicker."""

    def __init__(self, fleet, name, config="", arguments=(), broker=None, wrapper=(), folder=None):
        self.fleet, self.name, self.arguments, self.wrapper = fleet, name, arguments, wrapper
        self.folder = folder or fleet.folder / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state_dir, self.config_file = self.folder / "state", self.folder / "modeldrop.toml"
        self.broker_url = broker or fleet.broker.url
        self.command = json.loads(os.environ.get("TEST_DAEMON_COMMAND", "null")) or COMMAND
        self.process = None
        self.configure(config)

    def configure(self, config):
        defaults = {"tuning_s": "0", "trust": f'["{self.fleet.key}.pub"]'}
        lines = [f"{key} = {value}" for key, value in defaults.items() if key not in config]
        self.config_file.write_text("\n".join([*lines, config]))

    def start(self, ready=True):
        before = self.status().get("instance")
        options = ["--device", self.name, "--broker", self.broker_url, "--config", self.config_file]
        options += ["--state-dir", self.state_dir]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, *self.command, "run", *options, *self.arguments],
                stdout=log,
                stderr=log,
                env=clean_environment(),
            )
        if ready:
            self.until(lambda: self.status().get("instance") != before and self.is_ready())
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
        return self.process and self.process.wait(60)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def until(self, condition, timeout=90):
        def check():
            assert self.process.poll() is None, f"the daemon exited:\n{self.log()}"
            return condition()

        return until(check, timeout, what=self.log)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def workers(self):
        return [c for c in self.children() if not (is_fork_server(c) or is_ending(c))]

    def children(self):
        return psutil.Process(self.process.pid).children()

    def status(self):
        return self._report("status")

    def health(self):
        return self._report("health")

    def is_ready(self):
        """The health must be newer than the status, or it could be the last run's."""
        self.fleet.wire.catch_up()
        with self.fleet.hearing:
            said = dict(self.fleet.said)
        status, health = (f"modeldrop/devices/{self.name}/{kind}" for kind in ("status", "health"))
        is_newer = [topic for topic in said if topic in (status, health)] == [status, health]
        return is_newer and json.loads(said[health] or "{}").get("ready")

    def model(self, name):
        return self._report(f"models/{name}")

    def serving(self, name):
        return (self.model(name).get("serving") or {}).get("version")

    def update(self, name):
        return self.model(name).get("update") or {}

    def events(self):
        return [json.loads(m.payload) for m in self.fleet.wire.on(f"+/devices/{self.name}/events")]

    def ask(self, model, payload=X, **options):
        return self.fleet.wire.ask(self.name, model, payload, **options)

    def _report(self, kind):
        # A command that has just returned may have heard a report before the wire did.
        self.fleet.wire.catch_up()
        return self.fleet.latest(f"devices/{self.name}/{kind}")


class Fleet:
    def __init__(self, folder, mosquitto, login=None, **settings):
        """`login` is the wire's, and `settings` are the client's."""
        self.folder, self.broker = folder, mosquitto
        self.key = folder / "release.key"
        self.key_id = generate_key(self.key)
        self.client = Client(**{"broker": mosquitto.url} | settings)
        self.daemons, self.said, self.hearing = [], OrderedDict(), threading.Lock()
        self.wire = Wire(mosquitto.port, login=login)
        self._listen()
        self._joined_at = 0.0
        self.wire.client.on_connect = self._reconnected

    def close(self):
        """A daemon that logged a traceback fails the test, whatever else the test saw."""
        try:
            for daemon in self.daemons:
                if daemon.process and daemon.process.poll() is None:
                    daemon.process.kill()
                    daemon.process.wait()
        finally:
            self.client.close()
            self.wire.close()
        for daemon in self.daemons:
            assert not daemon.process or "Traceback" not in daemon.log(), daemon.log()

    def daemon(self, name="pi", config="", *arguments, start=True, **options):
        self.daemons.append(Daemon(self, name, config, arguments, **options))
        return self.daemons[-1].start() if start else self.daemons[-1]

    def push(self, *models, **options):
        defaults = {"key": self.key, "to": "all", "name": "m", "probation": 0}
        return self.client.push(*models, **defaults | options)

    def cli(self, *arguments, expect=0):
        environment = {"MODELDROP_BROKER": self.broker.url, "MODELDROP_KEY": str(self.key)}
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            env=clean_environment() | environment,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=200,
        )
        assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def rejoin(self):
        """Wait until `wire` is back, after a restart of the broker."""
        until(lambda: self._joined_at > self.broker.started_at)

    def latest(self, topic):
        return json.loads(self.said.get(f"modeldrop/{topic}") or "{}")

    def _reconnected(self, *_):
        self._listen(wait=False)
        self._joined_at = time.monotonic()

    def _listen(self, wait=True):
        def remember(_client, _data, message):
            with self.hearing:
                self.said[message.topic] = message.payload
                self.said.move_to_end(message.topic)

        client = self.wire.client
        for kind in ("status", "health", "models/+", "events"):
            topic = f"modeldrop/devices/+/{kind}"
            if kind != "events":
                client.message_callback_add(topic, remember)
            self.wire.subscribe(topic) if wait else client.subscribe(topic, 1)
