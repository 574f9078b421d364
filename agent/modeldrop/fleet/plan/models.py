"""Comparing one model's entries with its deployments, and drafting those that must be signed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from modeldrop.fleet.broker.view import UnverifiedDeployment
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.deploy.draft import DeploymentBuilder
from modeldrop.fleet.plan.changes import Action, Change, counted, differences, named
from modeldrop.fleet.plan.file import Entry, at, entry_of
from modeldrop.fleet.plan.item import Item, change_of, refusals, table_of, version_of
from modeldrop.fleet.plan.ranking import Memberships, Position, outranked
from modeldrop.fleet.plan.releases import Releases
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.fleet.rollout.waves import winning_claim
from modeldrop.fleet.snapshot import unverified_by_target
from modeldrop.protocol.deployment import SERVE, WITHDRAW, Deployment, Ranked
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import ALL, narrowness

_SEQUENCE_GAP = 2
"""A rollout that halts uses the sequence after its own."""
_BELOW_EVERY_GROUP = -(2**64)


def standing(claims: Mapping[str, Ranked]) -> dict[str, Deployment]:
    """By target: the claims that serve or remove, and are no step of a rollout."""
    deployments = (claim.deployment for claim in claims.values())
    return {d.target: d for d in deployments if d.action != WITHDRAW and not d.is_step}


class ModelPlan:
    """The items of one model, from the lowest rank to the highest, and its withdrawals."""

    def __init__(
        self, ctx: DeployContext, entries: Sequence[Entry], memberships: Memberships, prune: bool
    ) -> None:
        self.ctx, self._memberships = ctx, memberships
        self._shown = unverified_by_target(ctx.view, ctx.model)
        # With no key at all, `plan` shows what the broker says, as `status` does.
        self._claims: Mapping[str, Ranked] = ctx.claims() if ctx.signer.trusted else self._shown
        self._rollouts, own = Steps.by_target(self._claims), standing(self._claims)
        listed = {entry.target for entry in entries}
        self._unlisted = {target: d for target, d in own.items() if target not in listed}
        self._ahead = ctx.view.differences(ctx.signer.trusted, ctx.model)
        lost = {d.target for d in own.values() if not ctx.view.shows(d)}
        lost |= {difference.target for difference in self._ahead}
        self._withdrawn: list[str] = []
        self.withdrawals: list[Deployment] = []
        self.changes: list[Change] = []
        self.notes: list[str] = []
        entries = [*entries, *(self._prune(listed) if prune else ())]
        follows = self._ranking_first(entries)
        self.items = [
            Item(
                replace(ctx, target=entry.target, follows=follows),
                entry,
                own.get(entry.target),
                entry.target in lost,
                self._rollouts.get(entry.target, Steps({}, {})),
            )
            for entry in sorted(entries, key=lambda entry: (entry.rank, entry.target))
        ]

    def _ranking_first(self, entries: Sequence[Entry]) -> dict[str, str]:
        """By device, its target with the highest rank. Unlike `_followed`, it needs no drafts."""
        ranks = {t: (True, narrowness(t), 0) for t, d in self._unlisted.items() if d.pin}
        ranks |= {entry.target: entry.rank for entry in entries}
        return {
            device.name: max(targets, key=ranks.__getitem__)
            for device in self.ctx.view.addressed(ALL)
            if (targets := [target for target in device.targets if target in ranks])
        }

    async def compare(self, releases: Releases, waves: bool) -> None:
        for item in self.items:
            if not item.entry.table.remove:
                step = item.steps.any_forward()
                with at(item.entry.place):
                    deployed = filter(None, [step, item.claim])
                    item.release = await releases.resolve(item.ctx, item.entry, deployed)
                if waves and item.entry.rollout and step and step.release == item.release.digest:
                    item.resumed = step
        self._draft(self._to_sign())
        followed = self._followed()
        self._refuse_ties()
        for item in self.items:
            item.in_waves = waves and self._needs_waves(item)
        self.changes = [
            *(change_of(i, followed) for i in reversed(self.items) if i.changes_something),
            *(self._withdrawal(d.target, followed) for d in self.withdrawals),
        ]
        self.notes = list(self._notes(followed))

    def _prune(self, listed: set[str]) -> Iterator[Entry]:
        """Withdraw a claim whose devices have another to follow, and otherwise remove the model."""
        unfinished = {target for target, steps in self._rollouts.items() if steps.forward}
        targets = (self._unlisted.keys() | unfinished) - listed
        groups = [target for target in listed if target.startswith("groups/")]
        for target in sorted(targets):
            in_a_group = target.startswith("devices/") and any(
                self._memberships.may_share(target, group) for group in groups
            )
            if in_a_group or (target != ALL and (ALL in listed or ALL in targets)):
                self._withdrawn.append(target)
            else:
                last = {"priority": _BELOW_EVERY_GROUP} if target.startswith("groups/") else {}
                yield entry_of(target, self.ctx.model, {"remove": True} | last, Path())
        self._unlisted = {}

    def _to_sign(self) -> list[Item]:
        positions = {}
        for item in self.items:
            kept = item.resumed or (None if item.is_lost else item.claim)
            sequence = kept.sequence if kept and not item.differences(kept) else None
            positions[item.entry.target] = Position(
                item.entry.target, item.entry.table.pin, sequence
            )
        unlisted = (Position(d.target, d.pin, d.sequence) for d in self._unlisted.values())
        rivals = outranked(positions.values(), unlisted, self._memberships)
        for item in self.items:
            item.outranked_by = rivals.get(item.entry.target)
        return [
            item
            for item in self.items
            if item.outranked_by or positions[item.entry.target].sequence is None
        ]

    def _draft(self, items: Sequence[Item]) -> None:
        """Sequences rise with rank, so that the highest can be published first."""
        withdrawing = [replace(self.ctx, target=target) for target in self._withdrawn]
        builders = [ctx.builder() for ctx in (*(item.ctx for item in items), *withdrawing)]
        by_age = sorted((c.deployment for c in self._claims.values()), key=lambda d: d.sequence)
        first = max([0, *(b.sequence for b in builders), *(d.sequence + 1 for d in by_age)])
        versions = {version: content for d in by_age for version, content in d.versions.items()}
        for item, builder in zip(items, builders, strict=False):
            if item.release and item.release.content:
                known = replace(builder, versions=builder.versions | versions)
                with at(item.entry.place):
                    versions = known.with_version(item.release.version, item.release.content)
        for number, builder in enumerate(builders):
            sequence = first + _SEQUENCE_GAP * number
            builder = replace(builder, sequence=sequence)
            if number < len(items):
                items[number].draft = _draft(items[number], builder, versions)
            else:
                self.withdrawals.append(builder.deployment(action=WITHDRAW))

    def _followed(self) -> dict[str, Deployment]:
        """The deployment that each device obeys afterwards, by the devices' own rule."""
        after = {target: c for target, c in self._claims.items() if not c.deployment.is_step}
        for item in self.items:
            whole = {"target": item.entry.target, "rollout": None}
            if new := item.draft or (item.resumed and item.resumed.model_copy(update=whole)):
                after[new.target] = UnverifiedDeployment(new, "")
        after |= {d.target: UnverifiedDeployment(d, "") for d in self.withdrawals}
        items, followed = {item.entry.target: item for item in self.items}, {}
        for device in self.ctx.view.addressed(ALL):
            if claim := winning_claim(device, after):
                followed[device.name] = claim.deployment
                if claim.deployment.target in items:
                    items[claim.deployment.target].devices.append(device)
        return followed

    def _refuse_ties(self) -> None:
        groups = {i.entry.target: i for i in self.items if i.entry.target.startswith("groups/")}
        for item in groups.values():
            for device in item.devices:
                for other in (groups[target] for target in device.targets if target in groups):
                    is_tie = other.entry.rank == item.entry.rank
                    if is_tie and other.fields.get("version") != item.fields.get("version"):
                        raise Rejected(
                            Code.CONFLICT,
                            f"{device.name} is in both {other.entry.place} and {item.entry.place}: "
                            "set `priority = 1` in the one that it is to follow",
                        )

    def _needs_waves(self, item: Item) -> bool:
        if item.resumed:
            return True
        if not (item.entry.rollout and item.release and item.is_new):
            return False
        reports = [device.models.get(self.ctx.model) for device in item.devices]
        served = [report.serving for report in reports if report and report.serving]
        if item.claim is None and any(
            (each.target, each.version) == (item.entry.target, item.release.version)
            for each in served
        ):
            return False  # It went through its waves before the broker lost it.
        has_it = sum(each.release == item.release.digest for each in served)
        return has_it < len(reports) or not self.ctx.view.addressed(item.entry.target)

    def _withdrawal(self, target: str, followed: Mapping[str, Deployment]) -> Change:
        moved: dict[str, list[str]] = {}
        for device in self.ctx.view.addressed(target):
            old, new = winning_claim(device, self._claims), followed.get(device.name)
            plan = old.deployment.rollout if old and old.deployment.is_step else None
            if old and (plan.target if plan else old.deployment.target) == target:
                after = f"{version_of(new)} of {new.target}" if new else "no claim"
                moved.setdefault(after, []).append(device.name)
        claim = standing(self._claims).get(target)
        return Change(
            target,
            self.ctx.model,
            Action.WITHDRAW,
            f"{version_of(claim)} is withdrawn" if claim else "rollout is withdrawn",
            differences(table_of(claim), {}) if claim else {},
            [f"{named(names)} will follow {after}" for after, names in moved.items()],
            sorted(name for names in moved.values() for name in names),
        )

    def _notes(self, followed: Mapping[str, Deployment]) -> Iterator[str]:
        model, listed = self.ctx.model, {item.entry.target for item in self.items}
        followers: dict[str, list[str]] = {}
        for name, deployment in followed.items():
            followers.setdefault(deployment.target, []).append(name)
        for target, d in sorted(self._unlisted.items()):
            if (names := followers.get(target)) or d.action == SERVE:
                who = f"it holds {counted(names)}" if names else "no known device follows it"
                what = f"{model} {version_of(d)}{', pinned,' * d.pin}"
                yield f"{target}: {what} is not in the file, and stays without --prune; {who}"
        for target, steps in self._rollouts.items():
            if (step := steps.any_forward()) and target not in {*listed, *self._withdrawn}:
                yield f"{target}: a rollout of {model} {step.version} is unfinished, and stays so"
        for difference in self._ahead:
            if difference.target not in {*listed, *self._withdrawn, *self._unlisted}:
                yield str(difference)
        if unknown := sorted(self._shown.keys() - self._claims.keys()):
            yield (
                f"{named(unknown)}: {model} is signed by another key, and is not taken into "
                "account: name that key with --trust"
            )
        for item in self.items:
            if item.claim and not item.changes_something:
                yield from refusals(item.claim, item.devices)


def _draft(item: Item, builder: DeploymentBuilder, versions: dict[str, str]) -> Deployment:
    with at(item.entry.place):
        return builder.deployment(
            history=builder.history(item.release.digest) if item.release else (),
            allow_interface_change=item.entry.options.allow_interface_change,
            versions=versions,
            **item.fields,
        )
