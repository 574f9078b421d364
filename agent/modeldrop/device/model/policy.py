"""Every decision about one model: install, gates, probation, fallback and deletion. No I/O."""

from collections.abc import Callable, Collection
from typing import Any

from modeldrop.device.model import desired
from modeldrop.device.model import events as ev
from modeldrop.device.model.desired import Install, Relabel, Remove, Trust
from modeldrop.device.model.state import Attempt, Candidate, Installed, ModelState, ProbationLeft
from modeldrop.protocol.deployment import Claim
from modeldrop.protocol.errors import FAULTS, Code, blames_release
from modeldrop.protocol.interface import interface_change
from modeldrop.protocol.phases import Phase, Trigger, advance
from modeldrop.protocol.status import Problem
from modeldrop.version import __version__

MAX_RESTARTS = 5
"""Unclean restarts in a row, while a release is unproved, after which it takes the blame."""
MAX_IDLE_DEATHS = 3
_KEEPS_RESTARTING = f"the daemon or the board went down {MAX_RESTARTS} times while it was unproved"


class IllegalEvent(Exception):
    """A bug: the table has no entry for this event in this phase."""


def decide(state: ModelState, event: ev.Event, trust: Trust) -> tuple[ModelState, list[ev.Effect]]:
    """The state after `event`, and what must be done about it."""
    decision = _Decision(state, trust)
    _handler(state, event)(decision, event)
    if not isinstance(event, ev.Stopping):
        decision.roll_back_if_failing()
        decision.follow_claims()
        decision.order_work(state, booting=isinstance(event, ev.Booted))
    return decision.state, decision.effects


