"""Where devices have a newer deployment than the broker, which must have lost it. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from modeldrop.fleet.broker.device import Device
from modeldrop.protocol.deployment import Claim, Deployment, Ranked, is_superseded, newest_by_target
from modeldrop.protocol.status import ModelStatus
from modeldrop.protocol.text import some_names


@dataclass(frozen=True)
class Difference:
    """Without a `claim`, all but `on_broker` is only what the devices say."""

    model: str
    target: str
    sequence: int
    version: str | None
    pin: bool
    devices: tuple[str, ...]
    claim: Claim | None
    """The deployment, if a device handed it back and a trusted key signed it."""
    on_broker: Deployment | None
    """The older one that the broker has for the target. It is not verified."""

    def __str__(self) -> str:
        held = self.claim.deployment if self.claim else None
        what = _describe(held) if held else f"version {self.version}" if self.version else None
        return (
            f"{self.model} on {self.target}: the broker has "
            f"{_describe(self.on_broker) if self.on_broker else 'nothing'}, but "
            f"{some_names(self.devices)} {'has' if len(self.devices) == 1 else 'have'} "
            f"{what or 'a newer deployment'}{', pinned' if self.pin else ''}"
            + ("" if held else f" (sequence {self.sequence}, not verified)")
        )


class _Said(NamedTuple):
    target: str
    sequence: int
    version: str | None
    pin: bool


def find_differences(
    model: str, devices: Iterable[Device], on_broker: Mapping[str, Ranked], held: Iterable[Claim]
) -> list[Difference]:
    """`held` are the verified deployments that devices have handed back."""
    verified = newest_by_target(held)
    newest: dict[str, Ranked] = newest_by_target([*on_broker.values(), *verified.values()])
    found: dict[_Said, list[str]] = {}
    for device in devices:
        report = device.models.get(model)
        for target, sequence in report.seen.items() if report else ():
            if sequence <= _sequence(on_broker, target) or target not in device.targets:
                continue
            if sequence <= _sequence(verified, target):
                d = verified[target].deployment
                if sequence == d.sequence and not is_superseded(d, newest):
                    said = _Said(target, sequence, d.version, d.pin)
                    found.setdefault(said, []).append(device.name)
                continue
            assert report
            said = _reported(report, target)
            # A rollout's steps are cleared on purpose, once their target has one that is as new.
            if said.pin or sequence > max(_sequence(newest, t) for t in device.targets):
                found.setdefault(said, []).append(device.name)
    differences = []
    for said, names in found.items():
        older = on_broker[said.target].deployment if said.target in on_broker else None
        difference = Difference(model, *said, tuple(sorted(names)), None, older)
        if said.sequence == _sequence(verified, said.target):
            difference = replace(difference, claim=verified[said.target])
        differences.append(difference)
    return sorted(differences, key=lambda d: (d.target, -d.sequence, d.devices))


def _sequence(newest: Mapping[str, Ranked], target: str) -> int:
    return newest[target].deployment.sequence if target in newest else -1


def _reported(report: ModelStatus, target: str) -> _Said:
    sequence, update = report.seen[target], report.update
    if update and (update.target, update.sequence) == (target, sequence):
        return _Said(target, sequence, update.version, update.pin)
    return _Said(target, sequence, None, False)


def _describe(deployment: Deployment) -> str:
    return f"version {deployment.version}" if deployment.version else f"a `{deployment.action}`"
