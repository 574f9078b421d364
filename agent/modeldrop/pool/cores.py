"""Lending the cores of idle models to a job, for as long as that job runs.

Each model has a share of the CPUs. Its jobs wait only while another model's job is running on
that share, and the share is then not lent again for as long as it stays in use.
"""

import asyncio
import time
from collections.abc import Callable

from modeldrop.pool.allocation import Plan

MAX_WAIT_S = 1.0
"""Nobody waits for a borrowing job that is older than this, since it may have hung."""
_KEPT_PER_WAIT = 50
"""A share is kept this many times as long as its owner had to wait, so waits cost it about 2%."""
_MIN_KEPT_S = 1.0


class Cores:
    def __init__(self, cpus: int) -> None:
        self.cpus = cpus
        self.shares: list[Share] = []
        self.loans = 0
        self.waiting: dict[Share, float] = {}
        """The time since which each has waited."""
        self._timer: asyncio.TimerHandle | None = None

    def wait(self, share: "Share", until: float) -> None:
        self.waiting.setdefault(share, time.monotonic())
        self._timer = self._timer or asyncio.get_running_loop().call_at(until, self.resume)

    def resume(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self.waiting, self._timer = self.waiting, {}, None
        for share, since in waiting.items():
            share.keep(max(_KEPT_PER_WAIT * (time.monotonic() - since), _MIN_KEPT_S))
        for share in waiting:
            share.on_resume()


class Share:
    """One model's use of the cores. `on_resume` is called when `may_start` may be true again."""

    def __init__(self, cores: Cores, on_resume: Callable[[], None]) -> None:
        self._cores, self.on_resume = cores, on_resume
        self._cpus = self._running = 0
        self._loans: list[int] = []
        """The threads beyond the share, of each running job that has any."""
        self._lent_at = self._kept_s = self._kept_until = 0.0
        cores.shares.append(self)

    def may_start(self, plan: Plan) -> bool:
        cores, self._cpus = self._cores, plan.cpus
        if not cores.loans:
            return True
        others = [share for share in cores.shares if share is not self]
        lent_at = max((share._lent_at for share in others if share._loans), default=None)
        if lent_at is None or time.monotonic() >= lent_at + MAX_WAIT_S:
            return True
        if sum(share._in_use() for share in others) + self._cpus <= cores.cpus:
            return True
        cores.wait(self, lent_at + MAX_WAIT_S)
        return False

    def begin(self, plan: Plan) -> int:
        """Count a job that `may_start`. Returns the threads that it borrows, to give to `end`."""
        self._running += 1
        if self._kept_s:
            self.keep(0.0)
        if not plan.wider:
            return 0
        cores, now = self._cores, time.monotonic()
        idle = cores.cpus - sum(share._claimed(now) for share in cores.shares if share is not self)
        threads = max((count for count in plan.wider if count <= idle), default=plan.threads)
        if loan := threads - plan.threads:
            self._loans.append(loan)
            self._lent_at = now
            cores.loans += 1
        return loan

    def end(self, loan: int) -> None:
        self._running -= 1
        if self._kept_s:
            self._kept_until = time.monotonic() + self._kept_s
        if loan:
            self._loans.remove(loan)
            self._cores.loans -= 1
        if self._cores.waiting:
            self._cores.resume()

    def keep(self, seconds: float) -> None:
        """Lend nothing until this model has been idle for so long, or for as long as before."""
        now = time.monotonic()
        before_s = self._kept_s if self._running > 1 or now < self._kept_until else 0.0
        self._kept_s = max(seconds, before_s)
        self._kept_until = now + self._kept_s

    def _in_use(self) -> int:
        return self._cpus + max(self._loans, default=0) if self._running else 0

    def _claimed(self, now: float) -> int:
        kept = now < self._kept_until or self in self._cores.waiting
        return self._in_use() or (self._cpus if kept else 0)
