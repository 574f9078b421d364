"""The documents that a fleet has now: on its broker, and by its devices' reports."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from modeldrop.config.keys import load_public_key, load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.bundle.verifier import Verifier
from modeldrop.protocol import deployment, management, trust
from modeldrop.protocol.deployment import Deployment, is_superseded
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.status import ModelStatus
from modeldrop.protocol.topics import ALL, device_target


class Report(NamedTuple):
    """A device's word that it has a document. Nothing proves it."""

    device: str
    position: int
    digest: str | None = None


@dataclass
class Holdings:
    """Each is by address. Nothing in it is verified."""

    broker: dict[str, Entry] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why what stands on a topic is no document, by topic."""
    held: dict[str, list[tuple[Entry, str]]] = field(default_factory=dict)
    """What devices have handed back, each envelope with one of those devices."""
    reported: dict[str, list[Report]] = field(default_factory=dict)
    """What devices say that they have, and have not handed back. Release 0.1.0 never does."""
    _read: dict[str, Entry | None] = field(default_factory=dict)

    @classmethod
    def read(cls, view: View) -> Self:
        holdings, topics = cls(), view.connection.topics
        for topic, envelope in retained(view):
            try:
                entry = Entry.read(envelope)
            except Rejected as error:
                holdings.unreadable[topic] = error.message
                continue
            if entry.topic(topics) == topic:
                holdings.broker[entry.address] = entry
            else:
                holdings.unreadable[topic] = f"it was signed for {entry.address}"
        for _, device in sorted(view.devices.items()):
            holdings._add(device)
        return holdings

    def handed_back(self) -> list[Entry]:
        return [entry for each in self.held.values() for entry, _ in each]

    def _add(self, device: Device) -> None:
        managed = device.status.managed if device.status else None
        handed = set[tuple[str, int]]()
        texts = [text for status in device.models.values() for text in status.held]
        for text in (*texts, *(managed.held if managed else ())):
            if text not in self._read:  # most devices hand back the same ones
                self._read[text] = None
                with contextlib.suppress(Rejected):
                    self._read[text] = new = Entry.read(text.encode())
                    self.held.setdefault(new.address, []).append((new, device.name))
            if entry := self._read[text]:
                handed.add((entry.address, entry.document.position()))
        for address, report in _reports(device):
            if (address, report.position) not in handed:
                self.reported.setdefault(address, []).append(report)


def retained(view: View) -> Iterator[tuple[str, bytes]]:
    """The topic and payload of each document's place on the broker."""
    topics = view.connection.topics
    yield from ((topics.trust(version), data) for version, data in view.trust.items())
    yield from ((topics.settings(target), data) for target, data in view.settings.items())
    for model, by_target in view.desired.items():
        yield from ((topics.desired(target, model), data) for target, data in by_target.items())


def _reports(device: Device) -> Iterator[tuple[str, Report]]:
    for model, status in device.models.items():
        for target, sequence in status.seen.items():
            if target in device.targets and not _may_be_a_past_step(device, status, target):
                yield deployment.address_of(target, model), Report(device.name, sequence)
    if managed := device.status.managed if device.status else None:
        for target, sequence in managed.settings_seen.items():
            if target in device.targets:
                yield management.settings_address(target), Report(device.name, sequence)
        if managed.trust:
            report = Report(device.name, managed.trust, managed.trust_digest)
            yield trust.address_of(managed.trust), report


def _may_be_a_past_step(device: Device, status: ModelStatus, target: str) -> bool:
    """A device remembers its step in a rollout after the rollout's end has cleared the topic."""
    update, sequence = status.update, status.seen[target]
    if target != device_target(device.name) or update is None or update.target == target:
        return False
    return update.sequence >= sequence


@dataclass(frozen=True)
class _Ranked:
    deployment: Deployment
    digest: str
    key_id: str = ""


def superseded(newest: Mapping[str, Entry]) -> set[str]:
    """The addresses of the steps of rollouts that have ended. Devices ignore those."""
    ended = set()
    for address, entry in newest.items():
        if isinstance(step := entry.document, Deployment) and step.rollout and step.is_step:
            wider = (
                newest.get(deployment.address_of(target, step.model))
                for target in (step.rollout.target, ALL)
            )
            ranked = {
                each.document.target: _Ranked(each.document, each.digest)
                for each in wider
                if each and isinstance(each.document, Deployment)
            }
            if is_superseded(step, ranked):
                ended.add(address)
    return ended


def verifier_of(config: Config, holdings: Holdings, carried: Iterable[Entry] = ()) -> Verifier:
    """A version of the fleet's keys that a device hands back counts only if it is verified."""
    admins = [load_public_key(path) for path in config.admin]
    anchor = trust.Admins.of(admins, config.admin_threshold) if admins else None
    verifier = Verifier(load_trusted_keys(config.trust), anchor)
    verifier.learn([*holdings.broker.values(), *carried])
    versions = (e for e in holdings.handed_back() if isinstance(e.document, trust.FleetKeys))
    for entry in sorted(versions, key=lambda entry: entry.order_key):
        if verifier.is_verified(entry):
            verifier.learn([entry])
    return verifier
