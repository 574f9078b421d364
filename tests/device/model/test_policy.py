"""Seeded histories of a fleet, played to `decide`. The assertions are in `rigs.histories` too."""

import dataclasses
import itertools
import sys

import pytest
from hypothesis import Phase as Stage
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from modeldrop.device.model import desired, policy
from modeldrop.device.model import events as ev
from modeldrop.device.model.state import ModelState
from modeldrop.protocol.deployment import Deployment, Gates, Shadow, winner
from modeldrop.protocol.signed import Signed
from rigs.histories import (
    FAILS_GATE,
    FAILS_JOBS,
    GOOD,
    TARGETS,
    Device,
    Truth,
    claim_of,
)

RELEASES = [
    *(Truth(GOOD, 1, False, n) for n in range(2)),
    *(Truth(FAILS_JOBS, 1, False, n) for n in range(2)),
    Truth(GOOD, 2, False),
    Truth(FAILS_JOBS, 2, False),
    Truth(GOOD, 1, True),
    Truth(FAILS_GATE, 1, False),
]
TRUTHS = {truth.digest: truth for truth in RELEASES}
HISTORIES = 2_000
RIGHTS = {"a": True, "b": True}
SIGNERS = ("a", "a", "b", "b", "ab")
one_of = st.sampled_from
# Hypothesis spends its time by the draw, so each rule draws all of its choices at once.
PUSHES = list(itertools.product(RELEASES, ("all", *TARGETS), SIGNERS, (60, 60, 0), (0, 0, 1, 2, 3)))


