"""How a device fares, and why. `status`, the dashboard, /metrics and Home Assistant ask here.

Nothing here does I/O or reads a clock. A field that an older agent leaves out is never taken for
good news.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from modeldrop.protocol.errors import Code
from modeldrop.protocol.phases import REFUSED, Phase
from modeldrop.protocol.status import (
    RECENT_JOBS,
    Health,
    Managed,
    ModelHealth,
    ModelStatus,
    Status,
    Update,
)
from modeldrop.protocol.topics import narrowness

_MIN_FAILED_JOBS = 3
_START_S = 30
"""A daemon that has run for this long should be ready for jobs."""
_DELIVERY_S = 120
"""A connected device should have seen a document this long after it was issued."""
_AWAY = {
    "silent": "it is connected, but its health messages have stopped",
    "offline": "its connection was lost",
    "stopped": "its daemon was stopped",
    "unknown": "it has reported no state",
}
_RESTORE = "restore the broker with `import` or `apply`"
_HAND_BACK = "`export` takes the device's copy, and `import` then publishes it"


class Condition(StrEnum):
    """The most urgent comes first. The values are public."""

    TROUBLE = "trouble"
    AWAY = "away"
    UPDATING = "updating"
    WAITING = "waiting"
    """It holds an update back, as its settings say."""
    WELL = "well"


_URGENCY = {condition: rank for rank, condition in enumerate(Condition)}


@dataclass(frozen=True)
class Finding:
    """One thing to know about a device. One that leaves the device `well` is a warning."""

    condition: Condition
    code: str
    detail: str
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class Assessment(NamedTuple):
    condition: Condition
    findings: tuple[Finding, ...]
    """The most urgent comes first."""

    @property
    def reason(self) -> Finding | None:
        return None if self.condition is Condition.WELL else self.findings[0]


@dataclass(frozen=True)
class Wanted:
    """What the deployments on the broker ask of a device. A removal has no version."""

    version: str | None
    release: str | None
    target: str
    sequence: int
    pin: bool
    keys: tuple[str, ...] = ()
    """The ids of the keys that its envelope names as signers."""
    envelope: str | None = None
    """The digest of that envelope."""
    issued: float | None = None
    """The Unix time from which it has been on the broker, where that can be told."""


@dataclass(frozen=True)
class Published:
    """The broker's newest version of the fleet's keys, or of one target's settings."""

    position: int = 0
    issued: float | None = None
    digest: str | None = None
    keys: tuple[str, ...] = ()
    """The ids of the keys that it names as signers. For the fleet's keys, those of all versions."""


@dataclass(frozen=True)
class OnBroker:
    """What else the broker holds for one device. None of it is verified."""

    lost: Mapping[str, str] = field(default_factory=dict)
    """For each model of which the device has a newer deployment, how the two differ."""
    trust: Published = Published()
    revoked: frozenset[str] = frozenset()
    settings: Mapping[str, Published] = field(default_factory=dict)
    complete: bool = True
    """False if the listing may lack keys or settings that the broker has."""


@dataclass(frozen=True)
class Evidence:
    """All that is known of a device. The device itself knows only the first four."""

    state: str
    status: Status | None
    health: Health | None
    models: Mapping[str, ModelStatus]
    last_seen: float | None = None
    unreadable: Mapping[str, str] = field(default_factory=dict)
    wanted: Mapping[str, Wanted] = field(default_factory=dict)
    broker: OnBroker | None = None

    @property
    def fresh_health(self) -> Health | None:
        return self.health if self.state == "online" else None

    def is_overdue(self, issued: float | None) -> bool:
        """Whether it has been up and reporting for long enough to have seen such a document."""
        health, seen = self.fresh_health, self.last_seen
        return bool(
            health and issued and seen and min(seen - issued, health.uptime_s) > _DELIVERY_S
        )


def assess(device: Evidence) -> Assessment:
    """The device's condition is that of its most urgent finding."""
    managed = device.status.managed if device.status else None
    if managed and managed.moved_to and device.state != "online":
        # The rest of what it left here is history.
        moved = Finding(Condition.AWAY, "moved", f"it now reports to {managed.moved_to}")
        return Assessment(moved.condition, (moved,))
    found = [*_of_presence(device), *_of_health(device), *_of_management(device, managed)]
    for name in sorted({*device.models, *device.wanted}):
        found += _of_model(device, name)
    if device.broker is None:
        found += _of_refusals(device)
    found.sort(key=lambda finding: _URGENCY[finding.condition])
    return Assessment(found[0].condition if found else Condition.WELL, tuple(found))


