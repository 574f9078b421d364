"""Waiting until the devices that a deployment addresses have applied or refused it."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, Self

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import REMOVE, WITHDRAW, Deployment
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.phases import REFUSED, SERVING, Phase
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import ModelStatus, Progress, Update
from modeldrop.protocol.topics import narrowness

Until = Literal["serving", "active"]
Repair = Callable[[], Awaitable[None]]

_BADNESS = {"unconfirmed": 1, "failed": 2, "halted": 3}


class DeviceState(StrEnum):
    """Where a device stands with one deployment. The values are public."""

    DONE = "done"
    FAILED = "failed"
    PINNED = "pinned"
    OUTRANKED = "outranked"
    """It follows a newer deployment."""
    WAITING = "waiting"
    OFFLINE = "offline"
    """Also a device that holds updates for now, with the code `update_held`."""

    # Only in rollouts
    QUEUED = "queued"
    SKIPPED = "skipped"
    """It does not trust the key."""
    BLOCKED = "blocked"
    """A halt could not restore what it serves."""
    ROLLED_BACK = "rolled_back"
    UNTOUCHED = "untouched"
    """The rollout halted before its wave."""

    def __repr__(self) -> str:
        return repr(self.value)  # as callers who print an outcome expect


@dataclass(frozen=True)
class DeviceOutcome:
    """`state` is `done`, `failed`, `pinned`, `outranked`, `waiting` or `offline`.

    A rollout adds `queued`, `skipped`, `blocked`, `rolled_back` and `untouched`.
    """

    device: str
    state: DeviceState
    phase: str | None = None
    code: str | None = None
    detail: str | None = None
    wave: int | None = None


@dataclass(frozen=True)
class Outcome:
    """`state` is `done`, `published` (nobody was waited for), `failed` or `unconfirmed`.

    A rollout adds `halted`, a dry run `planned`, and a bundle `written`. Several targets stand in
    `target` with commas between them, and `version` and `release` are None if theirs differ.
    """

    state: str
    model: str
    target: str
    sequence: int
    version: str | None
    release: str | None
    devices: tuple[DeviceOutcome, ...] = ()
    waves: tuple[str, ...] = ()

    @classmethod
    def of(cls, deployment: Deployment, state: str, devices: Iterable[DeviceOutcome]) -> Self:
        d, by_name = deployment, tuple(sorted(devices, key=lambda device: device.device))
        waves = d.rollout.waves if d.rollout else ()
        return cls(state, d.model, d.target, d.sequence, d.version, d.release, by_name, waves)

    @classmethod
    def together(cls, outcomes: Sequence[Self]) -> Self:
        """Of one command's targets. The worst of their states is its state."""
        worst = max(outcomes, key=lambda outcome: _BADNESS.get(outcome.state, 0))
        devices = {d.device: d for outcome in (*outcomes, worst) for d in outcome.devices}
        same = len({outcome.release for outcome in outcomes}) == 1
        return replace(
            worst,
            target=",".join(outcome.target for outcome in outcomes),
            version=worst.version if same else None,
            release=worst.release if same else None,
            devices=tuple(device for _, device in sorted(devices.items())),
        )


class DeploymentError(ModeldropError):
    """A deployment is published, but a device refused it or it was not confirmed in time."""

    def __init__(self, code: str, message: str, outcome: Outcome) -> None:
        super().__init__(code, message)
        self.args, self.outcome = (code, message, outcome), outcome


@dataclass(frozen=True)
class Waiting:
    until: Until | None = "serving"
    timeout_s: float = 120.0
    min_devices: int = 1

    def __post_init__(self) -> None:
        if self.until not in ("serving", "active", None):
            raise Rejected(
                Code.BAD_INPUT, f"wait is 'serving', 'active' or None, not {self.until!r}"
            )
        check_timeout(self.timeout_s)


def check_timeout(seconds: float) -> None:
    if not seconds >= 0:
        raise Rejected(Code.BAD_INPUT, f"a timeout is 0 seconds or more, not {seconds}")


def untrusting(device: Device, key_ids: tuple[str, ...] | None) -> DeviceOutcome | None:
    """The outcome of a device that trusts none of the keys. One that is away may yet do so."""
    if not key_ids or not device.status or any(name in device.status.keys for name in key_ids):
        return None
    if device.status.managed and device.state != "online":  # it reads the fleet's keys first
        return None
    state = DeviceState.FAILED if device.state == "online" else DeviceState.OFFLINE
    why = f"it does not trust key {' or '.join(key_ids)}"
    return DeviceOutcome(device.name, state, None, Code.UNTRUSTED_KEY, why)


