"""The daemon: its parts wired together, its start and its stop."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.device.hold import UpdateHold
from modeldrop.device.jobs.mqtt_source import MqttJobSource, client_id
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.jobs.sinks import CaptureSink, LabelSink
from modeldrop.device.jobs.stream_output import needs_backlog
from modeldrop.device.model.controller import ModelController
from modeldrop.device.model.desired import Trust
from modeldrop.device.model.snapshot import ModelSnapshot
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.retained import BrokerCopies
from modeldrop.device.storage.store import Store
from modeldrop.device.subscriptions import DeploymentSubscriptions
from modeldrop.device.telemetry.events import Events, RetainedPublisher
from modeldrop.device.telemetry.status import Presence
from modeldrop.protocol.chains import second_model
from modeldrop.protocol.deployment import address_of
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import MAX_ENVELOPE_BYTES, TrustedKeys, verify
from modeldrop.protocol.status import ModelStatus
from modeldrop.protocol.topics import Address, Topics, is_name, targets_of
from modeldrop.transport.blobs import Blobs
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.session import Session

if TYPE_CHECKING:
    from modeldrop.protocol.trust import Chain

log = logging.getLogger(__name__)

_GOODBYE_S = 3.0
_CHANGE_IN_PLACE = frozenset(
    {"groups", "update_groups", "streams", "model", "objective", "tuning_s", "swap"}
    | {"hold_updates", "update_window", "log_level", "mirror_ca_file"}
)


def trusted_keys(config: Config) -> TrustedKeys:
    if not (config.trust or config.admin):
        raise Rejected(
            Code.BAD_CONFIG,
            "this device trusts no key, so it could never take a model. On your own machine run "
            "`modeldrop keygen release.key`, copy release.key.pub here, and pass "
            "`--trust release.key.pub`",
        )
    return load_trusted_keys(config.trust)


class Daemon:
    """Others learn of the models through `snapshots`, and of changes through `listeners`."""

    def __init__(
        self,
        config: Config,
        device: str,
        state_dir: Path,
        stored: list[str],
        chain: "Chain | None" = None,
    ) -> None:
        self._controllers: dict[str, ModelController] = {}
        self.loaded, self.stopping = asyncio.Event(), asyncio.Event()
        self.listeners: list[Callable[[], None]] = []
        self.restarting = False
        """Set with `stopping`, if the process is to start again."""
        self.before_stop: Callable[[], Awaitable[None]] | None = None
        self._config, self._state_dir, self._topics = config, state_dir, Topics(config.prefix)
        self._own_keys, self._chain = trusted_keys(config), chain
        self._keys = chain.release_keys(self._own_keys) if chain else self._own_keys
        self._hold = UpdateHold(config, self._tell_controllers)
        self._sessions: dict[Session, asyncio.Task[None]] = {}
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
        self.events = Events(self.updates, self._topics, device)
        self.copies = BrokerCopies(self.updates, self._report_all, config.max_packet_bytes)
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
        self.handlers: dict[str, Callable[[Message, Address], None]] = {
            "blobs": lambda message, _: self._blobs.arrived(message),
            "status": lambda message, _: self.presence.status_arrived(message.payload),
            "desired": self._deployment_arrived,
        }
        for model in stored:
            self._add(model)

    async def run(self) -> None:
        """Serve until `stopping` is set, then finish the jobs in hand."""
        self.updates.subscribe([self.presence.topic], qos=0)
        self._subscriptions.subscribe(self._config)
        async with self._group as group:
            self._controlling += [
                group.create_task(controller.run()) for controller in self._controllers.values()
            ]
            self._start_inputs()
            others = [group.create_task(self.presence.run()), group.create_task(self._boot())]
            others += [group.create_task(p.run()) for p in (self._subscriptions, self.copies)]
            if backlog := self.intake.streams.backlog:
                others.append(group.create_task(backlog.run(self._state_dir)))
            if self._home_assistant:
                others.append(group.create_task(self._home_assistant.run()))
            await self.stopping.wait()
            log.info("restarting" if self.restarting else "stopping")
            if self.before_stop:
                await self.before_stop()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._config.limits.drain_timeout_s):
                    await self._drain()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_S):
                    await self.presence.say_stopped()
            # Sessions end first, so that a job that is cut short stays with the broker.
            for tasks in ([*self._sessions.values()], others, self._controlling):
                for task in tasks:
                    task.cancel()
                if tasks:
                    await asyncio.wait(tasks)
            self.host.forks.stop()

    def snapshots(self) -> dict[str, ModelSnapshot]:
        return {model: controller.snapshot() for model, controller in self._controllers.items()}

    def reload(self, config: Config) -> None:
        """Trust the keys that `config` names. Raises, and changes nothing, if one is unreadable."""
        self._own_keys = trusted_keys(config)
        self.follow(self._chain)
        self._subscriptions.subscribe(self._config)

    def follow(self, chain: "Chain | None") -> None:
        """Trust what the fleet's keys add to our own, and not what they revoke."""
        self._chain = chain
        self._keys = chain.release_keys(self._own_keys) if chain else self._own_keys
        log.info("trusting %s", ", ".join(self._keys) or "no key")
        self.presence.status.changed()
        self._tell_controllers()

    def needs_restart_for(self, config: Config) -> bool:
        changed = {name for name, value in config if value != getattr(self._config, name)}
        new_backlog = needs_backlog(config) and not self.intake.streams.backlog
        new_sensors = config.home_assistant and "streams" in changed
        return bool(changed - _CHANGE_IN_PLACE or new_backlog or new_sensors)

    def reconfigure(self, config: Config) -> None:
        """Take a config for which `needs_restart_for` is false. Workers and connections stay."""
        before = self._config
        self._config = self.host.config = config
        self.host.secrets = list(dict.fromkeys((*self.host.secrets, *config.secret_files())))
        logging.getLogger("modeldrop").setLevel(config.log_level.upper())
        self.intake.reconfigure(config)
        self.intake.share(self._taking_jobs)
        for model in self._queues:
            if before.for_model(model) != config.for_model(model):
                self._set_up_queue(model)
        self._hold.follow(config)
        self._tell_controllers()
        self._subscriptions.subscribe(config)
        self._start_inputs()
        self._replan()

    def run_session(self, session: Session) -> None:
        """Keep it connected until the daemon has answered its last job."""
        if session not in self._sessions:
            self._sessions[session] = self._group.create_task(session.run())
            session.peers = self._sessions

    def _start_inputs(self) -> None:
        """Start the connections and sources that the config calls for, unless they run."""
        for session in (self.updates, *self.intake.sessions):
            self.run_session(session)
        if self.presence.sources:
            self.presence.sources.reconfigure()
        elif any(stream.source for stream in self._config.streams):
            from modeldrop.device.sources.registry import Sources

            sources = self.presence.sources = Sources(
                self.host, self._queues, self.intake.streams, self.presence.health.changed
            )
            self.listeners.append(sources.wake)
            self._group.create_task(sources.run(self.stopping))

    def _trust(self, model: str) -> Trust:
        targets = targets_of(self.host.device, self._config.all_groups())
        revoked = self._chain.revoked if self._chain else frozenset()
        return Trust(model, self._keys, targets, revoked, self._hold.reason)

    def _tell_controllers(self) -> None:
        for model, controller in self._controllers.items():
            controller.trust(self._trust(model))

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
        controller = self._controllers[model] = ModelController(
            Store(self._state_dir, model),
            self._trust(model),
            self.host,
            self._blobs,
            announce=partial(self.events.phase, model),
            on_change=partial(self._changed, model),
            groups_left=self.intake.settled,
        )
        queue = self._queues[model] = controller.queue
        queue.queue_of = self._queues.get
        if self._home_assistant:
            queue.observers.append(self._home_assistant.observe)
        self._set_up_queue(model)
        topic = self._topics.model(self.host.device, model)
        self._reports[model] = RetainedPublisher(
            self.updates, topic, partial(self._model_status, controller), min_interval_s=0.02
        )
        return controller

    def _set_up_queue(self, model: str) -> None:
        device, queue = self.host.device, self._queues[model]
        settings = self._config.for_model(model)
        queue.timeout_s = settings.job_timeout_s or self._config.limits.job_timeout_s
        sinks = (LabelSink, CaptureSink)
        queue.observers[:] = [each for each in queue.observers if not isinstance(each, sinks)]
        if settings.publish_labels:
            queue.observers.append(LabelSink(self._topics, device))
        if settings.capture:
            queue.observers.append(CaptureSink(self._topics, device, settings.capture, queue))

    def _model_status(self, controller: ModelController) -> ModelStatus:
        now = controller.snapshot()
        return now.status.model_copy(update={"held": self.copies.lacking(now.claims)})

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

    def _report_all(self, again: bool = False) -> None:
        for report in (self.presence.status, self.presence.health, *self._reports.values()):
            report.changed(again=again)

    def _connected(self) -> None:
        self.presence.refusals.clear()
        self.copies.connected()
        self._report_all(again=True)
        self.events.flush()
        self._subscriptions.connected()
        self._tell_listeners()

    def _arrived(self, message: Message) -> None:
        address = self._topics.parse(message.topic)
        if address and address.kind in self.handlers:
            self._subscriptions.on_message(address, message)
            self.handlers[address.kind](message, address)

    def _deployment_arrived(self, message: Message, address: Address) -> None:
        self.copies.replaced(address_of(address.target, address.model))
        refusal = None
        # An emptied topic is a missing deployment, and that changes nothing.
        if is_name(address.model) and message.payload:
            try:
                self._consider(message, address.target, address.model)
            except Rejected as error:
                refusal, envelope = error, digest_of(message.payload)
                self.events.refused(address.model, address.target, envelope, error)
        if self.presence.refusals.note(address.model, address.target, message.payload, refusal):
            self.presence.health.changed()

    def _consider(self, message: Message, target: str, model: str) -> None:
        if message.discarded_bytes:
            raise Rejected(Code.TOO_LARGE, f"a deployment has at most {MAX_ENVELOPE_BYTES} bytes")
        claim = verify(message.payload, target=target, model=model, keys=self._keys)
        self.copies.shown(claim)
        if model not in self._controllers and not self.stopping.is_set():
            self._controlling.append(self._group.create_task(self._add(model).run()))
        if model in self._controllers:
            self._controllers[model].receive(claim)
