"""push, rollback, remove and withdraw: each signs one deployment and waits for the devices."""

from modeldrop.fleet.deploy import preflight, publish
from modeldrop.fleet.deploy.confirm import Confirmation, Outcome, Repair, Waiting
from modeldrop.fleet.deploy.context import Desk, rollback_command
from modeldrop.fleet.deploy.options import Terms
from modeldrop.fleet.release.build import Contents
from modeldrop.fleet.rollout import steps
from modeldrop.fleet.rollout.waves import obeyed
from modeldrop.protocol.deployment import REMOVE, WITHDRAW, Deployment, Gates
from modeldrop.protocol.errors import Code, Rejected


async def conclude(
    work: Desk, deployment: Deployment, waiting: Waiting, repair: Repair | None = None
) -> Outcome:
    if unfinished := steps.Steps.read(work).any_forward():
        work.note(f"this ends the unfinished rollout of version {unfinished.version}")
    confirmation = Confirmation(work.view, deployment, work.signer.id, work.notify)
    envelope = await publish.publish(work.view, work.signer, deployment)
    await steps.clear_spent(work)
    current = work.lineage().current
    if current and deployment.action != WITHDRAW and current.deployment != deployment:
        other = current.deployment
        work.note(f"{'a pin' if other.pin else 'a newer push'} on {other.target} outranks this one")
    return await confirmation.wait(envelope, waiting, repair)


async def push(work: Desk, contents: Contents, terms: Terms, waiting: Waiting) -> Outcome:
    async with (
        preflight.packed_for(work, contents, terms) as packed,
        preflight.uploaded(work, packed, terms) as repair,
    ):
        return await conclude(work, preflight.deployment_of(work, packed, terms), waiting, repair)


async def rollback(work: Desk, version: str | None, pin: bool, waiting: Waiting) -> Outcome:
    unfinished = steps.Steps.read(work)
    if unfinished.forward and version is None:
        if pin:
            raise Rejected(Code.CONFLICT, "a rollout is unfinished: to pin, name a version (--to)")
        return await steps.call_off(work, unfinished, waiting)
    current, lineage = work.wanted().deployment, work.lineage()
    if version is None:
        _check_no_halt_is_meant(work, unfinished, current)
    # A version that is asked for by name may be the present one, which ends a rollout or pins it.
    history = [
        past
        for past in lineage.releases()[1 if version is None else 0 :]
        if past.release not in lineage.failed
    ]
    position = next((n for n, past in enumerate(history) if version in (None, past.version)), None)
    if position is None:
        known = ", ".join(p.version for p in history if p.release != current.release) or "none"
        wanted = f"version {version}" if version else "earlier release"
        raise Rejected(
            Code.NOT_FOUND,
            f"{work.model} on {work.target} has no {wanted} to go back to (earlier: {known})",
        )
    past = history[position]
    since = max(d.gates.interface_since for d in (current, *unfinished.forward.values()))
    deployment = lineage.deployment(
        release=past.release,
        version=past.version,
        mirror=past.mirror,
        history=tuple(history[position + 1 :]),
        pin=pin or (current.pin and current.target == work.target),
        # It has served before, and the release that it replaces is no yardstick for it.
        gates=Gates(probation_s=0),
        allow_interface_change=past.sequence < max(since, lineage.interface_since),
    )
    return await conclude(work, deployment, waiting)


def _check_no_halt_is_meant(work: Desk, own: steps.Steps, current: Deployment) -> None:
    """Whoever comes a moment late, or names the wrong target, would lose the good release too."""
    further = f"To go back from version {current.version}, name a version (--to)"
    if halt := own.halt():
        raise Rejected(
            Code.CONFLICT,
            f"the rollout of version {halt.version} has halted, and is rolled back. {further}",
        )
    addressed = {device.name for device in work.view.addressed(work.target)}
    for target, other in steps.Steps.by_target(work.claims()).items():
        if addressed & other.forward.keys():
            raise Rejected(
                Code.CONFLICT,
                f"a rollout to {target} is unfinished: `{rollback_command(work.model, target)}` "
                f"halts it. {further}",
            )


async def remove(work: Desk, pin: bool, waiting: Waiting) -> Outcome:
    reported = any(work.model in device.models for device in work.view.addressed(work.target))
    if not (reported or work.view.desired.get(work.model)):
        raise Rejected(Code.NOT_FOUND, f"there is no model named {work.model}")
    return await conclude(work, work.lineage().deployment(action=REMOVE, pin=pin), waiting)


async def withdraw(work: Desk, waiting: Waiting) -> Outcome:
    own = work.claims().get(work.target)
    withdrawn = own and own.deployment.action == WITHDRAW
    if withdrawn or work.target not in work.view.desired.get(work.model, {}):
        raise Rejected(Code.NOT_FOUND, f"{work.target} has no claim on {work.model} to withdraw")
    outcome = await conclude(work, work.lineage().deployment(action=WITHDRAW), waiting)
    claims = work.claims()
    if not any(obeyed(device, claims) for device in work.view.addressed(work.target)):
        work.note("no other claim stands, so devices keep what they serve; `remove` takes it away")
    return outcome
