"""Giving the release that one target has proved to another. Nothing is uploaded."""

import contextlib
from dataclasses import replace

from modeldrop.fleet import commands
from modeldrop.fleet.deploy import preflight
from modeldrop.fleet.deploy.confirm import DeviceState, Outcome, Waiting, device_outcome, in_states
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.rollout import run
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.status import Serving


async def promote(
    ctx: DeployContext,
    canary: str,
    allow_interface_change: bool,
    how: Waiting | run.RolloutOptions,
) -> Outcome:
    if canary in ctx.targets:
        raise Rejected(Code.BAD_INPUT, f"{canary} cannot be promoted to itself")
    ctx.view.require_complete()
    source = replace(ctx, target=canary, more_targets=())
    proved = source.wanted().deployment
    serving = _proved_serving(source, proved)
    if not allow_interface_change:
        for one in ctx.each():
            preflight.check_interface(one, serving.model_dump(), but=proved.release)
    if proved.pin:
        ctx.note(f"{proved.target} stays pinned; `withdraw` lets it follow {ctx.target}")

    def draft(one: DeployContext) -> Deployment:
        assert proved.release
        builder = one.builder()
        return builder.deployment(
            **proved.model_dump(
                include={"release", "version", "mirror", "spread_s", "annotations"}
            ),
            history=builder.history(proved.release),
            gates=proved.gates,
            allow_interface_change=allow_interface_change,
        )

    if isinstance(how, Waiting):
        return await commands.send(ctx, [draft(one) for one in ctx.each()], how)
    return await run.in_waves(ctx, draft, how, lambda _: contextlib.nullcontext())


def _proved_serving(source: DeployContext, deployment: Deployment) -> Serving:
    """What a canary serves. Raises unless one has passed, and none that is online has not."""
    devices = source.view.addressed(source.target)
    outcomes = [
        device_outcome(device, deployment, source.signer.ids, "active") for device in devices
    ]
    unproved = f"{source.target} has not proved version {deployment.version} of {source.model}"
    if doubts := in_states(outcomes, DeviceState.FAILED) or in_states(
        outcomes, DeviceState.WAITING
    ):
        first = doubts[0]
        words = [first.phase or "it has not taken it", first.code and first.detail]
        why = ": ".join(filter(None, [first.device, *words]))
        raise Rejected(first.code or Code.CONFLICT, f"{unproved}; {why}")
    for device, outcome in zip(devices, outcomes, strict=True):
        passed = outcome.state == DeviceState.DONE and device.state == "online"
        if passed and (serving := device.models[source.model].serving):
            return serving
    raise Rejected(Code.CONFLICT, f"{unproved}: none of its online devices serves that")
