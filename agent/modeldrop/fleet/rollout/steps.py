"""A rollout's steps: a deployment for each device, forward in its wave or back after a halt.

They are all the state that a rollout has, so any machine with the key can take it over.
"""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from modeldrop.fleet.deploy.confirm import (
    DeploymentError,
    DeviceOutcome,
    DeviceState,
    Outcome,
    Waiting,
    device_outcome,
)
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.deploy.draft import issued_now
from modeldrop.fleet.deploy.publish import for_each, publish
from modeldrop.protocol.deployment import (
    REMOVE,
    Deployment,
    Gates,
    Halt,
    Ranked,
    ReleaseRef,
    is_superseded,
)
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import device_target

BY_OPERATOR = "an operator rolled it back"
_MAX_REASON_CHARS = 400


@dataclass(frozen=True)
class Steps:
    """The steps of one rollout that are not superseded, by device."""

    forward: dict[str, Deployment]
    back: dict[str, Deployment]

    @classmethod
    def read(cls, ctx: DeployContext) -> Self:
        return cls.find(ctx.claims(), ctx.target)

    @classmethod
    def find(cls, newest: Mapping[str, Ranked], target: str, sequence: int | None = None) -> Self:
        """The rollout to `target` with this sequence, or else its newest."""
        standing = [
            d
            for d in (claim.deployment for claim in newest.values())
            if d.is_step
            and d.rollout
            and d.rollout.target == target
            and not is_superseded(d, newest)
        ]
        sequence = sequence or max(map(rollout_sequence, standing), default=0)
        steps = cls({}, {})
        for step in standing:
            if rollout_sequence(step) == sequence:
                side = steps.back if step.rollout and step.rollout.halt else steps.forward
                side[step.target.removeprefix("devices/")] = step
        return steps

    @classmethod
    def by_target(cls, newest: Mapping[str, Ranked]) -> dict[str, Self]:
        """The newest rollout to each target that has had one."""
        plans = (claim.deployment.rollout for claim in newest.values() if claim.deployment.is_step)
        return {t: cls.find(newest, t) for t in sorted({plan.target for plan in plans if plan})}

    def any_forward(self) -> Deployment | None:
        return next(iter(self.forward.values()), None)

    def halt(self) -> Halt | None:
        return next((step.rollout.halt for step in self.back.values() if step.rollout), None)


def rollout_sequence(step: Deployment) -> int:
    return step.sequence - bool(step.rollout and step.rollout.halt)


def forward_step(
    final_deployment: Deployment, device: str, wave: int, earlier: Sequence[ReleaseRef]
) -> Deployment:
    """Its history is the device's own, so that a halt knows where that device came from."""
    assert final_deployment.rollout
    return final_deployment.model_copy(
        update={
            "target": device_target(device),
            "history": tuple(earlier),
            "versions": {
                v: content
                for v, content in final_deployment.versions.items()
                if v == final_deployment.version
            },
            "rollout": final_deployment.rollout.model_copy(update={"wave": wave}),
        }
    )


def rollback_step(step: Deployment, reason: str) -> Deployment:
    """It outranks the step, and no deployment that an operator has made since."""
    assert step.rollout and step.release and step.version
    sequence, past = step.sequence + 1, step.history[0] if step.history else None
    changed_interface = step.gates.interface_since == step.sequence
    halt = Halt(release=step.release, version=step.version, reason=reason[:_MAX_REASON_CHARS])
    return Deployment(
        target=step.target,
        model=step.model,
        sequence=sequence,
        issued_at=issued_now(),
        **past.model_dump(include={"release", "version", "mirror"}) if past else {"action": REMOVE},
        history=step.history[1:],
        versions=step.versions,
        rollback=True,
        gates=Gates(
            probation_s=0,
            interface_since=sequence if changed_interface else step.gates.interface_since,
        ),
        rollout=step.rollout.model_copy(update={"halt": halt}),
    )


