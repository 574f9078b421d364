"""Giving a release to a target in waves, each of which must pass before the next begins."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.deploy import preflight, publish
from modeldrop.fleet.deploy.confirm import (
    Confirmation,
    DeploymentError,
    DeviceOutcome,
    DeviceState,
    Outcome,
    ProgressReporter,
    Repair,
    Waiting,
    check_timeout,
    concluded,
    in_states,
    misses_a_blob,
)
from modeldrop.fleet.deploy.context import DeployContext, rollback_command
from modeldrop.fleet.deploy.lease import leased
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.progress import Notice, ignore
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.fleet.rollout import steps, waves
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.protocol.deployment import WITHDRAW, Claim, Deployment, RolloutPlan
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import ALL

Draft = Callable[[DeployContext], Deployment]
"""Makes the deployment for the whole of a target."""
Upload = Callable[[Deployment | None], contextlib.AbstractAsyncContextManager[Repair | None]]
"""Makes the release reachable. It is given a step of the rollout that is being resumed."""

_SILENT_DEVICES_TO_PAUSE = 3
_LEFT_OUT = (DeviceState.PINNED, DeviceState.OUTRANKED, DeviceState.SKIPPED)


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
    ctx: DeployContext,
    inputs: ReleaseInputs,
    deploy_options: DeploymentOptions,
    rollout_options: RolloutOptions,
) -> Outcome:
    async with preflight.checked_release(ctx, inputs, deploy_options) as built:

        def upload(
            step: Deployment | None,
        ) -> contextlib.AbstractAsyncContextManager[Repair | None]:
            # Samples' outputs differ between CPUs, so another machine may pack other bytes.
            if step and step.release != built.digest:
                return contextlib.nullcontext()
            return publish.release_uploaded(
                ctx, built, deploy_options, sent_before=bool(step and ctx.view.shows(step))
            )

        return await in_waves(
            ctx,
            lambda one: preflight.deployment_of(one, built, deploy_options),
            rollout_options,
            upload,
        )


async def in_waves(
    ctx: DeployContext, draft: Draft, rollout_options: RolloutOptions, upload: Upload
) -> Outcome:
    """Roll out to one target after another. All are checked first, and a halt ends it."""
    if any(one.target.startswith("devices/") for one in ctx.each()):
        raise Rejected(Code.BAD_INPUT, "waves need a group or all; for one device, use push")
    ctx.view.require_complete()
    orders = [
        (
            one,
            replace(
                rollout_options, plan=rollout_options.plan.model_copy(update={"target": one.target})
            ),
        )
        for one in ctx.each()
    ]
    if ctx.more_targets and not rollout_options.dry_run:
        for one, order in orders:
            await _to_one_target(
                replace(one, notify=ignore), draft, replace(order, dry_run=True), upload
            )
    results: list[Outcome | DeploymentError] = []
    for one, order in orders:
        try:
            results.append(await _to_one_target(one, draft, order, upload))
        except DeploymentError as error:
            results.append(error)
            if rest := [later.target for later, _ in orders[len(results) :]]:
                ctx.note(f"the rollout to {', '.join(rest)} has not begun")
            break
    return concluded(results)


async def _to_one_target(
    ctx: DeployContext, draft: Draft, rollout_options: RolloutOptions, upload: Upload
) -> Outcome:
    """Begin a rollout of what `draft` gives, or take over the unfinished one of that version."""
    final_deployment = draft(ctx).model_copy(update={"rollout": rollout_options.plan})
    existing = _existing_step(ctx, final_deployment)
    rollout = _Rollout(
        ctx,
        _resumed(ctx, final_deployment, existing) if existing else final_deployment,
        rollout_options,
    )
    if not existing:
        rollout.require_a_canary()
    if rollout_options.dry_run:
        return rollout.planned()
    async with contextlib.AsyncExitStack() as stack:
        if (repair := await stack.enter_async_context(upload(existing))) is None:
            # With no upload it has no lease yet, by which `status` knows that it is running.
            release = (existing or final_deployment).release or ""
            lease = leased(ctx.view.connection, ctx.signer, ctx.model, release)
            await stack.enter_async_context(lease)
        if not existing:
            if other := (unfinished := Steps.read(ctx)).any_forward():
                ctx.note(f"this halts the unfinished rollout of version {other.version}")
                await steps.publish_rollback(
                    ctx, unfinished, f"version {final_deployment.version} came after it"
                )
            rollout = _Rollout(
                ctx,
                draft(ctx).model_copy(update={"rollout": rollout_options.plan}),
                rollout_options,
            )
        return await rollout.run(repair)


def _existing_step(ctx: DeployContext, final_deployment: Deployment) -> Deployment | None:
    """A deployment of this version's rollout, if that was interrupted or is done."""
    step, current = Steps.read(ctx).any_forward(), ctx.builder().current
    if step is None and current and current.deployment.target == ctx.target:
        done = current.deployment
        step = done if done.rollout and ctx.view.shows(done) else None
        # Other variants or samples make a new release of the same version.
        if step and step.release != final_deployment.release:
            return None
    return step if step and step.version == final_deployment.version else None


