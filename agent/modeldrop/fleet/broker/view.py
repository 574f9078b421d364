"""The fleet as the broker shows it, kept up to date. Nothing in it is verified."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from modeldrop.fleet.broker.connection import Connection
from modeldrop.protocol.deployment import Claim, Deployment
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import TrustedKeys, peek, verify
from modeldrop.protocol.status import HEALTH_EXPIRY_S, Event, Health, ModelStatus, Status
from modeldrop.protocol.topics import ALL, Address, device_target, is_name, targets_of
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connection import Link

MAX_REPORT_BYTES = 256 * 1024
_MISSED_HEALTH_MESSAGES = 3
_CUT_SHORT = (
    "the broker may have cut its listing short: use MQTT 5, name `devices` and `models` in the "
    "config, or split a fleet of more than 65,000 between prefixes"
)


@dataclass(frozen=True)
class Wanted:
    """What the deployments on the broker ask of a device. A removal has no version."""

    version: str | None
    release: str | None
    target: str
    sequence: int
    pin: bool


@dataclass(frozen=True)
class UnverifiedDeployment:
    """A deployment that may be forged: to show, and never to obey or to sign again."""

    deployment: Deployment
    digest: str
    key_id: str = ""


@dataclass
class Device:
    """What one device last said about itself."""

    name: str
    status: Status | None = None
    health: Health | None = None
    models: dict[str, ModelStatus] = field(default_factory=dict)
    last_seen: float | None = None
    """The Unix time of its last health message, where that can be told."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """What is wrong with each of its messages that could not be read, by topic."""
    wanted: dict[str, Wanted] = field(default_factory=dict)

    @property
    def state(self) -> str:
        """`online`, `stopped`, `offline`, `unknown`, or `silent`: online with no fresh health."""
        if self.status is None:
            return "unknown"
        if self.status.state != "online":
            return self.status.state if self.status.state in ("stopped", "offline") else "unknown"
        age_s = time.time() - self.last_seen if self.last_seen else 0
        fresh = self.health and age_s <= _MISSED_HEALTH_MESSAGES * self.health.interval_s + 5
        return "online" if fresh else "silent"

    @property
    def targets(self) -> tuple[str, ...]:
        return targets_of(self.name, self.status.groups if self.status else ())

    @property
    def drift(self) -> list[str]:
        """The models of which it does not serve what is wanted."""
        served = {name: m.serving.release for name, m in self.models.items() if m.serving}
        return [
            name for name, desired in self.wanted.items() if served.get(name) != desired.release
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.name,
            "state": self.state,
            "last_seen": self.last_seen,
            "status": self.status.model_dump(mode="json") if self.status else None,
            "health": self.health.model_dump(mode="json") if self.health else None,
            "models": {name: m.model_dump(mode="json") for name, m in sorted(self.models.items())},
            "wanted": {name: asdict(desired) for name, desired in self.wanted.items()},
            "drift": self.drift,
            "unreadable": self.unreadable,
        }


class View:
    """Make one with `watch`."""

    def __init__(
        self, connection: Connection, device: str | None, model: str | None, quiet_s: float
    ) -> None:
        self.connection = connection
        self._device, self._model, self._quiet_s = device, model, quiet_s
        topics, who = connection.topics, device or "+"
        self.filters = [
            *(topics.desired(target, "+") for target in (ALL, "groups/+", "devices/+")),
            *(topics.status(who), topics.health(who), topics.model(who, "+"), topics.events(who)),
        ]
        self.devices: dict[str, Device] = {}
        self.desired: dict[str, dict[str, bytes]] = {}
        """Envelopes, by model and then by target."""
        self.complete = True
        """False if the broker may have cut the listing short."""
        self.on_event: Callable[[Event], None] = lambda event: None
        self._changed = asyncio.Event()
        self._listed_on: Link | None = None
        self._verified: dict[tuple[str, str], tuple[TrustedKeys, Claim | None]] = {}
        self._peeked: dict[tuple[str, str], UnverifiedDeployment | None] = {}

    @property
    def problem(self) -> str | None:
        """Why the view may be out of date or incomplete, if it may."""
        session = self.connection.session
        if not self.is_current():
            return f"the connection to {session.identity.endpoint} is lost, so this is out of date"
        return None if self.complete else _CUT_SHORT

    async def catch_up(self) -> None:
        """List the fleet again after each reconnection: topics may have been cleared meanwhile."""
        connection, config = self.connection, self.connection.config
        while not self.is_current():
            if self._listed_on:
                async with connection.deadline():
                    await connection.session.settled()
                # Let the listing that the reconnection has brought about come to its end.
                await connection.listing([], self._quiet_s)
            for known in (self.devices, self.desired, self._verified, self._peeked):
                known.clear()
            link = connection.session.link
            self.complete = await connection.listing(self.filters, self._quiet_s)
            if config.devices or config.models:
                devices = [self._device] if self._device else list(config.devices)
                await _read_listed(self, devices, self._model)
            self._listed_on = link or self._listed_on

    def is_current(self) -> bool:
        return self._listed_on is not None and self._listed_on is self.connection.session.link

    def addressed(self, target: str) -> list[Device]:
        return [d for _, d in sorted(self.devices.items()) if d.status and target in d.targets]

    def claims(self, model: str, keys: TrustedKeys) -> list[Claim]:
        """The model's deployments that `keys` signed."""
        found = []
        for target, envelope in self.desired.get(model, {}).items():
            used, claim = self._verified.get((model, target), (None, None))
            if used is not keys:
                claim = None
                with contextlib.suppress(Rejected):
                    claim = verify(envelope, target=target, model=model, keys=keys)
                self._verified[model, target] = keys, claim
            if claim:
                found.append(claim)
        return found

    def unverified(self, model: str | None = None) -> Iterator[UnverifiedDeployment]:
        for name in self.desired if model is None else [model]:
            for target, envelope in self.desired.get(name, {}).items():
                if (name, target) not in self._peeked:
                    self._peeked[name, target] = _peek(envelope, target, name)
                if seen := self._peeked[name, target]:
                    yield seen

    def require_complete(self) -> None:
        if not self.complete:
            raise Unavailable(Code.INCOMPLETE_LISTING, _CUT_SHORT)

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
            return
        if address.kind == "desired" and is_name(address.model):
            by_target = self.desired.setdefault(address.model, {})
            by_target.pop(address.target, None)
            for known in (self._verified, self._peeked):
                known.pop((address.model, address.target), None)
            if message.payload:
                by_target[address.target] = message.payload
        elif address.kind == "events":
            with contextlib.suppress(Rejected):
                event = Event.decode(message.payload[:MAX_REPORT_BYTES])
                # Take the device's name from the topic, which the ACL guards, not the payload.
                self.on_event(event.model_copy(update={"device": address.device}))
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
                    device.models[address.model] = ModelStatus.decode(payload)
        except Rejected as error:
            device.unreadable[part] = error.message
        if not (device.status or device.health or device.models or device.unreadable):
            del self.devices[device.name]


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
    quiet_s: float = 0.08,
) -> AsyncIterator[View]:
    """One view a connection. `device` narrows the reports; `model` joins the config's list."""
    view = View(connection, device, model, quiet_s)
    with connection.handling(view.on_message):
        try:
            await view.catch_up()
            yield view
        finally:
            connection.session.unsubscribe(view.filters)


async def _read_listed(view: View, devices: list[str], model: str | None) -> None:
    connection, topics = view.connection, view.connection.topics
    models = {*connection.config.models, *([model] if model else [])}
    reports = (topic for d in devices for topic in (topics.status(d), topics.health(d)))
    await connection.read_exact(reports)
    targets = {ALL, *map(device_target, devices)}
    targets.update(target for device in view.devices.values() for target in device.targets)
    await connection.read_exact(
        [topics.model(device, name) for device in devices for name in models]
        + [topics.desired(target, name) for target in targets for name in models]
    )
    view.complete |= bool(connection.config.devices and connection.config.models)