class Fleet(RuleBasedStateMachine):
    """One device, and an operator who signs as the commands do."""

    def __init__(self):
        super().__init__()
        self.device, self.published = Device(TRUTHS, RIGHTS), []

    def publish(self, target, key, change_interface=False, gates=None, **fields):
        sequence, covering = len(self.published) + 1, TARGETS[: TARGETS.index(target) + 1]
        earlier = [c.deployment for c in self.published if c.deployment.target in covering]
        since = max([0, *(d.gates.interface_since for d in earlier)])
        gates = Gates(**gates or {}, interface_since=sequence if change_interface else since)
        deployment = Deployment(target=target, model="m", sequence=sequence, gates=gates, **fields)
        self.published.append(claim_of(deployment, key))
        self.deliver(self.published[-1])

    def deliver(self, claim):
        self.device.receive(claim)

    @initialize(start=one_of([None, RELEASES[0], RELEASES[0]]))
    def begin(self, start):
        if start:
            self.push((start, "all", "a", 0, 0))

    @rule(choice=one_of(PUSHES))
    def push(self, choice):
        """`how` is 0 for a plain push, 1 for a pin, 2 for a shadow, and 3 to leave it under way."""
        truth, target, key, probation_s, how = choice
        current = winner(self.published, TARGETS[: TARGETS.index(target) + 1])
        history = current.deployment.releases()[:2] if current else ()
        serving = TRUTHS.get(self.device.serving)
        widths = {TRUTHS[past.release].width for past in history[:1]} | {(serving or truth).width}
        self.publish(
            target,
            key,
            change_interface=widths != {truth.width},
            gates={"probation_s": probation_s, "shadow": Shadow(agreement=1) if how == 2 else None},
            release=truth.digest,
            version="v",
            history=history,
            pin=how == 1,
        )
        if how != 3:
            self.device.finish_update()

    @rule(choice=one_of(list(itertools.product(RELEASES[1:6], RELEASES[1:6], "ab"))))
    def push_twice_under_traffic(self, choice):
        for truth in choice[:2]:
            self.push((truth, "all", choice[2], 60, 0))
        if self.device.serving:
            self.device.run_job()

    @precondition(lambda self: len(self.device.state.installed) > 1)
    @rule(withdraw=st.booleans())
    def pin_the_previous_release(self, withdraw):
        self.push((TRUTHS[self.device.state.installed[1].release], TARGETS[2], "a", 0, 1))
        if withdraw:
            self.withdraw_or_remove((TARGETS[2], "a", "withdraw"))

    @rule(choice=one_of(list(itertools.product(TARGETS, "ab", ["withdraw"] * 3 + ["remove"]))))
    def withdraw_or_remove(self, choice):
        """A device that leaves its pin takes back a release that it has served for `all`."""
        (target, key, action), device = choice, self.device
        before = device.state
        self.publish(target, key, action=action)
        device.finish_update()
        wanted = device.wanted()
        if before.serving and wanted and wanted.sequence in device.served_for_all:
            refusal = device.state.refusal(wanted.sequence, wanted.release)
            if refusal and refusal not in before.refused and before.serving.target == target:
                assert refusal.code != "interface_changed", "it is stuck"

    @rule(choice=one_of(list(itertools.product("ab", (None, None, False, True)))))
    def change_trust(self, choice):
        key, native_code = choice
        rights = self.device.rights | {key: native_code}
        self.device.change_trust(rights={n: may for n, may in rights.items() if may is not None})
        if self.device.serving:
            self.device.run_job()

    @rule(what=one_of(["revoke", "rotate", "rotate", "signatures", "hold", "hold"]))
    def manage(self, what):
        """To rotate is to sign with c what a has signed, and then to revoke a."""
        device = self.device
        if what == "hold":
            device.change_trust(hold=None if device.hold else "held")
        elif what == "signatures":
            device.change_trust(signatures=3 - device.signatures)
        elif what == "revoke":
            device.change_trust(revoked=device.revoked | {"b"})
        elif "a" in device.rights:
            device.change_trust(rights=device.rights | {"c": device.rights["a"]})
            for number, claim in enumerate(self.published):
                if "a" in claim.signers:
                    self.published[number] = claim_of(claim.deployment, [*claim.signers, "c"])
                    self.deliver(self.published[number])
            before, serving = device.wanted(), device.serving
            device.change_trust(revoked=device.revoked | {"a"})
            if device.signatures == 1:
                assert (device.wanted(), device.serving) == (before, serving), "it was stranded"

    @precondition(lambda self: self.published)
    @rule(number=st.integers(0, 30))
    def replay(self, number):
        self.deliver(self.published[number % len(self.published)])

    @precondition(lambda self: self.device.step)
    @rule(trouble=one_of([None, None, None, "no_space", "disk_error", "blob_missing"]))
    def run_step(self, trouble):
        self.device.run_step(trouble)

    @precondition(lambda self: self.device.on_probation())
    @rule(choice=one_of([(False, 1), (False, 3), (True, 1)]))
    def run_jobs(self, choice):
        for _ in range(choice[1]):
            if self.device.serving:
                self.device.run_job(poison=choice[0])

    @precondition(lambda self: self.device.serving)
    @rule(
        code=one_of(["worker_crashed", "timeout", "load_failed", "runtime_missing", "disk_error"])
    )
    def trouble_with_workers(self, code):
        device = self.device
        if code == "worker_crashed":
            device.handle(ev.WorkerDied(device.serving, code, ""))
        else:
            last = device.state.installed[-1]
            device.handle(ev.CheckFailed(last.release, code, ""))
            if code in ("timeout", "disk_error") and not last.trial:
                assert last in device.state.installed, "one slow load cost a proved release"

    @rule(choice=one_of([(True, 1), (False, 1), (False, 2), (False, 6)]))
    def restart(self, choice):
        for _ in range(choice[1]):
            self.device.restart(clean=choice[0])
            if self.device.on_probation():
                self.device.handle(ev.ProbationTick(self.device.serving, seconds=1))

    @precondition(lambda self: self.device.serving)
    @rule(position=st.integers(0, 2))
    def damage_a_file(self, position):
        installed = self.device.state.installed
        release = installed[position % len(installed)].release
        self.device.files.discard(release)
        self.device.handle(ev.FileDamaged(release))

    @rule(what=one_of(["fill", "free", "free", "lose the state"]))
    def disk(self, what):
        device = self.device
        device.disk_is_full = what == "fill"
        if what == "lose the state":
            device.on_disk, files = ModelState(), set(device.files)
            device.restart(clean=False)
            assert device.files == files

    @invariant()
    def failing_release_has_nothing_to_go_back_to(self):
        device = self.device
        others = [i for i in device.state.installed[1:] if device.is_trusted(i) and not i.failure]
        assert not (device.is_failing() and others), "a failing release stays"

    def teardown(self):
        """Having seen all that was published, it wants what a device that saw it backwards does."""
        if sys.exception():
            return
        device, other = self.device, Device(TRUTHS, self.device.rights)
        device.change_trust(hold=None, signatures=1)
        for claim in self.published:
            self.deliver(claim)
        for claim in reversed(self.published):
            other.receive(claim)
        assert device.wanted() == other.wanted()
        device.disk_is_full = False
        device.finish_update()
        wanted = device.wanted()
        if wanted and wanted.release and not device.state.refusal(wanted.sequence, wanted.release):
            assert device.serving == wanted.release