def away(device: Device, model: str | None) -> DeviceOutcome | None:
    """The outcome of a device that is offline, or that holds an update of `model` already."""
    if device.state != "online":
        return DeviceOutcome(
            device.name, DeviceState.OFFLINE, detail="it catches up once it is back"
        )
    report = device.models.get(model or "")
    if report and report.update and report.update.code == Code.UPDATE_HELD:
        why = report.update.detail
        return DeviceOutcome(device.name, DeviceState.OFFLINE, None, Code.UPDATE_HELD, why)
    return None


def kept_by(device: Device, other: Deployment | Update) -> DeviceOutcome:
    """The outcome of a device that follows another deployment."""
    what = f"version {other.version}" if other.version else "a removal"
    state = DeviceState.PINNED if other.pin else DeviceState.OUTRANKED
    how = "is pinned to" if other.pin else "has moved on to"
    return DeviceOutcome(device.name, state, detail=f"{other.target} {how} {what}")


def device_outcome(
    device: Device, deployment: Deployment, key_ids: tuple[str, ...] | None, until: Until
) -> DeviceOutcome:
    """Where one device stands with one deployment, which `key_ids` signed."""
    report, name = device.models.get(deployment.model) or ModelStatus(), device.name
    update, serving = report.update, report.serving
    pending = DeviceState.WAITING if device.state == "online" else DeviceState.OFFLINE
    if report.seen.get(deployment.target, -1) < deployment.sequence:
        return untrusting(device, key_ids) or DeviceOutcome(name, pending)
    if update and update.code == Code.UPDATE_HELD:
        pending = DeviceState.OFFLINE
    if deployment.action == WITHDRAW:
        # The device goes on to the claim that this uncovers, unless a narrower pin holds it.
        if update is None or (
            update.pin and narrowness(update.target) > narrowness(deployment.target)
        ):
            return DeviceOutcome(name, DeviceState.DONE, update.phase if update else None)
        settled = DeviceState.DONE if update.phase in (*SERVING, Phase.REMOVED) else pending
        state = DeviceState.FAILED if update.phase in REFUSED else settled
        return DeviceOutcome(name, state, update.phase, update.code, update.detail)
    if update is None:
        return DeviceOutcome(name, pending)
    same_release = update.release == deployment.release
    if update.sequence != deployment.sequence and not same_release:
        return kept_by(device, update)
    state, detail = pending, update.detail
    if update.phase in REFUSED:
        state = DeviceState.FAILED
    elif deployment.action == REMOVE:
        state = DeviceState.DONE if update.phase == Phase.REMOVED and not serving else pending
    elif serving and serving.release == deployment.release and not update.code:
        enough = (Phase.ACTIVE,) if until == "active" else (Phase.PROBATION, Phase.ACTIVE)
        if update.phase in enough:
            state = DeviceState.DONE
            detail = f"{serving.runtime}, {serving.threads} thread(s), {serving.workers} worker(s)"
            for variant, why in serving.tuning.dropped.items() if serving.tuning else ():
                detail += f"; {variant} is out: {why}"
    return DeviceOutcome(name, state, update.phase, update.code, detail)


def in_states(devices: Iterable[DeviceOutcome], *states: DeviceState) -> list[DeviceOutcome]:
    return [device for device in devices if device.state in states]


def misses_a_blob(devices: Iterable[DeviceOutcome]) -> bool:
    return any(device.code in (Code.BLOB_MISSING, Code.BLOB_CORRUPT) for device in devices)


class ProgressReporter:
    """Turns devices' outcomes into a notice for each change."""

    def __init__(self, view: View, model: str, notify: Notify) -> None:
        self._view, self._model, self._notify = view, model, notify
        self._reported: dict[str, tuple[DeviceOutcome, Progress | None]] = {}
        self._counts = Counter[DeviceState]()

    def report(self, devices: Sequence[DeviceOutcome]) -> None:
        if (counts := Counter(device.state for device in devices)) != self._counts:
            self._counts = counts
            text = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
            self._notify(Notice("fleet", text, done=counts[DeviceState.DONE], total=len(devices)))
        for outcome in devices:
            report = self._view.devices[outcome.device].models.get(self._model)
            update = report.update if report and outcome.phase else None
            progress = update.progress if update else None
            if self._reported.get(outcome.device) != (outcome, progress):
                self._reported[outcome.device] = outcome, progress
                stage = outcome.phase if outcome.state != DeviceState.OFFLINE else None
                text = ": ".join(
                    filter(None, [stage or outcome.state, outcome.code, outcome.detail])
                )
                done, total = (progress.done, progress.total) if progress else (None, None)
                self._notify(Notice("device", text, outcome.device, done, total, outcome.code))


