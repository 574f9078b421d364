"""The daemon: its parts wired together, its start and its stop."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config, Endpoint
from modeldrop.device.jobs.mqtt_source import MqttJobSource, client_id
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.jobs.sinks import CaptureSink, LabelSink
from modeldrop.device.model.controller import ModelController
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.store import Store
from modeldrop.device.telemetry.events import Events, RetainedPublisher
from modeldrop.device.telemetry.homeassistant import HomeAssistant
from modeldrop.device.telemetry.status import Presence
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import MAX_ENVELOPE_BYTES, TrustedKeys, verify
from modeldrop.protocol.topics import Topics, is_name, targets_of
from modeldrop.transport.blobs import Blobs
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.session import Session

log = logging.getLogger(__name__)

_GOODBYE_S = 3.0


def trusted_keys(config: Config) -> TrustedKeys:
    if not config.trust:
        raise Rejected(
            Code.BAD_CONFIG,
            "this device trusts no key, so it could never take a model. On your own machine run "
            "`modeldrop keygen release.key`, copy release.key.pub here, and pass "
            "`--trust release.key.pub`",
        )
    return load_trusted_keys(config.trust)


class Daemon:
    def __init__(self, config: Config, device: str, state_dir: Path, stored: list[str]) -> None:
        self.controllers: dict[str, ModelController] = {}
        self.loaded, self.stopping = asyncio.Event(), asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None
        self._config, self._state_dir, self._keys = config, state_dir, trusted_keys(config)
        self._topics, self._targets = Topics(config.prefix), targets_of(device, config.groups)
        self._routes: dict[str, JobQueue] = {}
        self._reports: dict[str, RetainedPublisher] = {}
        self._stages: dict[str, tuple[str | None, bool]] = {}
        self._group = asyncio.TaskGroup()
        self._keeping: list[asyncio.Task[None]] = []
        self.host = ResourceBudget(config, device)
        self.host.on_replan = self._replan
        self.intake = MqttJobSource(config, device, self._routes)
        self.host.groups_left = self.intake.settled
        identity = ClientOptions(
            Endpoint.parse(config.update_broker or config.broker),
            client_id(config, device, "updates"),
            will=lambda: self.presence.will(),
        )
        self.updates = Session(
            config, identity, self._arrived, max_payload_bytes=MAX_ENVELOPE_BYTES
        )
        self.updates.on_connect = self._connected
        self._blobs = Blobs(self.updates, self._topics)
        self._events = Events(self.updates, self._topics, device)
        self.presence: Presence = Presence(
            self.host, state_dir, self.updates, self.intake, self.controllers, lambda: self._keys
        )
        self.intake.on_change = self.presence.health.changed
        for model in stored:
            self._add(model)
        self.updates.subscribe([self.presence.topic], qos=0)
        self._subscribe()

    async def run(self) -> None:
        """Serve until `stopping` is set, then finish the jobs in hand."""
        async with self._group as group:
            self._keeping += [
                group.create_task(controller.run()) for controller in self.controllers.values()
            ]
            sessions = [group.create_task(s.run()) for s in (self.updates, *self.intake.sessions)]
            others = [group.create_task(self.presence.run()), group.create_task(self._boot())]
            if self._config.home_assistant:
                discovery = HomeAssistant(self._config, self.host.device, self.controllers)
                others.append(group.create_task(discovery.run()))
            await self.stopping.wait()
            log.info("stopping")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._config.limits.drain_timeout_s):
                    await self._drain()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_S):
                    await self.presence.say_stopped()
            # Sessions end first, so that a job that is cut short stays with the broker.
            for tasks in (sessions, others, self._keeping):
                for task in tasks:
                    task.cancel()
                if tasks:
                    await asyncio.wait(tasks)

    def reload(self, config: Config) -> None:
        """Trust the keys that `config` names. Raises, and changes nothing, if one is unreadable."""
        self._keys = trusted_keys(config)
        log.info("trusting %s", ", ".join(self._keys))
        fields = (name for name, value in config if value != getattr(self._config, name))
        if others := [name for name in fields if name != "trust"]:
            log.warning("a change of %s takes a restart", ", ".join(others))
        self.presence.status.changed()
        self._subscribe()
        for controller in self.controllers.values():
            controller.wake()

    async def _boot(self) -> None:
        for controller in list(self.controllers.values()):
            await controller.service.booted.wait()
        self.loaded.set()

    async def _drain(self) -> None:
        await self.intake.stop_taking()
        while any(route.unanswered for route in self._routes.values()):
            await asyncio.sleep(0.01)
        for session in self.intake.sessions:
            if session.link:
                await session.flushed()

    def _subscribe(self) -> None:
        models = self._config.models or ("+",)
        self.updates.subscribe(self._topics.desired(t, m) for t in self._targets for m in models)

    def _add(self, model: str) -> ModelController:
        device, settings = self.host.device, self._config.for_model(model)
        controller = self.controllers[model] = ModelController(
            model,
            Store(self._state_dir, model),
            self.host,
            self._blobs,
            lambda: self._keys,
            partial(self._events.phase, model),
            partial(self._changed, model),
        )
        route = self._routes[model] = controller.service.route
        if settings.publish_labels:
            route.observers.append(LabelSink(self._topics, device))
        if settings.capture:
            route.observers.append(CaptureSink(self._topics, device, settings.capture))
        topic = self._topics.model(device, model)
        self._reports[model] = RetainedPublisher(
            self.updates, topic, controller.describe, min_interval_s=0.02
        )
        return controller

    def _changed(self, model: str) -> None:
        self._reports[model].changed()
        # A rollout judges a release by the health that follows its probation.
        pool, installed = self._routes[model].pool, self.controllers[model].ledger.state.serving
        stage = (pool.release if pool else None, bool(installed and installed.trial))
        if self._stages.get(model, (None, False)) != stage:
            self._stages[model] = stage
            self.presence.health.changed()
        serving = [
            name for name, controller in self.controllers.items() if controller.service.is_serving()
        ]
        self.intake.share(serving)
        self.on_change()

    def _replan(self) -> None:
        for controller in self.controllers.values():
            controller.service.wake()

    def _connected(self) -> None:
        for report in (self.presence.status, self.presence.health, *self._reports.values()):
            report.changed(again=True)
        self._events.flush()

    def _arrived(self, message: Message) -> None:
        address = self._topics.parse(message.topic)
        if address is None:
            return
        if address.kind == "blobs":
            self._blobs.arrived(message)
        elif address.kind == "status":
            self.presence.status_arrived(message.payload)
        # An emptied topic is a missing deployment, and that changes nothing.
        elif address.kind == "desired" and is_name(address.model) and message.payload:
            try:
                self._consider(message, address.target, address.model)
            except Rejected as error:
                envelope = digest_of(message.payload)
                self._events.refused(address.model, address.target, envelope, error)

    def _consider(self, message: Message, target: str, model: str) -> None:
        if message.discarded_bytes:
            raise Rejected(Code.TOO_LARGE, f"a deployment has at most {MAX_ENVELOPE_BYTES} bytes")
        claim = verify(message.payload, target=target, model=model, keys=self._keys)
        if model not in self.controllers and not self.stopping.is_set():
            self._keeping.append(self._group.create_task(self._add(model).run()))
        if model in self.controllers:
            self.controllers[model].receive(claim)
