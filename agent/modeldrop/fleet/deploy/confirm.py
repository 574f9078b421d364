"""Waiting until the devices that a deployment addresses have applied or refused it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import REMOVE, WITHDRAW, Deployment
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.phases import REFUSED, SERVING, Phase
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import Event, ModelStatus, Progress
from modeldrop.protocol.topics import narrowness

Until = Literal["serving", "active"]
Repair = Callable[[], Awaitable[None]]


class DeviceState(StrEnum):
    """Where a device stands with one deployment. The values are public."""

    DONE = "done"
    FAILED = "failed"
    PINNED = "pinned"
    OUTRANKED = "outranked"
    """It follows a newer deployment."""
    WAITING = "waiting"
    OFFLINE = "offline"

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

    A rollout adds `planned` and `halted`.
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


def device_outcome(
    device: Device, deployment: Deployment, key_id: str | None, until: Until
) -> DeviceOutcome:
    """Where one device stands with one deployment."""
    report, name = device.models.get(deployment.model) or ModelStatus(), device.name
    update, serving = report.update, report.serving
    pending = DeviceState.WAITING if device.state == "online" else DeviceState.OFFLINE
    if report.seen.get(deployment.target, -1) < deployment.sequence:
        if (
            pending == DeviceState.WAITING
            and key_id
            and device.status
            and key_id not in device.status.keys
        ):
            why = f"it does not trust key {key_id}"
            return DeviceOutcome(name, DeviceState.FAILED, None, Code.UNTRUSTED_KEY, why)
        return DeviceOutcome(name, pending)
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
        what = f"version {update.version}" if update.version else "a removal"
        state, how = (
            (DeviceState.PINNED, "is pinned to")
            if update.pin
            else (DeviceState.OUTRANKED, "has moved on to")
        )
        return DeviceOutcome(name, state, detail=f"{update.target} {how} {what}")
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
    """Make it before the deployment is published, so that no refusal is missed.

    The devices in `left_out` are listed as given there, and decide nothing.
    """

    def __init__(
        self,
        view: View,
        deployment: Deployment,
        key_id: str,
        notify: Notify,
        left_out: Mapping[str, DeviceOutcome] | None = None,
    ) -> None:
        self._view, self._deployment, self._key_id = view, deployment, key_id
        self._reporter, self._left_out = (
            ProgressReporter(view, deployment.model, notify),
            left_out or {},
        )
        self._refusals: dict[tuple[str, str | None], Event] = {}
        view.on_event = self._on_event

    async def wait(
        self, envelope: bytes, waiting: Waiting, repair: Repair | None = None
    ) -> Outcome:
        """`repair` is called once if a device misses a blob."""
        if waiting.until is None:
            return self._outcome("published", ())
        ends, digest = time.monotonic() + waiting.timeout_s, digest_of(envelope)
        while True:
            with contextlib.suppress(TimeoutError, Unavailable):  # it is published, so wait on
                async with asyncio.timeout(max(1.0, ends - time.monotonic())):
                    await self._view.catch_up()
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
        raise DeploymentError(
            Code.TIMEOUT,
            f"after {waiting.timeout_s:g} s, {why}",
            self._outcome("unconfirmed", devices),
        )

    def _device_outcome(self, device: Device, envelope: str, until: Until) -> DeviceOutcome:
        if refusal := self._refusals.get((device.name, envelope)):
            return DeviceOutcome(
                device.name, DeviceState.FAILED, None, refusal.code, refusal.detail
            )
        return device_outcome(device, self._deployment, self._key_id, until)

    def _on_event(self, event: Event) -> None:
        if event.event == "refused" and event.model == self._deployment.model:
            self._refusals[event.device, event.envelope] = event

    def _outcome(self, state: str, devices: tuple[DeviceOutcome, ...]) -> Outcome:
        return Outcome.of(self._deployment, state, (*devices, *self._left_out.values()))
