"""Carrying out a plan: check, upload, publish from the highest rank down, and wait.

Each step leaves a state from which the next plan finds what is left, so nothing is recorded.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from modeldrop.fleet.broker.rights import require_rights
from modeldrop.fleet.bundle.file import write_bundle
from modeldrop.fleet.deploy import publish
from modeldrop.fleet.deploy.confirm import (
    Confirmation,
    DeploymentError,
    DeviceOutcome,
    DeviceState,
    Outcome,
    Repair,
    Waiting,
    device_outcome,
)
from modeldrop.fleet.deploy.context import DeployContext, check_fleet
from modeldrop.fleet.manage.publish import Published, publish_and_wait
from modeldrop.fleet.plan.file import at
from modeldrop.fleet.plan.item import Item
from modeldrop.fleet.plan.models import ModelPlan
from modeldrop.fleet.plan.planning import Plan
from modeldrop.fleet.plan.releases import Blobs
from modeldrop.fleet.progress import Notice, ignore
from modeldrop.fleet.release.mirror import fill_mirror
from modeldrop.fleet.rollout import steps
from modeldrop.fleet.rollout.run import RolloutOptions, in_waves
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import sign
from modeldrop.protocol.topics import PROBE, narrowness

_HALTED = "the fleet file no longer names it"
_ELSEWHERE = (DeviceState.OUTRANKED, DeviceState.PINNED)


@dataclass
class Applied:
    outcomes: list[Outcome] = field(default_factory=list)
    errors: list[DeploymentError] = field(default_factory=list)
    settings: Published | None = None
    is_complete: bool = False
    """False if it stopped before it had published every change."""


async def apply(plan: Plan, waiting: Waiting) -> Applied:
    for item in _items(plan):
        with at(item.entry.place):
            await _check(item, waiting)
    settings = plan.settings.signed(check=True, ahead=waiting.until is None)
    connection, topics = plan.view.connection, plan.view.connection.topics
    if len(changes := plan.changes) > 1:  # An ACL must not refuse the second of two.
        probes = {topics.desired(change.target, PROBE) for change in changes if change.model}
        await require_rights(connection, sorted(probes))
    for version, envelope in plan.settings.lost_keys.items():
        await connection.retain(topics.trust(version), envelope)
    applied = await _Applying(plan, waiting).run()
    # Last, since they may move a device to another broker, or hold its updates.
    if settings and applied.is_complete:
        applied.settings = await publish_and_wait(plan.view, settings, waiting)
    return applied


def write_out(plan: Plan, path: Path) -> None:
    """Write what `apply` would publish to a bundle."""
    if item := next((item for item in _items(plan) if item.in_waves), None):
        raise Rejected(
            Code.BAD_INPUT,
            f"{item.entry.place}: waves are signed as they pass, so they cannot go into a file. "
            "With --no-waves the release goes to the whole target at once",
        )
    with write_bundle(path) as bundle:
        settings = (entry.envelope for entry in plan.settings.signed(check=False))
        for envelope in (*plan.settings.lost_keys.values(), *settings):
            bundle.add_document(envelope)
        for model in plan.models:
            for item in reversed(model.items):
                unfinished = item.steps.forward.values() if item.halts else ()
                for deployment in (
                    *(steps.rollback_step(s, _HALTED) for s in unfinished),
                    item.draft,
                ):
                    if deployment:
                        bundle.add_document(sign(deployment, *plan.signer.keys))
                if item.release and (built := item.release.built):
                    if item.uploads and not item.draft and item.claim:
                        bundle.add_document(plan.view.desired[item.claim.model][item.claim.target])
                    if item.uploads and item.entry.options.mirror_dir:
                        fill_mirror(built, item.entry.options.mirror_dir)
                    for digest in built.chunks.blobs if item.uploads or item.draft else ():
                        bundle.add_blob(built.chunks.read(digest))
            for withdrawal in model.withdrawals:
                bundle.add_document(sign(withdrawal, *plan.signer.keys))


def _items(plan: Plan) -> Iterator[Item]:
    return (item for model in plan.models for item in reversed(model.items))


async def _check(item: Item, waiting: Waiting) -> None:
    """Raise now what would otherwise stop `apply` halfway."""
    ctx = item.ctx
    if item.draft:
        sign(item.draft)  # which refuses one that is too large
        check_fleet(replace(ctx, notify=ignore))
    if not item.in_waves:
        return
    at_once = "With --no-waves the release goes to the whole target at once"
    if waiting.until is None:
        raise Rejected(Code.BAD_INPUT, f"waves are waited for, so --no-wait is refused. {at_once}")
    if not any(device.state == "online" for device in item.devices):
        raise Rejected(
            Code.NOT_FOUND,
            f"none of its devices is online to go first, so nothing was published. {at_once}",
        )
    if not item.steps.forward:
        await _roll_out(item, waiting, None, dry_run=True)


async def _roll_out(
    item: Item, waiting: Waiting, repair: Repair | None, dry_run: bool = False
) -> Outcome:
    ctx, plan, table = item.ctx, item.entry.rollout, item.entry.table
    whole = {"target": ctx.target, "versions": ctx.builder().versions}
    draft = item.draft or (item.resumed and item.resumed.model_copy(update=whole))
    assert plan and draft
    options = RolloutOptions(plan, waiting.timeout_s, table.min_devices, dry_run)
    return await in_waves(ctx, lambda _: draft, options, lambda _: contextlib.nullcontext(repair))


@contextlib.asynccontextmanager
async def _uploaded(item: Item) -> AsyncIterator[Repair | None]:
    ctx, release = item.ctx, item.release
    assert release and release.built
    built, is_damaged = release.built, release.blobs is Blobs.MISSING
    uploading = publish.release_uploaded(ctx, built, item.entry.options, sent_before=is_damaged)
    async with uploading as repair:
        if is_damaged:
            everything = list(built.chunks.blobs)
            await publish.upload(ctx.view.connection, ctx.model, built, everything, ctx.notify)
        yield repair


class _Applying:
    """Owns the deployments that are published and not yet confirmed."""

    def __init__(self, plan: Plan, waiting: Waiting) -> None:
        self._plan, self._waiting, self._result = plan, waiting, Applied()
        self._reached = {
            (item.entry.model, item.entry.target): {device.name for device in item.devices}
            for item in _items(plan)
        }
        self._repairs: dict[tuple[str, str | None], Repair | None] = {}
        self._unconfirmed: list[tuple[Confirmation, bytes, Repair | None]] = []

    async def run(self) -> Applied:
        async with contextlib.AsyncExitStack() as leases:
            await self._upload(leases)
            for model in self._plan.models:
                if not await self._publish_model(model):
                    return self._result
            self._result.is_complete = True
            self._expect_unchanged()
            await self._confirm()
        return self._result

    async def _upload(self, leases: contextlib.AsyncExitStack) -> None:
        """All of it first: a broker that refuses a blob then leaves every device as it was."""
        done = set()
        for item in _items(self._plan):
            key = item.entry.model, item.fields.get("release")
            if item.uploads and (place := (*key, item.entry.options.mirror_dir)) not in done:
                done.add(place)
                repair = await leases.enter_async_context(_uploaded(item))
                self._repairs[key] = repair or self._repairs.get(key)

    async def _publish_model(self, model: ModelPlan) -> bool:
        """False if a rollout has not passed. Entries below it would then reach its devices."""
        for item in reversed(model.items):
            if item.halts:
                await steps.publish_rollback(item.ctx, item.steps, _HALTED)
            if item.in_waves and not await self._pass_waves(item):
                return False
            # A resumed rollout ends with the sequence and the gates that it began with.
            if item.draft and (item.resumed or not item.in_waves):
                await self._publish(item.ctx, item.draft, item)
        # Last, so that their devices do not begin on a release that is about to be replaced.
        for withdrawal in model.withdrawals:
            await self._publish(replace(model.ctx, target=withdrawal.target), withdrawal, None)
        if model.changes:
            await steps.clear_superseded(model.ctx)
        return True

    async def _pass_waves(self, item: Item) -> bool:
        item.ctx.notify(Notice("wave", f"rolling out {item.entry.model} to {item.entry.target}"))
        try:
            self._record(await _roll_out(item, self._waiting, self._repair(item)))
        except DeploymentError as error:
            self._fail(error)
            await self._confirm()
            return False
        return True

    async def _publish(self, ctx: DeployContext, deployment: Deployment, item: Item | None) -> None:
        envelope = await publish.publish(ctx.view, ctx.signer, deployment)
        self._expect(ctx, deployment, envelope, item)

    def _expect_unchanged(self) -> None:
        """An earlier `apply` may have ended before its devices had taken what it published."""
        until = self._waiting.until
        for item in _items(self._plan):
            if until and (claim := item.claim) and not (item.draft or item.in_waves):
                states = {device_outcome(d, claim, None, until).state for d in item.devices}
                if states & {DeviceState.WAITING, DeviceState.FAILED}:
                    envelope = self._plan.view.desired.get(claim.model, {}).get(claim.target, b"")
                    self._expect(item.ctx, claim, envelope, item)

    def _expect(
        self, ctx: DeployContext, deployment: Deployment, envelope: bytes, item: Item | None
    ) -> None:
        left_out = {}
        if item:
            reached = self._reached[ctx.model, ctx.target]
            others = (d.name for d in ctx.view.addressed(ctx.target) if d.name not in reached)
            left_out = {name: DeviceOutcome(name, DeviceState.OUTRANKED) for name in others}
        confirmation = Confirmation(ctx.view, deployment, ctx.signer.ids, ctx.notify, left_out)
        self._unconfirmed.append((confirmation, envelope, self._repair(item) if item else None))

    async def _confirm(self) -> None:
        """The devices work side by side, so all deployments share one timeout."""

        async def confirm(confirmation: Confirmation, sent: bytes, repair: Repair | None) -> None:
            try:
                self._record(await confirmation.wait(sent, self._waiting, repair))
            except DeploymentError as error:
                self._fail(error)

        await publish.for_each(
            self._unconfirmed, lambda each: confirm(*each), len(self._unconfirmed)
        )
        self._result.outcomes.sort(key=lambda o: (o.model, -narrowness(o.target), o.target))

    def _repair(self, item: Item) -> Repair | None:
        return self._repairs.get((item.entry.model, item.fields.get("release")))

    def _record(self, outcome: Outcome) -> None:
        """Each device is listed only under the entry that it follows."""
        if (reached := self._reached.get((outcome.model, outcome.target))) is not None:
            devices = (
                d for d in outcome.devices if d.device in reached or d.state not in _ELSEWHERE
            )
            outcome = replace(outcome, devices=tuple(devices))
        if outcome.state == "done" and not outcome.devices:
            outcome = replace(outcome, state="published")
        self._result.outcomes.append(outcome)

    def _fail(self, error: DeploymentError) -> None:
        self._record(error.outcome)
        self._result.errors.append(error)