def _resumed(ctx: DeployContext, final_deployment: Deployment, step: Deployment) -> Deployment:
    assert step.rollout and step.release
    if not step.is_step:
        return step
    plan = step.rollout.model_copy(update={"wave": 0})
    ctx.note(f"resuming the rollout of {step.issued_at}")
    gates = final_deployment.gates.model_copy(
        update={"interface_since": step.gates.interface_since}
    )
    if (plan, step.gates) != (final_deployment.rollout, gates):
        ctx.note("it keeps the waves, gates and limits that it began with; `rollback` halts it")
    history = ctx.builder().history(step.release)
    own = {
        "target": final_deployment.target,
        "history": history,
        "versions": final_deployment.versions,
        "rollout": plan,
    }
    return step.model_copy(update=own)


class _Rollout:
    def __init__(
        self, ctx: DeployContext, final_deployment: Deployment, rollout_options: RolloutOptions
    ) -> None:
        """`final_deployment` is the deployment that the rollout ends with."""
        assert final_deployment.rollout
        self._ctx, self._view, self._final, self._options = (
            ctx,
            ctx.view,
            final_deployment,
            rollout_options,
        )
        self._waves = final_deployment.rollout.waves
        self._claims: Mapping[str, Claim] = {}
        self._steps = Steps({}, {})
        self._devices: list[DeviceOutcome] = []
        self._reporter = ProgressReporter(ctx.view, ctx.model, ctx.notify)
        self._repair: Repair | None = None
        self._refresh()

    def require_a_canary(self) -> None:
        if blocked := in_states(self._devices, DeviceState.BLOCKED):
            raise Rejected(
                Code.CONFLICT, f"nothing was published; {blocked[0].device}: {blocked[0].detail}"
            )
        queued = {d.device for d in in_states(self._devices, DeviceState.QUEUED)}
        for difference in self._ctx.unverified_differences():
            if queued.intersection(difference.devices):
                raise Rejected(
                    Code.CONFLICT,
                    f"nothing was published, since a halt could not bring back what serves. "
                    f"{difference}. Push that release again, or name its key with --trust",
                )
        if not queued:
            held = in_states(self._devices, *_LEFT_OUT)
            held += [d for d in self._devices if d.code == Code.UPDATE_HELD]
            why = f"{held[0].device}: {held[0].detail}" if held else "none is online"
            raise Rejected(
                Code.CONFLICT if held else Code.NOT_FOUND,
                f"no device of {self._ctx.target} can go first, so nothing was published; {why}",
            )

    def planned(self) -> Outcome:
        if self._is_over():
            self._ctx.note(f"{self._ctx.target} has this release already")
            return self._outcome("planned", ())
        queue, started = (
            self._queue(),
            len(in_states(self._devices, DeviceState.DONE, DeviceState.WAITING)),
        )
        everyone, wave_of = started + len(queue), dict[str, int]()
        for number in range(self._wave(), len(self._waves) + 1):
            count = max(0, waves.wave_size(self._waves[number - 1], everyone) - started)
            wave_of |= dict.fromkeys(queue[:count], number)
            queue, started = queue[count:], started + count
        planned = [replace(d, wave=wave_of.get(d.device, d.wave)) for d in self._devices]
        return self._outcome("planned", planned)

    async def run(self, repair: Repair | None) -> Outcome:
        self._repair = repair
        for number in range(self._wave(), len(self._waves) + 1):
            await self._run_wave(number)
        return await self._finish()

    async def _run_wave(self, number: int) -> None:
        """Return once every online member has passed, and they are as many as the wave asks."""
        final_deployment, wave = self._final, self._waves[number - 1]
        title = f"wave {number} of {len(self._waves)} ({wave})"
        timeout_s = (
            final_deployment.spread_s + final_deployment.gates.probation_s + self._options.timeout_s
        )
        needed = max(1, self._options.min_devices if number == len(self._waves) else 1)
        ends = time.monotonic() + timeout_s
        while True:
            await self._view.catch_up()
            self._view.require_complete()
            began = time.monotonic()
            self._refresh()
            if self._is_over():
                return
            self._reporter.report([d for d in self._devices if d.wave])
            if self._steps.back or in_states(self._devices, DeviceState.FAILED):
                await self._halt(number)
            done, waiting = (
                in_states(self._devices, DeviceState.DONE),
                in_states(self._devices, DeviceState.WAITING),
            )
            started, queued = (
                len(done) + len(waiting),
                len(in_states(self._devices, DeviceState.QUEUED)),
            )
            waiting += in_states(self._devices, DeviceState.BLOCKED)
            missing, silent = waves.wave_size(wave, started + queued) - started, self._went_silent()
            if missing > 0 and not silent:
                self._ctx.notify(Notice("wave", f"{title}: {missing} more device(s)"))
                await self._add_to_wave(self._queue()[:missing], number)
                ends = time.monotonic() + timeout_s
            elif not waiting and not silent and len(done) >= needed:
                self._ctx.notify(Notice("wave", f"{title} passed: {len(done)} device(s) have it"))
                return
            elif began > ends:
                self._raise_timeout(
                    title, silent or waiting, f"only {len(done)} of {needed} passed"
                )
            elif self._repair and misses_a_blob(waiting):
                repair, self._repair = self._repair, None
                await repair()
            else:
                await self._view.wait_for_change(began, ends)

    def _refresh(self) -> None:
        ctx, final_deployment = self._ctx, self._final
        self._claims = ctx.claims()
        now, shown = (
            Steps.find(self._claims, ctx.target, final_deployment.sequence),
            self._view.desired,
        )
        # A broker that restarts may forget steps that the devices remember.
        forgotten = {
            device: step
            for device, step in self._steps.forward.items()
            if step.target not in shown.get(ctx.model, ())
        }
        self._steps = Steps(forgotten | now.forward, now.back)
        self._devices = []
        for device in self._view.addressed(ctx.target):
            if step := self._steps.forward.get(device.name):
                outcome = waves.wave_result(device, step, ctx.signer.ids)
                if refusal := steps.refusal_of(ctx, device.name, step):
                    outcome = replace(refusal, wave=outcome.wave)
            else:
                outcome = waves.eligibility(device, final_deployment, self._claims, ctx.signer)
            self._devices.append(outcome)

    def _is_over(self) -> bool:
        """True if the whole target has the release. Raises if something newer came instead."""
        target, sequence = self._ctx.target, self._final.sequence
        for other in (claim.deployment for claim in self._claims.values()):
            competes = other.is_step and other.rollout and other.rollout.target == target
            covers = other.target == target or (other.target == ALL and other.action != WITHDRAW)
            if (competes or covers) and steps.rollout_sequence(other) > sequence:
                what = f"version {other.version}" if other.version else other.action
                raise DeploymentError(
                    Code.CONFLICT,
                    f"a newer deployment ({what} on {other.target}) has ended this rollout",
                    self._outcome("failed", in_states(self._devices, DeviceState.PINNED)),
                )
        return target in self._claims and self._claims[target].deployment.sequence == sequence

    def _wave(self) -> int:
        return max((d.rollout.wave for d in self._steps.forward.values() if d.rollout), default=1)

    def _queue(self) -> list[str]:
        # Members keep their places in the order, so that it stays what `--dry-run` showed.
        queued = {d.device for d in in_states(self._devices, DeviceState.QUEUED)}
        devices = (
            self._view.devices[name]
            for name in (*queued, *self._steps.forward)
            if name in self._view.devices
        )
        ordered = [d for d in waves.wave_order(devices, self._final.version) if d.name in queued]

        def has_it(device: Device) -> bool:
            report = device.models.get(self._final.model)
            return bool(report and report.serving and report.serving.release == self._final.release)

        # A wave of the canaries that are being promoted would prove nothing.
        return [device.name for device in sorted(ordered, key=has_it)]

    def _went_silent(self) -> list[DeviceOutcome]:
        """Devices that went offline after taking the release, if enough did to suspect it."""
        members = [d for d in self._devices if d.wave]
        silent = [
            outcome
            for outcome in in_states(members, DeviceState.OFFLINE)
            if outcome.phase
            and outcome.code != Code.UPDATE_HELD
            and self._view.devices[outcome.device].state != "stopped"
        ]
        return (
            silent
            if len(silent) >= _SILENT_DEVICES_TO_PAUSE and 2 * len(silent) > len(members)
            else []
        )

    async def _add_to_wave(self, names: Sequence[str], wave: int) -> None:
        devices, model = self._view.devices, self._ctx.model
        forward = [
            steps.forward_step(
                self._final, n, wave, waves.rollback_history(devices[n], model, self._claims)
            )
            for n in names
        ]
        await steps.publish_steps(self._ctx, forward)

    async def _halt(self, number: int) -> NoReturn:
        failed, earlier = in_states(self._devices, DeviceState.FAILED), self._steps.halt()
        reason = earlier.reason if earlier else f"{failed[0].device}: {failed[0].detail}"
        self._ctx.notify(Notice("wave", f"halting, and rolling back; {reason}"))
        back = await steps.publish_rollback(self._ctx, self._steps, reason)
        returned = await steps.wait_until_back(self._ctx, back, self._options.timeout_s)
        devices = {
            d.device: d if d.state in _LEFT_OUT else DeviceOutcome(d.device, DeviceState.UNTOUCHED)
            for d in self._devices
        }
        for outcome in returned:
            plan = back[outcome.device].rollout
            state = DeviceState.ROLLED_BACK if outcome.state == DeviceState.DONE else outcome.state
            devices[outcome.device] = replace(
                outcome, state=state, wave=plan.wave if plan else None
            )
        devices |= {outcome.device: outcome for outcome in failed}
        behind = [
            outcome.device
            for outcome in in_states(returned, DeviceState.WAITING, DeviceState.FAILED)
            # One that refuses our signatures never left what it had.
            if not steps.refusal_of(self._ctx, outcome.device, back[outcome.device])
        ]
        raise DeploymentError(
            (failed[0].code if failed else None) or Code.CONFLICT,
            f"halted in wave {number}, and {len(back)} device(s) are rolled back"
            + (f", of which {len(behind)} have yet to go back, {behind[0]} first" if behind else "")
            + f"; {reason}",
            self._outcome("halted", [outcome for _, outcome in sorted(devices.items())]),
        )

    def _raise_timeout(self, title: str, late: Sequence[DeviceOutcome], otherwise: str) -> NoReturn:
        why = otherwise
        if late and late[0].state == DeviceState.OFFLINE:
            why = f"{len(late)} devices fell silent after taking it, so no other is given it"
        elif late:
            why = f"{late[0].device}: {late[0].detail or late[0].phase or 'it says nothing'}"
        ctx = self._ctx
        remedy = f"Run it again to go on, or `{rollback_command(ctx.model, ctx.target)}` to halt"
        if self._steps.forward and not Steps.read(ctx).forward:
            remedy = "The broker has lost its deployments: push the release that all should have"
        raise DeploymentError(
            Code.TIMEOUT,
            f"{title} has not passed in time; {why}. {remedy}",
            self._outcome("unconfirmed", self._devices),
        )

    async def _finish(self) -> Outcome:
        ctx, before = self._ctx, {d.device: d for d in self._devices}
        left_out = {d.device: d for d in in_states(self._devices, *_LEFT_OUT)}
        published = self._claims.get(ctx.target)
        if published and published.deployment.sequence == self._final.sequence:
            self._final = published.deployment
        confirmation = Confirmation(self._view, self._final, ctx.signer.ids, ignore, left_out)
        envelope = self._view.desired.get(ctx.model, {}).get(ctx.target, b"")
        if not self._view.shows(self._final):
            envelope = await publish.publish(self._view, ctx.signer, self._final)
        await steps.clear_superseded(ctx)
        timeout_s = self._options.timeout_s + self._final.spread_s
        outcome = await confirmation.wait(envelope, Waiting("serving", timeout_s), self._repair)
        devices = (
            before[d.device] if d.device in before and before[d.device].state == d.state else d
            for d in outcome.devices
        )
        return replace(outcome, devices=tuple(devices))

    def _outcome(self, state: str, devices: Sequence[DeviceOutcome]) -> Outcome:
        return Outcome.of(self._final, state, devices)
