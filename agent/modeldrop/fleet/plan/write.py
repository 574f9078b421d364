"""Writing the fleet file of a fleet that exists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit

from modeldrop.fleet.broker.view import View
from modeldrop.fleet.deploy.context import DeployContext, wait_for_held
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.manage.authority import NAME_THE_ADMINS
from modeldrop.fleet.plan.changes import named, toml_value
from modeldrop.fleet.plan.file import FORMAT, RELEASES, at, table_name
from modeldrop.fleet.plan.item import table_of
from modeldrop.fleet.plan.models import standing
from modeldrop.fleet.plan.planning import model_names
from modeldrop.fleet.plan.ranking import Memberships, Position, outranked
from modeldrop.fleet.plan.settings import FleetSettings
from modeldrop.fleet.plan.stored import save_release
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.topics import ALL, narrowness


async def write_fleet_file(view: View, signer: Signer, path: Path, notify: Notify) -> int:
    """Also copies the releases into the folder beside it. Returns how many tables it wrote."""
    if path.exists():
        raise Rejected(Code.CONFLICT, f"{path} exists, and is never overwritten")
    if not signer.trusted:
        raise Rejected(
            Code.BAD_KEY,
            "`apply` would sign what this writes, so it must be verified: name the fleet's keys "
            "with --trust or --key",
        )
    memberships = Memberships({device.name: device.targets for device in view.addressed(ALL)})
    contexts = [
        DeployContext(view, signer, ALL, name, notify) for name in sorted(model_names(view))
    ]
    for ctx in contexts:
        await wait_for_held(ctx)
    found = [(ctx, *each) for ctx in contexts for each in _tables(ctx, memberships)]
    folder, saved, tables = path.parent / RELEASES, set(), []
    for ctx, target, table in found:
        tables.append((target, table_name(target, "models", ctx.model), table))
        if (release := table.get("release")) and "mirror" not in table and release not in saved:
            saved.add(release)
            await _save(ctx, release, table["version"], folder)
    settings = FleetSettings(view, signer.keys)
    in_use = {target: each.values for target, each in settings.documents.items() if each.values}
    if settings.is_verified:
        tables += [(t, table_name(t, "settings"), values) for t, values in in_use.items()]
    elif in_use:
        notify(Notice("note", f"the settings are left out: {NAME_THE_ADMINS}"))
    if saved:  # A label file's line ends are part of its digest.
        (folder / ".gitattributes").write_text("* -text\n")
    tables.sort(key=lambda each: (narrowness(each[0]), each[1]))
    text = "".join(f"\n{name}\n{_lines(table)}" for _, name, table in tables)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(f"format = {FORMAT}\n{text}")
    return len(tables)


def _tables(ctx: DeployContext, memberships: Memberships) -> Iterator[tuple[str, dict[str, Any]]]:
    claims = ctx.claims()
    if unknown := sorted(ctx.view.desired.get(ctx.model, {}).keys() - claims.keys()):
        ctx.note(f"{ctx.model} on {named(unknown)} is left out: name its key with --trust")
    for difference in ctx.view.differences(ctx.signer.trusted, ctx.model):
        ctx.note(f"{difference}; the file has {'that' if difference.claim else 'the former'}")
    for target, steps in Steps.by_target(claims).items():
        if steps.forward:
            raise Rejected(
                Code.CONFLICT,
                f"the rollout of {ctx.model} to {target} is unfinished: finish or halt it first",
            )
    own, versions = standing(claims), ctx.builder().versions
    ranked = sorted(own.values(), key=lambda d: (d.pin, narrowness(d.target), d.sequence))
    # In the file a narrower entry wins, so one that has lost to a wider and newer must stay out.
    kept: list[Position] = []
    wider: list[Position] = []
    for d in ranked:
        position = Position(d.target, d.pin, d.sequence)
        if rival := outranked([position], wider, memberships).get(d.target):
            ctx.note(f"{ctx.model} on {d.target} is left out, since {rival} has a newer one")
            continue
        kept.append(position)
        wider += [] if d.target.startswith("devices/") else [position]
    groups = [position.target for position in kept if position.target.startswith("groups/")]
    for target, *_ in kept:
        table = table_of(own[target])
        if content := versions.get(table.get("version", "")):
            table["content"] = content
        if target in groups and any(memberships.share(target, g) for g in groups if g != target):
            table["priority"] = groups.index(target)
        yield target, table


async def _save(ctx: DeployContext, release: str, version: str, folder: Path) -> None:
    try:
        with at(f"{ctx.model} {version}"):
            await save_release(ctx.view.connection, ctx.model, release, folder)
    except Unavailable as error:
        if error.code not in (Code.BLOB_MISSING, Code.BLOB_CORRUPT):
            raise
        ctx.note(f"{ctx.model} {version} is not whole on the broker: give its entry `files`")


def _lines(table: dict[str, Any]) -> str:
    return "".join(f"{tomlkit.key(k).as_string()} = {toml_value(v)}\n" for k, v in table.items())
