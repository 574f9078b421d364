"""The device's status and health, and noticing another device that goes by its name."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modeldrop.device.jobs.mqtt_source import MqttJobSource
from modeldrop.device.model.snapshot import ModelSnapshot
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.telemetry import sensors
from modeldrop.device.telemetry.events import RetainedPublisher
from modeldrop.device.telemetry.mistakes import Refusals, UnusedSections
from modeldrop.protocol.clock import wall_time
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.recipe import new_features
from modeldrop.protocol.signing import TrustedKeys
from modeldrop.protocol.status import HEALTH_EXPIRY_S, Cpu, Health, Managed, Problem, Status
from modeldrop.protocol.topics import Topics, targets_of
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.session import Session
from modeldrop.version import __version__

if TYPE_CHECKING:
    from modeldrop.device.sources.registry import Sources

log = logging.getLogger(__name__)

_DUPLICATE_SHOWN_S = 300.0


class Presence:
    def __init__(
        self,
        host: ResourceBudget,
        state_dir: Path,
        session: Session,
        intake: MqttJobSource,
        snapshots: Callable[[], Mapping[str, ModelSnapshot]],
        keys: Callable[[], TrustedKeys],
    ) -> None:
        self._host, self._state_dir, self._session, self._intake = host, state_dir, session, intake
        self._snapshots, self._keys = snapshots, keys
        self.problems: list[Problem] = []
        """Those that were found at the start, and belong to no model."""
        self.sources: Sources | None = None
        self.refusals, self._unused_sections = Refusals(), UnusedSections()
        self.managed: Callable[[], Managed | None] = lambda: None
        self.managed_problems: Callable[[], list[Problem]] = list
        topics = Topics(host.config.prefix)
        self.broker_problems: Callable[[], list[ModeldropError]] = list
        self.topic = topics.status(host.device)
        self.status = RetainedPublisher(session, self.topic, lambda: self._status(self._state))
        self.health = RetainedPublisher(
            session,
            topics.health(host.device),
            self._health,
            min_interval_s=0.1,
            props=codec.properties(expiry_s=HEALTH_EXPIRY_S),
        )
        self._state, self._instance, self._started = (
            "online",
            secrets.token_hex(8),
            time.monotonic(),
        )
        self._readings: dict[str, Any] = sensors.readings(state_dir)
        self.last_check = time.monotonic()
        """When the board's readings were last taken."""
        self.heard_ourselves = False
        self._overwritten_at: list[float] = []

    def will(self) -> tuple[str, bytes]:
        return self.topic, self.last_status("offline").encode()

    def last_status(self, state: str, moved_to: str | None = None) -> Status:
        """For a broker that we leave. It is small, since a will has 64 KiB at most."""
        status = self._status(state)
        changes = {"held": (), "nonce": "", "moved_to": moved_to}
        managed = status.managed and status.managed.model_copy(update=changes)
        return status.model_copy(update={"managed": managed})

    def reports(self) -> tuple[Status, Health]:
        return self._status(self._state), self._health()

    async def run(self) -> None:
        interval_s = self._host.config.health_interval_s
        timeout_s = self._intake.timeout_s
        while True:
            await asyncio.sleep(interval_s - timeout_s)
            self._intake.probe()
            await asyncio.sleep(timeout_s)
            self._readings = await asyncio.to_thread(sensors.readings, self._state_dir)
            if await self._host.detect_again():
                self.status.changed()
            self._set_retry()
            self.health.changed(again=True)
            self.last_check = time.monotonic()

    async def say_stopped(self) -> None:
        self._state = "stopped"
        if self._session.link:
            self._session.publish(self.topic, self._status(self._state).encode(), retain=True)
            await self._session.flushed()

    def status_arrived(self, payload: bytes) -> None:
        """Another device with our id overwrites our status.

        It is reported from the second time, since a broker's restart can cause one.
        """
        with contextlib.suppress(Rejected):
            status = Status.decode(payload)
            if status.instance == self._instance:
                self.heard_ourselves = True
                # The will of our last connection can be published after our new status.
                if status.state != self._state:
                    self.status.changed(again=True)
            elif self.heard_ourselves:
                self._overwritten_at = [*self._overwritten_at[-1:], time.monotonic()]
                if self._has_duplicate():
                    log.error("%s", self._duplicate().detail, extra={"code": Code.DUPLICATE_ID})
                    self._set_retry()
                    self.health.changed()

    def _has_duplicate(self) -> bool:
        return (
            len(self._overwritten_at) > 1
            and time.monotonic() - self._overwritten_at[0] < _DUPLICATE_SHOWN_S
        )

    def _duplicate(self) -> Problem:
        detail = f"another device is also named {self._host.device}: give each its own id"
        return Problem(code=Code.DUPLICATE_ID, detail=detail)

    def _set_retry(self) -> None:
        for session in (self._session, *self._intake.sessions):
            session.min_retry_s = (
                2.0 * self._host.config.keepalive_s if self._has_duplicate() else 0.0
            )

    def _status(self, state: str) -> Status:
        machine = self._host.machine
        platform = machine.platform
        return Status(
            state=state,
            instance=self._instance,
            agent=__version__,
            groups=self._host.config.all_groups(),
            cpu=Cpu(
                arch=platform.arch,
                model=platform.cpu_model,
                features=platform.cpu_features,
                count=machine.cpus,
            ),
            runtimes=platform.runtimes,
            supports=new_features(),
            keys=tuple(self._keys()),
            secrets=tuple(self._host.model_keys),
            managed=self.managed(),
        )

    def _health(self) -> Health:
        snapshots, backlog = self._snapshots(), self._intake.streams.backlog
        problems = [self._duplicate()] if self._has_duplicate() else []
        errors = [*self._intake.problems(), *self._session.problems(), *self.broker_problems()]
        problems += dict.fromkeys(Problem(code=e.code, detail=e.message) for e in errors)
        problems += [*self.problems, *(p for model in snapshots.values() for p in model.problems)]
        problems += self.managed_problems()
        problems += self.sources.problems() if self.sources else ()
        config = self._host.config
        present = [
            name
            for name, model in snapshots.items()
            if model.installed or not model.status.is_removed()
        ]
        return Health(
            time=wall_time(),
            interval_s=self._host.config.health_interval_s,
            ready=self._intake.is_ready(),
            uptime_s=round(time.monotonic() - self._started, 1),
            problems=tuple(problems),
            models={name: model.health for name, model in snapshots.items() if model.installed},
            spool=backlog.health() if backlog else None,
            sources=self.sources.health() if self.sources else None,
            refusals=self.refusals.of(targets_of(self._host.device, config.all_groups())),
            warnings=self._unused_sections.warnings(config, present),
            **self._readings,
        )
