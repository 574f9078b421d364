"""Comparing the desired release of a model with what is installed. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from modeldrop.device.model.state import Attempt, Installed, ModelState
from modeldrop.protocol.deployment import (
    REMOVE,
    WITHDRAW,
    Claim,
    ReleaseRef,
    newest_by_target,
    winner,
)
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.phases import Phase, Trigger
from modeldrop.protocol.signing import TrustedKeys
from modeldrop.protocol.topics import narrowness


@dataclass(frozen=True)
class Trust:
    """Who may deploy one model on this device at present, by which targets, and whether now."""

    model: str
    keys: TrustedKeys
    targets: tuple[str, ...]
    revoked: frozenset[str] = frozenset()
    hold: str | None = None
    """Why updates must wait, if they must."""

    def permitted(self, signers: Sequence[str], native_code: bool = False) -> list[str]:
        """Those of a document's `signers` whose signature counts."""
        keys = {n: key for n in signers if (key := self.keys.get(n)) and key.may_deploy(self.model)}
        return [
            name
            for name, key in keys.items()
            if len(keys) >= key.signatures and (key.native_code or not native_code)
        ]

    def permits_release(self, installed: Installed) -> bool:
        return bool(self.permitted(installed.signers, installed.native_code))

    def claims(self, state: ModelState) -> list[Claim]:
        """One that several keys signed is there once for each of them."""
        return [c for c in state.verified_claims() if c.key_id in self.permitted(c.signers)]

    def winner(self, state: ModelState) -> Claim | None:
        return winner(self.claims(state), self.targets)

    def fallback(self, state: ModelState) -> Installed | None:
        """The release to go back to: the last proved one, or else the last without a fault."""
        trusted = filter(self.permits_release, state.installed[1:])
        return min(trusted, key=lambda old: (bool(old.trial), bool(old.failure)), default=None)


@dataclass(frozen=True)
class Install:
    claim: Claim
    wanted: ReleaseRef

    def attempt(self) -> Attempt:
        deployment = self.claim.deployment
        return Attempt(
            sequence=deployment.sequence,
            target=deployment.target,
            release=self.wanted.release,
            version=self.wanted.version,
        )


@dataclass(frozen=True)
class Relabel:
    """The wanted release serves already, under another deployment."""

    claim: Claim


@dataclass(frozen=True)
class Remove:
    pass


def next_step(
    state: ModelState, claim: Claim | None, *, serving_is_trusted: bool = True
) -> Install | Relabel | Remove | None:
    if claim is None or _unsupported(claim):
        return None
    deployment, serving = claim.deployment, state.serving
    if deployment.action == REMOVE:
        # Revoking a key may uncover an older removal, and a revocation stops nothing.
        uncovered = serving and not serving_is_trusted and serving.sequence > deployment.sequence
        return Remove() if serving and not uncovered else None
    label = (deployment.target, deployment.sequence, claim.signers)
    if serving and serving.release == deployment.release:
        unchanged = (serving.target, serving.sequence, serving.signers) == label
        return None if unchanged else Relabel(claim)
    # The history is only for a device that serves nothing, or that lost a release to damage.
    for wanted in deployment.releases():
        may_try = not serving or wanted.release in (deployment.release, state.damaged)
        if may_try and not state.refusal(deployment.sequence, wanted.release):
            return Install(claim, wanted)
    return None


def must_wait(state: ModelState, step: Install, trust: Trust) -> bool:
    """A hold delays no rollback, no repair, and no escape from a release that lost its key."""
    deployment, serving = step.claim.deployment, state.serving
    # Release 0.1.0 does not mark a rollback, and gives it no probation.
    is_stored = any(old.release == step.wanted.release for old in state.installed)
    goes_back = (
        deployment.rollback
        or (deployment.rollout and deployment.rollout.halt)
        or (is_stored and not deployment.gates.probation_s)
    )
    is_urgent = goes_back or state.damaged or (serving and not trust.permits_release(serving))
    return bool(trust.hold) and not is_urgent


def must_keep_interface(state: ModelState, claim: Claim) -> bool:
    """Whether the claim's release must have the inputs and outputs of the one that serves."""
    deployment, serving = claim.deployment, state.serving
    if serving is None or deployment.gates.interface_since > serving.sequence:
        return False
    if deployment.target == serving.target:
        # An older claim wins only once the newer one's key is revoked, which undoes its change too.
        return deployment.sequence >= serving.sequence
    claims = state.verified_claims()
    left = newest_by_target(claims).get(serving.target)
    is_narrower = narrowness(deployment.target) > narrowness(serving.target)
    if (
        is_narrower
        and deployment.sequence > serving.sequence
        and not (left and left.deployment.action == WITHDRAW)
    ):
        return True
    # The device returns from a pin or a canary. If either side was ever allowed a change, the two
    # may rightly differ, and their sequences do not say which of them has the later interface.
    sides = (
        c.deployment for c in claims if c.deployment.target in (deployment.target, serving.target)
    )
    return not any(side.gates.interface_since for side in sides)


def attempt_for(state: ModelState, claim: Claim) -> Attempt | None:
    """How far the claim's own release has got; None while that is about to change."""
    deployment, serving = claim.deployment, state.serving
    fresh = Attempt(
        sequence=deployment.sequence,
        target=deployment.target,
        release=deployment.release,
        version=deployment.version,
    )
    if error := _unsupported(claim):
        return fresh.after(Trigger.FAILED, error.code, error.message)
    if deployment.action == REMOVE:
        return None if serving else fresh.replace(phase=Phase.REMOVED)
    if serving and serving.release == deployment.release:
        return fresh.replace(phase=serving.attempt().phase)
    running = state.candidate.attempt if state.candidate else state.waiting
    known = state.refusal(*fresh.key) or (running if running and running.key == fresh.key else None)
    return known.replace(target=deployment.target) if known else fresh


def _unsupported(claim: Claim) -> Rejected | None:
    try:
        claim.deployment.check_supported()
    except Rejected as error:
        return error
    return None
