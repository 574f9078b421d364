"""The daemon: its parts wired together, its start and its stop."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.device.jobs.mqtt_source import MqttJobSource, client_id
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.jobs.sinks import CaptureSink, LabelSink
from modeldrop.device.model.controller import ModelController
from modeldrop.device.model.desired import Trust
from modeldrop.device.model.snapshot import ModelSnapshot
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.store import Store
from modeldrop.device.subscriptions import DeploymentSubscriptions
from modeldrop.device.telemetry.events import Events, RetainedPublisher
from modeldrop.device.telemetry.status import Presence
from modeldrop.protocol.chains import second_model
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import MAX_ENVELOPE_BYTES, TrustedKeys, verify
from modeldrop.protocol.topics import Address, Topics, is_name, targets_of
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
    """Others learn of the models through `snapshots`, and of changes through `listeners`."""

    def __init__(self, config: Config, device: str, state_dir: Path, stored: list[str]) -> None:
        self._controllers: dict[str, ModelController] = {}
        self.loaded, self.stopping = asyncio.Event(), asyncio.Event()
        self.listeners: list[Callable[[], None]] = []
        self._config, self._state_dir, self._keys = config, state_dir, trusted_keys(config)
        self._topics, self._targets = Topics(config.prefix), targets_of(device, config.all_groups())
        self._queues: dict[str, JobQueue] = {}
        self._reports: dict[str, RetainedPublisher] = {}
        self._stages: dict[str, object] = {}
        self._taking_jobs: set[str] = set()
        self._group = asyncio.TaskGroup()
        self._controlling: list[asyncio.Task[None]] = []
        self.host = ResourceBudget(config, device)
        self.host.on_replan, self.host.second_of = self._replan, self._second_of
        self.intake = MqttJobSource(config, device, self._queues, self.host.job_memory)
        identity = ClientOptions.of(
            config.brokers(updates=True),
            client_id(config, device, "updates"),
            will=lambda: self.presence.will(),
        )
        self.updates = Session(
            config, identity, self._arrived, max_payload_bytes=MAX_ENVELOPE_BYTES
        )
        self.updates.on_connect, self.updates.on_disconnect = self._connected, self._tell_listeners
        self._blobs = Blobs(self.updates, self._topics)
        self._events = Events(self.updates, self._topics, device)
        self.presence: Presence = Presence(
            self.host, state_dir, self.updates, self.intake, self.snapshots, lambda: self._keys
        )
        self.intake.on_change = self._intake_changed
        self._subscriptions = DeploymentSubscriptions(
            config, device, self.updates, self._controllers.keys
        )
        self._subscriptions.on_change = self.presence.health.changed
        self.presence.broker_problems = self._subscriptions.problems
        self._home_assistant = None
        if config.home_assistant:
            from modeldrop.device.telemetry.homeassistant import HomeAssistant

            self._home_assistant = HomeAssistant(
                config, device, self.snapshots, self.presence.reports
            )
        if any(stream.source for stream in config.streams):
            from modeldrop.device.sources.registry import Sources

            self.presence.sources = Sources(
                self.host, self._queues, self.intake.streams, self.presence.health.changed
            )
            self.listeners.append(self.presence.sources.wake)
        self._handlers: dict[str, Callable[[Message, Address], None]] = {
            "blobs": lambda message, _: self._blobs.arrived(message),
            "status": lambda message, _: self.presence.status_arrived(message.payload),
            "desired": self._deployment_arrived,
        }
        for model in stored:
            self._add(model)
        self.updates.subscribe([self.presence.topic], qos=0)
        self._subscriptions.subscribe()

    async def run(self) -> None:
        """Serve until `stopping` is set, then finish the jobs in hand."""
        async with self._group as group:
            self._controlling += [
                group.create_task(controller.run()) for controller in self._controllers.values()
            ]
            sessions = [group.create_task(s.run()) for s in (self.updates, *self.intake.sessions)]
            others = [group.create_task(self.presence.run()), group.create_task(self._boot())]
            others.append(group.create_task(self._subscriptions.run()))
            if backlog := self.intake.streams.backlog:
                others.append(group.create_task(backlog.run(self._state_dir)))
            if self._home_assistant:
                others.append(group.create_task(self._home_assistant.run()))
            if self.presence.sources:
                group.create_task(self.presence.sources.run(self.stopping))
            await self.stopping.wait()
            log.info("stopping")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._config.limits.drain_timeout_s):
                    await self._drain()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_S):
                    await self.presence.say_stopped()
            # Sessions end first, so that a job that is cut short stays with the broker.
            for tasks in (sessions, others, self._controlling):
                for task in tasks:
                    task.cancel()
                if tasks:
                    await asyncio.wait(tasks)
            self.host.forks.stop()

    def snapshots(self) -> dict[str, ModelSnapshot]:
        return {model: controller.snapshot() for model, controller in self._controllers.items()}

    def reload(self, config: Config) -> None:
        """Trust the keys that `config` names. Raises, and changes nothing, if one is unreadable."""
        self._keys = trusted_keys(config)
        log.info("trusting %s", ", ".join(self._keys))
        fields = (name for name, value in config if value != getattr(self._config, name))
        if others := [name for name in fields if name != "trust"]:
            log.warning("a change of %s takes a restart", ", ".join(others))
        self.presence.status.changed()
        self._subscriptions.subscribe()
        for controller in self._controllers.values():
            controller.trust(self._keys)

    async def _boot(self) -> None:
        for controller in list(self._controllers.values()):
            await controller.booted.wait()
        self.loaded.set()

    async def _drain(self) -> None:
        await self.intake.stop_taking()
        while any(queue.unanswered for queue in self._queues.values()):
            await asyncio.sleep(0.01)
        if backlog := self.intake.streams.backlog:
            await backlog.flushed()
        for session in self.intake.sessions:
            if session.link and not (backlog and session is backlog.session):
                await session.flushed()

    def _add(self, model: str) -> ModelController:
        device, settings = self.host.device, self._config.for_model(model)
        controller = self._controllers[model] = ModelController(
            Store(self._state_dir, model),
            Trust(model, self._keys, self._targets),
            self.host,
            self._blobs,
            announce=partial(self._events.phase, model),
            on_change=partial(self._changed, model),
            groups_left=self.intake.settled,
        )
        queue = self._queues[model] = controller.queue
        queue.queue_of = self._queues.get
        if self._home_assistant:
            queue.observers.append(self._home_assistant.observe)
        if settings.publish_labels:
            queue.observers.append(LabelSink(self._topics, device))
        if settings.capture:
            queue.observers.append(CaptureSink(self._topics, device, settings.capture, queue))
        topic = self._topics.model(device, model)
        self._reports[model] = RetainedPublisher(
            self.updates, topic, lambda: controller.snapshot().status, min_interval_s=0.02
        )
        return controller

    def _changed(self, model: str) -> None:
        self._reports[model].changed()
        now = self._controllers[model].snapshot()
        # A rollout judges a release by the health that follows its probation.
        stage = (now.health.release, now.health.on_probation, now.problems)
        if self._stages.get(model, (None, False, ())) != stage:
            self._stages[model] = stage
            self.presence.health.changed()
        (self._taking_jobs.add if now.takes_jobs else self._taking_jobs.discard)(model)
        self.intake.share(self._taking_jobs)
        self._tell_listeners()

    def _intake_changed(self) -> None:
        self.presence.health.changed()
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()

    def _second_of(self, model: str) -> str | None:
        pool = self._queues[model].pool if model in self._queues else None
        return second_model(pool.load["recipe"]) if pool else None

    def _replan(self) -> None:
        for controller in self._controllers.values():
            controller.replan()

    def _connected(self) -> None:
        for report in (self.presence.status, self.presence.health, *self._reports.values()):
            report.changed(again=True)
        self._events.flush()
        self._subscriptions.connected()
        self._tell_listeners()

    def _arrived(self, message: Message) -> None:
        address = self._topics.parse(message.topic)
        if address and address.kind in self._handlers:
            self._subscriptions.on_message(address, message)
            self._handlers[address.kind](message, address)

    def _deployment_arrived(self, message: Message, address: Address) -> None:
        # An emptied topic is a missing deployment, and that changes nothing.
        if is_name(address.model) and message.payload:
            try:
                self._consider(message, address.target, address.model)
            except Rejected as error:
                envelope = digest_of(message.payload)
                self._events.refused(address.model, address.target, envelope, error)

    def _consider(self, message: Message, target: str, model: str) -> None:
        if message.discarded_bytes:
            raise Rejected(Code.TOO_LARGE, f"a deployment has at most {MAX_ENVELOPE_BYTES} bytes")
        claim = verify(message.payload, target=target, model=model, keys=self._keys)
        if model not in self._controllers and not self.stopping.is_set():
            self._controlling.append(self._group.create_task(self._add(model).run()))
        if model in self._controllers:
            self._controllers[model].receive(claim)