class _Decision:
    """The working copy of the state during one call of `decide`, and the effects so far."""

    def __init__(self, state: ModelState, trust: Trust) -> None:
        self.state, self._trust = state, trust
        self.effects: list[ev.Effect] = []
        self._drain = True
        self._step_is_due = self._retry = self._start_over = False

    # Events that may come in any phase

    def booted(self, _: ev.Booted) -> None:
        """Count an unclean restart. A clean stop has reset what is counted here."""
        # Another version of modeldrop may judge these differently.
        revisable = (Code.UNSUPPORTED, Code.INTERFACE_CHANGED)
        self._forget_refusals(lambda r: r.code in revisable and r.agent != __version__)
        # If it is still `fetching`, the candidate has not run since the last restart.
        if (unproved := self.state.unproved) and unproved.phase != Phase.FETCHING:
            unproved = unproved.replace(restarts=unproved.restarts + 1)
            self._set(unproved=unproved.after(Trigger.RESTARTED))
            if unproved.restarts >= MAX_RESTARTS:
                self._refuse(unproved, Code.KEEPS_RESTARTING, _KEEPS_RESTARTING)
        if self.state.serving and self.state.serving.trial:
            self._set_probation(restarts=self._probation.restarts + 1)
            if self._probation.restarts >= MAX_RESTARTS:
                self._count_fault(Code.KEEPS_RESTARTING, _KEEPS_RESTARTING)

    def stopping(self, _: ev.Stopping) -> None:
        self._set(unproved=None, candidate=None)
        if self.state.serving and self.state.serving.trial:
            self._set_probation(restarts=-1)

    def claim_arrived(self, event: ev.ClaimArrived) -> None:
        self.state = self.state.with_claim(event.claim)

    def timed(self, event: ev.Timed) -> None:
        self.state = self.state.with_tuning(event.key, event.timings)

    def ignore(self, _: ev.Event) -> None:
        pass

    # The steps of an update

    def fetched(self, _: ev.Fetched) -> None:
        self._pass_step()
        self._set(unproved=self._candidate.attempt)
        self._require_save()

    def space_needed(self, _: ev.SpaceNeeded) -> None:
        essential = self._essential()
        self._set(installed=tuple(i for i in self.state.installed if i.release in essential))
        self._step_is_due = True

    def gate_passed(self, event: ev.GatePassed) -> None:
        claim, serving, step = (
            self._trust.winner(self.state),
            self.state.serving,
            self._candidate.step,
        )
        assert claim
        gates = claim.deployment.gates
        change = serving and interface_change(serving.interface, event.tested.interface)
        if change and desired.must_keep_interface(self.state, claim):
            why = (
                f"{change}, which breaks clients: push with --allow-interface-change if it is meant"
            )
            self._reject(Code.INTERFACE_CHANGED, why)
        elif step == Phase.TESTING or (step == Phase.TUNING and serving and gates.shadow):
            self._pass_step()
        else:
            period_s, jobs = gates.probation_s, gates.probation_jobs
            left = ProbationLeft(seconds=period_s, jobs=jobs, period_s=period_s)
            proved = _releases([old for old in self.state.installed if not old.trial])
            trial = left if period_s and event.tested.release not in proved else None
            self._install(event.tested.replace(trial=trial, **_label(claim)))

    def step_failed(self, event: ev.StepFailed) -> None:
        if blames_release(event.code):
            self._reject(event.code, event.detail)
        else:
            stalled = self._candidate.attempt.after(Trigger.STALLED, event.code, event.detail)
            self._move(stalled, Phase.FETCHING)
            self._retry = True

    # News of an installed release

    def job_failed(self, event: ev.JobFailed) -> None:
        """The fault counts unless a proved, trusted release fails the job for its own reason."""
        previous = self._trust.fallback(self.state)
        if previous and previous.release != event.asked:
            self.effects.append(ev.AskPrevious(previous))
        elif previous and event.previous == ev.Previous.ANSWERED:
            self._roll_back(event.code, event.detail)
        elif not (previous and previous.trial is None and event.previous == ev.Previous.FAILED):
            self._count_fault(event.code, event.detail)

    def check_failed(self, event: ev.CheckFailed) -> None:
        if blames_release(event.code):
            self._count_fault(event.code, event.detail)

    def worker_died(self, event: ev.WorkerDied) -> None:
        self._set_probation(idle_deaths=self._probation.idle_deaths + 1)
        if self._probation.idle_deaths >= MAX_IDLE_DEATHS:
            self._count_fault(event.code, event.detail)

    def probation_tick(self, event: ev.ProbationTick) -> None:
        left = self._probation
        if left.failure:
            # It passed its samples before the fault too, so only live jobs can clear it.
            clean_s, good = left.clean_s + event.seconds, left.good_jobs + event.jobs
            self._set_probation(clean_s=clean_s, good_jobs=good)
            passed = clean_s >= left.seconds and good >= max(left.jobs, 1)
        else:
            good = left.good_jobs + event.jobs + event.samples
            self._set_probation(seconds=max(left.seconds - event.seconds, 0), good_jobs=good)
            passed = event.seconds >= left.seconds and good >= left.jobs
        if passed:
            self.effects.append(ev.Announce(self._serving.attempt().after(Trigger.PASSED)))
            self.state = self.state.with_changed(event.release, trial=None)

    def serving_damaged(self, event: ev.FileDamaged) -> None:
        """The release gives way, and is fetched again if it is still the desired one."""
        why = "a stored file is damaged"
        self.effects.append(
            ev.Announce(self._serving.attempt().after(Trigger.DAMAGED, Code.DISK_ERROR, why))
        )
        if self._trust.permits_release(self._serving):
            self._set(damaged=event.release)
        self._fall_back()

    def standby_damaged(self, event: ev.FileDamaged) -> None:
        self.state = self.state.without(event.release)

    def standby_failed(self, event: ev.CheckFailed) -> None:
        """Going back to a release that cannot load would leave no model at all.

        A crash or a timeout does not show that: the failing release may have taken the memory.
        """
        refuses = blames_release(event.code) and event.code not in FAULTS
        if refuses or event.code in (Code.RUNTIME_MISSING, Code.SECRET_MISSING):
            self.state = self.state.without(event.release)

    # After every event

    def roll_back_if_failing(self) -> None:
        serving = self.state.serving
        if serving and serving.failure and self._has_sound_fallback():
            self._roll_back(serving.failure.code, serving.failure.detail)

    def follow_claims(self) -> None:
        claim = self._trust.winner(self.state)
        native_code = bool(claim and self._trust.permitted(claim.signers, native_code=True))
        if claim and native_code and self.state.refused:
            sequence = claim.deployment.sequence
            self._forget_refusals(lambda r: (r.sequence, r.code) == (sequence, Code.NOT_PERMITTED))
        step, running = self._next_step(claim), self.state.candidate
        waited = self.state.waiting
        if waited:
            self._set(waiting=None)
        if isinstance(step, Install) and desired.must_wait(self.state, step, self._trust):
            waiting = step.attempt().replace(code=Code.UPDATE_HELD, detail=self._trust.hold)
            self._set(candidate=None, unproved=None, waiting=waiting)
            if waiting != waited:
                self.effects.append(ev.Announce(waiting))
            return
        if isinstance(step, Install):
            attempt = step.attempt()
            if (
                self._start_over
                or not running
                or (running.attempt.key, running.native_code)
                != (
                    attempt.key,
                    native_code,
                )
            ):
                self._start(attempt, native_code)
            return
        self._set(candidate=None, unproved=None, damaged=None)
        if isinstance(step, Relabel):
            self.state = self.state.with_changed(self._serving.release, **_label(step.claim))
            # Pushing the same release again is how an operator asks for a repair.
            self.effects.append(ev.VerifyFiles())
        elif isinstance(step, Remove):
            assert claim
            label = claim.deployment.model_dump(include={"target", "sequence"})
            removed = self._serving.attempt().replace(phase=Phase.REMOVED, **label)
            self.effects.append(ev.Announce(removed))
            self._set(installed=(), tunings={})

    def order_work(self, before: ModelState, booting: bool) -> None:
        """Order what it takes to get from `before` to the new state."""
        state = self.state
        if booting or _served(before) != _served(state):
            self.effects.insert(0, ev.Serve(state.serving, self._drain, bool(state.damaged)))
        if before.candidate and not state.candidate:
            self.effects.append(ev.StopUpdate())
        kept = _releases(state.installed)
        freed = kept != _releases(before.installed)
        fetching = state.candidate and state.candidate.step == Phase.FETCHING
        if state.candidate and (self._step_is_due or (fetching and freed)):
            step = self._next_step(self._trust.winner(state))
            assert isinstance(step, Install)
            wanted = {step.wanted.release}
            self.effects.append(
                ev.RunStep(
                    state.candidate.step,
                    step.claim.deployment,
                    step.wanted,
                    step.claim.key_id,
                    state.candidate.native_code,
                    keep=kept | wanted,
                    essential=self._essential() | wanted,
                    retry=self._retry,
                )
            )
        # With no claim, the state was lost: any file may belong to the release that should serve.
        # An update that waits keeps what it has downloaded.
        ended = booting or freed or before.candidate or before.waiting
        if ended and state.claims and not (state.candidate or state.waiting):
            self.effects.append(ev.CollectGarbage(kept))

    # Shared parts

    @property
    def _serving(self) -> Installed:
        return self.state.installed[0]

    @property
    def _probation(self) -> ProbationLeft:
        assert self._serving.trial
        return self._serving.trial

    @property
    def _candidate(self) -> Candidate:
        assert self.state.candidate
        return self.state.candidate

    def _set(self, **changes: Any) -> None:
        self.state = self.state.replace(**changes)

    def _set_probation(self, **changes: Any) -> None:
        left = self._probation.replace(**changes)
        self.state = self.state.with_changed(self._serving.release, trial=left)

    def _next_step(self, claim: Claim | None) -> Install | Relabel | Remove | None:
        serving = self.state.serving
        trusted = not serving or bool(self._trust.permitted(serving.signers))
        return desired.next_step(self.state, claim, serving_is_trusted=trusted)

    def _essential(self) -> frozenset[str]:
        """The serving release, and its fallback unless it is proved and trusted itself."""
        serving, fallback = self.state.serving, self._trust.fallback(self.state)
        if serving and fallback and (serving.trial or not self._trust.permits_release(serving)):
            return _releases([serving, fallback])
        return _releases(self.state.installed[:1])

    def _start(self, attempt: Attempt, native_code: bool) -> None:
        if self.state.candidate:
            self.effects.append(ev.StopUpdate())
        if (unproved := self.state.unproved) and unproved.key == attempt.key:
            attempt = attempt.replace(restarts=unproved.restarts)
        else:
            self._set(unproved=None)
        self._set(candidate=Candidate(attempt=attempt, native_code=native_code))
        self.effects.append(ev.Announce(attempt))
        self._step_is_due = True

    def _pass_step(self) -> None:
        attempt, step = self._candidate.attempt, self._candidate.step
        passed = attempt.after(Trigger.PASSED) if attempt.phase == step else attempt
        self._move(passed, advance(step, Trigger.PASSED))

    def _move(self, attempt: Attempt, step: Phase) -> None:
        before = self._candidate.attempt
        if (attempt.phase, attempt.code) != (before.phase, before.code):
            self.effects.append(ev.Announce(attempt))
        self._set(candidate=self._candidate.replace(attempt=attempt, step=step))
        self._step_is_due = True

    def _require_save(self) -> None:
        """Going back to a stored release must work on a full or read-only disk too."""
        if self._candidate.attempt.release not in _releases(self.state.installed):
            self.effects.append(ev.MustSave())

    def _install(self, new: Installed) -> None:
        self._require_save()
        trusted = tuple(filter(self._trust.permits_release, self.state.installed))
        self.state = self.state.replace(installed=trusted, candidate=None).with_installed(new)
        self.effects.append(ev.Announce(new.attempt()))

    def _reject(self, code: str, detail: str) -> None:
        self._refuse(self._candidate.attempt, code, detail)

    def _refuse(self, attempt: Attempt, code: str, detail: str) -> None:
        refusal = attempt.after(Trigger.FAILED, code, detail).replace(agent=__version__)
        self.state = self.state.with_refusal(refusal)
        self.effects.append(ev.Announce(refusal))

    def _forget_refusals(self, is_void: Callable[[Attempt], bool]) -> None:
        self._set(refused=tuple(refusal for refusal in self.state.refused if not is_void(refusal)))

    def _count_fault(self, code: str, detail: str) -> None:
        """The probation starts over. `roll_back_if_failing` ends it if there is a fallback."""
        left = self._probation
        if not left.failure and not self._has_sound_fallback():
            self.effects.append(
                ev.Announce(self._serving.attempt().replace(code=code, detail=detail))
            )
        self._set_probation(
            failure=left.failure or Problem(code=code, detail=detail),
            seconds=max(left.seconds, left.period_s),
            clean_s=0,
            good_jobs=0,
        )

    def _has_sound_fallback(self) -> bool:
        fallback = self._trust.fallback(self.state)
        return fallback is not None and not fallback.failure

    def _roll_back(self, code: str, detail: str) -> None:
        attempt = self._serving.attempt()
        self._fall_back()
        self._refuse(attempt, code, detail)

    def _fall_back(self) -> None:
        installed, fallback = self.state.installed, self._trust.fallback(self.state)
        self._set(installed=installed[installed.index(fallback) :] if fallback else ())
        self._drain = False
        # A shadow compares with the release that served, and would wait for ever if none does.
        candidate = self.state.candidate
        self._start_over = candidate is not None and candidate.step == Phase.SHADOWING


