"""What the models on a device share: its CPUs, its memory, and the turn to be timed."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from modeldrop import system
from modeldrop.config.settings import Config, Limits
from modeldrop.pool.activity import Activity
from modeldrop.pool.allocation import Demand, Plan, allocate
from modeldrop.pool.cores import Cores
from modeldrop.pool.forking import ForkServer
from modeldrop.pool.machine import Machine, memory
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.release import Encryption

if TYPE_CHECKING:
    from modeldrop.protocol.encryption import ModelKey

log = logging.getLogger(__name__)

_SPARE_BYTES = 16 << 20
_REFUSAL_BYTES = 4 << 20
_MAX_SPARE_COPIES = 2
_SPARE_COPIES_SHARE = 16


class JobMemory:
    """One budget for all models: jobs that wait or run, and answers that are not yet confirmed.

    Jobs are admitted below the limit. Above it there is room for one result, and then for errors.
    """

    def __init__(self, limits: Limits) -> None:
        self.limit_bytes = limits.max_buffered_bytes or max(
            64 << 20, 2 * limits.max_queue_bytes, 2 * limits.max_job_bytes
        )
        self.job_bytes = 0
        self.outboxes: list[Callable[[], int]] = []
        """Each source of jobs adds a function that gives the size of its unsent answers."""
        self._with_result_bytes = self.limit_bytes + limits.max_result_bytes

    @property
    def used_bytes(self) -> int:
        used = self.job_bytes
        for size in self.outboxes:
            used += size()
        return used

    def fits_job(self, size: int, model_bytes: int) -> bool:
        """A model leaves free a quarter of what it holds, so that its backlog stops no other."""
        used = self.used_bytes
        return not used or used + size + model_bytes // 4 <= self.limit_bytes

    def fits_result(self, size: int) -> bool:
        return self.used_bytes + size <= self._with_result_bytes

    def fits_refusal(self) -> bool:
        return self.used_bytes <= self._with_result_bytes + _REFUSAL_BYTES

    def describe(self) -> str:
        return (
            f"the device holds {self.used_bytes} bytes of jobs and unsent answers, and "
            f"max_buffered_bytes is {self.limit_bytes}"
        )


def _model_key_credentials() -> list[Path]:
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return sorted(Path(folder).glob("*.secret")) if folder else []


class ResourceBudget:
    def __init__(self, config: Config, device: str) -> None:
        self.config, self.device = config, device
        self.machine = Machine.detect(config.cpus)
        for model, settings in config.model.items():
            if settings.runtime not in (None, *self.machine.platform.runtimes):
                log.warning(
                    "%s is set to run on %s, which is not installed", model, settings.runtime
                )
        credentials = _model_key_credentials()
        self.secrets = [*config.secret_files(), *map(str, credentials)]
        """Files that no worker may read."""
        self.model_keys: dict[str, ModelKey] = {}
        """For encrypted releases, by id."""
        if config.secret or credentials:
            self._load_model_keys(credentials)
        self.activity, self.cores = Activity(), Cores(self.machine.cpus)
        self.forks = ForkServer()
        self.job_memory = JobMemory(config.limits)
        self.tuning_turn = asyncio.Lock()
        self.on_replan: Callable[[], None] = lambda: None
        self.second_of: Callable[[str], str | None] = lambda model: None
        """The model that a serving model hands its boxes to."""
        self._demands: dict[str, Demand] = {}
        self._plans: dict[str, Plan] = {}

    def _load_model_keys(self, credentials: list[Path]) -> None:
        from modeldrop.config.model_keys import load_model_key

        system.disable_core_dumps()
        # The unit's credential stands in for a file of root's in the config's `credentials/`.
        passed = {path.name.removeprefix("broker_") for path in credentials}
        own = (p for p in self.config.secret if p.name not in passed or os.access(p, os.R_OK))
        keys = list(map(load_model_key, own))
        for path in credentials:
            try:
                keys.append(load_model_key(path))
            except Rejected as error:
                # A board that does not start cannot be reached, and its other models need no key.
                log.error("%s", error, extra={"code": error.code})
        self.model_keys = {key.id: key for key in keys}

    def cipher_key(self, model: str, encryption: Encryption) -> bytes:
        if (key := self.model_keys.get(encryption.key_id)) is None:
            raise Unavailable(
                Code.SECRET_MISSING,
                f"the release is encrypted with model key {encryption.key_id}, and this device "
                f"has {', '.join(self.model_keys) or 'none'}: give it that key (--secret)",
            )
        return key.cipher_key(model)

    async def detect_again(self) -> bool:
        """Whether the CPU set, the quota or a runtime has changed."""
        machine = await asyncio.to_thread(Machine.detect, self.config.cpus)
        if machine == self.machine:
            return False
        self.machine, self.cores.cpus = machine, machine.cpus
        self.forks.renew()
        self._replan()
        self.on_replan()
        return True

    def plan(self, model: str, demand: Demand) -> Plan:
        if self._demands.get(model) != demand:
            self._demands[model] = demand
            self._replan()
        return self._plans[model]

    def preview(self, model: str, demand: Demand) -> Plan:
        return allocate(self._demands | {model: demand}, self.machine.cpus)[model]

    def release(self, model: str) -> None:
        if self._demands.pop(model, None):
            self._replan()

    def copies_that_fit(self, copy_bytes: int) -> int:
        if self.config.swap == "unload_first":
            return 0
        free = memory() if self.config.swap == "auto" else None
        return max(0, free.available_bytes - _SPARE_BYTES) // copy_bytes if free else 256

    def copies_for_borrowing(self, copy_bytes: int) -> int:
        """It goes by all of the memory, not by what is free, so that a plan stays as it is."""
        if self.config.swap == "unload_first" or not (device := memory()):
            return 0
        return min(_MAX_SPARE_COPIES, device.total_bytes // _SPARE_COPIES_SHARE // copy_bytes)

    def _replan(self) -> None:
        plans = allocate(self._demands, self.machine.cpus)
        if plans != self._plans:
            self._plans = plans
            self.on_replan()
