"""A model's past, as its deployments tell it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.keys import release_keys
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.rollout.steps import Steps
from modeldrop.protocol.deployment import (
    REMOVE,
    SERVE,
    Deployment,
    Ranked,
    newest_by_target,
    winner,
)
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import ALL, narrowness

_LOST = "the broker has lost this deployment"


@dataclass(frozen=True)
class Entry:
    """`state` is `current`, `pinned`, `outranked` (by a newer push to all), `earlier`, `removed`,
    `withdrawn`, `rolling_out`, `halted`, or `on_devices`: they say that they have it, the broker
    does not, and it could not be verified."""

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
    trust = bool(config.admin)
    async with connect(config) as connection, watch(connection, model=model, trust=trust) as view:
        view.require_complete()
        keys = release_keys(view)
        newest: dict[str, Ranked] = {
            seen.deployment.target: seen for seen in view.unverified(model)
        }
        differences = view.differences(keys, model)
        held = newest_by_target(d.claim for d in differences if d.claim)
        newest |= held
        signers = {
            claim.deployment.target: claim.key_id
            for claim in view.claims(model, keys)
            if (shown := newest.get(claim.deployment.target))
            and shown.deployment == claim.deployment
        }
        entries = [
            *(
                Entry(d.target, "on_devices", d.sequence, "", d.version, None, len(d.devices), None)
                for d in differences
                if not d.claim
            ),
            *_rollouts(view, newest, signers),
            *_deployments(view, newest, signers),
        ]
        lost = {(target, claim.deployment.sequence) for target, claim in held.items()}
        entries = [
            replace(e, reason=_LOST)
            if e.state == "on_devices" or (e.target, e.sequence) in lost
            else e
            for e in entries
        ]
        if not entries:
            known = ", ".join(sorted(name for name, some in view.desired.items() if some)) or "none"
            raise Rejected(Code.NOT_FOUND, f"no deployment names {model} (models: {known})")
        return sorted(entries, key=lambda entry: (narrowness(entry.target), entry.target))


def _deployments(view: View, newest: dict[str, Ranked], signers: dict[str, str]) -> Iterator[Entry]:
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


def _rollouts(view: View, newest: dict[str, Ranked], signers: dict[str, str]) -> Iterator[Entry]:
    for target, steps in Steps.by_target(newest).items():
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