def serving_health(health: Health | None, name: str, report: ModelStatus) -> ModelHealth | None:
    """A model's health, unless it is still that of the release that served before."""
    load = health.models.get(name) if health else None
    release = report.serving.release if report.serving else None
    return load if load and load.release == release else None


def _trouble(code: str, detail: str, model: str | None = None) -> Finding:
    return Finding(Condition.TROUBLE, code, detail, model)


def _of_presence(device: Evidence) -> Iterator[Finding]:
    for part, why in sorted(device.unreadable.items()):
        yield _trouble(Code.MALFORMED, f"its {part} cannot be read: {why}")
    if device.state != "online":
        yield Finding(Condition.AWAY, device.state, _AWAY[device.state])


def _of_health(device: Evidence) -> Iterator[Finding]:
    if not (health := device.fresh_health):
        return
    yield from (_trouble(problem.code, problem.detail) for problem in health.problems)
    if not (health.ready or health.problems):
        condition = Condition.UPDATING if health.uptime_s < _START_S else Condition.TROUBLE
        yield Finding(condition, "not_ready", "it is not ready for jobs")
    if health.throttling:
        yield _trouble("throttling", ", ".join(health.throttling))
    yield from (Finding(Condition.WELL, each.code, each.detail) for each in health.warnings)
    if health.spool and health.spool.dropped:
        lost = f"{health.spool.dropped} result(s) of its streams never reached the broker"
        yield Finding(Condition.WELL, "results_dropped", lost)


def _of_management(device: Evidence, managed: Managed | None) -> Iterator[Finding]:
    if managed and (problem := managed.settings_problem):
        yield _trouble(problem.code, f"its settings are not in effect: {problem.detail}")
    if not (device.status and (broker := device.broker)):
        return
    if managed:
        yield from _of_trust(device, managed, broker)
        yield from _of_settings(device, managed, broker)
    elif revoked := sorted(broker.revoked.intersection(device.status.keys)):
        why = f"it still trusts the revoked key {revoked[0]}, as it has no admin keys"
        yield _trouble(Code.KEY_REVOKED, f"{why}: change `trust` in its own config")
    elif broker.trust.position or broker.settings:
        why = "it has no admin keys, so it ignores the fleet's keys and settings"
        yield Finding(Condition.WELL, Code.NOT_MANAGED, why)


def _of_trust(device: Evidence, managed: Managed, broker: OnBroker) -> Iterator[Finding]:
    theirs = broker.trust
    both = f"it has version {managed.trust} of the fleet's keys, and the broker {theirs.position}"
    if managed.trust < theirs.position:
        stranger = _untrusted_admin(device, managed, "the fleet's keys", theirs)
        yield stranger or _behind(device, "trust_behind", both, theirs)
    elif managed.trust > theirs.position:
        if broker.complete:
            yield _trouble("broker_behind", f"{both}: {_HAND_BACK}")
    elif managed.trust_digest and theirs.digest and managed.trust_digest != theirs.digest:
        why = f"its version {managed.trust} of the fleet's keys is not the one on the broker"
        yield _trouble(Code.CONFLICT, why)


def _of_settings(device: Evidence, managed: Managed, broker: OnBroker) -> Iterator[Finding]:
    for target, theirs in broker.settings.items():
        if managed.settings.get(target, -1) < theirs.position and not managed.settings_problem:
            what = f"the newest settings of {target}"
            # A newer version of the fleet's keys may yet make their signer an admin.
            settled = managed.trust >= broker.trust.position and broker.complete
            stranger = _untrusted_admin(device, managed, what, theirs) if settled else None
            why = f"{what} are not in effect"
            yield stranger or _behind(device, "settings_behind", why, theirs)
    for target, sequence in managed.settings_seen.items():
        if broker.complete and sequence > broker.settings.get(target, Published()).position:
            why = f"it has newer settings of {target} than the broker: {_HAND_BACK}"
            yield _trouble("broker_behind", why)


