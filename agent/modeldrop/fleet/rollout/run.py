"""Giving a release to a target in waves, each of which must pass before the next begins."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from modeldrop.fleet.broker.view import Device
from modeldrop.fleet.deploy import preflight, publish
from modeldrop.fleet.deploy.confirm import (
    Confirmation,
    DeploymentError,
    DeviceOutcome,
    Outcome,
    ProgressReporter,
    Repair,
    Waiting,
    among,
    check_timeout,
    misses_a_blob,
)
from modeldrop.fleet.deploy.context import DeployContext, rollback_command
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.progress import Notice, ignore
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.fleet.rollout import steps, waves
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.protocol.deployment import WITHDRAW, Claim, Deployment, RolloutPlan
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.status import Event
from modeldrop.protocol.topics import ALL

Upload = Callable[[Deployment | None], contextlib.AbstractAsyncContextManager[Repair | None]]
"""Makes the release reachable. It is given a step of the rollout that is being resumed."""

_LOST_TO_PAUSE = 3
_LEFT_OUT = ("pinned", "outranked", "skipped")


@dataclass(frozen=True)
class RolloutOptions:
    plan: RolloutPlan
    timeout_s: float
    """For each wave, on top of its spread and its probation."""
    min_devices: int
    dry_run: bool

    def __post_init__(self) -> None:
        check_timeout(self.timeout_s)


async def roll_out(
    ctx: DeployContext, contents: ReleaseInputs, terms: DeploymentOptions, order: RolloutOptions
) -> Outcome:
    async with preflight.packed_for(ctx, contents, terms) as packed:

        def upload(
            step: Deployment | None,
        ) -> contextlib.AbstractAsyncContextManager[Repair | None]:
            # Samples' outputs differ between CPUs, so another machine may pack other bytes.
            if step and step.release != packed.digest:
                return contextlib.nullcontext()
            return preflight.uploaded(ctx, packed, terms, sent_before=step is not None)

        return await in_waves(
            ctx, lambda: preflight.deployment_of(ctx, packed, terms), order, upload
        )


async def in_waves(
    ctx: DeployContext, draft: Callable[[], Deployment], order: RolloutOptions, upload: Upload
) -> Outcome:
    """Begin a rollout of what `draft` gives, or take over the unfinished one of that version."""
    if ctx.target.startswith("devices/"):
        raise Rejected(Code.BAD_INPUT, "waves need a group or all; for one device, use push")
    ctx.view.require_whole()
    whole = draft().model_copy(update={"rollout": order.plan})
    begun = _begun(ctx, whole)
    rollout = _Rollout(ctx, _taken_over(ctx, whole, begun) if begun else whole, order)
    if not begun:
        rollout.require_a_canary()
    if order.dry_run:
        return rollout.planned()
    async with upload(begun) as repair:
        if not begun:
            if other := (unfinished := Steps.read(ctx)).any_forward():
                ctx.note(f"this halts the unfinished rollout of version {other.version}")
                await steps.publish_rollback(
                    ctx, unfinished, f"version {whole.version} came after it"
                )
            rollout = _Rollout(ctx, draft().model_copy(update={"rollout": order.plan}), order)
        return await rollout.run(repair)


def _begun(ctx: DeployContext, whole: Deployment) -> Deployment | None:
    """A deployment of this version's rollout, if that was interrupted or is done."""
    step, current = Steps.read(ctx).any_forward(), ctx.lineage().current
    if step is None and current and current.deployment.target == ctx.target:
        step = current.deployment if current.deployment.rollout else None
        # Other variants or samples make a new release of the same version.
        if step and step.release != whole.release:
            return None
    return step if step and step.version == whole.version else None


def _taken_over(ctx: DeployContext, whole: Deployment, step: Deployment) -> Deployment:
    assert step.rollout and step.release
    if not step.is_step:
        return step
    plan = step.rollout.model_copy(update={"wave": 0})
    ctx.note(f"resuming the rollout of {step.issued_at}")
    gates = whole.gates.model_copy(update={"interface_since": step.gates.interface_since})
    if (plan, step.gates) != (whole.rollout, gates):
        ctx.note("it keeps the waves, gates and limits that it began with; `rollback` halts it")
    history = ctx.lineage().history(step.release)
    own = {"target": whole.target, "history": history, "versions": whole.versions, "rollout": plan}
    return step.model_copy(update=own)


