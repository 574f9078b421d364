"""push, rollback, remove and withdraw: each signs one deployment and waits for the devices."""

from modeldrop.fleet.deploy import preflight, publish
from modeldrop.fleet.deploy.confirm import Confirmation, Outcome, Repair, Waiting
from modeldrop.fleet.deploy.context import DeployContext, rollback_command
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.fleet.rollout import steps
from modeldrop.fleet.rollout.waves import winning_claim
from modeldrop.protocol.deployment import REMOVE, WITHDRAW, Deployment, Gates
from modeldrop.protocol.errors import Code, Rejected, Unavailable


async def publish_and_confirm(
    ctx: DeployContext, deployment: Deployment, waiting: Waiting, repair: Repair | None = None
) -> Outcome:
    if unfinished := steps.Steps.read(ctx).any_forward():
        ctx.note(f"this ends the unfinished rollout of version {unfinished.version}")
    confirmation = Confirmation(ctx.view, deployment, ctx.signer.id, ctx.notify)
    envelope = await publish.publish(ctx.view, ctx.signer, deployment)
    await steps.clear_superseded(ctx)
    current = ctx.builder().current
    if current and deployment.action != WITHDRAW and current.deployment != deployment:
        other = current.deployment
        ctx.note(f"{'a pin' if other.pin else 'a newer push'} on {other.target} outranks this one")
    return await confirmation.wait(envelope, waiting, repair)


async def push(
    ctx: DeployContext, inputs: ReleaseInputs, deploy_options: DeploymentOptions, waiting: Waiting
) -> Outcome:
    async with (
        preflight.checked_release(ctx, inputs, deploy_options) as built,
        publish.release_uploaded(ctx, built, deploy_options) as repair,
    ):
        return await publish_and_confirm(
            ctx, preflight.deployment_of(ctx, built, deploy_options), waiting, repair
        )


async def rollback(ctx: DeployContext, version: str | None, pin: bool, waiting: Waiting) -> Outcome:
    if version is None and (problem := ctx.view.problem):
        raise Unavailable(
            Code.INCOMPLETE_LISTING,
            f"name a version (--to), since an unfinished rollout may be out of sight: {problem}",
        )
    unfinished = steps.Steps.read(ctx)
    if unfinished.forward and version is None:
        if pin:
            raise Rejected(Code.CONFLICT, "a rollout is unfinished: to pin, name a version (--to)")
        return await steps.abort_rollout(ctx, unfinished, waiting)
    current, builder = ctx.wanted().deployment, ctx.builder()
    if version is None:
        _check_no_halt_is_meant(ctx, unfinished, current)
    # A version that is asked for by name may be the present one, which ends a rollout or pins it.
    history = [
        past
        for past in builder.releases()[1 if version is None else 0 :]
        if past.release not in builder.failed
    ]
    position = next((n for n, past in enumerate(history) if version in (None, past.version)), None)
    if position is None:
        known = ", ".join(p.version for p in history if p.release != current.release) or "none"
        wanted = f"version {version}" if version else "earlier release"
        raise Rejected(
            Code.NOT_FOUND,
            f"{ctx.model} on {ctx.target} has no {wanted} to go back to (earlier: {known})",
        )
    past = history[position]
    since = max(d.gates.interface_since for d in (current, *unfinished.forward.values()))
    deployment = builder.deployment(
        release=past.release,
        version=past.version,
        mirror=past.mirror,
        history=tuple(history[position + 1 :]),
        pin=pin or (current.pin and current.target == ctx.target),
        # No probation: it has served before, and must not fall back to the release it replaces.
        gates=Gates(probation_s=0),
        allow_interface_change=past.sequence < max(since, builder.interface_since),
    )
    return await publish_and_confirm(ctx, deployment, waiting)


def _check_no_halt_is_meant(ctx: DeployContext, own: steps.Steps, current: Deployment) -> None:
    """Refuse a rollback that was probably meant to halt a rollout.

    Just after a halt, or with the wrong target, it would roll back the good release too.
    """
    further = f"To go back from version {current.version}, name a version (--to)"
    if halt := own.halt():
        raise Rejected(
            Code.CONFLICT,
            f"the rollout of version {halt.version} has halted, and is rolled back. {further}",
        )
    addressed = {device.name for device in ctx.view.addressed(ctx.target)}
    for target, other in steps.Steps.by_target(ctx.claims()).items():
        if addressed & other.forward.keys():
            raise Rejected(
                Code.CONFLICT,
                f"a rollout to {target} is unfinished: `{rollback_command(ctx.model, target)}` "
                f"halts it. {further}",
            )


async def remove(ctx: DeployContext, pin: bool, waiting: Waiting) -> Outcome:
    reported = any(ctx.model in device.models for device in ctx.view.addressed(ctx.target))
    if not (reported or ctx.view.desired.get(ctx.model)):
        raise Rejected(Code.NOT_FOUND, f"there is no model named {ctx.model}")
    return await publish_and_confirm(ctx, ctx.builder().deployment(action=REMOVE, pin=pin), waiting)


async def withdraw(ctx: DeployContext, waiting: Waiting) -> Outcome:
    own = ctx.claims().get(ctx.target)
    withdrawn = own and own.deployment.action == WITHDRAW
    if withdrawn or ctx.target not in ctx.view.desired.get(ctx.model, {}):
        raise Rejected(Code.NOT_FOUND, f"{ctx.target} has no claim on {ctx.model} to withdraw")
    outcome = await publish_and_confirm(ctx, ctx.builder().deployment(action=WITHDRAW), waiting)
    claims = ctx.claims()
    if not any(winning_claim(device, claims) for device in ctx.view.addressed(ctx.target)):
        ctx.note("no other claim stands, so devices keep what they serve; `remove` takes it away")
    return outcome