def _untrusted_admin(
    device: Evidence, managed: Managed, what: str, document: Published
) -> Finding | None:
    if device.fresh_health and document.keys and set(managed.admins).isdisjoint(document.keys):
        admins = ", ".join(managed.admins)
        why = f"{what} are signed by key {document.keys[0]}, and its admins are {admins}"
        return _trouble(Code.UNTRUSTED_KEY, why)
    return None


def _behind(device: Evidence, code: str, detail: str, document: Published) -> Finding:
    if device.is_overdue(document.issued):
        return _trouble(code, f"{detail}; it has had time enough, so see its log")
    return Finding(Condition.UPDATING, code, detail)


def _of_model(device: Evidence, name: str) -> Iterator[Finding]:
    report, health = device.models.get(name) or ModelStatus(), device.fresh_health
    serving, broker = report.serving, device.broker
    if load := serving_health(health, name, report):
        yield from _of_jobs(name, load)
    said = health and any(problem.code == Code.KEY_REVOKED for problem in health.problems)
    if serving and broker and serving.key_id in broker.revoked and not said:
        why = f"{name} {serving.version} still serves, and its key {serving.key_id} is revoked"
        yield _trouble(Code.KEY_REVOKED, why, name)
    progress = _of_update(name, report.update) if report.update else None
    if progress:
        yield progress
    if broker and name in broker.lost:
        yield _trouble("broker_behind", f"{broker.lost[name]}: {_RESTORE}, or push again", name)
    elif wanted := device.wanted.get(name):
        found = _of_wanted(device, name, wanted)
        if found and (found.condition is Condition.TROUBLE or not progress):
            yield found


def _of_jobs(name: str, load: ModelHealth) -> Iterator[Finding]:
    if load.recent_errors is None:
        jobs, errors = load.release_jobs, load.release_errors
    else:
        jobs, errors = min(RECENT_JOBS, load.release_jobs), load.recent_errors
    if errors >= _MIN_FAILED_JOBS and 2 * errors >= jobs:
        counts = f"{name} failed {errors} of its last {jobs} jobs"
        if last := load.last_error:
            yield _trouble(last.code, f"{counts}: {last.detail}", name)
        else:
            yield _trouble("jobs_failing", f"{counts}; its agent is too old to say why", name)


def _of_update(name: str, update: Update) -> Finding | None:
    what = f"{name} {update.version}" if update.version else name
    if update.code == Code.UPDATE_HELD:
        return Finding(Condition.WAITING, update.code, f"{what}: {update.detail or 'held'}", name)
    if update.code or update.phase in REFUSED:
        detail = ": ".join(filter(None, [f"{what} ({update.phase})", update.detail]))
        return _trouble(update.code or update.phase, detail, name)
    if update.phase not in (Phase.ACTIVE, Phase.REMOVED):
        return Finding(Condition.UPDATING, update.phase, what, name)
    return None


def _of_wanted(device: Evidence, name: str, wanted: Wanted) -> Finding | None:
    report = device.models.get(name) or ModelStatus()
    if (report.serving.release if report.serving else None) == wanted.release:
        return None
    what = f"{name} {wanted.version}" if wanted.version else f"the removal of {name}"
    if report.seen.get(wanted.target, -1) < wanted.sequence:
        health, trusted = device.fresh_health, device.status.keys if device.status else ()
        if health and trusted and wanted.keys and set(trusted).isdisjoint(wanted.keys):
            why = f"{what} is signed by key {wanted.keys[0]}, and it trusts {', '.join(trusted)}"
            return _trouble(Code.UNTRUSTED_KEY, why, name)
        for refusal in health.refusals if health else ():
            if refusal.envelope == wanted.envelope:
                return _trouble(refusal.code, f"it refused {what}: {refusal.detail}", name)
        if device.is_overdue(wanted.issued):
            why = f"it has not accepted {what}: it refused it (see its log), or an ACL hides it"
            return _trouble("not_accepted", why, name)
    return Finding(Condition.UPDATING, "drift", f"{what} is wanted", name)


def _of_refusals(device: Evidence) -> Iterator[Finding]:
    """With no view of the broker, a refusal matters unless a pin or a narrower target rules."""
    for refusal in device.fresh_health.refusals if device.fresh_health else ():
        update = (device.models.get(refusal.model) or ModelStatus()).update
        if update is None or not (
            update.pin or narrowness(update.target) > narrowness(refusal.target)
        ):
            why = f"it refused a deployment of {refusal.model}: {refusal.detail}"
            yield _trouble(refusal.code, why, refusal.model)
