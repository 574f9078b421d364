"""A fleet's history, played to `decide` with no broker, worker or disk.

`Device` stands where the controller does: it keeps what the effects would have done, and checks
each effect as it is ordered. What a release is really like is known only here.
"""

import functools
from dataclasses import dataclass

from modeldrop.device.model import events as ev
from modeldrop.device.model import policy
from modeldrop.device.model.desired import Trust
from modeldrop.device.model.snapshot import release_problems
from modeldrop.device.model.state import Installed, ModelState
from modeldrop.protocol.deployment import Claim
from modeldrop.protocol.phases import Phase
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import TrustedKey

TARGETS = ("all", "groups/g", "devices/d")
GOOD, FAILS_JOBS, FAILS_GATE = "good", "fails jobs", "fails a gate"


@dataclass(frozen=True)
class Truth:
    quality: str
    width: int
    """Stands for its inputs and outputs."""
    native_code: bool
    number: int = 0

    @functools.cached_property
    def digest(self):
        return digest_of(repr(self).encode())


def claim_of(deployment, signers):
    """Each letter of `signers` is a key's id."""
    payload = deployment.encode()
    return Claim(deployment, signers[0], digest_of(payload), payload, (), tuple(signers[1:]))


class Device:
    def __init__(self, truths, rights):
        """`rights` says, by key id, whether the key may deploy native code."""
        self.truths, self.rights, self.revoked = truths, rights, frozenset()
        self.signatures, self.hold = 1, None
        self.state, self.on_disk = ModelState(), ModelState()
        self.files, self.disk_is_full = set(), False
        self.serving = self.step = self.to_ask = None
        self.unclean_restarts, self.served_for_all = 0, set()
        self.handle(ev.Booted())

    @property
    def trust(self):
        keys = {
            name: TrustedKey(None, native_code=native, signatures=self.signatures)
            for name, native in self.rights.items()
        }
        return Trust("m", keys, TARGETS, self.revoked, self.hold)

    def change_trust(self, **changes):
        """A revocation outranks the rights that are given later."""
        vars(self).update(changes)
        self.rights = {name: may for name, may in self.rights.items() if name not in self.revoked}
        self.handle(ev.TrustChanged(self.trust))

    def receive(self, claim):
        """As the daemon does, it leaves out the signatures that it cannot verify."""
        signers = [name for name in claim.signers if name in self.rights]
        if len(signers) >= self.signatures:
            self.handle(ev.ClaimArrived(claim_of(claim.deployment, signers)))

    def may_run(self, signers, native_code):
        rights = [self.rights[name] for name in signers if name in self.rights]
        return len(rights) >= self.signatures and (any(rights) or not native_code)

    def wanted(self):
        winner = self.trust.winner(self.state)
        return winner and winner.deployment

    def is_trusted(self, installed):
        return self.may_run(installed.signers, self.truths[installed.release].native_code)

    def on_probation(self):
        return self.state.serving is not None and self.state.serving.trial is not None

    def handle(self, event):
        before = self.state
        state, effects = policy.decide(before, event, self.trust)
        if self.disk_is_full and ev.MustSave() in effects:
            wanted = self.step.wanted.release
            assert wanted not in [i.release for i in before.installed], "a rollback needs no room"
            return self.handle(ev.StepFailed("no_space", ""))
        self.state = state
        if not self.disk_is_full:
            self.on_disk = state
        for effect in effects:
            self._run(effect, before)
        if not isinstance(event, ev.Stopping):
            assert self.serving == (state.serving and state.serving.release)
            assert (self.step is None) == (state.candidate is None)
        assert len(state.installed) <= 3
        if state.serving and self.revoked.issuperset(state.serving.signers):
            assert "key_revoked" in [p.code for p in release_problems(state, self.trust)]
        if state.serving and state.serving.target == "all":
            self.served_for_all.add(state.serving.sequence)
        if not state.serving and (wanted := self.wanted()) and wanted.action == "remove":
            self.served_for_all.clear()  # the next release sets the interface, as on a new device
        return None

    def _run(self, effect, before):
        match effect:
            case ev.Serve(installed):
                release = installed and installed.release
                if installed and release != (before.serving and before.serving.release):
                    assert self.is_trusted(installed), "it took over without a trusted key"
                if release != self.serving:
                    self.serving, self.unclean_restarts = release, 0
            case ev.AskPrevious(installed):
                assert self.is_trusted(installed), "it was run without a trusted key"
                self.to_ask = installed
            case ev.RunStep():
                signers = self.trust.winner(self.state).signers
                assert effect.key_id in self.rights and self.may_run(signers, False)
                assert effect.native_code == self.may_run(signers, True)
                is_new = effect.wanted.release not in [i.release for i in self.state.installed]
                serving = self.state.serving
                is_sound = serving and self.is_trusted(serving) and not self.state.damaged
                assert not (self.hold and is_new and is_sound), "it updates while it holds updates"
                self.step = effect
            case ev.StopUpdate():
                self.step = None
            case ev.CollectGarbage(keep):
                assert self.state.claims, "files were deleted on no evidence"
                self._delete_all_but(keep)

    def _delete_all_but(self, keep):
        needed = {installed.release for installed in self.state.installed}
        if self.state.candidate:
            needed.add(self.state.candidate.attempt.release)
        assert not self.state.waiting, "a download that waits was deleted"
        assert needed <= keep, "a needed file was deleted"
        self.files &= keep

    def run_step(self, trouble=None):
        """`trouble` is a transient error's code."""
        step = self.step
        truth = self.truths[step.wanted.release]
        if step.step == Phase.FETCHING:
            self._delete_all_but(step.keep)
        if trouble == "no_space" and step.step == Phase.FETCHING and step.essential != step.keep:
            safe = [i for i in self.state.installed if i.trial is None and self.is_trusted(i)]
            self.handle(ev.SpaceNeeded())
            assert not safe or safe[0] in self.state.installed, "the last proved release went"
        elif trouble:
            self.handle(ev.StepFailed(trouble, ""))
            assert not self.state.refusal(step.deployment.sequence, truth.digest)
        elif truth.native_code and not step.native_code:
            self.handle(ev.StepFailed("not_permitted", ""))
        elif step.step == Phase.FETCHING:
            self.files.add(truth.digest)
            self.handle(ev.Fetched())
        elif truth.quality == FAILS_GATE:
            self.handle(ev.StepFailed("sample_failed", ""))
        else:
            tested = Installed(
                **step.wanted.model_dump(include={"release", "version", "sequence"}),
                target=step.deployment.target,
                key_id=step.key_id,
                variants=("v",),
                native_code=truth.native_code,
                interface={"inputs": [{"shape": [truth.width]}]},
            )
            proved = [i.release for i in self.state.installed if not i.trial]
            self.handle(ev.GatePassed(tested))
            assert not (self.serving in proved and self.on_probation()), "its proof was lost"

    def finish_update(self):
        for _ in range(60):
            if not self.step or self.disk_is_full:
                return
            self.run_step()
        raise AssertionError("the update does not end")

    def run_job(self, poison=False):
        """Every release fails a poison job. None can read a job for another interface."""
        release, truth = self.serving, self.truths[self.serving]
        if not self.on_probation():
            return
        if not poison and truth.quality != FAILS_JOBS:
            self.handle(ev.ProbationTick(release, seconds=20, jobs=1))
            return
        judges = [i for i in self.state.installed[1:] if not i.trial and self.is_trusted(i)]
        outcome = None
        self.handle(ev.JobFailed(release, "timeout", ""))
        while asked := self.to_ask:
            self.to_ask, other = None, self.truths[asked.release]
            if other.width != truth.width:
                outcome = ev.Previous.CANNOT_JUDGE
            elif poison or other.quality == FAILS_JOBS:
                outcome = ev.Previous.FAILED
            else:
                outcome = ev.Previous.ANSWERED
            self.handle(ev.JobFailed(release, "timeout", "", asked.release, outcome))
        if poison and outcome == ev.Previous.FAILED and self.serving != release:
            assert not self.is_failing(), "it went back to a release that is known to fail"
        if judges:
            judge = self.truths[judges[0].release]
            excused = judge.width == truth.width and (poison or judge.quality == FAILS_JOBS)
            assert self.serving == (release if excused else judge.digest), "a failing release stays"
        elif self.serving == release:
            assert self.is_failing(), "health hides a failing release"

    def is_failing(self):
        return any("is failing" in p.detail for p in release_problems(self.state, self.trust))

    def restart(self, clean):
        if clean:
            self.handle(ev.Stopping())
        saved = self.on_disk is self.state
        self.state, self.step = ModelState.decode(self.on_disk.encode()), None
        counts = saved and not clean and not self.disk_is_full and self.on_probation()
        self.unclean_restarts = self.unclean_restarts + 1 if counts else 0
        self.handle(ev.Booted())
        if self.unclean_restarts > policy.MAX_RESTARTS:
            assert self.is_failing(), "it keeps restarting, and takes no blame"
        # A disk that was full may name a release whose files have gone since.
        while self.serving and self.serving not in self.files:
            self.handle(ev.FileDamaged(self.serving))
