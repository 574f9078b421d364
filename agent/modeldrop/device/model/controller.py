"""One model on a device. Each event goes through `policy.decide`, is saved, and is acted on."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from modeldrop.aio import Slot, uninterrupted
from modeldrop.device.model import events as ev
from modeldrop.device.model import snapshot
from modeldrop.device.model.desired import Trust
from modeldrop.device.model.policy import decide
from modeldrop.device.model.state import Attempt
from modeldrop.device.model.supervisor import WorkerSupervisor
from modeldrop.device.model.tuning import TuningScheduler
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.state_file import StateFile, with_new_signers
from modeldrop.device.storage.store import Damaged, Store
from modeldrop.device.update.pipeline import UpdateAttempt
from modeldrop.device.update.probation import Probation
from modeldrop.protocol.deployment import Claim
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.status import Problem
from modeldrop.transport.blobs import Blobs

log = logging.getLogger(__name__)

_SAVE_RETRY_S = 30.0
_DAMAGE_SHOWN_S = 86400.0
"""Repaired damage stays in health for this long, since it hints at a failing card."""


class ModelController:
    """Owns the model's state, and the tasks that do what the policy orders.

    Events are handled one at a time. A task that is no longer wanted is cancelled before the next
    event is taken, so an update or a probation never reports after its end.
    """

    def __init__(
        self,
        store: Store,
        trust: Trust,
        host: ResourceBudget,
        blobs: Blobs,
        *,
        announce: Callable[[Attempt], None],
        on_change: Callable[[], None],
        groups_left: Callable[[], Awaitable[None]],
    ) -> None:
        self._store, self._trust, self._blobs = store, trust, blobs
        self._announce, self._on_change = announce, on_change
        self._file = StateFile(store)
        self._state, damage = self._file.load(trust.keys)
        self._damage: tuple[Problem, float] | None = None
        if damage:
            log.error("%s", damage, extra={"model": store.model, "code": Code.DISK_ERROR})
            self._note_damage(damage)
        tuner = TuningScheduler(store.model, host, lambda: self._state.tunings, self._handle)
        self._supervisor = WorkerSupervisor(
            store, host, tuner, self._handle, self._post, on_change, groups_left
        )
        self.queue, self.booted = self._supervisor.queue, self._supervisor.booted
        self.replan = self._supervisor.wake
        self._lock = asyncio.Lock()
        self._posted: asyncio.Queue[ev.Event] = asyncio.Queue()
        self._update: UpdateAttempt | None = None
        self._probation: Probation | None = None
        # One slot for both, so that no file is deleted while it is being fetched.
        self._fetching_or_deleting, self._watching = Slot(), Slot()

    def receive(self, claim: Claim) -> None:
        """Raises if the claim is a replay of an older one."""
        if self._state.with_claim(claim) is not self._state:
            self._post(ev.ClaimArrived(claim))
        elif all(known.digest != claim.digest for known in self._state.verified_claims()):
            sequence = claim.deployment.sequence
            raise Rejected(Code.STALE, f"sequence {sequence} is older than one already seen")

    def trust(self, trust: Trust) -> None:
        self._post(ev.TrustChanged(trust))

    async def run(self) -> None:
        """Until cancelled."""
        try:
            await self._handle(ev.Booted())
            async with asyncio.TaskGroup() as group:
                group.create_task(self._supervisor.run())
                group.create_task(self._retry_saving())
                while True:
                    await self._handle(await self._posted.get())
        except asyncio.CancelledError:
            await uninterrupted(self._stop())
            raise

    def snapshot(self) -> snapshot.ModelSnapshot:
        state, supervisor, queue, update = self._state, self._supervisor, self.queue, self._update
        load_error, unsaved = map(_as_problem, (supervisor.problem, self._file.unsaved))
        damage = self._damage[0] if self._damage and time.monotonic() < self._damage[1] else None
        can_answer = queue.unanswered and queue.pool and queue.pool.workers and not queue.held
        return snapshot.ModelSnapshot(
            status=snapshot.model_status(
                state,
                self._trust,
                supervisor.describe(state.installed),
                load_error,
                progress=update.progress if update else None,
                resumed=bool(update and update.resumed),
            ),
            claims=snapshot.standing_claims(state, self._trust),
            installed=state.serving,
            health=queue.health().model_copy(
                update={"on_probation": bool(state.serving and state.serving.trial)}
            ),
            problems=(
                *filter(None, (load_error, unsaved, damage)),
                *snapshot.release_problems(state, self._trust),
            ),
            load_error=load_error,
            takes_jobs=supervisor.takes_jobs(),
            answer_due_s=queue.timeout_s if can_answer else None,
        )

    def _post(self, event: ev.Event) -> None:
        self._posted.put_nowait(event)

    async def _handle(self, event: ev.Event) -> None:
        """Returns once the event's effects are ordered, which may cancel the calling task."""
        async with self._lock:
            await uninterrupted(self._apply(event))

    async def _apply(self, event: ev.Event) -> None:
        state = self._state
        if isinstance(event, ev.TrustChanged):
            self._trust, state = event.trust, with_new_signers(state, event.trust.keys)
        state, effects = decide(state, event, self._trust)
        if ev.MustSave() in effects:
            try:
                await self._file.save(state)
            except Unavailable as error:
                return await self._apply(ev.StepFailed(error.code, error.message))
        else:
            await self._file.save_best_effort(state)
        self._state = state
        if isinstance(event, ev.FileDamaged):
            self._note_damage(f"a stored file of {self._store.model} was damaged")
        for effect in effects:
            self._run(effect)
        return self._on_change()

    def _run(self, effect: ev.Effect) -> None:
        match effect:
            case ev.Announce(attempt):
                self._announce(attempt)
            case ev.RunStep() if self._update:
                self._update.order(effect)
            case ev.RunStep():
                self._update = UpdateAttempt(
                    effect, self._supervisor, self._blobs, self._handle, self._on_change
                )
                self._fetching_or_deleting.start(self._update.run)
            case ev.StopUpdate():
                self._update = None
                self._fetching_or_deleting.cancel()
            case ev.Serve():
                self._serve(effect)
            case ev.AskPrevious(installed) if self._probation:
                self._probation.ask(installed)
            case ev.VerifyFiles():
                self._supervisor.verify_soon()
            case ev.CollectGarbage(keep):
                self._fetching_or_deleting.start(lambda: self._collect_garbage(keep))

    def _serve(self, order: ev.Serve) -> None:
        """A release that an update or a probation has loaded already keeps its workers."""
        installed, ended = order.installed, self._probation
        offers = (
            task.take(installed.release) for task in (self._update, ended) if task and installed
        )
        self._supervisor.serve(order, next(filter(None, offers), None))
        self._watching.cancel()
        self._probation = None
        if ended:
            ended.dismiss()
        if installed and installed.trial:
            self._probation = Probation(
                self._supervisor,
                lambda: self._state.installed[0],
                lambda: self._trust.fallback(self._state) is not None,
                self._handle,
            )
            self._watching.start(self._probation.run)

    async def _collect_garbage(self, keep: frozenset[str]) -> None:
        try:
            await on_disk(lambda: self._store.collect_garbage(keep))
        except Damaged as error:
            self._post(ev.FileDamaged(error.release))
        except Unavailable as error:
            log.debug("%s: no file was deleted: %s", self._store.model, error)

    async def _retry_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_RETRY_S)
            if self._file.unsaved:
                async with self._lock:
                    await self._file.save_best_effort(self._state)
                self._on_change()

    def _note_damage(self, detail: str) -> None:
        problem = Problem(code=Code.DISK_ERROR, detail=detail)
        self._damage = problem, time.monotonic() + _DAMAGE_SHOWN_S

    async def _stop(self) -> None:
        slots = (self._fetching_or_deleting, self._watching)
        # Under the lock, so that no event in progress starts a task after this.
        async with self._lock:
            for slot in slots:
                slot.cancel()
            self._supervisor.cancel_tasks()
            await self._apply(ev.Stopping())
        for slot in slots:
            await slot.wait()
        await self._supervisor.stop()


def _as_problem(error: ModeldropError | None) -> Problem | None:
    return Problem(code=error.code, detail=error.message) if error else None
