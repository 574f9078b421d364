"""A model's past, as its deployments tell it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.fleet.snapshot import unverified_by_target
from modeldrop.protocol.deployment import REMOVE, SERVE, Deployment, winner
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import ALL, narrowness


@dataclass(frozen=True)
class Entry:
    """`state` is `current`, `pinned`, `outranked` (by a newer push to all), `earlier`, `removed`,
    `withdrawn`, `rolling_out` or `halted`."""

    target: str
    state: str
    sequence: int
    issued_at: str
    version: str | None
    release: str | None
    serving: int
    """How many of the target's devices last said that they serve it."""
    key_id: str | None
    """The trusted key that signed this; None if it was not verified."""
    annotations: dict[str, str] = field(default_factory=dict)
    reason: str | None = None


async def history(config: Config, model: str) -> list[Entry]:
    """Widest target first, and within it the newest first."""
    keys = load_trusted_keys(config.trust)
    async with connect(config) as connection, watch(connection, model=model) as view:
        view.require_complete()
        signers = {claim.deployment.target: claim.key_id for claim in view.claims(model, keys)}
        entries = [*_rollouts(view, model, signers), *_deployments(view, model, signers)]
        if not entries:
            known = ", ".join(sorted(name for name, some in view.desired.items() if some)) or "none"
            raise Rejected(Code.NOT_FOUND, f"no deployment names {model} (models: {known})")
        return sorted(entries, key=lambda entry: (narrowness(entry.target), entry.target))


def _deployments(view: View, model: str, signers: dict[str, str]) -> Iterator[Entry]:
    newest = unverified_by_target(view, model)
    for target, seen in newest.items():
        d = seen.deployment
        if d.is_step:
            continue
        entry, serving = (
            partial(Entry, target, key_id=signers.get(target)),
            _serving(view, d, target),
        )
        if d.action != SERVE:
            state = "removed" if d.action == REMOVE else "withdrawn"
            yield entry(state, d.sequence, d.issued_at, None, None, 0)
        candidates = [newest[t] for t in {ALL, target} if t in newest]
        standing = "current" if winner(candidates, (ALL, target)) is seen else "outranked"
        for age, past in enumerate(d.releases()):
            state = "earlier" if age else "pinned" if d.pin else standing
            when, what = (past.sequence, past.issued_at), (past.version, past.release)
            notes = {} if age else d.annotations
            yield entry(state, *when, *what, serving[past.release], annotations=notes)


def _rollouts(view: View, model: str, signers: dict[str, str]) -> Iterator[Entry]:
    for target, steps in Steps.by_target(unverified_by_target(view, model)).items():
        if d := next(iter((steps.back or steps.forward).values()), None):
            halt = steps.halt()
            version, release = (halt.version, halt.release) if halt else (d.version, d.release)
            yield Entry(
                target,
                "halted" if halt else "rolling_out",
                d.sequence,
                d.issued_at,
                version,
                release,
                _serving(view, d, target)[release or ""],
                signers.get(d.target),
                d.annotations,
                halt.reason if halt else None,
            )


def _serving(view: View, deployment: Deployment, target: str) -> Counter[str]:
    reports = (device.models.get(deployment.model) for device in view.addressed(target))
    return Counter(report.serving.release for report in reports if report and report.serving)
