"""The fleet as the broker shows it, kept up to date. Only its `claims` are verified."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from modeldrop.fleet.broker.connection import QUIET_S, Connection
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.differences import Difference, find_differences
from modeldrop.protocol.deployment import Claim, Deployment
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.model_list import MAX_LISTED_MODELS, listed_models
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import TrustedKeys, peek, verify
from modeldrop.protocol.status import HEALTH_EXPIRY_S, Event, Health, ModelStatus, Status
from modeldrop.protocol.topics import ALL, PROBE, Address, device_target, is_name
from modeldrop.protocol.trust import MAX_VERSIONS
from modeldrop.transport.features import EXACT_ONLY, NO_RETAINED, Retention, probe_retention
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connection import Link

K = TypeVar("K")

ANY_TARGET = (ALL, "groups/+", "devices/+")
MAX_REPORT_BYTES = 256 * 1024
_TRUST_READ_AHEAD = 8
_MAX_SPARE_ENVELOPES = 256
CUT_SHORT = (
    "the broker may have cut its listing short: raise its queue for each client (Mosquitto: "
    "max_queued_messages), name `devices` and `models` in the config, or split the fleet between "
    "prefixes"
)
_DEVICES_UNKNOWN = (
    f"{EXACT_ONLY}, so a device is seen only when it next reports: name the fleet's `devices` in "
    "the config"
)


@dataclass(frozen=True)
class UnverifiedDeployment:
    """A deployment that may be forged: to show, and never to obey or to sign again."""

    deployment: Deployment
    digest: str
    key_id: str = ""


class Scope(NamedTuple):
    """What a command is about. These are read by name wherever a listing may have missed them."""

    device: str | None = None
    """Other devices' reports are left out."""
    model: str | None = None
    target: str | None = None
    trust: bool = False
    """Whether to read the versions of the fleet's keys too."""
    settings: bool = False
    """Whether to read each target's settings too."""
    targets: tuple[str, ...] = ()
    """More targets, for a command that has several."""
    overview: bool = False
    """Whether to read keys, settings and leases too, if this login may."""


