"""Taking one release from its deployment to its swap."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Callable

from modeldrop import __version__
from modeldrop.aio import uninterrupted
from modeldrop.device.model.policy import Install
from modeldrop.device.model.state import Attempt, Installed, ProbationLeft
from modeldrop.device.model.supervisor import WorkerSupervisor
from modeldrop.device.model.tuning import QUIET_S, CandidateVariants
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.device.update import gates as acceptance
from modeldrop.device.update.download import Download
from modeldrop.device.update.gates import Shortlist
from modeldrop.device.update.shadow import shadow
from modeldrop.pool.pool import Pool
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.phases import Phase, Trigger
from modeldrop.protocol.release import File
from modeldrop.protocol.status import Progress
from modeldrop.transport.blobs import Blobs
from modeldrop.transport.mirror import Mirror

_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 300.0
_PROGRESS_S = 1.0


class Update:
    def __init__(
        self,
        step: Install,
        service: WorkerSupervisor,
        blobs: Blobs,
        native_code: bool,
        on_change: Callable[[], None],
    ) -> None:
        self.attempt = step.attempt()
        self.progress: Progress | None = None
        self._step, self._service, self._blobs = step, service, blobs
        self._ledger, self._host = service.ledger, service.host
        self._deployment, self._gates = step.claim.deployment, step.claim.deployment.gates
        self._native_code, self._on_change = native_code, on_change
        self._pool: Pool | None = None
        self._shadowed = False
        self._reported = 0.0
        self._pause_s = _FIRST_RETRY_S
        unproved = self._ledger.state.unproved
        if unproved and unproved.key == self.attempt.key:
            self.attempt = self.attempt.replace(restarts=unproved.restarts)

    async def run(self) -> None:
        """Ends in a swap or a rejection. A fault of the moment starts it over, in its phase."""
        self._move(self.attempt)
        await self._wait_for_turn()
        while True:
            try:
                return await self._try()
            except Unavailable as error:
                self._move(self.attempt.after(Trigger.STALLED, error.code, error.message))
            except ModeldropError as error:
                return await self._reject(error)
            await asyncio.sleep(self._pause_s * random.uniform(0.7, 1))
            self._pause_s = min(2 * self._pause_s, _LAST_RETRY_S)
            if self.attempt.code == Code.RUNTIME_MISSING:
                await self._host.detect_again()

    async def _reject(self, error: ModeldropError) -> None:
        refusal = self.attempt.after(Trigger.FAILED, error.code, error.message)
        self._ledger.announce(refusal)
        await self._ledger.record(
            lambda state: state.with_refusal(refusal.replace(agent=__version__))
        )

    async def _wait_for_turn(self) -> None:
        if self._deployment.spread_s:
            share = random.Random(f"{self._host.device} {self.attempt.release}").random()
            await asyncio.sleep(share * self._deployment.spread_s)

    async def _try(self) -> None:
        bundle, variants = await self._fetch()
        self._pass(Phase.FETCHING)
        await self._service.booted.wait()
        await self._ledger.commit(lambda state: state.replace(unproved=self.attempt))
        serving = self._ledger.state.serving
        fits = self._host.copies_that_fit(self._service.copy_bytes(bundle, variants.variants)) > 0
        if serving and self._gates.shadow and not fits:
            raise Rejected(Code.OVER_BUDGET, "a shadow needs memory for both versions at once")
        async with contextlib.nullcontext() if fits else self._service.unloaded():
            try:
                await self._prove(bundle, variants, unloaded=not fits)
            finally:
                await self._stop_candidate()

    async def _fetch(self) -> tuple[StoredRelease, Shortlist]:
        ledger, wanted, config = self._ledger, self._step.wanted, self._host.config
        source = Mirror(wanted.mirror, config.mirror_ca_file) if wanted.mirror else self._blobs
        rate = config.limits.download_bytes_per_s
        download = Download(ledger.model, ledger.store, source, rate, self._report)
        release = await download.release(wanted.release)
        variants = acceptance.shortlist(release, self._host.machine.platform, self._native_code)
        chosen = [variant for variant in release.variants if variant.name in variants.variants]
        if files := await download.lacking(release.files(chosen)):
            await self._make_space(download, files)
            await download.files(files, [old.release for old in ledger.state.installed])
        return StoredRelease(
            ledger.model, wanted.release, release, ledger.store, self._host
        ), variants

    async def _make_space(self, download: Download, files: list[File]) -> None:
        """The previous release gives way if it must, once the serving one is proved."""
        store, installed = self._ledger.store, self._ledger.state.installed
        kept = [self._step.wanted.release, *(old.release for old in installed)]
        await on_disk(functools.partial(store.collect_garbage, kept))
        needed = await download.bytes_to_write(files) + self._host.config.limits.min_free_bytes
        free = await on_disk(store.free_bytes)
        if needed <= free:
            return
        spare = await on_disk(lambda: sum(p.stat().st_size for p in store.unreachable(kept[:2])))
        if needed > free + spare or not installed or installed[0].trial:
            raise Unavailable(
                Code.NO_SPACE,
                f"the release needs {needed / 2**20:.1f} MiB free, the reserve included, "
                f"and the state folder has {free >> 20} MiB",
            )
        await self._ledger.record(lambda state: state.replace(installed=state.installed[:1]))
        await on_disk(functools.partial(store.collect_garbage, kept[:2]))

    async def _prove(self, bundle: StoredRelease, variants: Shortlist, unloaded: bool) -> None:
        service, planner, serving = self._service, self._service.planner, self._ledger.state.serving
        variants, self._pool = await acceptance.accept(bundle, variants)
        interface = dict(self._pool.loaded)
        if serving and self._gates.interface_since <= serving.sequence:
            acceptance.check_interface(serving.interface, interface)
        self._pass(Phase.TESTING)

        candidates = CandidateVariants(bundle, variants.variants, self._pool.loaded["stateful"])
        if planner.needs_timing(candidates) and self._is_quiet():
            if self._host.copies_that_fit(bundle.copy_bytes(variants.variants)) < 1:
                await self._stop_candidate()
            await planner.measure(candidates, background=False, unloaded=unloaded)
        planner.inherit(candidates, service.candidates)
        await self._start_as_planned(candidates)
        await acceptance.check_budgets(bundle, self._pool, self._gates)

        if serving and self._gates.shadow and not self._shadowed:
            self._pass(Phase.TUNING)
            variant = self._pool.plan.variant
            await self._stop_candidate()
            await shadow(bundle, variant, service.route, self._gates.shadow, self._report)
            self._shadowed = True
            await self._start_as_planned(candidates)
        await uninterrupted(self._swap(candidates, variants.dropped, interface))

    def _is_quiet(self) -> bool:
        return self._host.activity.quiet_for(QUIET_S) and not self._service.route.unanswered

    async def _start_as_planned(self, candidates: CandidateVariants) -> None:
        """A variant that fails under its plan loses the race, unless it is the last."""
        while True:
            plan = self._host.preview(self._ledger.model, self._service.planner.demand(candidates))
            if self._pool and self._pool.plan == plan and self._pool.pick(1):
                return
            await self._stop_candidate()
            try:
                self._pool = await acceptance.start_checked(candidates.bundle, plan)
            except Rejected as error:
                if len(candidates.runnable()) == 1:
                    raise
                candidates.excluded[plan.variant] = str(error)

    async def _swap(
        self, candidates: CandidateVariants, dropped: dict[str, str], interface: dict[str, object]
    ) -> None:
        assert self._pool
        gates = self._gates
        trial = ProbationLeft(seconds=gates.probation_s, jobs=gates.probation_jobs)
        installed = Installed(
            release=candidates.bundle.digest,
            version=candidates.bundle.release.version,
            target=self._deployment.target,
            sequence=self._deployment.sequence,
            key_id=self._step.claim.key_id,
            variants=tuple(name for name in candidates.accepted if name not in candidates.excluded),
            dropped=dropped | candidates.excluded,
            interface=interface,
            trial=trial if gates.probation_s else None,
        )
        await self._service.install(installed, candidates, self._pool)
        self._pool = None
        self._move(installed.attempt())

    async def _stop_candidate(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await uninterrupted(pool.stop())

    def _pass(self, phase: Phase) -> None:
        if self.attempt.phase == phase:
            self._move(self.attempt.after(Trigger.PASSED))

    def _move(self, attempt: Attempt) -> None:
        same = (attempt.phase, attempt.code) == (self.attempt.phase, self.attempt.code)
        if attempt.phase != self.attempt.phase:
            self.progress = None
        if not same or attempt is self.attempt:
            self._ledger.announce(attempt)
        self.attempt = attempt
        self._on_change()

    def _report(self, done: int, total: int) -> None:
        if self.attempt.code and self.progress and done > self.progress.done:
            self.attempt, self._pause_s = (
                self.attempt.replace(code=None, detail=None),
                _FIRST_RETRY_S,
            )
        self.progress = Progress(done=done, total=total)
        if time.monotonic() - self._reported > _PROGRESS_S:
            self._reported = time.monotonic()
            self._on_change()
