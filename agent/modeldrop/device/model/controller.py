"""One model on a device: the claims on it, and the update that the winning one calls for."""

import asyncio
import contextlib
from collections.abc import Callable

from modeldrop import __version__
from modeldrop.aio import Slot, uninterrupted, wait_for
from modeldrop.device.model import policy
from modeldrop.device.model.policy import Install, Relabel, Remove
from modeldrop.device.model.state import MAX_RESTARTS, Attempt, ModelState
from modeldrop.device.model.supervisor import WorkerSupervisor
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.state_file import Ledger
from modeldrop.device.storage.store import Store
from modeldrop.device.update.pipeline import Update
from modeldrop.protocol import status
from modeldrop.protocol.deployment import Claim, admit, newest_by_target, winner
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.phases import SERVING, Phase, Trigger
from modeldrop.protocol.signing import TrustedKeys
from modeldrop.protocol.topics import targets_of
from modeldrop.transport.blobs import Blobs

_SAVE_RETRY_S = 30.0


class ModelController:
    def __init__(
        self,
        model: str,
        store: Store,
        host: ResourceBudget,
        blobs: Blobs,
        keys: Callable[[], TrustedKeys],
        announce: Callable[[Attempt], None],
        on_change: Callable[[], None],
    ) -> None:
        self.model = model
        self.ledger = Ledger(model, store, announce)
        self.ledger.on_change = self.wake
        self.service = WorkerSupervisor(self.ledger, host, on_change)
        self._blobs, self._keys, self._on_change = blobs, keys, on_change
        self._targets = targets_of(host.device, host.config.groups)
        self._claims = tuple(stored.claim() for stored in self.ledger.state.claims)
        self._wake = asyncio.Event()
        self._slot = Slot()
        self._update: Update | None = None
        self._swept: set[str] | None = None

    def wake(self) -> None:
        self._wake.set()
        self.service.wake()
        self._on_change()

    def receive(self, claim: Claim) -> None:
        """Raises if the claim is a replay of an older one."""
        if claims := admit(self._claims, claim):
            self._claims = claims
            self._wake.set()
        elif claim.digest not in (known.digest for known in self._claims):
            sequence = claim.deployment.sequence
            raise Rejected(Code.STALE, f"sequence {sequence} is older than one already seen")

    async def run(self) -> None:
        await self._count_restart()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.service.run())
                try:
                    while True:
                        self._wake.clear()
                        await self._step()
                        await wait_for(self._wake, _SAVE_RETRY_S if self.ledger.unsaved else None)
                finally:
                    await uninterrupted(self._slot.clear())
        except asyncio.CancelledError:
            await self.ledger.record(_stopped_cleanly)
            raise

    def describe(self) -> status.ModelStatus:
        claim, running, serving = self._winner(), self._update, self.service.describe()
        state, update = self.ledger.state, None
        attempt = claim and policy.standing(state, claim, running.attempt if running else None)
        if not claim and state.serving:
            attempt = state.serving.attempt()
        if attempt:
            problem = self.service.problem if attempt.phase in SERVING else None
            live = running and running.attempt.key == attempt.key and attempt.phase not in SERVING
            update = status.Update(
                **attempt.model_dump(include={"sequence", "version", "phase", "release", "target"}),
                code=problem.code if problem else attempt.code,
                detail=problem.message if problem else attempt.detail,
                progress=running.progress if running and live else None,
                pin=bool(claim and claim.deployment.pin),
            )
        newest = newest_by_target(self._trusted())
        seen = {target: known.deployment.sequence for target, known in newest.items()}
        return status.ModelStatus(serving=serving, update=update, seen=seen)

    def _trusted(self) -> list[Claim]:
        keys = self._keys()
        return [
            c for c in self._claims if c.key_id in keys and keys[c.key_id].may_deploy(self.model)
        ]

    def _winner(self) -> Claim | None:
        return winner(self._trusted(), self._targets)

    def _next_step(self) -> Install | Relabel | Remove | None:
        state = self.ledger.state
        trusted = not state.serving or state.serving.key_id in self._keys()
        return policy.next_step(state, self._winner(), serving_is_trusted=trusted)

    async def _step(self) -> None:
        ledger = self.ledger
        await ledger.record(lambda state: state.with_claims(self._claims))
        step = self._next_step()
        if self._slot.busy:
            if isinstance(step, Install) and step.attempt().key == self._slot.key:
                return
            # It may be in the middle of its swap, which changes what is left to do.
            await self._slot.clear()
            step = self._next_step()
        self._update = None
        match step:
            case Install():
                native_code = self._keys()[step.claim.key_id].native_code
                update = Update(step, self.service, self._blobs, native_code, self._on_change)
                self._update, self._swept = update, None
                await self._slot.keep(update.attempt.key, update.run)
            case Relabel(claim):
                label = claim.deployment.model_dump(include={"target", "sequence", "release"})
                await ledger.record(lambda state: state.with_changed(**label, key_id=claim.key_id))
            case Remove():
                serving, removal = ledger.state.installed[0], self._winner()
                assert removal
                label = removal.deployment.model_dump(include={"target", "sequence"})
                await ledger.record(lambda state: state.replace(installed=(), tunings={}))
                ledger.announce(serving.attempt().replace(phase=Phase.REMOVED, **label))
            case None:
                await ledger.record(lambda state: state.replace(unproved=None))
                await self._sweep()

    async def _sweep(self) -> None:
        kept = {installed.release for installed in self.ledger.state.installed}
        if kept != self._swept:
            with contextlib.suppress(Unavailable):
                await on_disk(lambda: self.ledger.store.collect_garbage(kept))
                self._swept = kept

    async def _count_restart(self) -> None:
        """Only an unclean stop leaves a mark in the state, so only that is counted."""
        state = self.ledger.state
        why = f"the daemon or the board went down {MAX_RESTARTS} times while it was unproved"
        blamed = []
        if unproved := state.unproved:
            unproved = unproved.replace(restarts=unproved.restarts + 1)
            state = state.replace(unproved=unproved.after(Trigger.RESTARTED))
            if unproved.phase == Phase.FETCHING:
                state = self.ledger.state  # it has not run since the last restart
            elif unproved.restarts >= MAX_RESTARTS:
                blamed.append(unproved.after(Trigger.FAILED, Code.KEEPS_RESTARTING, why))
        if (serving := state.serving) and serving.trial:
            trial = serving.trial.replace(restarts=serving.trial.restarts + 1)
            state = state.with_changed(serving.release, trial=trial)
            if trial.restarts >= MAX_RESTARTS and len(state.installed) > 1:
                state = state.without(serving.release)
                blamed.append(serving.attempt().after(Trigger.FAILED, Code.KEEPS_RESTARTING, why))
        # What an older modeldrop did not support, this one may.
        lasting = (r for r in state.refused if r.code != Code.UNSUPPORTED or r.agent == __version__)
        state = state.replace(refused=tuple(lasting))
        for attempt in blamed:
            state = state.with_refusal(attempt)
            self.ledger.announce(attempt)
        await self.ledger.record(lambda _: state)


def _stopped_cleanly(state: ModelState) -> ModelState:
    if (serving := state.serving) and serving.trial:
        state = state.with_changed(serving.release, trial=serving.trial.replace(restarts=-1))
    return state.replace(unproved=None)
