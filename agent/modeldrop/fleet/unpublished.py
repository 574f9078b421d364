"""Deployments that do not go to the broker: a dry run's, and those for a bundle."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import UnverifiedDeployment
from modeldrop.fleet.bundle.export import copy_release
from modeldrop.fleet.bundle.file import BundleWriter, open_bundle, write_bundle
from modeldrop.fleet.bundle.releases import Releases
from modeldrop.fleet.deploy.confirm import (
    DeviceOutcome,
    DeviceState,
    Outcome,
    away,
    kept_by,
    untrusting,
)
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.deploy.offline import Base
from modeldrop.fleet.release.build import BuiltRelease
from modeldrop.fleet.snapshot import unverified_by_target
from modeldrop.protocol.deployment import WITHDRAW, Deployment, Ranked, winner
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.signing import sign


@contextlib.contextmanager
def open_base(path: Path | None) -> Iterator[Base | None]:
    if path is None:
        yield None
        return
    with open_bundle(path) as bundle:

        def read_blob(digest: str) -> bytes:
            if digest not in bundle.sizes:
                raise Unavailable(Code.BLOB_MISSING, f"{path} lacks blob {digest}")
            return bundle.read_blob(digest)

        entries = sorted(bundle.entries, key=lambda entry: entry.order_key)
        yield Base(path, [(entry.document, entry.envelope) for entry in entries], read_blob)


async def write_or_plan(
    ctx: DeployContext, deployments: Sequence[Deployment], built: BuiltRelease | None = None
) -> Outcome:
    if ctx.mode.out is None:
        return _plan(ctx, deployments)
    with write_bundle(ctx.mode.out) as writer:
        for deployment in deployments:
            writer.add_document(sign(deployment, *ctx.signer.keys))
        if built:
            for digest in built.chunks.blobs:
                writer.add_blob(built.chunks.read(digest))
        else:
            await _add_releases(ctx, writer, deployments)
    return Outcome.together([Outcome.of(each, "written", ()) for each in deployments])


async def _add_releases(
    ctx: DeployContext, writer: BundleWriter, deployments: Sequence[Deployment]
) -> None:
    """So that `sign` can show them, and a broker that lacks them gets them."""
    for release, d in {d.release: d for d in deployments if d.release}.items():
        try:
            if ctx.mode.base:
                _copy_from_bundle(ctx.mode.base, writer, release)
            else:
                await copy_release(ctx.view.connection, writer, ctx.model, release, d.mirror)
        except Unavailable as error:
            ctx.note(f"the bundle lacks the files of version {d.version}: {error}")


def _copy_from_bundle(path: Path, writer: BundleWriter, release: str) -> None:
    with open_bundle(path) as bundle:
        if not (whole := Releases(bundle).find(release)):
            raise Unavailable(Code.BLOB_MISSING, f"{path} lacks them too")
        for digest in whole.blobs:
            writer.add_blob(bundle.read_blob(digest))


def _plan(ctx: DeployContext, deployments: Sequence[Deployment]) -> Outcome:
    new = {d.target: UnverifiedDeployment(d, "") for d in deployments}
    # With no key at all, it goes by what the broker says, as `status` does.
    known = ctx.claims() if ctx.signer.trusted else unverified_by_target(ctx.view, ctx.model)
    standing: dict[str, Ranked] = {**known, **new}

    def forecast(device: Device, deployment: Deployment) -> DeviceOutcome:
        targets = device.targets
        won = winner((standing[t] for t in targets if t in standing), targets)
        if won and won.deployment.target not in new and deployment.action != WITHDRAW:
            return kept_by(device, won.deployment)
        return (
            untrusting(device, ctx.signer.ids)
            or away(device, None if deployment.rollback else ctx.model)
            or DeviceOutcome(device.name, DeviceState.QUEUED)
        )

    return Outcome.together(
        [
            Outcome.of(d, "planned", (forecast(each, d) for each in ctx.view.addressed(d.target)))
            for d in deployments
        ]
    )
