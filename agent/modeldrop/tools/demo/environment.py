"""What the demo runs on: a broker, a key, a real daemon and a client."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modeldrop.config.keys import generate_key
from modeldrop.fleet.client import Client
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.tools.demo.broker import HOST, MQTT_VERSION, embedded_broker

DEVICE = "demo-board"
_START_TIMEOUT_S = 120.0
_STOP_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Environment:
    folder: Path
    port: int
    url: str
    config: Path
    key: Path
    key_id: str
    client: Client
    daemon: subprocess.Popen[bytes]


@contextlib.contextmanager
def set_up() -> Iterator[Environment]:
    """Yields once the device is ready, and leaves nothing behind."""
    # Settings for a real fleet must not send the demo's models there.
    for name in [name for name in os.environ if name.startswith("MODELDROP_")]:
        del os.environ[name]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modeldrop-demo-")))
        port = stack.enter_context(embedded_broker())
        url, key, log = f"mqtt://{HOST}:{port}", folder / "release.key", folder / "daemon.log"
        key_id = generate_key(key)
        config = folder / "modeldrop.toml"
        config.write_text(f'broker = "{url}"\nmqtt_version = "{MQTT_VERSION}"\n')
        options = ["--config", str(config), "--device", DEVICE, "--trust", f"{key}.pub"]
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "modeldrop", "run", *options, "--state-dir", "state"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=stack.enter_context(log.open("wb")),
        )
        stack.callback(_stop, daemon)
        client = stack.enter_context(Client(config=config))
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not any(device.health and device.health.ready for device in client.status().values()):
            if daemon.poll() is not None or time.monotonic() > deadline:
                said = log.read_text(errors="replace").strip()
                raise Unavailable(Code.TIMEOUT, f"the daemon did not become ready:\n{said}")
        yield Environment(folder, port, url, config, key, key_id, client, daemon)


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    daemon.terminate()
    try:
        daemon.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