async def publish_steps(ctx: DeployContext, steps: Iterable[Deployment]) -> None:
    """A device that has a newer deployment keeps that."""

    async def one(step: Deployment) -> None:
        try:
            await publish(ctx.view, ctx.signer, step)
        except Rejected as error:
            if error.code != Code.CONFLICT:
                raise

    await for_each(steps, one, at_once=64)


async def publish_rollback(ctx: DeployContext, steps: Steps, reason: str) -> dict[str, Deployment]:
    """Give each device, offline or not, what it had. Return every step back."""
    back = {device: rollback_step(step, reason) for device, step in steps.forward.items()}
    await publish_steps(ctx, back.values())
    return steps.back | back


def refusal_of(ctx: DeployContext, device: str, step: Deployment) -> DeviceOutcome | None:
    """The outcome of a device that refused the envelope which the broker has for it."""
    envelope = ctx.view.desired.get(ctx.model, {}).get(step.target, b"")
    if ctx.view.refusals and (event := ctx.view.refusals.get((device, digest_of(envelope)))):
        refusal = DeviceOutcome(device, DeviceState.FAILED, None, event.code, event.detail)
        return refusal if ctx.view.shows(step) else None
    return None


async def wait_until_back(
    ctx: DeployContext, back: Mapping[str, Deployment], timeout_s: float
) -> list[DeviceOutcome]:
    ends = time.monotonic() + timeout_s
    while True:
        await ctx.view.catch_up()
        began, devices = time.monotonic(), ctx.view.devices
        outcomes = [
            refusal_of(ctx, name, step)
            or device_outcome(devices[name], step, ctx.signer.ids, "serving")
            if name in devices
            else DeviceOutcome(name, DeviceState.OFFLINE)
            for name, step in sorted(back.items())
        ]
        if began > ends or not any(outcome.state == DeviceState.WAITING for outcome in outcomes):
            return outcomes
        await ctx.view.wait_for_change(began, ends)


async def abort_rollout(ctx: DeployContext, steps: Steps, waiting: Waiting) -> Outcome:
    """Halt a rollout because its operator says so."""
    step = steps.any_forward()
    assert step
    back = await publish_rollback(ctx, steps, BY_OPERATOR)
    devices = await wait_until_back(ctx, back, waiting.timeout_s) if waiting.until else []
    states = {device.state for device in devices}
    state = (
        "failed"
        if DeviceState.FAILED in states
        else "unconfirmed"
        if DeviceState.WAITING in states
        else "done"
    )
    desired = {(way.version, way.release) for way in back.values()}
    version, release = desired.pop() if len(desired) == 1 else (None, None)
    outcome = Outcome(
        state if waiting.until else "published",
        ctx.model,
        ctx.target,
        step.sequence + 1,
        version,
        release,
        tuple(devices),
    )
    if behind := next(
        (d for d in devices if d.state in (DeviceState.FAILED, DeviceState.WAITING)), None
    ):
        why = f"{behind.device} is not back: {behind.detail or behind.phase or 'it says nothing'}"
        raise DeploymentError(behind.code or Code.TIMEOUT, why, outcome)
    return outcome


async def clear_superseded(ctx: DeployContext) -> None:
    """Leave one deployment for the whole target, and none for each of its devices."""
    view, claims = ctx.view, ctx.claims()
    shown = dict(view.desired.get(ctx.model, {}))

    async def clear(target: str) -> None:
        if view.desired[ctx.model].get(target) == shown[target]:
            # Devices ignore a superseded step, so it is harmless if the ACL forbids clearing it.
            with contextlib.suppress(Rejected):
                await view.connection.retain(view.connection.topics.desired(target, ctx.model), b"")

    superseded = [
        target
        for target, claim in claims.items()
        if target in shown and is_superseded(claim.deployment, claims)
    ]
    await for_each(superseded, clear, at_once=64)
