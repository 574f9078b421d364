"""Giving the release that one target has proved to another. Nothing is uploaded."""

import contextlib
from dataclasses import replace

from modeldrop.fleet.deploy import commands, preflight
from modeldrop.fleet.deploy.confirm import Outcome, Waiting, among, judge
from modeldrop.fleet.deploy.context import Desk
from modeldrop.fleet.rollout import run
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.status import Serving


async def promote(
    work: Desk, canary: str, allow_interface_change: bool, how: Waiting | run.Order
) -> Outcome:
    if canary == work.target:
        raise Rejected(Code.BAD_INPUT, f"{canary} cannot be promoted to itself")
    work.view.require_whole()
    source = replace(work, target=canary)
    proved = source.wanted().deployment
    serving = _proof(source, proved)
    if not allow_interface_change:
        preflight.check_interface(work, serving.model_dump(), but=proved.release)
    if proved.pin:
        work.note(f"{proved.target} stays pinned; `withdraw` lets it follow {work.target}")

    def draft() -> Deployment:
        assert proved.release
        lineage = work.lineage()
        return lineage.deployment(
            **proved.model_dump(
                include={"release", "version", "mirror", "spread_s", "annotations"}
            ),
            history=lineage.history(proved.release),
            gates=proved.gates,
            allow_interface_change=allow_interface_change,
        )

    if isinstance(how, Waiting):
        return await commands.conclude(work, draft(), how)
    return await run.in_waves(work, draft, how, lambda _: contextlib.nullcontext())


def _proof(source: Desk, deployment: Deployment) -> Serving:
    """What a canary serves. Raises unless one has passed, and none that is online has not."""
    devices = source.view.addressed(source.target)
    outcomes = [judge(device, deployment, source.signer.id, "active") for device in devices]
    unproved = f"{source.target} has not proved version {deployment.version} of {source.model}"
    if doubts := among(outcomes, "failed") or among(outcomes, "waiting"):
        first = doubts[0]
        words = [first.phase or "it has not taken it", first.code and first.detail]
        why = ": ".join(filter(None, [first.device, *words]))
        raise Rejected(first.code or Code.CONFLICT, f"{unproved}; {why}")
    for device, outcome in zip(devices, outcomes, strict=True):
        passed = outcome.state == "done" and device.state == "online"
        if passed and (serving := device.models[source.model].serving):
            return serving
    raise Rejected(Code.CONFLICT, f"{unproved}: none of its online devices serves that")
