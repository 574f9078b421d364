"""A NATS server of the test's own, on loopback, with MQTT turned on and little else changed."""

import contextlib
import os
import shutil
import signal
import subprocess

from rigs.broker import free_port
from rigs.waiting import until


class _Server:
    def __init__(self, folder):
        self.folder, self.port, self.processes = folder, free_port(), []
        self.url = f"mqtt://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def stop(self):
        for process in reversed(self.processes):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, command, ready):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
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
