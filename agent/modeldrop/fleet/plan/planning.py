"""Comparing a whole fleet file with the broker. It publishes nothing."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.deploy.context import DeployContext, wait_for_held
from modeldrop.fleet.deploy.mode import DeployMode
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.deploy.targets import nearest_target
from modeldrop.fleet.manage.authority import NAME_THE_ADMINS
from modeldrop.fleet.plan.changes import Action, Change
from modeldrop.fleet.plan.file import RELEASES, Entry, FleetFile
from modeldrop.fleet.plan.models import ModelPlan
from modeldrop.fleet.plan.ranking import Memberships
from modeldrop.fleet.plan.releases import Releases
from modeldrop.fleet.plan.settings import FleetSettings, SettingsPlan
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.signing import SigningKey
from modeldrop.protocol.topics import ALL, group_target

_MAX_HINTS = 20


@dataclass(frozen=True)
class Choices:
    prune: bool = False
    waves: bool = True
    read_blobs: bool = True
    outrank: int = 0


@dataclass(frozen=True)
class Plan:
    view: View
    signer: Signer
    models: list[ModelPlan]
    settings: SettingsPlan

    @property
    def changes(self) -> list[Change]:
        return [
            *(change for model in self.models for change in model.changes),
            *self.settings.changes,
        ]

    @property
    def notes(self) -> list[str]:
        return [*(note for model in self.models for note in model.notes), *self.settings.notes]


@contextlib.asynccontextmanager
async def open_fleet(
    config: Config, keys: list[SigningKey], file: FleetFile | None = None
) -> AsyncIterator[tuple[View, Signer]]:
    """Refuses a listing that may be cut short, in which a claim would seem to be missing."""
    targets = file.targets if file else ()
    async with (
        connect(config) as connection,
        watch(connection, overview=True, targets=targets) as view,
    ):
        view.require_complete()
        yield view, Signer.of(keys, load_trusted_keys(config.trust)).within(view)


@contextlib.asynccontextmanager
async def planned(
    config: Config, keys: list[SigningKey], file: FleetFile, choices: Choices, notify: Notify
) -> AsyncIterator[Plan]:
    """The releases that had to be built last until the block ends."""
    entries: dict[str, list[Entry]] = {}
    for entry in file.entries:
        entries.setdefault(entry.model, []).append(entry)
    if config.models:  # These are read by name, and the file's must be among them.
        config = config.model_copy(update={"models": tuple({*config.models, *entries})})
    async with (
        open_fleet(config, keys, file) as (view, signer),
        contextlib.AsyncExitStack() as resources,
    ):
        if not signer.trusted:
            notify(Notice("note", "with no --trust or --key, deployments are not verified"))
        releases = Releases(view, file.path.parent / RELEASES, resources, choices.read_blobs)
        memberships = Memberships(
            {
                device.name: (*device.targets, *map(group_target, file.groups_set(device.name)))
                for device in view.addressed(ALL)
            }
        )
        models = []
        for name in sorted(entries.keys() | model_names(view)):
            ctx = DeployContext(
                view, signer, ALL, name, notify, DeployMode(outrank=choices.outrank)
            )
            if signer.trusted:
                await wait_for_held(ctx)
            models.append(ModelPlan(ctx, entries.get(name, []), memberships, choices.prune))
            await models[-1].compare(releases, choices.waves)
        settings = FleetSettings(view, keys)
        if not settings.is_verified and settings.documents.keys() & file.settings.keys():
            notify(Notice("note", f"settings are not verified: {NAME_THE_ADMINS}"))
        plan = Plan(view, signer, models, SettingsPlan(settings, file.settings, choices.prune))
        added = {c.target for c in plan.changes if c.action == Action.ADD and not c.devices}
        for target in sorted(added - {ALL})[:_MAX_HINTS]:
            if not view.addressed(target) and (nearest := await nearest_target(view, target)):
                text = f"no device of {target} has ever reported; did you mean {nearest}?"
                notify(Notice("note", text))
        yield plan


def model_names(view: View) -> set[str]:
    """Those that the broker has a deployment of, and those that only devices remember."""
    return view.desired.keys() | {
        name for device in view.devices.values() for name in device.models
    }
