"""The workers that run one release under one plan."""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from modeldrop import system
from modeldrop.pool.allocation import Plan
from modeldrop.pool.forking import ForkServer
from modeldrop.pool.machine import memory, read_numbers
from modeldrop.pool.process import Worker
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Failure

_SPARE_BYTES = 96 << 20
"""For libraries' code, the daemon's copies of a job, and the kernel."""


class Pool:
    """Always `stop` or `retire` it."""

    loaded: ipc.Loaded

    def __init__(
        self,
        load: ipc.Load,
        plan: Plan,
        *,
        cpus: Collection[int] = (),
        load_timeout_s: float = 120.0,
        background: bool = False,
        forks: ForkServer | None = None,
    ) -> None:
        self.load, self.plan, self.release = load, plan, load["release"]
        self.workers: list[Worker] = []
        self.depth = 2
        """Jobs sent to a worker at once, so that it never waits for the daemon."""
        self.on_death: Callable[[Failure, bool], None] = lambda failure, busy: None
        self._cpus, self._load_timeout_s, self._background = cpus, load_timeout_s, background
        self._forks = forks

    async def fill(self) -> None:
        """Start the workers that the plan lacks, one at a time to spare memory."""
        while len(self.workers) < self.plan.workers:
            worker = await Worker.start(
                self.load,
                timeout_s=self._load_timeout_s,
                cpus=self._cpus,
                background=self._background,
                forks=self._forks,
            )
            worker.on_death, self.loaded = self._on_worker_exit, worker.loaded
            self.workers.append(worker)
            _limit_growth(worker.pid)

    def pick(self, depth: int) -> Worker | None:
        """The least busy worker, if it has fewer than `depth` requests."""
        best = None
        for worker in self.workers:
            if len(worker.pending) < depth and worker.alive:
                best, depth = worker, len(worker.pending)
        return best

    def memory_bytes(self, field: str = "VmHWM") -> int:
        statuses = (read_numbers(Path(f"/proc/{worker.pid}/status")) for worker in self.workers)
        return sum(status.get(field, 0) for status in statuses) << 10

    async def settled(self) -> None:
        """Wait until the requests that the workers have now are over, whatever comes after them."""
        last = [(worker, worker.pending[-1]) for worker in self.workers if worker.pending]
        while any(request in worker.pending for worker, request in last):
            await asyncio.sleep(0.01)

    def kill(self) -> None:
        """Fail the requests in hand. `stop` or `retire` must still follow."""
        for worker in self.workers:
            worker.kill()

    async def retire(self) -> None:
        """Stop once the jobs in hand are answered. Each of them has a deadline."""
        try:
            while any(worker.pending for worker in self.workers):
                await asyncio.sleep(0.01)
        finally:
            await self.stop()

    async def stop(self) -> None:
        self.kill()  # first, in case the wait is cancelled
        workers, self.workers = self.workers, []
        await asyncio.gather(*(worker.stop() for worker in workers))

    def _on_worker_exit(self, worker: Worker, failure: Failure) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self.on_death(failure, worker.died_busy)


def _limit_growth(pid: int) -> None:
    """A job that cannot fit then fails to allocate and gets `too_large`, and nothing is killed."""
    device, worker = memory(), read_numbers(Path(f"/proc/{pid}/status"))
    if device and "RssAnon" in worker:
        swap = read_numbers(Path("/proc/meminfo")).get("SwapTotal", 0)
        used = worker["RssAnon"] + read_numbers(Path("/proc/self/status"))["RssAnon"]
        room_bytes = device.total_bytes + ((swap - used) << 10) - _SPARE_BYTES
        system.limit_data(pid, (worker["VmData"] << 10) + max(room_bytes, _SPARE_BYTES))