def _label(claim: Claim) -> dict[str, Any]:
    signers = {"key_id": claim.key_id, "cosigners": claim.cosigners}
    return claim.deployment.model_dump(include={"target", "sequence"}) | signers


def _releases(installed: Collection[Installed]) -> frozenset[str]:
    return frozenset(one.release for one in installed)


def _served(state: ModelState) -> object:
    return (state.serving.release, state.serving.trial is None) if state.serving else state.damaged


_D = _Decision
_Row = dict[type[ev.Event], Callable[[_Decision, Any], None]]
_GATE: _Row = {ev.GatePassed: _D.gate_passed, ev.StepFailed: _D.step_failed}
STANDBY, ANY = "standby", "any"
TABLE: dict[str, _Row] = {
    ANY: {
        ev.Booted: _D.booted,
        ev.Stopping: _D.stopping,
        ev.ClaimArrived: _D.claim_arrived,
        ev.TrustChanged: _D.ignore,
        ev.Timed: _D.timed,
    },
    Phase.FETCHING: {
        ev.Fetched: _D.fetched,
        ev.SpaceNeeded: _D.space_needed,
        ev.StepFailed: _D.step_failed,
    },
    Phase.TESTING: _GATE,
    Phase.TUNING: _GATE,
    Phase.SHADOWING: _GATE,
    Phase.PROBATION: {
        ev.JobFailed: _D.job_failed,
        ev.CheckFailed: _D.check_failed,
        ev.WorkerDied: _D.worker_died,
        ev.ProbationTick: _D.probation_tick,
        ev.FileDamaged: _D.serving_damaged,
    },
    Phase.ACTIVE: {
        ev.CheckFailed: _D.ignore,
        ev.WorkerDied: _D.ignore,
        ev.FileDamaged: _D.serving_damaged,
    },
    # A release that is kept to fall back on, or one that has gone since the event was sent.
    STANDBY: {
        ev.CheckFailed: _D.standby_failed,
        ev.WorkerDied: _D.ignore,
        ev.FileDamaged: _D.standby_damaged,
    },
}
"""By the phase of the release that an event is about, the events that may come."""


def _handler(state: ModelState, event: ev.Event) -> Callable[[_Decision, Any], None]:
    phase: str = ANY
    if isinstance(event, ev.UpdateEvent) and state.candidate:
        phase = state.candidate.step
    elif isinstance(event, ev.ReleaseEvent):
        serving = state.serving
        phase = serving.attempt().phase if serving and serving.release == event.release else STANDBY
    if type(event) not in TABLE[phase]:
        raise IllegalEvent(f"{event} cannot come in phase {phase}")
    return TABLE[phase][type(event)]
