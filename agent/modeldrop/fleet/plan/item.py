"""One entry beside what its target has now, and the change that lies between them."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.deploy.confirm import DeviceState, device_outcome
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.plan.changes import LOST, Action, Change, counted, differences
from modeldrop.fleet.plan.file import FINGERPRINT, Entry
from modeldrop.fleet.plan.releases import Blobs, Resolved
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.protocol.deployment import REMOVE, Deployment, Gates


@dataclass
class Item:
    """An entry, what its target has now, and what `apply` is to do about it."""

    ctx: DeployContext
    entry: Entry
    claim: Deployment | None
    """The target's own, on the broker or held by a device."""
    is_lost: bool
    """Whether devices hold a newer one than the broker does."""
    steps: Steps
    release: Resolved | None = None
    """None for a removal."""
    outranked_by: str | None = None
    draft: Deployment | None = None
    """What is to be signed."""
    in_waves: bool = False
    resumed: Deployment | None = None
    """A step of the unfinished rollout of this very release."""
    devices: list[Device] = field(default_factory=list)
    """Those that follow it once the file is applied."""

    @property
    def halts(self) -> bool:
        """A rollout of another release is unfinished, and no new release ends it at once."""
        return bool(self.steps.forward and not self.resumed) and (self.in_waves or not self.is_new)

    @property
    def is_new(self) -> bool:
        if self.release:
            return not self.release.is_in(self.claim)
        return not (self.claim and self.claim.action == REMOVE)

    @property
    def uploads(self) -> bool:
        return self.release is not None and self.release.blobs is not Blobs.THERE

    @property
    def changes_something(self) -> bool:
        return bool(self.draft or self.steps.forward or self.uploads)

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """All of its deployment that the file decides."""
        options, release = self.entry.options, self.release
        if release is None:
            return {"action": REMOVE, "pin": options.pin}
        fingerprint = {FINGERPRINT: release.fingerprint} if release.fingerprint else {}
        return {
            "release": release.digest,
            "version": release.version,
            "pin": options.pin,
            "gates": options.gates,
            "annotations": {**options.annotations, **fingerprint},
            "mirror": options.mirror,
            "spread_s": options.spread_s,
        }

    def differences(self, old: Deployment | None) -> dict[str, tuple[Any, Any]]:
        new = Deployment.model_construct(**self.fields)
        return differences(table_of(old) if old else {}, table_of(new))


def table_of(deployment: Deployment) -> dict[str, Any]:
    """A deployment under the keys of the fleet file, less the values that are defaults."""
    d, gates, usual = deployment, deployment.gates, Gates()
    if d.action == REMOVE:
        return {"remove": True} | ({"pin": True} if d.pin else {})
    values = {
        "version": d.version,
        "release": d.release,
        "pin": d.pin or None,
        "mirror": d.mirror,
        "spread": d.spread_s or None,
        "probation": gates.probation_s,
        "probation_jobs": gates.probation_jobs,
        "max_latency_ms": gates.max_latency_ms,
        "max_memory_mib": gates.max_memory_mib,
        "annotations": {k: v for k, v in d.annotations.items() if k != FINGERPRINT} or None,
    }
    if shadow := gates.shadow:
        values |= {"shadow": shadow.agreement, "shadow_jobs": shadow.jobs}
        values |= {"shadow_share": shadow.share}
    defaults = {"probation": usual.probation_s, "probation_jobs": usual.probation_jobs}
    return {key: value for key, value in values.items() if value != defaults.get(key)}


def change_of(item: Item, followed: Mapping[str, Deployment]) -> Change:
    """`followed` is the deployment that each device obeys afterwards."""
    entry, old, values = item.entry, item.claim, item.differences(item.claim)
    action, remarks = _action(item, bool(values)), list(_remarks(item))
    before, after = version_of(old), item.fields.get("version", "removed")
    summary = f"{before} -> {after}" if old and before != after else after
    others: dict[str, list[str]] = {}
    for device in item.ctx.view.addressed(entry.target):
        if (other := followed[device.name]).target != entry.target:
            reason = f"{other.target} {'is pinned to' if other.pin else 'has'} {version_of(other)}"
            others.setdefault(reason, []).append(device.name)
    names = [device.name for device in item.devices]
    return Change(entry.target, entry.model, action, summary, values, remarks, names, others)


def _action(item: Item, differs: bool) -> Action:
    if item.resumed:
        return Action.RESUME
    if differs:
        is_removal = item.release is None and item.is_new
        return Action.REMOVE if is_removal else Action.CHANGE if item.claim else Action.ADD
    if item.is_lost or item.uploads:
        return Action.RESTORE
    return Action.HALT if item.halts else Action.REORDER


def _remarks(item: Item) -> Iterator[str]:
    step, halt, plan = item.steps.any_forward(), item.steps.halt(), item.entry.rollout
    if item.is_lost:
        yield LOST
    if item.release and item.release.blobs is Blobs.MISSING:
        yield "the broker lacks some of its blobs, so it is uploaded again"
    if item.outranked_by:
        yield f"it is signed again, so that it outranks {item.outranked_by}"
    if item.resumed:
        yield f"its rollout goes on; {len(item.steps.forward)} device(s) were given it so far"
    elif step:
        yield f"this {'halts' if item.halts else 'ends'} the unfinished rollout of {step.version}"
    if item.in_waves and plan and not item.resumed:
        yield f"in waves of {', '.join(plan.waves)}"
    if halt and halt.version == item.fields.get("version"):
        yield f"its last rollout halted: {halt.reason}"


def refusals(claim: Deployment, devices: Iterable[Device]) -> Iterator[str]:
    refused: dict[str, list[str]] = {}
    for device in devices:
        outcome = device_outcome(device, claim, None, "serving")
        if outcome.state == DeviceState.FAILED:
            refused.setdefault(outcome.code or "", []).append(device.name)
    for code, names in refused.items():
        subject = f"{claim.target}: {claim.model} {version_of(claim)}"
        yield f"{subject} was refused ({code}) by {counted(names)}"


def version_of(deployment: Deployment | None) -> str:
    return (deployment and deployment.version) or "removed"
