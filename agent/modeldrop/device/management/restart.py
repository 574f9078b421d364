"""Restarting in the same process, with no job lost and the log kept.

The broker keeps a device's own jobs meanwhile. A group's jobs come on a clean session, and would be
lost if no other member were there, so a session of its own collects the device's share of them.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn, Self

from modeldrop.device.daemon import Daemon
from modeldrop.protocol.errors import ModeldropError, Rejected
from modeldrop.protocol.schema import Schema
from modeldrop.protocol.topics import Topics
from modeldrop.transport.mqtt.codec import Message

log = logging.getLogger(__name__)

_VARIABLE = "_MODELDROP_HANDOVER"
_COLLECT_S = 300
_TIMEOUT_S = 10.0


class Handover(Schema):
    """What one run of the program tells the next. It is never on disk."""

    trial: bool = False
    """Whether to start on the settings that are being tried."""
    collected: tuple[str, ...] = ()
    """The filters of the session that collects groups' jobs."""
    serving: tuple[str, ...] = ()
    """The models that took jobs. Settings under which one of them cannot load are undone."""
    lines: tuple[str, ...] = ()
    cursor: str = ""

    @classmethod
    def receive(cls) -> Self:
        with (
            contextlib.suppress(KeyError, ValueError, OSError, Rejected),
            os.fdopen(int(os.environ.pop(_VARIABLE)), "rb") as file,
        ):
            return cls.decode(file.read())
        return cls()

    def restart(self) -> NoReturn:
        """The process keeps its id, so this works with and without a service manager."""
        descriptor = os.memfd_create("handover", 0)
        os.pwrite(descriptor, self.encode(), 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        logging.shutdown()
        environment = os.environ | {_VARIABLE: str(descriptor)}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


class GroupJobs:
    """The session that has the broker keep our share of the groups' jobs during a restart."""

    def __init__(self, daemon: Daemon, collected: Sequence[str]) -> None:
        self.collected = tuple(collected)
        self._daemon, config = daemon, daemon.host.config
        self._topics = Topics(config.prefix)
        config = config.model_copy(update={"session_expiry_s": _COLLECT_S})
        self._session = daemon.intake.new_session(config, "restart", self._arrived, persistent=True)

    async def collect(self) -> None:
        """Call it before the device leaves its groups."""
        session = self._session
        if not (filters := self._to_collect()):
            return
        self.collected = tuple({*self.collected, *filters})
        session.hold_acks()
        session.subscribe(self.collected)
        self._daemon.run_session(session)
        with contextlib.suppress(TimeoutError, ModeldropError):
            async with asyncio.timeout(_TIMEOUT_S):
                await session.settled()

    async def resume(self, interrupted: bool) -> None:
        """Once the device is back in its groups, run what was collected and collect no more.

        After a restart that was `interrupted`, the session may exist although nobody told us.
        """
        if not (self.collected or interrupted):
            return
        daemon, session = self._daemon, self._session
        await daemon.loaded.wait()
        await daemon.intake.groups_joined()
        self.collected = self.collected or self._to_collect()
        if self.collected and not daemon.stopping.is_set():
            daemon.intake.sessions.append(session)
            daemon.run_session(session)
            await session.settled()
            if not daemon.stopping.is_set():
                session.unsubscribe(self.collected)
                await session.settled()
                self.collected = self.collected if daemon.stopping.is_set() else ()

    def _to_collect(self) -> tuple[str, ...]:
        # On MQTT 3.1.1 a session never expires, and would take its share for ever if we died.
        intake = self._daemon.intake
        links = (session.link for session in intake.sessions)
        return tuple(intake.shared_filters) if any(link and link.v5 for link in links) else ()

    def _arrived(self, message: Message) -> None:
        address = self._topics.parse(message.topic)
        if address and not (self._daemon.stopping.is_set() and message.qos):
            self._daemon.intake.take(self._session, message, address)
