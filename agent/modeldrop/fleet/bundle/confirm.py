"""Waiting until devices have taken or refused the documents of a bundle."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.deploy.confirm import (
    DeviceOutcome,
    DeviceState,
    ProgressReporter,
    Until,
    Waiting,
    device_outcome,
)
from modeldrop.fleet.progress import Notify
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code
from modeldrop.protocol.management import NOT_MANAGED
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import Event
from modeldrop.protocol.topics import ALL
from modeldrop.protocol.trust import FleetKeys

_AS_EXPECTED = (DeviceState.DONE, DeviceState.PINNED, DeviceState.OUTRANKED)
"""The deployments of a backup outrank each other, as they did before."""


class Reaction(NamedTuple):
    """What one device made of one document."""

    entry: Entry
    outcome: DeviceOutcome


class Confirmation:
    """Make it before the documents are published, so that no refusal is missed."""

    def __init__(self, view: View, entries: Sequence[Entry], notify: Notify) -> None:
        self._view, self._notify = view, notify
        # A device that has the last version of the fleet's keys needs no earlier one.
        earlier = [entry for entry in entries if isinstance(entry.document, FleetKeys)][:-1]
        self._awaited = {digest_of(e.envelope): e for e in entries if e not in earlier}
        self._refusals: dict[tuple[str, str | None], Event] = {}
        self._reporter: ProgressReporter | None = None
        view.on_event = self._on_event

    async def wait(self, waiting: Waiting) -> tuple[str, list[Reaction]]:
        """The state of the whole, and each device's part."""
        if waiting.until is None or not self._awaited:
            return "published", []
        ends = time.monotonic() + waiting.timeout_s
        while True:
            await self._view.try_to_catch_up(ends)
            began, reactions = time.monotonic(), list(self._reactions(waiting.until))
            self._report(reactions)
            states = {reaction.outcome.state for reaction in reactions}
            confirmed = {r.outcome.device for r in reactions if r.outcome.state in _AS_EXPECTED}
            busy, out_of_time = DeviceState.WAITING in states, began > ends
            if DeviceState.FAILED in states and (out_of_time or not busy):
                return "failed", reactions
            if not busy and len(confirmed) >= waiting.min_devices and self._view.is_current():
                is_in_vain = waiting.min_devices and _reaches_nobody(reactions)
                return "failed" if is_in_vain else "done", reactions
            if out_of_time:
                return "unconfirmed", reactions
            await self._view.wait_for_change(began, ends)

    def _reactions(self, until: Until) -> Iterator[Reaction]:
        by_target: dict[str, list[Device]] = {}
        for device in self._view.addressed(ALL):
            for target in device.targets:
                by_target.setdefault(target, []).append(device)
        for envelope, entry in self._awaited.items():
            document = entry.document
            for device in by_target.get(
                ALL if isinstance(document, FleetKeys) else document.target, ()
            ):
                if isinstance(document, Deployment):
                    # No key is named, since the device may be about to learn one from this bundle.
                    outcome = device_outcome(device, document, None, until)
                else:
                    outcome = _management_outcome(device, entry)
                refusal = self._refusals.get((device.name, envelope))
                if refusal and outcome.state not in _AS_EXPECTED:
                    outcome = DeviceOutcome(
                        device.name, DeviceState.FAILED, None, refusal.code, refusal.detail
                    )
                yield Reaction(entry, outcome)

    def _report(self, reactions: Sequence[Reaction]) -> None:
        """Progress is shown for a bundle of one deployment, as `push` shows it."""
        deployments = {r.entry.digest: r.entry.document for r in reactions}
        if len(deployments) == 1 and isinstance(only := reactions[0].entry.document, Deployment):
            self._reporter = self._reporter or ProgressReporter(
                self._view, only.model, self._notify
            )
            self._reporter.report([reaction.outcome for reaction in reactions])

    def _on_event(self, event: Event) -> None:
        if event.event == "refused" and event.envelope in self._awaited:
            self._refusals[event.device, event.envelope] = event


def _reaches_nobody(reactions: Sequence[Reaction]) -> bool:
    """Whether it has deployments, and each of their devices follows one that it does not have."""
    states = {r.outcome.state for r in reactions if isinstance(r.entry.document, Deployment)}
    return bool(states) and states <= {DeviceState.PINNED, DeviceState.OUTRANKED}


def _management_outcome(device: Device, entry: Entry) -> DeviceOutcome:
    name, managed = device.name, device.status.managed if device.status else None
    if managed is None:
        return DeviceOutcome(name, DeviceState.SKIPPED, None, Code.NOT_MANAGED, NOT_MANAGED)
    moved = f"it moved to {managed.moved_to}" if managed.moved_to else None
    if isinstance(document := entry.document, FleetKeys):
        if managed.trust == document.version and managed.trust_digest != entry.digest:
            why = f"it has another version {document.version} of the fleet's keys"
            return DeviceOutcome(name, DeviceState.FAILED, None, Code.CONFLICT, why)
        if managed.trust >= document.version:
            return DeviceOutcome(name, DeviceState.DONE)
    # What is in effect may have any sequence, if an admin who has been removed signed it.
    elif (seen := managed.settings_seen.get(document.target, -1)) > document.sequence:
        return DeviceOutcome(name, DeviceState.OUTRANKED, detail="it has newer settings")
    elif managed.settings.get(document.target) == document.sequence:
        return DeviceOutcome(name, DeviceState.DONE, detail=moved)
    elif seen == document.sequence:
        if problem := managed.settings_problem:
            return DeviceOutcome(name, DeviceState.FAILED, None, problem.code, problem.detail)
        return DeviceOutcome(name, DeviceState.WAITING, detail="it is trying the settings")
    pending = DeviceState.WAITING if device.state == "online" else DeviceState.OFFLINE
    return DeviceOutcome(name, pending, detail=moved)
