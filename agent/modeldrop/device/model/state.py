"""What a device remembers about one model, and the changes to it. No I/O."""

from functools import cached_property
from typing import Any, Self

from pydantic import Field

from modeldrop.protocol.deployment import Claim, Deployment
from modeldrop.protocol.phases import Phase, Trigger, advance
from modeldrop.protocol.schema import Digest, Schema, Versioned, digest_of
from modeldrop.protocol.signed import admit
from modeldrop.protocol.status import Problem, Timing

_MAX_TUNINGS = 4


class Record(Schema):
    """Fields with `exclude` are not saved, so changing them writes nothing to disk."""

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class StoredClaim(Record):
    key_id: str
    payload: str
    signatures: tuple[dict[str, str], ...] = ()
    """Layout 1 of the state folder kept none."""
    cosigners: tuple[str, ...] = ()

    @cached_property
    def claim(self) -> Claim:
        payload = self.payload.encode()
        deployment, digest = Deployment.decode(payload), digest_of(payload)
        return Claim(deployment, self.key_id, digest, payload, self.signatures, self.cosigners)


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


class Candidate(Record):
    """The update that is under way."""

    attempt: Attempt
    native_code: bool
    """Whether its key may deploy native code."""
    step: Phase = Phase.FETCHING
    """What is being done. After a transient error this starts over, and `attempt.phase` stays."""


class ProbationLeft(Record):
    seconds: float
    jobs: int
    restarts: int = 0
    """Each start adds one. A clean stop sets -1, so that the start after it makes 0."""
    period_s: float = 0
    """Its whole length."""
    failure: Problem | None = None
    """A fault that stands against the release, kept while there is no release to go back to."""
    clean_s: float = Field(default=0, exclude=True)
    """Time since the last such fault."""
    good_jobs: int = Field(default=0, exclude=True)
    idle_deaths: int = Field(default=0, exclude=True)


class Installed(Record):
    release: Digest
    version: str
    target: str
    sequence: int
    key_id: str
    cosigners: tuple[str, ...] = ()
    variants: tuple[str, ...]
    """Those that passed acceptance."""
    dropped: dict[str, str] = {}
    native_code: bool = False
    """Whether it takes a key that may deploy native code."""
    interface: dict[str, Any]
    trial: ProbationLeft | None = None
    """What is left of its probation, or None once it is proved."""

    @property
    def signers(self) -> tuple[str, ...]:
        return self.key_id, *self.cosigners

    @property
    def failure(self) -> Problem | None:
        return self.trial.failure if self.trial else None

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
    """The candidate, saved before it first runs in case it brings the board down."""
    damaged: Digest | None = None
    """A release that gave way to damage, until it or another one is installed."""
    refused: tuple[Attempt, ...] = ()
    tunings: dict[str, tuple[Timing, ...]] = {}
    candidate: Candidate | None = Field(default=None, exclude=True)
    waiting: Attempt | None = Field(default=None, exclude=True)
    """The update that would be under way if the device did not hold updates."""

    def verified_claims(self) -> tuple[Claim, ...]:
        return tuple(stored.claim for stored in self.claims)

    @property
    def serving(self) -> Installed | None:
        return self.installed[0] if self.installed else None

    def refusal(self, sequence: int, release: str | None) -> Attempt | None:
        return next((r for r in self.refused if r.key == (sequence, release)), None)

    def with_claim(self, claim: Claim) -> Self:
        """Record it under each of its keys for which it is the newest.

        A claim that is known already is replaced only if it has gained signers or signatures.
        """
        claims = known = self.verified_claims()
        for new in claim.for_each_signer():
            same = next(
                (c for c in known if (c.digest, c.key_id) == (new.digest, new.key_id)), None
            )
            if same is None or _extends(new, same):
                claims = admit([c for c in claims if c is not same], new) or claims
        if claims is known:
            return self
        sequences = {claim.deployment.sequence for claim in claims}
        stored = (
            StoredClaim(
                key_id=c.key_id,
                payload=c.payload.decode(),
                signatures=c.signatures,
                cosigners=c.cosigners,
            )
            for c in claims
        )
        refused = (refusal for refusal in self.refused if refusal.sequence in sequences)
        return self.replace(claims=tuple(stored), refused=tuple(refused))

    def with_installed(self, new: Installed) -> Self:
        """Keep the previous release, and behind an unproved one the last that was proved."""
        older = [old for old in self.installed if old.release != new.release]
        kept = older[:1]
        if kept and kept[0].trial:
            kept += [old for old in older[1:] if not old.trial][:1]
        return self.replace(installed=(new, *kept), unproved=None, damaged=None)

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


def _extends(new: Claim, old: Claim) -> bool:
    signers, before = set(new.signers), set(old.signers)
    more = len(new.signatures) > len(old.signatures)
    return signers > before or (more and all(each in new.signatures for each in old.signatures))
