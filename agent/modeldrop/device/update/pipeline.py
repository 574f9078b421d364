"""Doing the steps of one update, as the policy orders them: fetch, test, tune and shadow."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

from modeldrop.aio import Backoff, uninterrupted
from modeldrop.device.model import events as ev
from modeldrop.device.model.state import Installed
from modeldrop.device.model.supervisor import Handover, WorkerSupervisor
from modeldrop.device.model.tuning import QUIET_S, CandidateVariants
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.store import Damaged
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.device.update import gates
from modeldrop.device.update.download import BlobSource, BrokerSource, Download
from modeldrop.device.update.shadow import shadow
from modeldrop.pool.pool import Pool
from modeldrop.protocol.chains import refuse_cycle, second_model
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.phases import Phase
from modeldrop.protocol.status import Progress
from modeldrop.transport.blobs import Blobs
from modeldrop.transport.mirror import Mirror

_PROGRESS_S = 1.0


class UpdateAttempt:
    """Owns the candidate's workers until the swap takes them. It runs until it is cancelled."""

    _release: StoredRelease
    _shortlist: gates.Shortlist
    _variants: CandidateVariants
    _interface: dict[str, object]

    def __init__(
        self,
        order: ev.RunStep,
        supervisor: WorkerSupervisor,
        blobs: Blobs,
        report: ev.Report,
        on_change: Callable[[], None],
    ) -> None:
        self.progress: Progress | None = None
        self.resumed = False
        """Whether the download has advanced since the last error."""
        self._order, self._gates = order, order.deployment.gates
        self._supervisor, self._blobs = supervisor, blobs
        self._store, self._host, self._tuner = supervisor.store, supervisor.host, supervisor.tuner
        self._report, self._on_change = report, on_change
        self._pool: Pool | None = None
        self._ready = self._shadowed = self._unloaded = False
        self._cleanup = contextlib.AsyncExitStack()
        self._backoff = Backoff(1.0, 300.0)
        self._progress_told = 0.0

    def order(self, order: ev.RunStep) -> None:
        self._order, self.resumed = order, self.resumed and not order.retry

    def take(self, release: str) -> Handover | None:
        if not (self._ready and self._pool and self._pool.release == release):
            return None
        pool, self._pool = self._pool, None
        return Handover(pool, self._variants)

    async def run(self) -> None:
        share = random.Random(f"{self._host.device} {self._order.wanted.release}").random()
        await asyncio.sleep(share * self._order.deployment.spread_s)
        try:
            while True:
                await self._report(await self._run_step())
                if self._order.retry:
                    await self._pause()
        finally:
            await uninterrupted(self._free_memory())

    async def _run_step(self) -> ev.Event:
        steps = {Phase.TESTING: self._test, Phase.TUNING: self._tune, Phase.SHADOWING: self._shadow}
        try:
            if self._order.step == Phase.FETCHING:
                return await self._fetch()
            self._ready, self.progress = False, None
            try:
                await steps[self._order.step]()
            except Rejected:
                # A release is not rejected for what a damaged file made it do.
                await self._release.verify(self._shortlist.variants)
                raise
        except ModeldropError as error:
            return ev.StepFailed(error.code, error.message)
        self._ready = True
        return ev.GatePassed(self._as_installed())

    async def _pause(self) -> None:
        await self._free_memory()
        await asyncio.sleep(self._backoff.next_s())
        await self._host.detect_again()  # a missing runtime may have been installed

    async def _fetch(self) -> ev.Event:
        order, config, store = self._order, self._host.config, self._store
        source: BlobSource = BrokerSource(self._blobs, store.model)
        if order.wanted.mirror:
            source = Mirror(order.wanted.mirror, config.mirror_ca_file)
        download = Download(store, source, config.limits.download_bytes_per_s, self._on_progress)
        release = await download.release(order.wanted.release)
        if release.encryption:
            # Without the key, it is not worth the download or the room on the disk.
            self._host.cipher_key(store.model, release.encryption)
        self._shortlist = gates.shortlist(release, self._host.machine.platform, order.native_code)
        chosen = [v for v in release.variants if v.name in self._shortlist.variants]
        if files := await download.lacking(release.files(chosen)):
            needed = await download.bytes_to_write(files) + config.limits.min_free_bytes
            try:
                if not await on_disk(lambda: self._make_space(needed)):
                    return ev.SpaceNeeded()
            except Damaged as error:
                if error.release == order.wanted.release:
                    raise
                return ev.FileDamaged(error.release)
            await download.files(files, order.keep - {order.wanted.release})
        self._release = StoredRelease(order.wanted.release, release, store, self._host)
        await self._supervisor.booted.wait()
        return ev.Fetched()

    def _make_space(self, needed_bytes: int) -> bool:
        """Blocks. False if the previous release would have to go, and raises if that is no help."""
        store, order = self._store, self._order
        store.collect_garbage(order.keep)
        spare_bytes = sum(path.stat().st_size for path in store.unreachable(order.essential))
        free_bytes = store.free_bytes()
        if needed_bytes > free_bytes + spare_bytes:
            raise Unavailable(
                Code.NO_SPACE,
                f"the release needs {needed_bytes / 2**20:.1f} MiB free, the reserve included, "
                f"and the state folder has {free_bytes >> 20} MiB",
            )
        return needed_bytes <= free_bytes

    async def _test(self) -> None:
        supervisor, second = self._supervisor, second_model(self._release.release.recipe)
        refuse_cycle(self._store.model, second, self._host.second_of)
        self._unloaded = not supervisor.has_room_for(self._release, self._shortlist.variants)
        if self._unloaded:
            if self._gates.shadow and supervisor.variants:
                raise Rejected(Code.OVER_BUDGET, "a shadow needs memory for both versions at once")
            await self._cleanup.enter_async_context(supervisor.unloaded())
        self._shortlist, self._pool = await gates.accept(self._release, self._shortlist)
        self._interface = dict(self._pool.loaded)
        stateful = self._pool.loaded["stateful"]
        self._variants = CandidateVariants(self._release, self._shortlist.variants, stateful)

    async def _tune(self) -> None:
        variants, host = self._variants, self._host
        is_quiet = host.activity.quiet_for(QUIET_S) and not self._supervisor.queue.unanswered
        if is_quiet and self._tuner.needs_timing(variants):
            if host.copies_that_fit(self._release.copy_bytes(variants.accepted)) < 1:
                await self._stop_workers()
            await self._tuner.measure(variants, background=False, unloaded=self._unloaded)
        self._tuner.inherit(variants, self._supervisor.variants)
        # The copies for borrowing cores are the device's choice, and no fault of the release.
        pool = await self._start_as_planned(borrowing=not self._gates.max_memory_mib)
        await gates.check_budgets(self._release, pool, self._gates)

    async def _shadow(self) -> None:
        if self._gates.shadow and self._pool and not self._shadowed:
            variant, queue = self._pool.plan.variant, self._supervisor.queue
            await self._stop_workers()
            await shadow(self._release, variant, queue, self._gates.shadow, self._on_progress)
            self._shadowed = True
        await self._start_as_planned()

    async def _start_as_planned(self, borrowing: bool = True) -> Pool:
        """A variant that fails under its plan is excluded, unless it is the last."""
        variants = self._variants
        while True:
            plan = self._host.preview(self._store.model, self._tuner.demand(variants))
            plan = plan if borrowing else plan._replace(wider=())
            if self._pool and self._pool.plan == plan and self._pool.pick(1):
                return self._pool
            await self._stop_workers()
            try:
                self._pool = await gates.start_checked(self._release, plan)
            except Rejected as error:
                if len(variants.runnable()) == 1:
                    raise
                variants.excluded[plan.variant] = str(error)

    def _as_installed(self) -> Installed:
        order, variants, release = self._order, self._variants, self._release.release
        passed = tuple(name for name in variants.accepted if name not in variants.excluded)
        return Installed(
            release=self._release.digest,
            version=release.version,
            target=order.deployment.target,
            sequence=order.deployment.sequence,
            key_id=order.key_id,
            variants=passed,
            dropped=self._shortlist.dropped | variants.excluded,
            native_code=release.needs_native_code(passed),
            interface=self._interface,
        )

    async def _stop_workers(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await uninterrupted(pool.stop())

    async def _free_memory(self) -> None:
        await self._stop_workers()
        await self._cleanup.aclose()

    def _on_progress(self, done: int, total: int) -> None:
        if self.progress and done > self.progress.done:
            self.resumed = True
            self._backoff.reset()
        self.progress = Progress(done=done, total=total)
        if time.monotonic() - self._progress_told > _PROGRESS_S:
            self._progress_told = time.monotonic()
            self._on_change()