class _Rollout:
    def __init__(self, ctx: DeployContext, whole: Deployment, order: RolloutOptions) -> None:
        """`whole` is the deployment that the rollout ends with."""
        assert whole.rollout
        self._work, self._view, self._whole, self._order = ctx, ctx.view, whole, order
        self._waves = whole.rollout.waves
        self._claims: Mapping[str, Claim] = {}
        self._steps = Steps({}, {})
        self._devices: list[DeviceOutcome] = []
        self._refusals: dict[tuple[str, str | None], Event] = {}
        self._envelopes: set[str] = set()
        self._teller = ProgressReporter(ctx.view, ctx.model, ctx.notify)
        self._repair: Repair | None = None
        self._survey()

    def require_a_canary(self) -> None:
        if blocked := among(self._devices, "blocked"):
            raise Rejected(
                Code.CONFLICT, f"nothing was published; {blocked[0].device}: {blocked[0].detail}"
            )
        if not among(self._devices, waves.QUEUED):
            held = among(self._devices, *_LEFT_OUT)
            why = f"{held[0].device}: {held[0].detail}" if held else "none is online"
            raise Rejected(
                Code.CONFLICT if held else Code.NOT_FOUND,
                f"no device of {self._work.target} can go first, so nothing was published; {why}",
            )

    def planned(self) -> Outcome:
        if self._is_over():
            self._work.note(f"{self._work.target} has this release already")
            return self._outcome("planned", ())
        queue, taking = self._queue(), len(among(self._devices, "done", "waiting"))
        everyone, wave_of = taking + len(queue), dict[str, int]()
        for number in range(self._wave(), len(self._waves) + 1):
            count = max(0, waves.goal(self._waves[number - 1], everyone) - taking)
            wave_of |= dict.fromkeys(queue[:count], number)
            queue, taking = queue[count:], taking + count
        planned = [replace(d, wave=wave_of.get(d.device, d.wave)) for d in self._devices]
        return self._outcome("planned", planned)

    async def run(self, repair: Repair | None) -> Outcome:
        self._view.on_event, self._repair = self._heard, repair
        for number in range(self._wave(), len(self._waves) + 1):
            await self._pass(number)
        return await self._finish()

    async def _pass(self, number: int) -> None:
        """Return once every online member has passed, and they are as many as the wave asks."""
        whole, wave = self._whole, self._waves[number - 1]
        title = f"wave {number} of {len(self._waves)} ({wave})"
        patience_s = whole.spread_s + whole.gates.probation_s + self._order.timeout_s
        needed = max(1, self._order.min_devices if number == len(self._waves) else 1)
        ends = time.monotonic() + patience_s
        while True:
            await self._view.catch_up()
            began = time.monotonic()
            self._survey()
            if self._is_over():
                return
            self._teller.tell([d for d in self._devices if d.wave])
            if self._steps.back or among(self._devices, "failed"):
                await self._halt(number)
            done, waiting = among(self._devices, "done"), among(self._devices, "waiting")
            taking, queued = len(done) + len(waiting), len(among(self._devices, waves.QUEUED))
            waiting += among(self._devices, "blocked")
            lacking, lost = waves.goal(wave, taking + queued) - taking, self._lost()
            if lacking > 0 and not lost:
                self._work.notify(Notice("wave", f"{title}: {lacking} more device(s)"))
                await self._add_to_wave(self._queue()[:lacking], number)
                ends = time.monotonic() + patience_s
            elif not waiting and not lost and len(done) >= needed:
                self._work.notify(Notice("wave", f"{title} passed: {len(done)} device(s) have it"))
                return
            elif began > ends:
                self._give_up(title, lost or waiting, f"only {len(done)} of {needed} passed")
            elif self._repair and misses_a_blob(waiting):
                repair, self._repair = self._repair, None
                await repair()
            else:
                await self._view.rest(began, ends)

    def _survey(self) -> None:
        ctx, whole = self._work, self._whole
        self._claims = ctx.claims()
        now, shown = Steps.among(self._claims, ctx.target, whole.sequence), self._view.desired
        # A broker that restarts may forget steps that the devices remember.
        forgotten = {
            device: step
            for device, step in self._steps.forward.items()
            if step.target not in shown.get(ctx.model, ())
        }
        self._steps = Steps(forgotten | now.forward, now.back)
        refused = {
            device: event
            for (device, envelope), event in self._refusals.items()
            if envelope in self._envelopes
        }
        self._devices = []
        for device in self._view.addressed(ctx.target):
            if step := self._steps.forward.get(device.name):
                outcome = waves.member(device, step, ctx.signer.id)
                if event := refused.get(device.name):
                    outcome = replace(outcome, state="failed", code=event.code, detail=event.detail)
            else:
                outcome = waves.bystander(device, whole, self._claims, ctx.signer)
            self._devices.append(outcome)

    def _is_over(self) -> bool:
        """True if the whole target has the release. Raises if something newer came instead."""
        target, sequence = self._work.target, self._whole.sequence
        for other in (claim.deployment for claim in self._claims.values()):
            rival = other.is_step and other.rollout and other.rollout.target == target
            covers = other.target == target or (other.target == ALL and other.action != WITHDRAW)
            if (rival or covers) and steps.rollout_sequence(other) > sequence:
                what = f"version {other.version}" if other.version else other.action
                raise DeploymentError(
                    Code.CONFLICT,
                    f"a newer deployment ({what} on {other.target}) has ended this rollout",
                    self._outcome("failed", among(self._devices, "pinned")),
                )
        return target in self._claims and self._claims[target].deployment.sequence == sequence

    def _wave(self) -> int:
        return max((d.rollout.wave for d in self._steps.forward.values() if d.rollout), default=1)

    def _queue(self) -> list[str]:
        # Members keep their places in the order, so that it stays what `--dry-run` showed.
        queued = {d.device for d in among(self._devices, waves.QUEUED)}
        devices = (
            self._view.devices[name]
            for name in (*queued, *self._steps.forward)
            if name in self._view.devices
        )
        order = [d for d in waves.in_turn(devices, self._whole.version) if d.name in queued]

        def has_it(device: Device) -> bool:
            report = device.models.get(self._whole.model)
            return bool(report and report.serving and report.serving.release == self._whole.release)

        # A wave of the canaries that are being promoted would prove nothing.
        return [device.name for device in sorted(order, key=has_it)]

    def _lost(self) -> list[DeviceOutcome]:
        """Those that fell silent with the release, if so many did that it may be the cause."""
        members = [d for d in self._devices if d.wave]
        lost = [
            outcome
            for outcome in among(members, "offline")
            if outcome.phase and self._view.devices[outcome.device].state != "stopped"
        ]
        return lost if len(lost) >= _LOST_TO_PAUSE and 2 * len(lost) > len(members) else []

    async def _add_to_wave(self, names: Sequence[str], wave: int) -> None:
        devices, model = self._view.devices, self._work.model
        forward = [
            steps.forward_step(
                self._whole, n, wave, waves.way_back(devices[n], model, self._claims)
            )
            for n in names
        ]
        self._envelopes |= await steps.publish(self._work, forward)

    async def _halt(self, number: int) -> NoReturn:
        failed, earlier = among(self._devices, "failed"), self._steps.halt()
        reason = earlier.reason if earlier else f"{failed[0].device}: {failed[0].detail}"
        self._work.notify(Notice("wave", f"halting, and rolling back; {reason}"))
        back = await steps.publish_rollback(self._work, self._steps, reason)
        returned = await steps.wait_until_back(self._work, back, self._order.timeout_s)
        devices = {
            d.device: d if d.state in _LEFT_OUT else DeviceOutcome(d.device, "untouched")
            for d in self._devices
        }
        for outcome in returned:
            plan = back[outcome.device].rollout
            state = "rolled_back" if outcome.state == "done" else outcome.state
            devices[outcome.device] = replace(
                outcome, state=state, wave=plan.wave if plan else None
            )
        devices |= {outcome.device: outcome for outcome in failed}
        behind = [outcome.device for outcome in among(returned, "waiting", "failed")]
        raise DeploymentError(
            (failed[0].code if failed else None) or Code.CONFLICT,
            f"halted in wave {number}, and {len(back)} device(s) are signed back"
            + (f", of which {len(behind)} have yet to go back, {behind[0]} first" if behind else "")
            + f"; {reason}",
            self._outcome("halted", [outcome for _, outcome in sorted(devices.items())]),
        )

    def _give_up(self, title: str, late: Sequence[DeviceOutcome], otherwise: str) -> NoReturn:
        why = otherwise
        if late and late[0].state == "offline":
            why = f"{len(late)} devices fell silent after taking it, so no other is given it"
        elif late:
            why = f"{late[0].device}: {late[0].detail or late[0].phase or 'it says nothing'}"
        ctx = self._work
        remedy = f"Run it again to go on, or `{rollback_command(ctx.model, ctx.target)}` to halt"
        if self._steps.forward and not Steps.read(ctx).forward:
            remedy = "The broker has lost its deployments: push the release that all should have"
        raise DeploymentError(
            Code.TIMEOUT,
            f"{title} has not passed in time; {why}. {remedy}",
            self._outcome("unconfirmed", self._devices),
        )

    async def _finish(self) -> Outcome:
        ctx, before = self._work, {d.device: d for d in self._devices}
        left_out = {d.device: d for d in among(self._devices, *_LEFT_OUT)}
        published = self._claims.get(ctx.target)
        if published and published.deployment.sequence == self._whole.sequence:
            self._whole = published.deployment
        confirmation = Confirmation(self._view, self._whole, ctx.signer.id, ignore, left_out)
        envelope = self._view.desired.get(ctx.model, {}).get(ctx.target, b"")
        if not (published and published.deployment is self._whole):
            envelope = await publish.publish(self._view, ctx.signer, self._whole)
        await steps.clear_spent(ctx)
        patience_s = self._order.timeout_s + self._whole.spread_s
        outcome = await confirmation.wait(envelope, Waiting("serving", patience_s), self._repair)
        devices = (
            before[d.device] if d.device in before and before[d.device].state == d.state else d
            for d in outcome.devices
        )
        return replace(outcome, devices=tuple(devices))

    def _heard(self, event: Event) -> None:
        if event.event == "refused" and event.model == self._work.model:
            self._refusals[event.device, event.envelope] = event

    def _outcome(self, state: str, devices: Sequence[DeviceOutcome]) -> Outcome:
        return Outcome.of(self._whole, state, devices)
