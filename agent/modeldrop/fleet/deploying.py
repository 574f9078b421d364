"""push, rollback, remove and withdraw: each signs one deployment and waits for the devices."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modeldrop.config.settings import Config
from modeldrop.fleet import publishing
from modeldrop.fleet.connection import connect
from modeldrop.fleet.lineage import Lineage
from modeldrop.fleet.outcome import Confirmation, Outcome, Waiting
from modeldrop.fleet.packing import Contents, Packed, pack
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.fleet.signer import Signer
from modeldrop.fleet.view import View, watch
from modeldrop.protocol.deployment import REMOVE, SERVE, WITHDRAW, Deployment, Gates, winner
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.interface import interface_change
from modeldrop.protocol.topics import ALL, check_name
from modeldrop.transport.mirror import check_mirror

Repair = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Terms:
    """All of a deployment that is the operator's choice, apart from its release."""

    gates: Gates = field(default_factory=Gates)
    pin: bool = False
    allow_interface_change: bool = False
    annotations: Mapping[str, str] = field(default_factory=dict)
    mirror: str | None = None
    mirror_dir: Path | None = None
    spread_s: float = 0.0


@dataclass(frozen=True)
class Desk:
    """An operator at work on one model of one target. Make one with `desk`."""

    view: View
    signer: Signer
    target: str
    model: str
    notify: Notify

    def lineage(self) -> Lineage:
        return Lineage.read(self.view, self.signer, self.target, self.model)

    def note(self, text: str) -> None:
        self.notify(Notice("note", text))


@contextlib.asynccontextmanager
async def desk(
    config: Config, signer: Signer, target: str, model: str, notify: Notify
) -> AsyncIterator[Desk]:
    kind, _, name = target.partition("/")
    if target != ALL and kind not in ("groups", "devices"):
        raise Rejected(Code.BAD_INPUT, f"{target!r} is not a target: all, groups/G or devices/D")
    if target != ALL:
        check_name(name, kind.removesuffix("s"))
    check_name(model, "model")
    only = name if kind == "devices" else None
    async with connect(config) as connection, watch(connection, device=only, model=model) as view:
        work, devices = Desk(view, signer, target, model, notify), view.addressed(target)
        if devices and not any(d.status and signer.id in d.status.keys for d in devices):
            raise Rejected(
                Code.UNTRUSTED_KEY,
                f"none of the {len(devices)} device(s) of {target} trusts key {signer.id}, "
                "so nothing was published",
            )
        if not any(device.state == "online" for device in devices):
            work.note(f"no device of {target} is online")
        yield work


def default_name(contents: Contents) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", contents.models[0].stem).strip("._-")[:64]


def check_name_is_meant(work: Desk) -> None:
    """`model_v2.tflite` is more likely a new version than a second model."""
    devices = work.view.addressed(work.target)
    known = {name for device in devices for name, m in device.models.items() if m.serving}
    known |= {d.model for d in work.view.unverified() if d.target == work.target and d.release}
    if known and work.model not in known:
        raise Rejected(
            Code.CONFLICT,
            f"{work.target} has {', '.join(sorted(known))} and no model named {work.model}: "
            f"pass --name with one of those to update it, or --name {work.model} to add one",
        )


@contextlib.asynccontextmanager
async def staged(
    work: Desk, contents: Contents, terms: Terms
) -> AsyncIterator[tuple[Deployment, Repair | None]]:
    """Pack and upload a release under a lease, and give the deployment that would serve it."""
    if bool(terms.mirror) != bool(terms.mirror_dir):
        raise Rejected(Code.BAD_INPUT, "--mirror and --mirror-dir go together")
    mirror = check_mirror(terms.mirror) if terms.mirror else None
    connection, model = work.view.connection, work.model
    reported = (d.status.platform() for d in work.view.addressed(work.target) if d.status)
    platforms = list({p.encode(): p for p in reported if p}.values())
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as scratch:
        packed = await pack(contents, model, platforms, Path(scratch), work.notify)
        if not terms.allow_interface_change:
            _check_interface(work, packed)
        _deployment(work, packed, terms, mirror)
        if terms.mirror_dir:
            await asyncio.to_thread(publishing.fill_mirror, packed, terms.mirror_dir)
            work.note(f"devices fetch it once the files in {terms.mirror_dir} are at {mirror}/")
            yield _deployment(work, packed, terms, mirror), None
            return
        async with publishing.leased(connection, work.signer, model, packed.digest):
            earlier = [past.release for past in work.lineage().releases() if not past.mirror]
            # Pushing a release again is how one repairs it, so then nothing is taken on trust.
            donors = [] if packed.digest in earlier else earlier[:1]
            there = await publishing.already_there(connection, model, donors)
            blobs = packed.cuttings.blobs
            fresh = [digest for digest in blobs if digest not in there]
            await publishing.upload(connection, model, packed, fresh, work.notify)

            async def repair() -> None:
                work.note("a device misses a blob, so the whole release is uploaded")
                await publishing.upload(connection, model, packed, list(blobs), work.notify)

            # Made anew, since another push may have come and gone during the upload.
            yield _deployment(work, packed, terms, mirror), repair


