"""What every deploying command works with: the fleet's view, keys, its targets and a model."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.differences import Difference
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.deploy.draft import DeploymentBuilder, date_of
from modeldrop.fleet.deploy.mode import DeployMode
from modeldrop.fleet.deploy.offline import Base, offline_view
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.deploy.targets import UnknownTarget, nearest_target
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import SERVE, Claim, newest_by_target
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.text import some_names
from modeldrop.protocol.topics import ALL, check_name, check_target

_HAND_BACK_S = 3.0
_RECONNECT_S = 35.0
"""A little more than the longest pause between a device's attempts to connect."""
_MAX_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True)
class DeployContext:
    """Make one with `open_context`. Most methods are about `target`: `each` gives the others."""

    view: View
    signer: Signer
    target: str
    model: str
    notify: Notify
    mode: DeployMode = field(default_factory=DeployMode)
    more_targets: tuple[str, ...] = ()
    online: bool = True
    """False if the view was not read from a broker."""
    base: Base | None = None
    follows: Mapping[str, str] = field(default_factory=dict)
    """By device, the target that a fleet file has it follow."""

    @property
    def targets(self) -> tuple[str, ...]:
        return self.target, *self.more_targets

    def each(self) -> list[Self]:
        """A context for each of the command's targets."""
        return [replace(self, target=t, more_targets=()) for t in self.targets]

    def devices(self) -> list[Device]:
        """Those of all the command's targets."""
        found = (d for t in self.targets for d in self.view.addressed(t))
        return list({device.name: device for device in found}.values())

    def claims(self) -> dict[str, Claim]:
        """The model's verified deployments, by target."""
        return newest_by_target(self.view.claims(self.model, self.signer.trusted))

    def builder(self) -> DeploymentBuilder:
        return DeploymentBuilder.read(
            self.view, self.signer, self.target, self.model, self.mode.outrank
        )

    def wanted(self) -> Claim:
        """The deployment that gives the target a release. Raises if there is none."""
        current = self.builder().current
        if current is None or current.deployment.action != SERVE:
            hint = " that this key signed (name other keys with --trust)" * self.has_unverified()
            raise Rejected(Code.NOT_FOUND, f"{self.target} has no release of {self.model}{hint}")
        return current

    def has_unverified(self) -> bool:
        return bool(self.view.desired.get(self.model, {}).keys() - self.claims().keys())

    def unverified_differences(self) -> list[Difference]:
        """Newer deployments that the target's devices say they have, and cannot prove."""
        names = {device.name for device in self.view.addressed(self.target)}
        return [
            replace(difference, devices=ours)
            for difference in self.view.differences(self.signer.trusted, self.model)
            if not difference.claim
            # A pin on another target holds its devices, whatever this command does.
            and (difference.target == self.target or not difference.pin)
            and (ours := tuple(name for name in difference.devices if name in names))
        ]

    async def read_blob(self, digest: str) -> bytes:
        if self.base:
            return self.base.read_blob(digest)
        async with self.view.connection.deadline():
            return (await self.view.connection.blobs.read(self.model, [digest]))[digest]

    def note(self, text: str) -> None:
        self.notify(Notice("note", text))


def rollback_command(model: str, target: str) -> str:
    kind, _, name = target.partition("/")
    return f"modeldrop rollback {model} " + (f"--{kind[:-1]} {name}" if name else "--all")


@contextlib.asynccontextmanager
async def open_context(
    config: Config,
    signer: Signer,
    to: str | Sequence[str],
    model: str,
    notify: Notify,
    *,
    wide: bool = False,
    mode: DeployMode | None = None,
    may_be_offline: bool = False,
    base: Base | None = None,
) -> AsyncIterator[DeployContext]:
    """With `wide`, the view has every device even if the target is only one.

    With `may_be_offline`, a command that writes a bundle goes on if the broker is out of reach.
    """
    targets = list(dict.fromkeys(map(check_target, [to] if isinstance(to, str) else to)))
    if not targets or (ALL in targets and len(targets) > 1):
        raise Rejected(Code.BAD_INPUT, "name either all, or one or more groups and devices")
    check_name(model, "model")
    mode, (target, *more) = mode or DeployMode(), targets
    if mode.publishes and not signer.keys:
        raise Rejected(Code.BAD_KEY, "name a private key, or write the deployment with --out")
    kind, _, name = target.partition("/")
    only = name if kind == "devices" and not (wide or more) else None
    async with contextlib.AsyncExitStack() as stack:
        connection = None
        try:
            connection = None if base else await stack.enter_async_context(connect(config))
        except Unavailable as error:
            if not (mode.out and may_be_offline):
                raise
            notify(Notice("note", error.message))
        if connection:
            trust = bool(config.admin)
            view = await stack.enter_async_context(
                watch(connection, device=only, model=model, targets=targets, trust=trust)
            )
            if not trust and any(d.status and d.status.managed for d in _unreached(view, signer)):
                await view.read_trust()
        else:
            view = offline_view(config, base, notify)
        ctx = DeployContext(
            view,
            signer.within(view),
            target,
            model,
            notify,
            mode,
            tuple(more),
            bool(connection),
            base,
        )
        if connection:
            await wait_for_held(ctx)
            await _check_targets_are_meant(ctx)
            check_fleet(ctx)
        if not mode.publishes and ctx.has_unverified():
            ctx.note(
                f"it does not build on the history and versions of {model}'s deployments that "
                "cannot be verified, and may not outrank them: name their keys with --trust"
            )
        yield ctx


