"""All that health, systemd and Home Assistant may know of a model."""

from dataclasses import dataclass

from modeldrop.device.model import desired
from modeldrop.device.model.desired import Trust
from modeldrop.device.model.state import Installed, ModelState
from modeldrop.protocol import status
from modeldrop.protocol.deployment import Claim, is_superseded, newest_by_target
from modeldrop.protocol.errors import Code
from modeldrop.protocol.phases import SERVING
from modeldrop.protocol.status import ModelHealth, ModelStatus, Problem, Progress, Serving


@dataclass(frozen=True)
class ModelSnapshot:
    status: ModelStatus
    claims: tuple[Claim, ...]
    """The newest trusted one of each of the device's targets."""
    installed: Installed | None
    """The release that should serve. `status.serving` is the one whose workers run."""
    health: ModelHealth
    problems: tuple[Problem, ...]
    load_error: Problem | None
    takes_jobs: bool
    """Whether a job would be run, now or after a short hold."""
    answer_due_s: float | None
    """The timeout of a job, while there are jobs and workers that could run them."""


def model_status(
    state: ModelState,
    trust: Trust,
    serving: Serving | None,
    load_error: Problem | None,
    progress: Progress | None,
    resumed: bool,
) -> ModelStatus:
    """`resumed` says that a download has advanced since its last error."""
    claim, installed, update = trust.winner(state), state.serving, None
    attempt = desired.attempt_for(state, claim) if claim else installed and installed.attempt()
    if attempt:
        running = state.candidate is not None and state.candidate.attempt.key == attempt.key
        if running and resumed:
            attempt = attempt.replace(code=None, detail=None)
        elif (
            installed and attempt.phase in SERVING and (problem := load_error or installed.failure)
        ):
            attempt = attempt.replace(**dict(problem))
        update = status.Update(
            **attempt.model_dump(include=set(status.Update.model_fields)),
            progress=progress if running else None,
            pin=bool(claim and claim.deployment.pin),
        )
    newest = newest_by_target(trust.claims(state))
    seen = {target: known.deployment.sequence for target, known in newest.items()}
    return ModelStatus(serving=serving, update=update, seen=seen)


def standing_claims(state: ModelState, trust: Trust) -> tuple[Claim, ...]:
    newest = newest_by_target(trust.claims(state))
    own = (claim for target, claim in newest.items() if target in trust.targets)
    return tuple(claim for claim in own if not is_superseded(claim.deployment, newest))


def release_problems(state: ModelState, trust: Trust) -> list[Problem]:
    """What is wrong with a release that serves only because nothing can replace it."""
    installed, problems = state.serving, []
    if installed is None:
        return []
    name = f"{trust.model} {installed.version}"
    if failure := installed.failure:
        why = f"{name} is failing, and there is no release to go back to: {failure.detail}"
        problems.append(Problem(code=failure.code, detail=why))
    if not trust.permits_release(installed):
        code, why = Code.UNTRUSTED_KEY, f"key {installed.key_id} is no longer trusted for it"
        if revoked := trust.revoked.intersection(installed.signers):
            code, why = Code.KEY_REVOKED, f"its key {min(revoked)} is revoked"
        detail = f"{name} still serves, and {why}: push again or remove it"
        problems.append(Problem(code=code, detail=detail))
    return problems