async def conclude(
    work: Desk, deployment: Deployment, waiting: Waiting, repair: Repair | None = None
) -> Outcome:
    confirmation = Confirmation(work.view, deployment, work.signer.id, work.notify)
    envelope = await publishing.publish(work.view, work.signer, deployment)
    current = work.lineage().current
    if current and deployment.action != WITHDRAW and current.deployment != deployment:
        other = current.deployment
        work.note(f"{'a pin' if other.pin else 'a newer push'} on {other.target} outranks this one")
    return await confirmation.wait(envelope, waiting, repair)


async def push(work: Desk, contents: Contents, terms: Terms, waiting: Waiting) -> Outcome:
    async with staged(work, contents, terms) as (deployment, repair):
        return await conclude(work, deployment, waiting, repair)


async def rollback(work: Desk, version: str | None, pin: bool, waiting: Waiting) -> Outcome:
    lineage = _existing(work)
    assert lineage.current
    history = [past for past in lineage.releases()[1:] if past.release not in lineage.failed]
    position = next((n for n, past in enumerate(history) if version in (None, past.version)), None)
    if position is None:
        known = ", ".join(past.version for past in history) or "none"
        wanted = f"version {version}" if version else "earlier release"
        raise Rejected(
            Code.NOT_FOUND,
            f"{work.model} on {work.target} has no {wanted} to go back to (earlier: {known})",
        )
    past, current = history[position], lineage.current.deployment
    deployment = lineage.deployment(
        release=past.release,
        version=past.version,
        mirror=past.mirror,
        history=tuple(history[position + 1 :]),
        pin=pin or (current.pin and current.target == work.target),
        # It has served before, and the release that it replaces is no yardstick for it.
        gates=Gates(probation_s=0),
        allow_interface_change=past.sequence < lineage.interface_since,
    )
    return await conclude(work, deployment, waiting)


async def remove(work: Desk, pin: bool, waiting: Waiting) -> Outcome:
    reported = any(work.model in device.models for device in work.view.addressed(work.target))
    if not (reported or work.view.desired.get(work.model)):
        raise Rejected(Code.NOT_FOUND, f"there is no model named {work.model}")
    return await conclude(work, work.lineage().deployment(action=REMOVE, pin=pin), waiting)


async def withdraw(work: Desk, waiting: Waiting) -> Outcome:
    if work.target not in work.view.desired.get(work.model, {}):
        raise Rejected(Code.NOT_FOUND, f"{work.target} has no claim on {work.model} to withdraw")
    outcome = await conclude(work, work.lineage().deployment(action=WITHDRAW), waiting)
    claims = work.view.claims(work.model, work.signer.trusted)
    if not any(winner(claims, device.targets) for device in work.view.addressed(work.target)):
        work.note("no other claim stands, so devices keep what they serve; `remove` takes it away")
    return outcome


def _existing(work: Desk) -> Lineage:
    lineage = work.lineage()
    if lineage.current is None or lineage.current.deployment.action != SERVE:
        hint = " that this key signed (name other keys with --trust)"
        others = len(work.view.desired.get(work.model, ())) > len(
            work.view.claims(work.model, work.signer.trusted)
        )
        raise Rejected(
            Code.NOT_FOUND, f"{work.target} has no release of {work.model}{hint if others else ''}"
        )
    return lineage


def _deployment(work: Desk, packed: Packed, terms: Terms, mirror: str | None) -> Deployment:
    lineage, version = work.lineage(), packed.release.version
    return lineage.deployment(
        release=packed.digest,
        version=version,
        versions=lineage.with_version(version, packed.content),
        history=lineage.history(packed.digest),
        gates=terms.gates,
        allow_interface_change=terms.allow_interface_change,
        pin=terms.pin,
        annotations=dict(terms.annotations),
        mirror=mirror,
        spread_s=terms.spread_s,
    )


def _check_interface(work: Desk, packed: Packed) -> None:
    """Devices check this too. Here it saves publishing a release that all of them would reject."""
    since = work.lineage().interface_since
    reports = (device.models.get(work.model) for device in work.view.addressed(work.target))
    changes = [
        interface_change(report.serving.model_dump(), packed.interface)
        if report.serving.sequence >= since
        else None
        for report in reports
        if report and report.serving and packed.interface
    ]
    if changes and all(changes):
        raise Rejected(
            Code.INTERFACE_CHANGED,
            f"{changes[0]}, which breaks clients: pass --allow-interface-change if it is meant",
        )
