"""Which release each entry stands for, and whether the broker has it. It builds only if it must."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from modeldrop.fleet.broker.view import View
from modeldrop.fleet.deploy import preflight, publish
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.plan.file import FINGERPRINT, Entry
from modeldrop.fleet.plan.fingerprint import Fingerprints
from modeldrop.fleet.plan.stored import load_release
from modeldrop.fleet.release.build import BuiltRelease
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected, Unavailable


class Blobs(Enum):
    THERE = auto()
    NEW = auto()
    """No deployment on the broker names the release, or it is to go into a mirror."""
    MISSING = auto()
    """One does, and a blob is gone or damaged."""


@dataclass(frozen=True)
class Resolved:
    digest: str
    version: str
    content: str | None
    """What the version stands for, unless the deployments know that already."""
    fingerprint: str | None
    blobs: Blobs
    built: BuiltRelease | None = None
    """There is one unless the blobs are there."""

    def is_in(self, deployment: Deployment | None) -> bool:
        """Another CPU records other outputs for the samples, so the digest alone cannot tell."""
        return deployment is not None and (
            deployment.release == self.digest
            or deployment.annotations.get(FINGERPRINT, "") == self.fingerprint
        )


class Releases:
    """Owns what was built, whose scratch files last as long as `resources`."""

    def __init__(
        self, view: View, folder: Path, resources: contextlib.AsyncExitStack, read_blobs: bool
    ) -> None:
        self._view, self._folder, self._resources = view, folder, resources
        self._read_blobs = read_blobs
        self._fingerprints = Fingerprints()
        self._built: dict[tuple[str, ...], BuiltRelease] = {}
        self._blobs: dict[tuple[str, str], Blobs] = {}

    async def resolve(
        self, ctx: DeployContext, entry: Entry, deployed: Iterable[Deployment]
    ) -> Resolved:
        """`deployed` is what the entry's target has: a step of its rollout, and its claim."""
        table, mirror = entry.table, entry.options.mirror
        if table.release:
            return await self._stored(entry, table.release)
        fingerprint = self._fingerprints.of(entry)
        mirrored = set()
        for old in (d for d in deployed if d.mirror == mirror):
            mirrored.add(old.release)
            if (
                old.release
                and old.version
                and old.annotations.get(FINGERPRINT) == fingerprint
                and (mirror or await self._on_broker(entry.model, old.release) is Blobs.THERE)
            ):
                return Resolved(old.release, old.version, None, fingerprint, Blobs.THERE)
        built = await self._build(ctx, entry, fingerprint)
        if mirror:
            blobs = Blobs.THERE if built.digest in mirrored else Blobs.NEW
        else:
            blobs = await self._on_broker(entry.model, built.digest)
        version = built.release.version
        return Resolved(built.digest, version, built.content, fingerprint, blobs, built)

    async def _stored(self, entry: Entry, digest: str) -> Resolved:
        version, built = entry.table.version or "", None
        blobs = Blobs.THERE if entry.options.mirror else await self._on_broker(entry.model, digest)
        if blobs is not Blobs.THERE:
            if (digest,) not in self._built:
                self._built[digest,] = await asyncio.to_thread(load_release, self._folder, digest)
            built = self._built[digest,]
        named = (
            r for seen in self._view.unverified(entry.model) for r in seen.deployment.releases()
        )
        actual = (
            built.release.version
            if built
            else next((past.version for past in named if past.release == digest), version)
        )
        if actual != version:
            raise Rejected(Code.CONFLICT, f"that release is version {actual}, and not {version}")
        return Resolved(digest, version, entry.table.content, None, blobs, built)

    async def _build(self, ctx: DeployContext, entry: Entry, fingerprint: str) -> BuiltRelease:
        # Variants depend on the target's devices. Anything else is built once for all targets.
        has_variants = entry.inputs.optimize or len(entry.inputs.models) > 1
        key = entry.model, fingerprint, entry.target if has_variants else ""
        if (built := self._built.get(key)) is None:
            building = preflight.checked_release(ctx, entry.inputs, entry.options)
            built = self._built[key] = await self._resources.enter_async_context(building)
        elif built.interface and not entry.options.allow_interface_change:
            preflight.check_interface(ctx, built.interface)
        return built

    async def _on_broker(self, model: str, release: str) -> Blobs:
        if (model, release) not in self._blobs:
            named = (r for seen in self._view.unverified(model) for r in seen.deployment.releases())
            if not any(past.release == release and not past.mirror for past in named):
                self._blobs[model, release] = Blobs.NEW
            else:
                is_whole = await self._is_whole(model, release)
                self._blobs[model, release] = Blobs.THERE if is_whole else Blobs.MISSING
        return self._blobs[model, release]

    async def _is_whole(self, model: str, release: str) -> bool:
        """MQTT cannot ask for a name without its payload, so this downloads the release."""
        connection = self._view.connection
        try:
            async with connection.deadline():
                digests = await publish.reachable(connection, model, release)
            wanted = digests if self._read_blobs else ()
            async with contextlib.aclosing(connection.blobs.pull(model, wanted)) as blobs:
                for _ in wanted:
                    async with connection.deadline():
                        await anext(blobs)
        except Unavailable as error:
            if error.code not in (Code.BLOB_MISSING, Code.BLOB_CORRUPT):
                raise
            return False
        return True
