"""Building a release and checking it against the fleet, before anything is published."""

import contextlib
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from modeldrop.compiler import sources
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.release.build import BuiltRelease, ReleaseInputs, pack
from modeldrop.protocol.chains import refuse_cycle, second_model
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.features import ENCRYPTION
from modeldrop.protocol.interface import interface_change
from modeldrop.protocol.recipe import lacking
from modeldrop.protocol.release import Release
from modeldrop.protocol.signing import sign
from modeldrop.protocol.status import Status
from modeldrop.protocol.topics import ALL

_MAX_NAMED = 20
_UPGRADE = "upgrade modeldrop there"


def default_name(inputs: ReleaseInputs) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", sources.default_name(inputs.models[0])).strip("._-")[
        :64
    ]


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
async def checked_release(
    ctx: DeployContext, inputs: ReleaseInputs, deploy_options: DeploymentOptions
) -> AsyncIterator[BuiltRelease]:
    """Whatever would stop the release is raised here, before anything is published."""
    if not (inputs.encrypt or deploy_options.allow_unencrypted):
        await check_plain_is_meant(ctx, deploy_options.mirror_dir)
    reported = (d.status.platform() for d in ctx.devices() if d.status)
    platforms = list({p.encode(): p for p in reported if p}.values())
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as scratch:
        stays_open = _serves_open_sizes(ctx) and not deploy_options.allow_interface_change
        built = await pack(inputs, ctx.model, platforms, Path(scratch), ctx.notify, stays_open)
        for one in ctx.each():
            if built.interface and not deploy_options.allow_interface_change:
                check_interface(one, built.interface)
            sign(deployment_of(one, built, deploy_options), *ctx.signer.keys)
        check_chain(ctx, second_model(built.release.recipe))
        name_unready_devices(ctx, built.release)
        yield built


async def check_plain_is_meant(ctx: DeployContext, mirror_dir: Path | None) -> None:
    """One forgotten --encrypt would publish the weights, which cannot be undone."""
    if found := await _encrypted_version(ctx, mirror_dir):
        version, key_id = found
        raise Rejected(
            Code.CONFLICT,
            f"version {version} of {ctx.model} is encrypted with model key {key_id}, and this "
            "release would not be: pass --encrypt, or --allow-unencrypted if it is meant",
        )


async def _encrypted_version(
    ctx: DeployContext, mirror_dir: Path | None
) -> tuple[str | None, str] | None:
    """One among the model's newest release and that of each target, with its model key's id.

    Whoever signed it counts, and so does a device's word, since this can only stop a push.
    """
    deployments = (seen.deployment for seen in ctx.view.unverified(ctx.model))
    released = sorted((d for d in deployments if d.release), key=lambda d: d.sequence)
    targets = {one.target for one in ctx.each()}
    newest = {d.release: d for d in released if d.target in targets or d is released[-1]}
    # Devices know of a release that is on a mirror, or that the broker has lost.
    for device in ctx.view.addressed(ALL):
        serving = report.serving if (report := device.models.get(ctx.model)) else None
        if not (serving and serving.secret):
            continue
        if serving.release in newest or not released or serving.sequence > released[-1].sequence:
            return serving.version, serving.secret
    for digest, deployment in newest.items():
        assert digest
        # Pushing again is the remedy for a lost blob.
        with contextlib.suppress(ModeldropError, OSError):
            if not deployment.mirror:
                data = await ctx.read_blob(digest)
            elif mirror_dir:
                data = (mirror_dir / digest).read_bytes()
            else:
                continue
            if encryption := Release.decode(data).encryption:
                return deployment.version, encryption.key_id
    return None


def _serves_open_sizes(ctx: DeployContext) -> bool:
    reports = (device.models.get(ctx.model) for device in ctx.devices())
    inputs = (each for r in reports if r and r.serving for each in r.serving.inputs)
    return any(isinstance(shape := each.get("shape"), list) and -1 in shape[1:] for each in inputs)


def check_chain(ctx: DeployContext, second: str | None) -> None:
    """Devices check this too, since what they serve may change before the release reaches them."""
    refuse_cycle(ctx.model, second, lambda _: None)
    without = []
    for device in ctx.devices() if second else ():
        seconds = {name: m.serving.then for name, m in device.models.items() if m.serving}
        refuse_cycle(ctx.model, second, seconds.get, f" on {device.name}")
        without += [] if second in seconds else [device.name]
    if without:
        ctx.note(
            f"{second}, which [then] names, does not serve on {', '.join(without[:_MAX_NAMED])}"
        )


def name_unready_devices(ctx: DeployContext, release: Release) -> None:
    """A version number would not tell, so this goes by what each device announces."""
    devices: dict[str, list[str]] = {}
    for device in ctx.devices():
        if device.status and (effect := _if_unready(release, device.status)):
            devices.setdefault(effect, []).append(device.name)
    for effect, names in devices.items():
        more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        named = ", ".join(sorted(names)[:_MAX_NAMED])
        ctx.note(f"{named}{more} will {effect}")


def _if_unready(release: Release, status: Status) -> str | None:
    """What a device will do with a release that it is not ready for, and the remedy."""
    recipe, supports, encryption = release.recipe, status.supports, release.encryption
    missing = lacking(recipe, supports)
    missing += [ENCRYPTION] if encryption and ENCRYPTION not in supports else []
    if missing:
        required = ", ".join(missing)
        return f"refuse this release as unsupported, since it requires {required}: {_UPGRADE}"
    if encryption and encryption.key_id not in status.secrets:
        return (
            f"wait for model key {encryption.key_id}, and report secret_missing: "
            "install it there (`run --secret`)"
        )
    # Requiring windows would stop a release that 0.1.0 serves rightly on short sounds.
    if "sound" in recipe and "sound.hop_s" not in supports:
        return f"read only WAV files, and only the first window of a longer sound: {_UPGRADE}"
    return None


def deployment_of(
    ctx: DeployContext, built: BuiltRelease, deploy_options: DeploymentOptions
) -> Deployment:
    """Make it after the upload, during which another push may have come and gone."""
    builder, version = ctx.builder(), built.release.version
    return builder.deployment(
        release=built.digest,
        version=version,
        versions=builder.with_version(version, built.content),
        history=builder.history(built.digest),
        gates=deploy_options.gates,
        allow_interface_change=deploy_options.allow_interface_change,
        pin=deploy_options.pin,
        annotations=dict(deploy_options.annotations),
        mirror=deploy_options.mirror,
        spread_s=deploy_options.spread_s,
    )


def check_interface(
    ctx: DeployContext, interface: Mapping[str, Any], but: str | None = None
) -> None:
    """Devices check this too. Here it saves publishing a release that all of them would reject.

    Devices that serve the release `but` already, or that follow another target, are not asked.
    """
    since = ctx.builder().interface_since
    reports = (
        device.models.get(ctx.model)
        for device in ctx.view.addressed(ctx.target)
        if ctx.follows.get(device.name, ctx.target) == ctx.target
    )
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