class Confirmation:
    """The devices in `left_out` are listed as given there, and decide nothing."""

    def __init__(
        self,
        view: View,
        deployment: Deployment,
        key_ids: tuple[str, ...],
        notify: Notify,
        left_out: Mapping[str, DeviceOutcome] | None = None,
    ) -> None:
        self._view, self._deployment, self._key_ids = view, deployment, key_ids
        self._reporter, self._left_out = (
            ProgressReporter(view, deployment.model, notify),
            left_out or {},
        )

    async def wait(
        self, envelope: bytes, waiting: Waiting, repair: Repair | None = None
    ) -> Outcome:
        """`repair` is called once if a device misses a blob."""
        if waiting.until is None:
            return self._outcome("published", ())
        ends, digest = time.monotonic() + waiting.timeout_s, digest_of(envelope)
        while True:
            await self._view.try_to_catch_up(ends)
            began = time.monotonic()
            devices = tuple(
                self._device_outcome(device, digest, waiting.until)
                for device in self._view.addressed(self._deployment.target)
                if device.name not in self._left_out
            )
            self._reporter.report(devices)
            if outcome := self._conclude(devices, waiting, out_of_time=began > ends):
                return outcome
            if repair and misses_a_blob(devices):
                await repair()
                repair = None
            await self._view.wait_for_change(began, ends)

    def _conclude(
        self, devices: tuple[DeviceOutcome, ...], waiting: Waiting, out_of_time: bool
    ) -> Outcome | None:
        busy, pinned = (
            in_states(devices, DeviceState.WAITING),
            in_states(devices, DeviceState.PINNED),
        )
        if busy and not out_of_time:
            return None
        done, enough = len(in_states(devices, DeviceState.DONE)), waiting.min_devices
        unreachable = done < enough and not in_states(
            devices, DeviceState.WAITING, DeviceState.OFFLINE
        )
        if refused := in_states(devices, DeviceState.FAILED, DeviceState.OUTRANKED) or (
            pinned if unreachable else []
        ):
            first = refused[0]
            raise DeploymentError(
                first.code or Code.CONFLICT,
                f"{len(refused)} of {len(devices)} device(s) did not take it; "
                f"{first.device}: {first.detail}",
                self._outcome("failed", devices),
            )
        if done >= enough and not busy and self._view.is_current():
            # Where only exact topics can be read, each addressed device is seen as it reports.
            if not self._view.exact_only:
                self._view.require_complete()
            return self._outcome("done", devices)
        if not out_of_time:
            return None
        why = (
            f"{done} of {len(devices)} device(s) have confirmed it. It stays published, and the "
            "others take it when they can"
            if devices
            else f"no device of {self._deployment.target} has reported (`status` lists them). It "
            "stays published for any that does; if the name is wrong, `withdraw` it"
        )
        if held := next((d for d in devices if d.code == Code.UPDATE_HELD), None):
            why += f"; {held.device}: {held.detail}"
        raise DeploymentError(
            Code.TIMEOUT,
            f"after {waiting.timeout_s:g} s, {why}",
            self._outcome("unconfirmed", devices),
        )

    def _device_outcome(self, device: Device, envelope: str, until: Until) -> DeviceOutcome:
        if refusal := self._view.refusals.get((device.name, envelope)):
            return DeviceOutcome(
                device.name, DeviceState.FAILED, None, refusal.code, refusal.detail
            )
        return device_outcome(device, self._deployment, self._key_ids, until)

    def _outcome(self, state: str, devices: tuple[DeviceOutcome, ...]) -> Outcome:
        return Outcome.of(self._deployment, state, (*devices, *self._left_out.values()))


async def all_confirmed(waits: Iterable[Awaitable[Outcome]]) -> Outcome:
    """Wait for every target, so that one's failure does not hide what became of the others."""

    async def settle(wait: Awaitable[Outcome]) -> Outcome | DeploymentError:
        try:
            return await wait
        except DeploymentError as error:
            return error

    tasks = [asyncio.ensure_future(settle(wait)) for wait in waits]
    try:
        return concluded(await asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()


def concluded(results: Sequence[Outcome | DeploymentError]) -> Outcome:
    """The outcome of all the targets. Raises the worst of their errors."""
    outcome = Outcome.together([r if isinstance(r, Outcome) else r.outcome for r in results])
    for error in results:
        if isinstance(error, DeploymentError) and error.outcome.state == outcome.state:
            where = f"{error.outcome.target}: " if len(results) > 1 else ""
            raise DeploymentError(error.code, where + error.message, outcome)
    return outcome
