"""A release whose files are in the store, ready to be run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from modeldrop.device.model.state import Installed
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.store import Store
from modeldrop.pool.allocation import Plan
from modeldrop.pool.pool import Pool
from modeldrop.protocol.release import Release, Variant
from modeldrop.protocol.schema import digest_of
from modeldrop.worker import ipc

_BARE_WORKER_BYTES = 24 << 20
_BYTES_PER_MODEL_BYTE = 2.5  # the mapped file, the packed weights, and some activations


@dataclass(frozen=True)
class StoredRelease:
    model: str
    digest: str
    release: Release
    store: Store
    host: ResourceBudget

    @classmethod
    def verified(
        cls, model: str, installed: Installed, store: Store, host: ResourceBudget
    ) -> Self | None:
        """Blocks while it hashes every file. None if one is damaged."""
        release = store.release(installed.release)
        if release is None:
            return None
        variants = [v for v in release.variants if v.name in installed.variants]
        intact = [store.is_intact(file.sha256) for file in release.files(variants)]
        return cls(model, installed.release, release, store, host) if all(intact) else None

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.release.variants if variant.name == name)

    def load(self, variant: str, threads: int = 1) -> ipc.Load:
        chosen, limits, labels = self.variant(variant), self.host.config.limits, self.release.labels
        return ipc.Load(
            runtime=chosen.runtime,
            files={role: self._path(file.sha256) for role, file in chosen.files.items()},
            threads=threads,
            recipe=self.release.recipe,
            labels=self._path(labels.sha256) if labels else None,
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

    async def start(self, plan: Plan, *, background: bool = False) -> Pool:
        pool = Pool(
            self.load(plan.variant, plan.threads),
            plan,
            cpus=self.host.machine.affinity(plan.cpus),
            load_timeout_s=self.host.config.limits.load_timeout_s,
            background=background,
        )
        try:
            await pool.fill()
        except BaseException:
            await pool.stop()
            raise
        return pool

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
        return _BARE_WORKER_BYTES + int(_BYTES_PER_MODEL_BYTE * self.size_bytes(variants))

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
