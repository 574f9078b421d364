"""What a new deployment inherits from those before it: sequence, history and versions."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import ValidationError

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.release.build import default_version
from modeldrop.protocol.deployment import (
    MAX_HISTORY,
    Claim,
    Deployment,
    Gates,
    Ranked,
    ReleaseRef,
    winner,
)
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.phases import REFUSED
from modeldrop.protocol.schema import first_problem
from modeldrop.protocol.status import Serving
from modeldrop.protocol.topics import ALL

_MAX_VERSIONS = 256


@dataclass(frozen=True)
class DeploymentBuilder:
    target: str
    model: str
    sequence: int
    current: Claim | None
    """The deployment that the target obeys now."""
    failed: frozenset[str]
    versions: dict[str, str]
    interface_since: int
    said_to_serve: tuple[tuple[str, Serving], ...] = ()
    """By device, what serves under a deployment that the broker lacks and nobody can verify."""

    @classmethod
    def read(cls, view: View, signer: Signer, target: str, model: str, outrank: int = 0) -> Self:
        claims = sorted(view.claims(model, signer.trusted), key=lambda claim: claim.order_key)
        devices = view.addressed(target)
        covering = (
            devices[0].targets if devices and target.startswith("devices/") else (ALL, target)
        )
        deployments = [claim.deployment for claim in claims]
        unverified = (d for d in view.differences(signer.trusted, model) if not d.claim)
        ahead = {name for d in unverified if d.sequence > outrank for name in d.devices}
        reports = ((name, view.devices[name].models[model]) for name in sorted(ahead))
        return cls(
            target,
            model,
            max([time.time_ns() // 1_000_000, outrank + 1, *(d.sequence + 1 for d in deployments)]),
            winner(claims, covering),
            failed_releases(devices, model),
            {version: content for d in deployments for version, content in d.versions.items()},
            max((d.gates.interface_since for d in deployments if d.target in covering), default=0),
            tuple((name, report.serving) for name, report in reports if report.serving),
        )

    def next_after(self, view: View, signer: Signer) -> Self:
        """With the lowest sequence that outranks the deployments in sight, in place of the time.

        A device that has a later one, which the broker has lost, then keeps that.
        """
        known: list[Ranked] = [*view.claims(self.model, signer.trusted)]
        known += view.unverified(self.model)
        highest = max((each.deployment.sequence for each in known), default=0)
        return replace(self, sequence=min(self.sequence, highest + 1))

    def releases(self) -> list[ReleaseRef]:
        """The one that is wanted now, then those before it."""
        return list(self.current.deployment.releases()) if self.current else []

    def history(self, new_release: str) -> tuple[ReleaseRef, ...]:
        left_out = {new_release, *self.failed}
        proved = self.current.deployment.proved_releases() if self.current else ()
        return tuple(past for past in proved if past.release not in left_out)[:MAX_HISTORY]

    def with_version(self, version: str, content: str) -> dict[str, str]:
        if self.versions.get(version, content) != content:
            raise Rejected(
                Code.CONFLICT,
                f"version {version} of {self.model} already stands for another model, recipe or "
                "labels, or another model key: choose a new version",
            )
        # A version that is its content's digest needs no remembering.
        is_digest = version == default_version(content)
        named = self.versions if is_digest else self.versions | {version: content}
        return dict(list(named.items())[-_MAX_VERSIONS:])

    def deployment(
        self, *, gates: Gates | None = None, allow_interface_change: bool = False, **fields: Any
    ) -> Deployment:
        since = self.sequence if allow_interface_change else self.interface_since
        fields.setdefault("versions", self.versions)
        if (version := fields.get("version")) in fields["versions"].keys() - self.versions.keys():
            self._check_version_is_free(version, fields["release"])
        try:
            return Deployment(
                target=self.target,
                model=self.model,
                sequence=self.sequence,
                issued_at=issued_now(),
                gates=(gates or Gates()).model_copy(update={"interface_since": since}),
                **fields,
            )
        except ValidationError as error:
            raise Rejected(Code.BAD_INPUT, first_problem(error)) from None

    def _check_version_is_free(self, version: str | None, release: str) -> None:
        for device, serving in self.said_to_serve:
            if serving.version == version and serving.release != release:
                raise Rejected(
                    Code.CONFLICT,
                    f"{device} says that it serves another release as version {version} of "
                    f"{self.model}, under a deployment that the broker has lost: choose a new "
                    "version. If it is the same model, or the device is wrong, add --outrank "
                    f"{self.sequence}",
                )


def failed_releases(devices: Iterable[Device], model: str) -> frozenset[str]:
    """Those that the devices refused, and that none of them serves."""
    reports = [report for device in devices if (report := device.models.get(model))]
    refused = {r.update.release for r in reports if r.update and r.update.phase in REFUSED}
    served = {r.serving.release for r in reports if r.serving}
    return frozenset(filter(None, refused - served))


def date_of(sequence: int) -> str:
    """The day on which a clock gives this sequence."""
    try:
        return datetime.fromtimestamp(sequence / 1000, UTC).date().isoformat()
    except (ValueError, OverflowError, OSError):
        return "no date that a clock gives"


def issued_now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
