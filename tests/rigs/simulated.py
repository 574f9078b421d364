"""Simulated devices: the real daemon, many to a process, each with a stand-in for its workers.

Connections, signatures, downloads, the store, probation and reports are the real code. No model
runs: the stand-in says that it is `models.affine`, and passes every sample unless the version
says otherwise. A version that begins with `bad` fails its samples, and one that begins with
`fatal` silences the device for good, as a board that hangs would be.
"""

import asyncio
import functools
import gc
import json
import logging
import resource
import subprocess
import sys
from pathlib import Path

from modeldrop.config.loading import load_config
from modeldrop.device.daemon import Daemon
from modeldrop.pool import pool
from modeldrop.pool.machine import Machine
from modeldrop.pool.process import Reply
from modeldrop.protocol.errors import Code, Rejected

_DAEMONS = {}


class Simulated:
    """A process that is the devices `names`. `settings` are keys of their config."""

    def __init__(self, broker_url, folder, key, names, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.names, self._log = list(names), folder / f"{names[0]}.log"
        settings = {"broker": broker_url, "trust": [f"{key}.pub"], "tuning_s": 0, **settings}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, folder, json.dumps(settings), *names],
                cwd=Path(__file__).parents[1],
                stderr=log,
            )

    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log(), self.log()[-5000:]


class _StandIn:
    pid, alive, pending = 0, True, ()
    loaded = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 4]}],
        "signatures": {},
        "stateful": False,
    }

    @classmethod
    async def start(cls, load, **_):
        worker = cls()
        worker.version = load["model_version"]
        if worker.version.startswith("fatal"):
            await _hang(_DAEMONS[load["device"]].updates)
        return worker

    async def call(self, *_, **__):
        if self.version.startswith("bad"):
            raise Rejected(Code.SAMPLE_FAILED, "the stand-in was told to fail")
        return Reply(None, b"")

    def kill(self):
        pass

    async def stop(self):
        pass


async def _hang(session):
    await session.flushed()
    session.min_retry_s = 1e6
    session.link.close("the board hangs")
    await asyncio.Event().wait()


async def _run(folder, settings, names):
    config = load_config(None, settings, {})
    async with asyncio.TaskGroup() as group:
        for name in names:
            (folder / name).mkdir(exist_ok=True)
            stored = [path.name for path in (folder / name).glob("models/*")]
            daemon = _DAEMONS[name] = Daemon(config, name, folder / name, stored)
            group.create_task(daemon.run())
            while not daemon.intake.is_ready():
                await asyncio.sleep(0.001)
        gc.freeze()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logging.basicConfig(level=logging.ERROR)
    pool.Worker = _StandIn
    Machine.detect = functools.cache(Machine.detect)
    asyncio.run(_run(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]))
