"""push, rollback, remove and withdraw: each signs a deployment for each of its targets."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from modeldrop.fleet.broker.rights import require_rights
from modeldrop.fleet.deploy import preflight, publish
from modeldrop.fleet.deploy.confirm import (
    Confirmation,
    DeploymentError,
    Outcome,
    Repair,
    Waiting,
    all_confirmed,
)
from modeldrop.fleet.deploy.context import (
    DeployContext,
    rollback_command,
    wait_for_a_device,
    wait_for_held,
)
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.fleet.rollout import steps
from modeldrop.fleet.rollout.waves import winning_claim
from modeldrop.fleet.unpublished import write_or_plan
from modeldrop.protocol.deployment import REMOVE, WITHDRAW, Deployment, Gates, is_superseded
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.topics import PROBE

_NAME_A_RELEASE = (
    "Name a version that `history` lists (--to), push the release that you want, or name the key "
    "that signed it (--trust)"
)


async def publish_and_confirm(
    ctx: DeployContext, deployment: Deployment, waiting: Waiting, repair: Repair | None = None
) -> Outcome:
    return await _publish_all(ctx, [deployment], waiting, repair)


async def send(ctx: DeployContext, deployments: Sequence[Deployment], waiting: Waiting) -> Outcome:
    """Publish, write or only show deployments that need no upload."""
    if not ctx.mode.publishes:
        return await write_or_plan(ctx, deployments)
    await require_every_target(ctx)
    return await _publish_all(ctx, deployments, waiting)


async def require_every_target(ctx: DeployContext) -> None:
    """Devices act on a deployment at once, so an ACL must not refuse the second of two."""
    if ctx.more_targets:
        connection = ctx.view.connection
        topics = (connection.topics.desired(one.target, PROBE) for one in ctx.each())
        await require_rights(connection, topics)


async def _publish_all(
    ctx: DeployContext,
    deployments: Sequence[Deployment],
    waiting: Waiting,
    repair: Repair | None = None,
) -> Outcome:
    published: list[tuple[Deployment, bytes]] = []
    for deployment in deployments:
        one = replace(ctx, target=deployment.target)
        if unfinished := steps.Steps.read(one).any_forward():
            ctx.note(f"this ends the unfinished rollout of version {unfinished.version}")
        try:
            published.append((deployment, await publish.publish(ctx.view, ctx.signer, deployment)))
        except ModeldropError:
            if published:
                ctx.note(f"it is published only for {', '.join(d.target for d, _ in published)}")
            raise
        current = one.builder().current
        if current and deployment.action != WITHDRAW and current.deployment not in deployments:
            what = "a pin" if current.deployment.pin else "a newer push"
            ctx.note(f"{what} on {current.deployment.target} outranks this one")
    await steps.clear_superseded(ctx)
    return await all_confirmed(
        Confirmation(ctx.view, deployment, ctx.signer.ids, ctx.notify).wait(sent, waiting, repair)
        for deployment, sent in published
    )


async def push(
    ctx: DeployContext, inputs: ReleaseInputs, deploy_options: DeploymentOptions, waiting: Waiting
) -> Outcome:
    async with preflight.checked_release(ctx, inputs, deploy_options) as built:

        def drafts() -> list[Deployment]:
            return [preflight.deployment_of(one, built, deploy_options) for one in ctx.each()]

        if not ctx.mode.publishes:
            if ctx.mode.out and deploy_options.mirror_dir:
                await publish.put_in_mirror(ctx, built, deploy_options)
            return await write_or_plan(ctx, drafts(), built)
        await require_every_target(ctx)
        async with publish.release_uploaded(ctx, built, deploy_options) as repair:
            return await _publish_all(ctx, drafts(), waiting, repair)


async def rollback(ctx: DeployContext, version: str | None, pin: bool, waiting: Waiting) -> Outcome:
    if version is None and ctx.online and (problem := ctx.view.problem):
        raise Unavailable(
            Code.INCOMPLETE_LISTING,
            f"name a version (--to), since an unfinished rollout may be out of sight: {problem}",
        )
    for one in ctx.each():
        if version is None and (unfinished := steps.Steps.read(one)).forward:
            return await _halt(ctx, one.target, unfinished, pin, waiting)
    if version is None and waiting.until and ctx.mode.publishes:
        await wait_for_a_device(ctx, waiting.timeout_s)
    deployments = [_going_back(one, version, pin) for one in ctx.each()]
    _check_targets_agree(ctx, deployments)
    try:
        return await _send_back(ctx, deployments, waiting)
    except DeploymentError as error:
        if version is not None:
            raise
        deployments = await _going_back_again(ctx, deployments, pin, error)
    return await _send_back(ctx, deployments, waiting)


async def _going_back_again(
    ctx: DeployContext, sent: Sequence[Deployment], pin: bool, error: DeploymentError
) -> list[Deployment]:
    """A restored broker may show devices as online before they are back with what it has lost."""
    await wait_for_held(ctx)
    differences = ctx.view.differences(ctx.signer.trusted, ctx.model)
    if unverified := ctx.unverified_differences():
        why = f"{unverified[0]}, which stays in service. {_NAME_A_RELEASE}"
        raise DeploymentError(Code.CONFLICT, why, error.outcome)
    if not (lost := {d.target: d for d in differences if d.target in ctx.targets and d.claim}):
        raise error
    for difference in lost.values():
        ctx.note(f"{difference}, which it had lost; this now goes back from that")
    try:
        return [
            _going_back(one, None, pin) if one.target in lost else deployment
            for one, deployment in zip(ctx.each(), sent, strict=True)
        ]
    except Rejected as refusal:
        raise DeploymentError(refusal.code, refusal.message, error.outcome) from None


def _check_targets_agree(ctx: DeployContext, deployments: Sequence[Deployment]) -> None:
    first: dict[str, Deployment] = {}
    for d in deployments:
        for device in ctx.view.addressed(d.target):
            if (other := first.setdefault(device.name, d)).release != d.release:
                raise Rejected(
                    Code.CONFLICT,
                    f"nothing was published: {device.name} would go back to version "
                    f"{other.version} by {other.target}, and to {d.version} by {d.target}. Roll "
                    "back one target at a time, or name a version (--to)",
                )


async def _send_back(
    ctx: DeployContext, deployments: Sequence[Deployment], waiting: Waiting
) -> Outcome:
    if ctx.online and ctx.view.differences(ctx.signer.trusted, ctx.model):
        await asyncio.gather(*(_note_lost_files(ctx, each) for each in deployments))
    return await send(ctx, deployments, waiting)


async def _halt(
    ctx: DeployContext, target: str, unfinished: steps.Steps, pin: bool, waiting: Waiting
) -> Outcome:
    if pin:
        raise Rejected(Code.CONFLICT, "a rollout is unfinished: to pin, name a version (--to)")
    if ctx.more_targets:
        raise Rejected(
            Code.CONFLICT,
            f"a rollout to {target} is unfinished: halt it first, with "
            f"`{rollback_command(ctx.model, target)}`, or name a version (--to)",
        )
    step = unfinished.any_forward()
    assert step
    ctx.note(f"this halts the unfinished rollout of version {step.version}")
    if ctx.mode.publishes:
        return await steps.abort_rollout(ctx, unfinished, waiting)
    back = [steps.rollback_step(each, steps.BY_OPERATOR) for each in unfinished.forward.values()]
    return replace(await write_or_plan(ctx, back), target=target, waves=())


def _going_back(ctx: DeployContext, version: str | None, pin: bool) -> Deployment:
    if version is None and (differences := ctx.unverified_differences()):
        raise Rejected(
            Code.CONFLICT,
            f"nothing was published, since the release before the one that serves is not known. "
            f"{differences[0]}. {_NAME_A_RELEASE}",
        )
    unfinished, current, builder = steps.Steps.read(ctx), ctx.wanted().deployment, ctx.builder()
    if version is None:
        _check_no_halt_is_meant(ctx, unfinished, current)
        builder = builder if ctx.mode.outrank else builder.next_after(ctx.view, ctx.signer)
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
    return builder.deployment(
        release=past.release,
        version=past.version,
        mirror=past.mirror,
        history=tuple(history[position + 1 :]),
        pin=pin or (current.pin and current.target == ctx.target),
        rollback=True,
        # No probation: it has served before, and must not fall back to the release it replaces.
        gates=Gates(probation_s=0),
        allow_interface_change=past.sequence < max(since, builder.interface_since),
    )


async def _note_lost_files(ctx: DeployContext, deployment: Deployment) -> None:
    """A broker that has lost deployments has probably lost their blobs too."""
    assert deployment.release
    connection, releases = ctx.view.connection, [deployment.release]
    if not (deployment.mirror or await publish.already_there(connection, ctx.model, releases)):
        ctx.note(
            f"the broker lacks the files of version {deployment.version}. A device that still "
            "stores them goes back now, and the others once you push that version again"
        )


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
    reported = any(ctx.model in device.models for device in ctx.devices())
    if ctx.online and not (reported or ctx.view.desired.get(ctx.model)):
        raise Rejected(Code.NOT_FOUND, f"there is no model named {ctx.model}")
    removals = [one.builder().deployment(action=REMOVE, pin=pin) for one in ctx.each()]
    return await send(ctx, removals, waiting)


async def withdraw(ctx: DeployContext, waiting: Waiting) -> Outcome:
    for one in ctx.each():
        if ctx.online and not _has_a_claim(one):
            raise Rejected(Code.NOT_FOUND, f"{one.target} has no claim on {ctx.model} to withdraw")
    withdrawals = [one.builder().deployment(action=WITHDRAW) for one in ctx.each()]
    outcome = await send(ctx, withdrawals, waiting)
    claims = ctx.claims()
    if ctx.mode.publishes and not any(winning_claim(device, claims) for device in ctx.devices()):
        ctx.note("no other claim stands, so devices keep what they serve; `remove` takes it away")
    return outcome


def _has_a_claim(ctx: DeployContext) -> bool:
    """A device's word is enough here, since a withdrawal takes nothing from what it says."""
    if any(difference.target == ctx.target for difference in ctx.unverified_differences()):
        return True
    if own := ctx.claims().get(ctx.target):
        d = own.deployment
        return d.action != WITHDRAW and not is_superseded(d, ctx.claims())
    return ctx.target in ctx.view.desired.get(ctx.model, {})
