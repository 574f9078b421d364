"""A release whose files are in the store, ready to be run."""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from modeldrop.device.model.state import Installed
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.store import Damaged, Store
from modeldrop.pool.allocation import Plan
from modeldrop.pool.pool import Pool
from modeldrop.protocol.release import Release, Variant
from modeldrop.protocol.schema import digest_of
from modeldrop.worker import ipc

_BARE_WORKER_BYTES = 24 << 20
_BYTES_PER_MODEL_BYTE = 2.5  # the mapped file, the packed weights, and some activations


@dataclass(frozen=True)
class StoredRelease:
    digest: str
    release: Release
    store: Store
    host: ResourceBudget

    @classmethod
    async def open(cls, installed: Installed, store: Store, host: ResourceBudget) -> Self:
        """Raises `Damaged` unless the release is readable, and is what `installed` describes."""
        release = await on_disk(lambda: store.release(installed.release))
        names = {variant.name for variant in release.variants} if release else set()
        described = installed.interface.keys() >= {"inputs", "outputs"}
        if not (release and described and installed.variants and names >= {*installed.variants}):
            raise Damaged(installed.release)
        return cls(installed.release, release, store, host)

    @property
    def model(self) -> str:
        return self.store.model

    async def verify(self, variants: Iterable[str]) -> None:
        """Raises `Damaged` unless every file that these variants read matches its digest."""
        files = self.release.files(map(self.variant, variants))
        digests = {self.digest, *(file.sha256 for file in files)}
        if not all(await on_disk(lambda: list(map(self.store.is_intact, digests)))):
            raise Damaged(self.digest)

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.release.variants if variant.name == name)

    def load(self, variant: str, threads: int = 1) -> ipc.Load:
        chosen, limits, labels = self.variant(variant), self.host.config.limits, self.release.labels
        load = ipc.Load(
            runtime=chosen.runtime,
            files={role: self._path(file.sha256) for role, file in chosen.files.items()},
            threads=threads,
            recipe=self.release.recipe,
            labels=self._path(labels.sha256) if labels else None,
            code=self._path(self.release.code.sha256) if self.release.code else None,
            model_name=self.model,
            model_version=self.release.version,
            release=self.digest,
            device=self.host.device,
            limits=ipc.Limits(
                max_tensor_bytes=limits.max_tensor_bytes,
                max_picture_pixels=limits.max_picture_pixels,
                max_result_bytes=limits.max_result_bytes,
                max_sequences=limits.max_sequences,
                sequence_idle_s=limits.sequence_idle_s,
            ),
            secrets=self.host.secrets,
        )
        if self.release.encryption:
            load["cipher_key"] = self.host.cipher_key(self.model, self.release.encryption)
        return load

    async def start(self, plan: Plan, *, background: bool = False) -> Pool:
        load = self.load(plan.variant, plan.threads)
        load["wider"] = plan.wider
        pool = Pool(
            load,
            plan,
            cpus=self.host.machine.affinity(max((plan.cpus, *plan.wider))),
            load_timeout_s=self.host.config.limits.load_timeout_s,
            background=background,
            forks=self.host.forks,
        )
        try:
            if self.release.encryption and not self.release.needs_native_code([plan.variant]):
                await self._fill_while_verifying(pool)
            else:
                await self.fill(pool)
        except BaseException:
            await pool.stop()
            raise
        return pool

    async def fill(self, pool: Pool) -> None:
        """Start the workers that a pool lacks. None is started on a file that was not verified."""
        if len(pool.workers) < pool.plan.workers:
            await self.verify([pool.plan.variant])
            await pool.fill()

    async def _fill_while_verifying(self, pool: Pool) -> None:
        """For a new pool, which gets no job until both are done. It makes up for the decryption.

        AES-SIV keeps altered bytes from the runtime, and the digests vouch for the pieces' order.
        Code runs as it loads, and any board could have encrypted it, so it waits for the digests.
        """
        both = self.verify([pool.plan.variant]), pool.fill()
        # Damage is raised first, since it would be the cause of a failed load.
        for outcome in await asyncio.gather(*both, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def checks(self) -> list[tuple[str, ipc.Check]]:
        """Each sample's name, and the request that checks it."""
        return [
            (
                sample.name,
                ipc.Check(
                    sample=self._path(sample.job.sha256),
                    label=sample.label,
                    reference=self._path(sample.reference.sha256) if sample.reference else None,
                    tolerance=sample.tolerance,
                ),
            )
            for sample in self.release.samples
        ]

    def timing_sample(self) -> str | None:
        return next((check["sample"] for _, check in self.checks()), None)

    def size_bytes(self, variants: Iterable[str]) -> int:
        return max(sum(f.size for f in self.variant(name).files.values()) for name in variants)

    def copy_bytes(self, variants: Iterable[str]) -> int:
        """An estimate of the memory that one more worker takes."""
        # The decrypted file is a worker's own, and cannot be dropped as a page cache can.
        factor = _BYTES_PER_MODEL_BYTE + bool(self.release.encryption)
        return _BARE_WORKER_BYTES + int(factor * self.size_bytes(variants))

    def tuning_key(self, variants: Iterable[str]) -> str:
        """Names all that timings depend on."""
        machine, config = self.host.machine, self.host.config
        settings = config.for_model(self.model)
        facts = [
            [
                (v.name, machine.platform.runtimes.get(v.runtime), v.model_dump()["files"])
                for v in map(self.variant, variants)
            ],
            [machine.platform.arch, machine.platform.cpu_model, machine.cpus, machine.allowed],
            [settings.objective or config.objective, settings.threads],
        ]
        return digest_of(json.dumps(facts).encode())[:32]

    def _path(self, digest: str) -> str:
        return str(self.store.path(digest))
