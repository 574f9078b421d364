"""Whether the devices that a deployment addresses have obeyed it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from modeldrop.fleet.progress import Notice, Notify
from modeldrop.fleet.view import Device, View
from modeldrop.protocol.deployment import REMOVE, WITHDRAW, Deployment
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.phases import REFUSED, Phase
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import Event, ModelStatus, Progress

Until = Literal["serving", "active"]


@dataclass(frozen=True)
class DeviceOutcome:
    """`state` is `done`, `failed`, `pinned`, `outranked`, `waiting` or `offline`."""

    device: str
    state: str
    phase: str | None = None
    code: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Outcome:
    """`state` is `done`, `published` (nobody was waited for), `failed` or `unconfirmed`."""

    state: str
    model: str
    target: str
    sequence: int
    version: str | None
    release: str | None
    devices: tuple[DeviceOutcome, ...] = ()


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


def judge(device: Device, deployment: Deployment, key_id: str, until: Until) -> DeviceOutcome:
    """Where one device stands with one deployment."""
    report, name = device.models.get(deployment.model) or ModelStatus(), device.name
    update, serving = report.update, report.serving
    pending = "waiting" if device.state == "online" else "offline"
    if report.seen.get(deployment.target, -1) < deployment.sequence:
        if device.status and key_id not in device.status.keys and pending == "waiting":
            why = f"it does not trust key {key_id}"
            return DeviceOutcome(name, "failed", None, Code.UNTRUSTED_KEY, why)
        return DeviceOutcome(name, pending)
    if deployment.action == WITHDRAW:
        return DeviceOutcome(name, "done", update.phase if update else None)
    if update is None:
        return DeviceOutcome(name, pending)
    same_wish = update.release == deployment.release
    if update.sequence != deployment.sequence and not same_wish:
        what = f"version {update.version}" if update.version else "a removal"
        state, how = ("pinned", "is pinned to") if update.pin else ("outranked", "has moved on to")
        return DeviceOutcome(name, state, detail=f"{update.target} {how} {what}")
    state, detail = pending, update.detail
    if update.phase in REFUSED:
        state = "failed"
    elif deployment.action == REMOVE:
        state = "done" if update.phase == Phase.REMOVED and not serving else pending
    elif serving and serving.release == deployment.release and not update.code:
        if update.phase == Phase.ACTIVE or (update.phase == Phase.PROBATION and until != "active"):
            state = "done"
        detail = f"{serving.runtime}, {serving.threads} thread(s), {serving.workers} worker(s)"
    return DeviceOutcome(name, state, update.phase, update.code, detail)


class Confirmation:
    """Make it before the deployment is published, so that no refusal is missed."""

    def __init__(self, view: View, deployment: Deployment, key_id: str, notify: Notify) -> None:
        self._view, self._deployment, self._key_id, self._notify = view, deployment, key_id, notify
        self._refusals: dict[tuple[str, str | None], Event] = {}
        self._told: dict[str, tuple[DeviceOutcome, Progress | None]] = {}
        view.on_event = self._heard

    async def wait(
        self, envelope: bytes, waiting: Waiting, repair: Callable[[], Awaitable[None]] | None = None
    ) -> Outcome:
        """`repair` is called once if a device misses a blob."""
        if waiting.until is None:
            return self._outcome("published", ())
        ends, digest = time.monotonic() + waiting.timeout_s, digest_of(envelope)
        while True:
            began = time.monotonic()
            devices = tuple(
                self._judge(device, digest, waiting.until)
                for device in self._view.addressed(self._deployment.target)
            )
            if outcome := self._conclude(devices, waiting, out_of_time=began > ends):
                return outcome
            if repair and any(d.code in (Code.BLOB_MISSING, Code.BLOB_CORRUPT) for d in devices):
                repair, _ = None, await repair()
            # A large fleet is judged less often, so that judging never takes most of our time.
            await asyncio.sleep(min(1.0, 4 * (time.monotonic() - began)))
            await self._view.changed(min(1.0, max(0.0, ends - time.monotonic())))

    def _conclude(
        self, devices: tuple[DeviceOutcome, ...], waiting: Waiting, out_of_time: bool
    ) -> Outcome | None:
        def among(*states: str) -> list[DeviceOutcome]:
            return [device for device in devices if device.state in states]

        if among("waiting") and not out_of_time:
            return None
        done, enough = len(among("done")), waiting.min_devices
        hopeless = among("pinned") and done < enough and not among("waiting", "offline")
        if refused := among("failed", "outranked") or (among("pinned") if hopeless else []):
            first = refused[0]
            raise DeploymentError(
                first.code or Code.CONFLICT,
                f"{len(refused)} of {len(devices)} device(s) did not take it; "
                f"{first.device}: {first.detail}",
                self._outcome("failed", devices),
            )
        if done >= enough and not among("waiting"):
            self._view.require_whole()
            return self._outcome("done", devices)
        if not out_of_time:
            return None
        raise DeploymentError(
            Code.TIMEOUT,
            f"after {waiting.timeout_s:g} s, {done} of {len(devices)} device(s) have confirmed it. "
            "It stays published, and the others take it when they can",
            self._outcome("unconfirmed", devices),
        )

    def _judge(self, device: Device, envelope: str, until: Until) -> DeviceOutcome:
        outcome = judge(device, self._deployment, self._key_id, until)
        if refusal := self._refusals.get((device.name, envelope)):
            outcome = DeviceOutcome(device.name, "failed", None, refusal.code, refusal.detail)
        report = device.models.get(self._deployment.model)
        progress = report.update.progress if report and report.update and outcome.phase else None
        if self._told.get(device.name) != (outcome, progress):
            self._told[device.name] = outcome, progress
            words = [outcome.phase or outcome.state, outcome.code, outcome.detail]
            done, total = (progress.done, progress.total) if progress else (None, None)
            self._notify(Notice("device", ": ".join(filter(None, words)), device.name, done, total))
        return outcome

    def _heard(self, event: Event) -> None:
        if event.event == "refused" and event.model == self._deployment.model:
            self._refusals[event.device, event.envelope] = event

    def _outcome(self, state: str, devices: tuple[DeviceOutcome, ...]) -> Outcome:
        d = self._deployment
        return Outcome(state, d.model, d.target, d.sequence, d.version, d.release, devices)
