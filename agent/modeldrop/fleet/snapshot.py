"""What the broker's documents ask of a fleet, for display. Nothing here is obeyed or signed."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import UnverifiedDeployment, View
from modeldrop.fleet.rollout.overview import Rollout, is_whole, rollouts
from modeldrop.fleet.rollout.waves import winning_claim
from modeldrop.protocol.condition import OnBroker, Published, Wanted
from modeldrop.protocol.deployment import SERVE
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import Envelope, peek_document
from modeldrop.protocol.trust import MAX_VERSIONS, FleetKeys

_KEY_ID = re.compile("[0-9a-f]{16}")

Desired = Mapping[str, Mapping[str, UnverifiedDeployment]]
"""By model, and then by target."""


@dataclass(frozen=True)
class Snapshot:
    """A fleet at one moment."""

    devices: dict[str, Device] = field(default_factory=dict)
    rollouts: tuple[Rollout, ...] = ()
    """Those that are unfinished or halted."""
    problem: str | None = None
    """Why this may be out of date or incomplete, if it may."""
    finished_rollouts: tuple[Rollout, ...] = ()
    """Each stays until its target gets another deployment."""
    broker: str = ""
    prefix: str = ""
    trust: int = 0
    """The broker's newest version of the fleet's keys, or 0."""
    is_connected: bool = True


def snapshot(view: View) -> Snapshot:
    """It shares nothing that changes with the view, so another thread may read it."""
    desired = {model: unverified_by_target(view, model) for model in sorted(view.desired)}
    whole, lost = _on_broker(view), _lost(view)
    devices = {
        name: replace(
            device,
            models=dict(device.models),
            unreadable=dict(device.unreadable),
            wanted=dict(_wanted(view, device, desired)),
            on_broker=_share_of(device, whole, lost.get(name, {})),
        )
        for name, device in sorted(view.devices.items())
    }
    every = [one for newest in desired.values() for one in rollouts(view, newest, devices)]
    return Snapshot(
        devices,
        tuple(one for one in every if one.state != "finished"),
        view.problem,
        tuple(one for one in every if one.state == "finished"),
        str(view.connection.session.identity.endpoint),
        view.connection.config.prefix,
        whole.trust.position,
        view.is_current(),
    )


def unverified_by_target(view: View, model: str) -> dict[str, UnverifiedDeployment]:
    return {seen.deployment.target: seen for seen in view.unverified(model)}


def _wanted(view: View, device: Device, desired: Desired) -> Iterator[tuple[str, Wanted]]:
    if device.status is None:
        return  # its groups are not known
    for model, newest in desired.items():
        if seen := winning_claim(device, newest):
            d = seen.deployment
            version, release = (d.version, d.release) if d.action == SERVE else (None, None)
            keys, digest = _identify(view.desired[model][d.target])
            # A rollout's deployments all bear the time at which it began.
            issued = None if d.rollout else _unix_time(d.issued_at)
            yield model, Wanted(version, release, d.target, d.sequence, d.pin, keys, digest, issued)


@functools.lru_cache(maxsize=256)
def _identify(envelope: bytes) -> tuple[tuple[str, ...], str]:
    """The keys that it names, and its digest.

    A signer that names its key in its own way may have used any key, so then none is given.
    """
    names = tuple(signature.keyid for signature in Envelope.decode(envelope).signatures)
    return names if all(map(_KEY_ID.fullmatch, names)) else (), digest_of(envelope)


def _on_broker(view: View) -> OnBroker:
    """The fleet's keys, and the settings of every target."""
    trust, revoked, settings = Published(), set[str](), {}
    signers: list[tuple[str, ...]] = []
    for version, envelope in sorted(view.trust.items()):
        if found := _read_trust(envelope, version):
            trust = found[0]
            revoked.update(found[1])
            signers.append(trust.keys)
    if signers:
        # A board may start at any version that its admins signed.
        every = dict.fromkeys(key for keys in reversed(signers) for key in keys)
        trust = replace(trust, keys=tuple(every) if all(signers) else ())
    for target, envelope in view.settings.items():
        with contextlib.suppress(Rejected):
            if (document := peek_document(Settings, envelope)).target == target:
                issued, keys = _unix_time(document.issued_at), _identify(envelope)[0]
                settings[target] = Published(document.sequence, issued, keys=keys)
    return OnBroker({}, trust, frozenset(revoked), settings, complete=is_whole(view))


@functools.lru_cache(maxsize=MAX_VERSIONS)
def _read_trust(envelope: bytes, version: int) -> tuple[Published, tuple[str, ...]] | None:
    """That version, and the keys that it revokes. It is cached, as a watch asks each second."""
    with contextlib.suppress(Rejected):
        if (keys := peek_document(FleetKeys, envelope)).version == version:
            digest = digest_of(Envelope.decode(envelope).payload)
            issued, signers = _unix_time(keys.issued_at), _identify(envelope)[0]
            return Published(version, issued, digest, signers), keys.revoked
    return None


def _lost(view: View) -> dict[str, dict[str, str]]:
    """What the broker has lost, by device and then by model."""
    lost: dict[str, dict[str, str]] = {}
    for difference in () if view.problem else view.differences({}):
        for name in difference.devices:
            lost.setdefault(name, {})[difference.model] = str(replace(difference, devices=(name,)))
    return lost


def _share_of(device: Device, whole: OnBroker, lost: Mapping[str, str]) -> OnBroker | None:
    if device.status is None:
        return None  # its groups are not known
    settings = {t: whole.settings[t] for t in device.targets if t in whole.settings}
    return OnBroker(lost, whole.trust, whole.revoked, settings, whole.complete)


def _unix_time(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    return None