def play(number):
    """Hypothesis remembers every history of a run, so a long search is many runs."""
    options = settings(max_examples=HISTORIES, stateful_step_count=10, phases=[Stage.generate])
    run_state_machine_as_test(seed(number)(lambda: Fleet()), settings=options)


def test_revoking_a_key_undoes_the_change_of_interface_that_it_signed():
    fleet = Fleet()
    fleet.push((RELEASES[0], "all", "a", 0, 0))
    fleet.push((RELEASES[4], "all", "b", 0, 0))
    assert fleet.device.serving == RELEASES[4].digest
    fleet.change_trust(("b", None))
    fleet.device.finish_update()
    assert fleet.device.serving == RELEASES[0].digest


def test_interface_that_a_group_got_after_a_removal_changes_only_when_that_is_allowed():
    fleet, narrow, wide = Fleet(), RELEASES[0], RELEASES[4]
    fleet.push((narrow, "all", "a", 0, 0))
    fleet.withdraw_or_remove(("groups/g", "a", "remove"))
    fleet.push((wide, "groups/g", "a", 0, 0))
    fleet.withdraw_or_remove(("groups/g", "a", "withdraw"))
    assert fleet.device.serving == wide.digest
    assert fleet.device.state.refusal(1, narrow.digest).code == "interface_changed"
    fleet.publish("all", "a", change_interface=True, release=narrow.digest, version="v")
    fleet.device.finish_update()
    assert fleet.device.serving == narrow.digest


def test_every_history_keeps_the_promises(scale, tally):
    for number in range(runs := scale(1, 100)):
        play(number)
    tally(histories=runs * HISTORIES)


def ask_only_the_last(trust, state):
    return next(filter(trust.permits_release, state.installed[1:2]), None)


def forget_restarts(decision, event, tick=policy.TABLE["probation"][ev.ProbationTick]):
    decision._set_probation(restarts=0)
    tick(decision, event)


def ignore_trust(trust, state):
    return min(state.installed[1:], key=lambda one: one.trial is not None, default=None)


def compare_sequences_only(state, claim):
    return claim.deployment.gates.interface_since <= state.serving.sequence


def first_signer_only(claim):
    return [dataclasses.replace(claim, cosigners=())]


@pytest.mark.parametrize(
    ("place", "name", "fault", "complaint"),
    [
        (desired.Trust, "fallback", ask_only_the_last, "release stays|proved release went"),
        (policy.TABLE["probation"], ev.ProbationTick, forget_restarts, "takes no blame"),
        (desired.Trust, "fallback", ignore_trust, "without a trusted key"),
        (desired, "must_keep_interface", compare_sequences_only, "it is stuck"),
        (Signed, "for_each_signer", first_signer_only, "it was stranded"),
    ],
    ids=["last asked", "restarts forgotten", "revoked fallback", "stuck after a pin", "stranded"],
)
def test_histories_find_a_fault_that_is_put_in(monkeypatch, place, name, fault, complaint):
    (monkeypatch.setitem if isinstance(place, dict) else monkeypatch.setattr)(place, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        play(0)


@pytest.mark.parametrize(
    "event",
    [ev.Fetched(), ev.ProbationTick("0" * 64, 1), ev.JobFailed(RELEASES[0].digest, "timeout", "")],
    ids=["no update", "not installed", "proved"],
)
def test_event_that_the_table_lacks_for_a_phase_is_an_error(event):
    fleet = Fleet()
    fleet.begin(RELEASES[0])
    with pytest.raises(policy.IllegalEvent):
        fleet.device.handle(event)
