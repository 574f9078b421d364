"""Comparing what is wanted of a model with what is installed. No I/O."""

from dataclasses import dataclass

from modeldrop.device.model.state import Attempt, ModelState
from modeldrop.protocol.deployment import REMOVE, Claim, ReleaseRef
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.phases import Phase, Trigger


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
    label = (deployment.target, deployment.sequence, claim.key_id)
    if serving and serving.release == deployment.release:
        unchanged = (serving.target, serving.sequence, serving.key_id) == label
        return None if unchanged else Relabel(claim)
    # Only a device that serves nothing goes on to the history.
    for wanted in deployment.releases()[: 1 if serving else None]:
        if not state.refusal(deployment.sequence, wanted.release):
            return Install(claim, wanted)
    return None


def standing(state: ModelState, claim: Claim, running: Attempt | None) -> Attempt | None:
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
    known = state.refusal(*fresh.key) or (running if running and running.key == fresh.key else None)
    return known.replace(target=deployment.target) if known else fresh


def _unsupported(claim: Claim) -> Rejected | None:
    try:
        claim.deployment.check_supported()
    except Rejected as error:
        return error
    return None
