"""What a device remembers about one model, and the changes to it. No I/O."""

from collections.abc import Collection
from typing import Any, Self

from modeldrop.protocol.deployment import Claim, Deployment
from modeldrop.protocol.phases import Phase, Trigger, advance
from modeldrop.protocol.schema import Digest, Schema, Versioned, digest_of
from modeldrop.protocol.status import Timing

MAX_RESTARTS = 5
"""Unclean restarts in a row, while a release is unproved, after which it takes the blame."""
_MAX_TUNINGS = 4


class Record(Schema):
    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class StoredClaim(Record):
    key_id: str
    payload: str

    def claim(self) -> Claim:
        payload = self.payload.encode()
        return Claim(Deployment.decode(payload), self.key_id, digest_of(payload), payload)


class Attempt(Record):
    """One release under one sequence, and how far it got."""

    sequence: int
    target: str
    release: Digest | None
    version: str | None
    phase: Phase = Phase.FETCHING
    code: str | None = None
    detail: str | None = None
    restarts: int = 0
    agent: str = ""

    @property
    def key(self) -> tuple[int, str | None]:
        return self.sequence, self.release

    def after(self, trigger: Trigger, code: str | None = None, detail: str | None = None) -> Self:
        return self.replace(phase=advance(self.phase, trigger), code=code, detail=detail)


class ProbationLeft(Record):
    """What is left of a probation."""

    seconds: float
    jobs: int
    restarts: int = 0


class Installed(Record):
    release: Digest
    version: str
    target: str
    sequence: int
    key_id: str
    variants: tuple[str, ...]
    """Those that passed acceptance."""
    dropped: dict[str, str] = {}
    interface: dict[str, Any]
    trial: ProbationLeft | None = None

    def attempt(self) -> Attempt:
        return Attempt(
            sequence=self.sequence,
            target=self.target,
            release=self.release,
            version=self.version,
            phase=Phase.PROBATION if self.trial else Phase.ACTIVE,
        )


class ModelState(Record, Versioned):
    claims: tuple[StoredClaim, ...] = ()
    installed: tuple[Installed, ...] = ()
    """The one that serves, then those to fall back on."""
    unproved: Attempt | None = None
    """Saved before a release first runs, in case it brings the board down."""
    refused: tuple[Attempt, ...] = ()
    tunings: dict[str, tuple[Timing, ...]] = {}

    @property
    def serving(self) -> Installed | None:
        return self.installed[0] if self.installed else None

    def refusal(self, sequence: int, release: str | None) -> Attempt | None:
        return next((r for r in self.refused if r.key == (sequence, release)), None)

    def with_claims(self, claims: Collection[Claim]) -> Self:
        sequences = {claim.deployment.sequence for claim in claims}
        return self.replace(
            claims=tuple(StoredClaim(key_id=c.key_id, payload=c.payload.decode()) for c in claims),
            refused=tuple(r for r in self.refused if r.sequence in sequences),
        )

    def with_installed(self, new: Installed) -> Self:
        """Keep the previous release, and behind an unproved one the last that was proved."""
        older = [old for old in self.installed if old.release != new.release]
        kept = older[:1]
        if kept and kept[0].trial:
            kept += [old for old in older[1:] if not old.trial][:1]
        return self.replace(installed=(new, *kept), unproved=None)

    def with_changed(self, release: str, **changes: Any) -> Self:
        return self.replace(
            installed=tuple(
                i.replace(**changes) if i.release == release else i for i in self.installed
            )
        )

    def without(self, release: str) -> Self:
        return self.replace(installed=tuple(i for i in self.installed if i.release != release))

    def with_refusal(self, attempt: Attempt) -> Self:
        mine = self.unproved and self.unproved.key == attempt.key
        return self.replace(
            refused=(*self.refused, attempt), unproved=None if mine else self.unproved
        )

    def with_tuning(self, key: str, timings: tuple[Timing, ...]) -> Self:
        others = [(other, kept) for other, kept in self.tunings.items() if other != key]
        return self.replace(tunings=dict([*others[1 - _MAX_TUNINGS :], (key, timings)]))
