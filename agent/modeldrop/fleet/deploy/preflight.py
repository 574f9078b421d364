"""Getting a release ready to deploy: packed, checked against the fleet, and within its reach."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from modeldrop.fleet.deploy import publish
from modeldrop.fleet.deploy.confirm import Repair
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.release.build import BuiltRelease, ReleaseInputs, pack
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.interface import interface_change
from modeldrop.protocol.signing import sign


def default_name(contents: ReleaseInputs) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", contents.models[0].stem).strip("._-")[:64]


def check_name_is_meant(ctx: DeployContext) -> None:
    """`model_v2.tflite` is more likely a new version than a second model."""
    devices = ctx.view.addressed(ctx.target)
    known = {name for device in devices for name, m in device.models.items() if m.serving}
    deployments = (seen.deployment for seen in ctx.view.unverified())
    known |= {d.model for d in deployments if d.target == ctx.target and d.release}
    if known and ctx.model not in known:
        raise Rejected(
            Code.CONFLICT,
            f"{ctx.target} has {', '.join(sorted(known))} and no model named {ctx.model}: "
            f"pass --name with one of those to update it, or --name {ctx.model} to add one",
        )


@contextlib.asynccontextmanager
async def packed_for(
    ctx: DeployContext, contents: ReleaseInputs, terms: DeploymentOptions
) -> AsyncIterator[BuiltRelease]:
    """Whatever would stop the release is raised here, before anything is published."""
    reported = (d.status.platform() for d in ctx.view.addressed(ctx.target) if d.status)
    platforms = list({p.encode(): p for p in reported if p}.values())
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as scratch:
        packed = await pack(contents, ctx.model, platforms, Path(scratch), ctx.notify)
        if packed.interface and not terms.allow_interface_change:
            check_interface(ctx, packed.interface)
        sign(deployment_of(ctx, packed, terms), ctx.signer.private)
        yield packed


@contextlib.asynccontextmanager
async def uploaded(
    ctx: DeployContext,
    packed: BuiltRelease,
    terms: DeploymentOptions,
    *,
    sent_before: bool = False,
) -> AsyncIterator[Repair | None]:
    """Put the release on the broker under a lease, or in the mirror's folder."""
    connection, model = ctx.view.connection, ctx.model
    if terms.mirror_dir:
        await asyncio.to_thread(publish.fill_mirror, packed, terms.mirror_dir)
        ctx.note(f"devices fetch it once the files in {terms.mirror_dir} are at {terms.mirror}/")
        yield None
        return
    blobs = packed.chunks.blobs

    async def repair() -> None:
        ctx.note("a device misses a blob, so the whole release is uploaded")
        await publish.upload(connection, model, packed, list(blobs), ctx.notify)

    async with publish.leased(connection, ctx.signer, model, packed.digest):
        if not sent_before:
            earlier = [past.release for past in ctx.lineage().releases() if not past.mirror]
            # Pushing a release again is how one repairs it, so then nothing is taken on trust.
            donors = [] if packed.digest in earlier else earlier[:1]
            there = await publish.already_there(connection, model, donors)
            fresh = [digest for digest in blobs if digest not in there]
            await publish.upload(connection, model, packed, fresh, ctx.notify)
        yield repair


def deployment_of(ctx: DeployContext, packed: BuiltRelease, terms: DeploymentOptions) -> Deployment:
    """Make it after the upload, during which another push may have come and gone."""
    lineage, version = ctx.lineage(), packed.release.version
    return lineage.deployment(
        release=packed.digest,
        version=version,
        versions=lineage.with_version(version, packed.content),
        history=lineage.history(packed.digest),
        gates=terms.gates,
        allow_interface_change=terms.allow_interface_change,
        pin=terms.pin,
        annotations=dict(terms.annotations),
        mirror=terms.mirror,
        spread_s=terms.spread_s,
    )


def check_interface(
    ctx: DeployContext, interface: Mapping[str, Any], but: str | None = None
) -> None:
    """Devices check this too. Here it saves publishing a release that all of them would reject.

    Devices that serve the release `but` already are not asked.
    """
    since = ctx.lineage().interface_since
    reports = (device.models.get(ctx.model) for device in ctx.view.addressed(ctx.target))
    changes = [
        interface_change(report.serving.model_dump(), interface)
        if report.serving.sequence >= since
        else None
        for report in reports
        if report and report.serving and report.serving.release != but
    ]
    if changes and all(changes):
        raise Rejected(
            Code.INTERFACE_CHANGED,
            f"{changes[0]}, which breaks clients: pass --allow-interface-change if it is meant",
        )
