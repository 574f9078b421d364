"""Other brokers of the test's own, on loopback, with MQTT turned on and little else changed.

RabbitMQ and aedes are found under $TEST_BROKERS, where scripts/test-brokers installs them.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from rigs.broker import Mosquitto, free_port, listens
from rigs.link import PoorLink
from rigs.waiting import until


def _lasting_port():
    """Below the range that outgoing connections take theirs from, since RabbitMQ starts slowly."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(12_000)))
            return probe.getsockname()[1]


class _Server:
    def __init__(self, folder):
        self.folder, self.port, self.processes = folder, _lasting_port(), []
        self.url = f"mqtt://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def stop(self):
        for process in reversed(self.processes):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, command, ready, **options):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, **options
            )
        self.processes.append(process)
        try:
            until(lambda: process.poll() is not None or ready(), 180, self.log)
            assert process.poll() is None, self.log()
        except BaseException:
            self.stop()
            raise


class Nats(_Server):
    def __init__(self, folder):
        super().__init__(folder)
        program = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "nats-server is not installed: run scripts/test"
        (folder / "nats.conf").write_text(
            f'server_name: test\nlisten: "127.0.0.1:{free_port()}"\n'
            f'jetstream {{ store_dir: "{folder}" }}\nmqtt {{ listen: "127.0.0.1:{self.port}" }}\n'
        )
        self._start([program, "-c", folder / "nats.conf"], lambda: "Server is ready" in self.log())


class Windowed:
    """A stock Mosquitto that keeps 32 messages in flight, as EMQX does, for clients of `url`."""

    def __init__(self, folder):
        self._mosquitto = Mosquitto(folder)
        self._link = PoorLink(self._mosquitto.port, window=32)
        self.url, self.port, self.log = self._link.url, self._mosquitto.port, self._mosquitto.log

    def stop(self):
        with self._link:
            self._mosquitto.stop()


def _installed(name):
    if not os.environ.get("TEST_BROKERS"):
        pytest.skip(f"scripts/test-brokers installs {name}")
    return Path(os.environ["TEST_BROKERS"]) / name


class RabbitMq(_Server):
    def __init__(self, folder, extra=""):
        home = _installed("rabbitmq")
        super().__init__(folder)
        (folder / "plugins").write_text("[rabbitmq_mqtt].\n")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp = none\nmqtt.listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"distribution.listener.interface = 127.0.0.1\n{extra}\n"
        )
        environment = os.environ | {
            "PATH": f"{home}/bin:{os.environ['PATH']}",
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(_lasting_port()),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(_lasting_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_LOGS": "-",
        }
        # Left to Erlang, its port mapper would detach and outlive the test.
        mapper = int(environment["ERL_EPMD_PORT"])
        self._start([home / "bin/epmd"], lambda: listens(mapper), env=environment)
        server = [home / "lib/rabbitmq/sbin/rabbitmq-server"]
        self._start(server, lambda: "startup complete" in self.log(), env=environment, cwd=folder)


class Aedes(_Server):
    def __init__(self, folder):
        home = _installed("aedes")
        super().__init__(folder)
        program = (
            "import { createServer } from 'node:net'; import { Aedes } from 'aedes';"
            f"createServer((await Aedes.createBroker()).handle).listen({self.port}, '127.0.0.1')"
        )
        command = ["node", "--input-type=module", "--eval", program]
        self._start(command, lambda: listens(self.port), cwd=home)