def _unreached(view: View, signer: Signer) -> list[Device]:
    return [device for device in view.addressed(ALL) if signer.keys and not signer.reaches(device)]


async def wait_for_a_device(ctx: DeployContext, timeout_s: float) -> None:
    """A broker that was just restored shows old reports until its devices have reconnected."""

    def is_unheard() -> bool:
        groups = (one.devices() for one in ctx.each())
        return any(devices and all(d.state != "online" for d in devices) for devices in groups)

    if not (timeout_s := min(timeout_s, _RECONNECT_S)) or not is_unheard():
        return
    ctx.note(
        f"waiting up to {timeout_s:g} s for a device to say what it serves; --to does not wait"
    )
    ends = time.monotonic() + timeout_s
    while is_unheard() and (began := time.monotonic()) < ends:
        await ctx.view.wait_for_change(began, ends)
    if not is_unheard():
        await asyncio.sleep(_HAND_BACK_S)  # its report on the model may follow its health
        _note_differences(ctx)


async def wait_for_held(ctx: DeployContext) -> None:
    """A device hands its deployments back a moment after it connects."""
    view, ends = ctx.view, time.monotonic() + _HAND_BACK_S

    def is_due(device: Device) -> bool:
        can = device.status and device.status.supports  # 0.1.0 announces none, and cannot
        return bool(can and device.state == "online" and not device.models[ctx.model].held)

    while (began := time.monotonic()) < ends and any(
        is_due(view.devices[name])
        for difference in view.differences(ctx.signer.trusted, ctx.model)
        if not difference.claim
        for name in difference.devices
    ):
        await view.wait_for_change(began, ends)


async def _check_targets_are_meant(ctx: DeployContext) -> None:
    for one in ctx.each():
        if one.target == ALL or ctx.view.problem or one.devices():
            continue
        nearest = await nearest_target(ctx.view, one.target)
        text = f"no device of {one.target} has ever reported"
        text += f"; did you mean {nearest}?" if nearest else ""
        is_new = one.target not in ctx.view.desired.get(ctx.model, {})
        if nearest and is_new and not ctx.mode.ahead:
            raise UnknownTarget(Code.NOT_FOUND, text)
        ctx.note(text)


def check_fleet(ctx: DeployContext) -> None:
    """Say what is amiss, and refuse a deployment that no device of a target could take."""
    if problem := ctx.view.problem:
        ctx.note(problem)
    _note_differences(ctx)
    for one in ctx.each():
        _check_sequence(one)
        if not problem:
            _check_keys(one)
            devices = one.devices()
            if (devices or one.target == ALL) and all(d.state != "online" for d in devices):
                ctx.note(f"no device of {one.target} is online")


def _note_differences(ctx: DeployContext) -> None:
    for difference in ctx.view.differences(ctx.signer.trusted, ctx.model)[:_MAX_DIFFERENCES_SHOWN]:
        ctx.note(f"{difference}; this builds on that" if difference.claim else str(difference))


def _check_keys(ctx: DeployContext) -> None:
    signer, devices = ctx.signer, ctx.devices()
    if not signer.keys or not (others := [d.name for d in devices if not signer.reaches(d)]):
        return
    if len(others) < len(devices):
        ctx.note(f"{Code.UNTRUSTED_KEY}: {some_names(others)} will not take {signer}")
        return
    text = f"none of the {len(devices)} device(s) of {ctx.target} trusts {signer}"
    if not ctx.mode.out:
        raise Rejected(Code.UNTRUSTED_KEY, f"{text}, so nothing was published")
    ctx.note(f"{text}: add another signature with `modeldrop sign`")


def _check_sequence(ctx: DeployContext) -> None:
    """One device's word must neither set the fleet's sequence nor stop the others' update."""
    if not (differences := ctx.unverified_differences()):
        return
    sequence = ctx.builder().sequence
    if not (ahead := [d for d in differences if d.sequence >= sequence]):
        return
    names, highest = sorted({n for d in ahead for n in d.devices}), max(d.sequence for d in ahead)
    text = (
        f"{some_names(names)} will pass this over for a deployment with the sequence {highest} "
        f"({date_of(highest)}), which cannot be verified. If a machine with a wrong clock signed "
        f"it, add --outrank {highest}; if another key did, name that with --trust"
    )
    if len(names) == len(ctx.devices()):
        raise Rejected(Code.STALE, f"nothing was published: {text}")
    ctx.note(text)
