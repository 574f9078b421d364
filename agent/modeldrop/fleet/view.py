"""The fleet as the broker shows it, kept up to date. Nothing in it is verified."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from modeldrop.fleet.connection import Connection
from modeldrop.protocol.deployment import Claim, Deployment
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.signing import TrustedKeys, peek, verify
from modeldrop.protocol.status import HEALTH_EXPIRY_S, Event, Health, ModelStatus, Status
from modeldrop.protocol.topics import ALL, Address, device_target, is_name, targets_of
from modeldrop.transport.packets import Message

_MAX_REPORT_BYTES = 256 * 1024
_MISSED_BEATS = 3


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

    @property
    def state(self) -> str:
        """`online`, `stopped`, `offline`, `unknown`, or `silent`: online with no fresh health."""
        if self.status is None:
            return "unknown"
        if self.status.state != "online":
            return self.status.state if self.status.state in ("stopped", "offline") else "unknown"
        age_s = time.time() - self.last_seen if self.last_seen else 0
        fresh = self.health and age_s <= _MISSED_BEATS * self.health.interval_s + 5
        return "online" if fresh else "silent"

    @property
    def targets(self) -> tuple[str, ...]:
        return targets_of(self.name, self.status.groups if self.status else ())

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.name,
            "state": self.state,
            "last_seen": self.last_seen,
            "status": self.status.model_dump(mode="json") if self.status else None,
            "health": self.health.model_dump(mode="json") if self.health else None,
            "models": {name: m.model_dump(mode="json") for name, m in sorted(self.models.items())},
            "unreadable": self.unreadable,
        }


class View:
    """Make one with `watch`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.devices: dict[str, Device] = {}
        self.desired: dict[str, dict[str, bytes]] = {}
        """Envelopes, by model and then by target."""
        self.whole = True
        """False if the broker may have cut the listing short."""
        self.on_event: Callable[[Event], None] = lambda event: None
        self._changed = asyncio.Event()

    def addressed(self, target: str) -> list[Device]:
        return [d for _, d in sorted(self.devices.items()) if d.status and target in d.targets]

    def claims(self, model: str, keys: TrustedKeys) -> list[Claim]:
        """The model's deployments that `keys` signed."""
        found = []
        for target, envelope in self.desired.get(model, {}).items():
            with contextlib.suppress(Rejected):
                found.append(verify(envelope, target=target, model=model, keys=keys))
        return found

    def unverified(self, model: str | None = None) -> Iterator[Deployment]:
        for name in self.desired if model is None else [model]:
            for target, envelope in self.desired.get(name, {}).items():
                with contextlib.suppress(Rejected):
                    deployment = peek(envelope)
                    if (deployment.target, deployment.model) == (target, name):
                        yield deployment

    def require_whole(self) -> None:
        if not self.whole:
            raise Unavailable(
                Code.INCOMPLETE_LISTING,
                "the broker may have cut its listing short: use MQTT 5, or name `devices` and "
                "`models` in the config",
            )

    async def changed(self, timeout_s: float) -> None:
        """Wait for news, or for the time to pass."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        self._changed.clear()

    def absorb(self, address: Address, message: Message) -> None:
        if address.tail is not None:
            return
        if address.kind == "desired" and is_name(address.model):
            by_target = self.desired.setdefault(address.model, {})
            by_target.pop(address.target, None)
            if message.payload:
                by_target[address.target] = message.payload
        elif address.kind == "events":
            with contextlib.suppress(Rejected):
                event = Event.decode(message.payload[:_MAX_REPORT_BYTES])
                # The topic, which an ACL guards, says who speaks.
                self.on_event(event.model_copy(update={"device": address.device}))
        elif address.kind in ("status", "health", "models") and is_name(address.device):
            self._absorb_report(address, message)
        self._changed.set()

    def _absorb_report(self, address: Address, message: Message) -> None:
        device = self.devices.setdefault(address.device, Device(address.device))
        payload, part = message.payload, f"{address.kind}/{address.model}".rstrip("/")
        device.unreadable.pop(part, None)
        try:
            if len(payload) > _MAX_REPORT_BYTES:
                payload = b""
                device.unreadable[part] = f"it has more than {_MAX_REPORT_BYTES} bytes"
            if address.kind == "status":
                device.status = None
                device.status = Status.decode(payload) if payload else None
            elif address.kind == "health":
                device.health = None
                device.health = Health.decode(payload) if payload else None
                device.last_seen = device.health and _sent_at(device.health, message)
            elif is_name(address.model):
                device.models.pop(address.model, None)
                if payload:
                    device.models[address.model] = ModelStatus.decode(payload)
        except Rejected as error:
            device.unreadable[part] = error.message
        if not (device.status or device.health or device.models or device.unreadable):
            del self.devices[device.name]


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
    view, topics, config = View(connection), connection.topics, connection.config
    who = device or "+"
    filters = [
        *(topics.desired(target, "+") for target in (ALL, "groups/+", "devices/+")),
        *(topics.status(who), topics.health(who), topics.model(who, "+"), topics.events(who)),
    ]
    with connection.handling(view.absorb):
        try:
            view.whole = await connection.listing(filters, quiet_s)
            if config.devices or config.models:
                await _read_listed(view, [device] if device else list(config.devices), model)
            yield view
        finally:
            connection.session.unsubscribe(filters)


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
    view.whole |= bool(connection.config.devices and connection.config.models)