class View:
    """Make one with `watch`."""

    def __init__(self, connection: Connection, scope: Scope, quiet_s: float) -> None:
        self.connection = connection
        self._scope, self._quiet_s = scope, quiet_s
        self.trust: dict[int, bytes] = {}
        """The envelopes of the fleet's keys, by version. Empty unless asked for."""
        self.settings: dict[str, bytes] = {}
        """The envelopes of settings, by target. Empty unless asked for."""
        self.devices: dict[str, Device] = {}
        self.desired: dict[str, dict[str, bytes]] = {}
        """Envelopes, by model and then by target."""
        self.listed_models: frozenset[str] = frozenset()
        """What the broker's list of models names now."""
        self.ever_listed: set[str] = set()
        self._gap: str | None = None
        self._retention: Retention | None = None
        self._read: set[str] = set()
        self._event_sources: set[str] = set()
        self.refusals: dict[tuple[str, str | None], Event] = {}
        """By the device and the envelope's digest, for the models given to `keep_refusals`."""
        self._deploying: set[str] = set()
        self.on_event: Callable[[Event], None] = lambda event: None
        self._changed = asyncio.Event()
        self._listed_on: Link | None = None
        self._verified: dict[tuple[str, str, bytes], tuple[TrustedKeys, Claim | None]] = {}
        self._holders: dict[str, set[str]] = {}
        self._held_targets: dict[str, str] = {}
        self._leases: dict[tuple[str, str], bytes] = {}
        self._peeked: dict[tuple[str, str], UnverifiedDeployment | None] = {}

    @property
    def filters(self) -> list[str]:
        topics, scope, who = self.connection.topics, self._scope, self._scope.device or "+"
        return [
            *(topics.desired(target, "+") for target in ANY_TARGET),
            *(topics.status(who), topics.health(who), topics.model(who, "+"), topics.events(who)),
            *([topics.trust("+")] if scope.trust or scope.overview else []),
            *(topics.settings(target) for target in ANY_TARGET if scope.settings or scope.overview),
            *([topics.pending("+", "+")] if scope.overview else []),
        ]

    @property
    def problem(self) -> str | None:
        """Why the view may be out of date or incomplete, if it may."""
        session = self.connection.session
        if not self.is_current():
            return f"the connection to {session.endpoint} is lost, so this is out of date"
        return self._gap

    @property
    def exact_only(self) -> bool:
        """Whether the broker was found to give retained messages only for exact topics."""
        return self._retention is Retention.EXACT_ONLY

    @property
    def uses_model_list(self) -> bool:
        return self.exact_only and not self.connection.config.models

    async def catch_up(self) -> None:
        """List the fleet again after each reconnection: topics may have been cleared meanwhile."""
        connection = self.connection
        while not self.is_current():
            if self._listed_on:
                async with connection.deadline():
                    await connection.session.settled()
                # Let the listing that the reconnection has brought about come to its end.
                await connection.wait_for_silence(self._quiet_s)
            documents = (self.desired, self.trust, self.settings, self._leases)
            derived = (self._verified, self._peeked, self._holders, self._held_targets)
            for known in (self.devices, self._read, *documents, *derived):
                known.clear()
            link = connection.session.link
            await self._list()
            self._listed_on = link or self._listed_on
        if self.exact_only:
            await self._read_by_name()

    async def try_to_catch_up(self, ends: float) -> None:
        """For a command that has published, and so waits on although the broker is away."""
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(max(1.0, ends - time.monotonic())):
                await self.catch_up()

    async def _list(self) -> None:
        connection, config, scope = self.connection, self.connection.config, self._scope
        try:
            listing = await connection.listing(self.filters, self._quiet_s)
        except Rejected:
            if not scope.overview:
                raise
            # An ACL that was written for release 0.1.0 may deny the further topics.
            self._scope = scope._replace(overview=False)
            await self._list()
            return
        # An empty fleet looks the same as a broker that gives nothing for wildcards.
        if listing.topics <= set(self.filters) and not (config.devices and config.models):
            self._retention = self._retention or await self._find_retention()
            if self._retention is Retention.NONE:
                self._retention = None
                raise Rejected(Code.BROKER_REFUSED, NO_RETAINED)
            if self._retention is Retention.ALL and (self.devices or self.desired):
                listing = await connection.listing(self.filters, self._quiet_s)  # it was only slow
        if self.exact_only or not listing.complete or config.devices or config.models:
            await self._read_by_name()
        knows_devices = scope.device or config.devices
        if self.exact_only:
            self._gap = None if knows_devices else _DEVICES_UNKNOWN
        else:
            read_by_name = knows_devices and (scope.model or config.models)
            self._gap = None if listing.complete or read_by_name else CUT_SHORT

    async def _find_retention(self) -> Retention | None:
        connection, topics = self.connection, self.connection.topics
        if not connection.session.capabilities.retain:
            return Retention.NONE
        with contextlib.suppress(ModeldropError):
            async with connection.prober() as prober:
                probe = topics.pending(PROBE, connection.name)
                if found := await probe_retention(prober, probe):
                    return found
        # A login that may not write can still tell by the list, which the wildcard did not bring.
        if not connection.config.models:
            await connection.read_exact([topics.model_list()])
        return Retention.EXACT_ONLY if self.listed_models else None

    async def _read_by_name(self) -> None:
        """What is read may name more to read: a device's groups, and the models that it has."""
        while unread := self._known_topics() - self._read:
            await self.connection.read_exact(sorted(unread))
            self._read |= unread

    def _known_topics(self) -> set[str]:
        config, topics, scope = self.connection.config, self.connection.topics, self._scope
        names = {scope.device} if scope.device else set(config.devices)
        names |= {t.removeprefix("devices/") for t in scope.targets if t.startswith("devices/")}
        if self.exact_only and not scope.device:
            names |= self.devices.keys() | self._event_sources
        targets = {ALL, scope.target or ALL, *scope.targets, *map(device_target, names)}
        targets.update(
            t for name in names & self.devices.keys() for t in self.devices[name].targets
        )
        models = self.known_models()
        trust, settings = scope.trust or scope.overview, scope.settings or scope.overview
        steps = (seen.deployment for seen in self.unverified() if seen.deployment.is_step)
        return {
            *([topics.model_list()] if self.uses_model_list else []),
            *(topic for name in names for topic in (topics.status(name), topics.health(name))),
            *(topics.model(name, model) for name in names for model in models),
            *(topics.desired(target, model) for target in targets for model in models),
            *(topics.settings(target) for target in targets if settings),
            *(topics.trust(version) for version in self._trust_versions() if trust),
            *(topics.pending(d.model, d.release) for d in steps if d.release and scope.overview),
        }

    async def read_trust(self) -> None:
        """Once, for a view that was made without `trust`, and only if this login may."""
        with contextlib.suppress(Rejected):
            topics = map(self.connection.topics.trust, self._trust_versions())
            await self.connection.read_exact(topics)

    def _trust_versions(self) -> range:
        """Some way past the last that the broker or a device has, since a chain may have gaps."""
        managed = (d.status.managed for d in self.devices.values() if d.status)
        last = max([0, *self.trust, *(each.trust for each in managed if each)])
        return range(1, min(last + _TRUST_READ_AHEAD, MAX_VERSIONS) + 1)

    def known_models(self) -> set[str]:
        """The models whose topics are read by name."""
        models = {*self.connection.config.models, *filter(None, [self._scope.model])}
        if self.uses_model_list:
            reported = {n for d in self.devices.values() if d.health for n in d.health.models}
            models |= {*self.listed_models, *sorted(filter(is_name, reported))[:MAX_LISTED_MODELS]}
        return models

    def is_current(self) -> bool:
        return self._listed_on is not None and self._listed_on is self.connection.session.link

    def addressed(self, target: str) -> list[Device]:
        return [d for _, d in sorted(self.devices.items()) if d.status and target in d.targets]

    def claims(self, model: str, keys: TrustedKeys) -> list[Claim]:
        """The model's deployments that `keys` signed: the broker's, and those that devices hold."""
        shown = self._verify(model, self.desired.get(model, {}).items(), keys)
        return [*shown, *self._verify(model, self.held(model), keys)]

    def held(self, model: str) -> Iterator[tuple[str, bytes]]:
        """The target and envelope of each deployment that a device has handed back."""
        holders: dict[str, list[Device]] = {}
        for name in self._holders.get(model, ()):
            if (device := self.devices.get(name)) and model in device.models:
                for text in device.models[model].held[: len(device.targets)]:
                    holders.setdefault(text, []).append(device)
        for text, devices in holders.items():
            if text not in self._held_targets:
                self._held_targets[text] = _target_of(text.encode())
            target = self._held_targets[text]
            if any(target in device.targets for device in devices):
                yield target, text.encode()

    def differences(self, keys: TrustedKeys, model: str | None = None) -> list[Difference]:
        """Where devices have a newer deployment than the broker. `keys` verify what they hold."""
        devices = self.devices.values()
        names = {model} if model else {name for device in devices for name in device.models}
        return [
            difference
            for name in sorted(names)
            for difference in find_differences(
                name,
                devices,
                {seen.deployment.target: seen for seen in self.unverified(name)},
                self._verify(name, self.held(name), keys),
            )
        ]

    def shows(self, deployment: Deployment) -> bool:
        """Whether the broker has it, and not only a device."""
        return any(seen.deployment == deployment for seen in self.unverified(deployment.model))

    def is_rolling_out(self, model: str, release: str) -> bool:
        """Whether a command is at work on that release. Only an `overview` can tell."""
        return (model, release) in self._leases

    def _verify(
        self, model: str, envelopes: Iterable[tuple[str, bytes]], keys: TrustedKeys
    ) -> Iterator[Claim]:
        for target, envelope in envelopes:
            used, claim = self._verified.get((model, target, envelope), (None, None))
            if used is not keys:
                claim = None
                with contextlib.suppress(Rejected):
                    claim = verify(envelope, target=target, model=model, keys=keys)
                self._verified[model, target, envelope] = keys, claim
            if claim:
                yield claim

    def unverified(self, model: str | None = None) -> Iterator[UnverifiedDeployment]:
        for name in self.desired if model is None else [model]:
            for target, envelope in self.desired.get(name, {}).items():
                if (name, target) not in self._peeked:
                    self._peeked[name, target] = _peek(envelope, target, name)
                if seen := self._peeked[name, target]:
                    yield seen

    def keep_refusals(self, model: str) -> None:
        self._deploying.add(model)

    def require_complete(self) -> None:
        if self._gap:
            raise Unavailable(Code.INCOMPLETE_LISTING, self._gap)

    async def wait_for_change(self, began: float, ends: float) -> None:
        """Wait for a change, until `ends` at most. The caller began its last pass at `began`."""
        # Pause in proportion to that pass, so that a large fleet does not use all our CPU.
        await asyncio.sleep(min(1.0, 4 * (time.monotonic() - began)))
        await self.changed(min(1.0, max(0.0, ends - time.monotonic())))

    async def changed(self, timeout_s: float) -> None:
        """Wait until the view changes or the timeout passes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        self._changed.clear()

    def on_message(self, address: Address, message: Message) -> None:
        if address.tail is not None:
            if address.kind == "pending":
                _store(self._leases, (address.model, address.tail), message.payload)
            return
        if address.kind == "desired" and is_name(address.model):
            by_target, slot = (
                self.desired.setdefault(address.model, {}),
                (address.model, address.target),
            )
            self._verified.pop((*slot, by_target.get(address.target, b"")), None)
            self._peeked.pop(slot, None)
            _store(by_target, address.target, message.payload)
        elif address.kind == "trust" and re.fullmatch("[1-9][0-9]{0,3}", address.model):
            _store(self.trust, int(address.model), message.payload)
        elif address.kind == "settings" and not address.model:
            _store(self.settings, address.target, message.payload)
        elif message.topic == self.connection.topics.model_list():
            self.listed_models = listed_models(message.payload)
            if len(self.ever_listed) < MAX_LISTED_MODELS:
                self.ever_listed |= self.listed_models
        elif address.kind == "events":
            if self.exact_only and is_name(address.device):
                self._event_sources.add(address.device)
            with contextlib.suppress(Rejected):
                event = Event.decode(message.payload[:MAX_REPORT_BYTES])
                # Take the device's name from the topic, which the ACL guards, not the payload.
                event = event.model_copy(update={"device": address.device})
                if event.event == "refused" and event.model in self._deploying:
                    self.refusals[event.device, event.envelope] = event
                self.on_event(event)
        elif address.kind in ("status", "health", "models") and is_name(address.device):
            self._on_report(address, message)
        self._changed.set()

    def _on_report(self, address: Address, message: Message) -> None:
        device = self.devices.setdefault(address.device, Device(address.device))
        payload, part = message.payload, f"{address.kind}/{address.model}".rstrip("/")
        device.unreadable.pop(part, None)
        try:
            if len(payload) > MAX_REPORT_BYTES:
                payload = b""
                device.unreadable[part] = f"it has more than {MAX_REPORT_BYTES} bytes"
            if address.kind == "status":
                device.status = None
                device.status = Status.decode(payload) if payload else None
            elif address.kind == "health":
                device.health = None
                device.health = Health.decode(payload) if payload else None
                device.last_seen = _sent_at(device.health, message) if device.health else None
            elif is_name(address.model):
                device.models.pop(address.model, None)
                if payload:
                    device.models[address.model] = report = ModelStatus.decode(payload)
                    if report.held:
                        self._holders.setdefault(address.model, set()).add(device.name)
                        self._forget_old_envelopes()
        except Rejected as error:
            device.unreadable[part] = error.message
        if not (device.status or device.health or device.models or device.unreadable):
            del self.devices[device.name]

    def _forget_old_envelopes(self) -> None:
        """A view may run for months, and a device may hand back other bytes each time."""
        if len(self._held_targets) > _MAX_SPARE_ENVELOPES + sum(map(len, self._holders.values())):
            self._held_targets.clear()
            self._verified.clear()


def _store(envelopes: dict[K, bytes], name: K, payload: bytes) -> None:
    envelopes.pop(name, None)
    if payload:
        envelopes[name] = payload


def _target_of(envelope: bytes) -> str:
    with contextlib.suppress(Rejected):
        return peek(envelope).target
    return ""


def _peek(envelope: bytes, target: str, model: str) -> UnverifiedDeployment | None:
    with contextlib.suppress(Rejected):
        deployment = peek(envelope)
        if (deployment.target, deployment.model) == (target, model):
            return UnverifiedDeployment(deployment, digest_of(envelope))
    return None


def _sent_at(health: Health, message: Message) -> float | None:
    """A board's clock may be wrong and a broker may shorten an expiry; take the later estimate."""
    now = time.time()
    if not message.retain:
        return now
    estimates = [health.time] if health.time and health.time < now + 60 else []
    if message.expiry_s is not None:
        estimates.append(now - max(0, HEALTH_EXPIRY_S - message.expiry_s))
    return min(now, max(estimates)) if estimates else None


@contextlib.asynccontextmanager
async def watch(
    connection: Connection,
    *,
    device: str | None = None,
    model: str | None = None,
    target: str | None = None,
    trust: bool = False,
    settings: bool = False,
    targets: Sequence[str] = (),
    overview: bool = False,
    quiet_s: float = QUIET_S,
) -> AsyncIterator[View]:
    """One view for each connection. `Scope` explains the arguments."""
    scope = Scope(device, model, target, trust, settings, tuple(targets), overview)
    view = View(connection, scope, quiet_s)
    with connection.handling(view.on_message):
        try:
            await view.catch_up()
            yield view
        finally:
            connection.session.unsubscribe(view.filters)
