"""What the daemon tells systemd, and the credentials that it gets from it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from modeldrop.config.settings import Config
from modeldrop.device.daemon import Daemon
from modeldrop.device.systemd.watchdog import Watchdog
from modeldrop.protocol.text import printable

log = logging.getLogger(__name__)

CREDENTIALS = {"password_file": "password", "cert_key_file": "key"}
"""By setting, its file in the folder that the unit loads as `broker`."""
_TURN_S = 10.0
_SLACK_S = 60.0
_MAX_STATUS_CHARS = 1000  # systemd drops a message of over 4096 bytes whole


def with_credentials(config: Config) -> Config:
    """A credential stands in for a file that the config leaves out, or that we may not read."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    in_use = {"password_file": config.username is not None, "cert_key_file": config.cert_file}
    changes: dict[str, Path | None] = {}
    for setting, name in CREDENTIALS.items():
        own = changes[setting] = _readable(getattr(config, setting), folder)
        if folder and in_use[setting] and not (own and os.access(own, os.R_OK)):
            credential = Path(folder, f"broker_{name}")
            if credential.exists():
                changes[setting] = credential
    for setting in ("ca_file", "cert_file", "mirror_ca_file"):
        changes[setting] = _readable(getattr(config, setting), folder)
    streams = tuple(
        stream.model_copy(update={"password_file": _readable(stream.password_file, folder)})
        for stream in config.streams
    )
    return config.model_copy(update=changes | {"streams": streams})


def _readable(path: Path | None, folder: str | None) -> Path | None:
    """The credential of the same name, for a file that we may not read."""
    if folder and path and not os.access(path, os.R_OK):
        credential = Path(folder, f"broker_{path.name}")
        return credential if credential.exists() else path
    return path


def status_line(daemon: Daemon) -> str:
    serving, others = [], []
    for name, model in sorted(daemon.snapshots().items()):
        if now := model.status.serving:
            serving.append(f"{name} {now.version} ({now.runtime})")
        elif model.installed:
            error = model.load_error
            others.append(f"cannot load {name} ({error.code})" if error else f"loading {name}")
    for session in (daemon.intake.own, daemon.updates):
        if not session.link:
            others.append(f"not connected to {session.endpoint}")
    parts = [f"serving {', '.join(serving) or 'no model'}", *dict.fromkeys(others)]
    return printable(f"{daemon.host.device}: {'; '.join(parts)}")[:_MAX_STATUS_CHARS]


class Notifier:
    def __init__(self, daemon: Daemon, notify: Callable[[str], object]) -> None:
        self._daemon, self._send = daemon, notify
        self._watchdog = Watchdog(daemon)
        ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 if ours else 0
        self._status, self._due = "", False
        self._stall: str | None = None

    @classmethod
    def if_supervised(cls, daemon: Daemon) -> Self | None:
        if "NOTIFY_SOCKET" not in os.environ:
            return None
        try:
            from systemd.daemon import notify
        except ImportError:
            log.warning("systemd will not hear that we are ready: install systemd-python")
            return None
        return cls(daemon, notify)

    async def run(self) -> None:
        """Until cancelled."""
        self._daemon.listeners.append(self._changed)
        async with asyncio.TaskGroup() as group:
            for work in (self._say_ready, self._say_stopping, self._feed):
                group.create_task(work())

    def reload(self, work: Callable[[], None]) -> None:
        if not self._daemon.loaded.is_set() or self._daemon.stopping.is_set():
            return work()
        self._notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        work()
        return self._notify("READY=1")

    async def _say_ready(self) -> None:
        await self._daemon.loaded.wait()
        if not self._daemon.stopping.is_set():
            self._status = status_line(self._daemon)
            self._notify("READY=1", f"STATUS={self._status}")

    async def _say_stopping(self) -> None:
        await self._daemon.stopping.wait()
        if self._daemon.restarting:  # the same process goes on, and systemd need not know
            return
        drain_s = self._daemon.host.config.limits.drain_timeout_s
        self._notify("STOPPING=1", "STATUS=finishing the jobs in hand", _more_time(drain_s))

    async def _feed(self) -> None:
        while True:
            stall = self._watchdog.stall(time.monotonic())
            if stall and not self._stall:
                log.critical("%s, so the watchdog goes unfed", stall)
            self._stall = stall
            if not stall and self._watchdog_s:
                self._notify("WATCHDOG=1")
            # Each load has a deadline of its own, and there may be many models.
            if not (stall or self._daemon.loaded.is_set() or self._daemon.stopping.is_set()):
                self._notify(_more_time(_TURN_S))
            self._changed()
            await asyncio.sleep(min(self._watchdog_s / 4 or _TURN_S, _TURN_S))

    def _changed(self) -> None:
        # A download reports each piece.
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(0.1, self._say_status)

    def _say_status(self) -> None:
        self._due, status = False, status_line(self._daemon)
        if status != self._status and not self._daemon.stopping.is_set():
            self._status = status
            self._notify(f"STATUS={status}")

    def _notify(self, *lines: str) -> None:
        try:
            self._send("\n".join(lines))
        except OSError as error:
            log.debug("systemd did not hear %s: %s", lines[0], error)


def _more_time(seconds: float) -> str:
    return f"EXTEND_TIMEOUT_USEC={round(min(seconds + _SLACK_S, 1e9) * 1e6)}"
