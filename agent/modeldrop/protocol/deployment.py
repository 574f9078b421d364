"""What an operator signs, and which of several deployments a device obeys."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Protocol, Self, TypeVar

from pydantic import Field, StringConstraints, model_validator

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import NAME_PATTERN, Digest, Name, Schema, Version
from modeldrop.protocol.signed import Document, Signed
from modeldrop.protocol.topics import ALL, narrowness

MAX_HISTORY = 8
SERVE, REMOVE, WITHDRAW = "serve", "remove", "withdraw"

Target = Annotated[str, StringConstraints(pattern=f"^(all|(groups|devices)/{NAME_PATTERN[1:-1]})$")]
# Readers in other languages hold JSON numbers as doubles.
SequenceNumber = Annotated[int, Field(ge=0, lt=2**53)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Shadow(Schema):
    agreement: Annotated[float, Field(ge=0, le=1)]
    """The least share of compared jobs on which both versions must agree."""
    jobs: Annotated[int, Field(ge=1)] = 50
    share: Annotated[float, Field(gt=0, le=1)] = 0.25


class Gates(Schema):
    probation_s: Seconds = 60
    probation_jobs: Annotated[int, Field(ge=0)] = 3
    max_latency_ms: Positive | None = None
    max_memory_mib: Positive | None = None
    shadow: Shadow | None = None
    interface_since: SequenceNumber = 0
    """A release deployed before this sequence may give way to one with other inputs or outputs.

    Later pushes inherit it, so a device that slept through the change still converges.
    """


class ReleaseRef(Schema):
    """A release as it was deployed."""

    release: Digest
    version: Version
    sequence: SequenceNumber
    issued_at: str = ""
    mirror: str | None = None


class Halt(Schema):
    """The release that a rollout gave up on."""

    release: Digest
    version: Version
    reason: str = ""


class RolloutPlan(Schema):
    """Signed into each step, so that any operator's machine can take the rollout over."""

    target: Target
    waves: tuple[str, ...]
    wave: Annotated[int, Field(ge=0)] = 0
    """Counted from 1; 0 on the deployment for the whole target."""
    max_error_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    max_p99_ms: Positive | None = None
    min_jobs: Annotated[int, Field(ge=0)] = 0
    halt: Halt | None = None


class Deployment(Document):
    payload_type = "application/vnd.modeldrop.deployment+json"

    target: Target
    model: Name
    sequence: SequenceNumber
    issued_at: str = ""
    """For people. No decision depends on a clock."""
    annotations: dict[str, str] = {}
    pin: bool = False
    action: str = SERVE
    release: Digest | None = None
    version: Version | None = None
    mirror: str | None = None
    """An HTTPS folder that holds the release's files, each named by its digest."""
    spread_s: Seconds = 0
    """Each device waits its own share of this time before it downloads."""
    gates: Gates = Gates()
    history: tuple[ReleaseRef, ...] = ()
    """Newest first."""
    versions: dict[str, str] = {}
    """A short digest of what each named version of this model stood for, oldest first."""
    rollout: RolloutPlan | None = None
    rollback: bool = False
    """It goes back to an earlier release, so devices take it even while they hold updates."""

    @model_validator(mode="after")
    def _names_its_release(self) -> Self:
        if self.action == SERVE and not (self.release and self.version):
            raise ValueError("a deployment that serves must name a release and a version")
        return self

    def address(self) -> str:
        return address_of(self.target, self.model)

    def position(self) -> int:
        return self.sequence

    def check_supported(self) -> None:
        super().check_supported()
        if self.action not in (SERVE, REMOVE, WITHDRAW):
            raise Rejected(
                Code.UNSUPPORTED, f"this modeldrop lacks the action {self.action!r}: upgrade it"
            )

    @property
    def is_step(self) -> bool:
        """Whether it is one device's part in a rollout: its wave, or its way back."""
        return self.rollout is not None and self.rollout.target != self.target

    def releases(self) -> tuple[ReleaseRef, ...]:
        """The release to serve, then its history."""
        if self.action != SERVE or not (self.release and self.version):
            return ()
        own = ReleaseRef(
            release=self.release,
            version=self.version,
            sequence=self.sequence,
            issued_at=self.issued_at,
            mirror=self.mirror,
        )
        return (own, *self.history)

    def proved_releases(self) -> tuple[ReleaseRef, ...]:
        """`releases`, less the one that a wave is still trying."""
        trying = self.rollout and self.is_step and not self.rollout.halt
        return self.history if trying else self.releases()


class Lease(Document):
    """Keeps `prune` off a model's blobs while a push uploads them."""

    payload_type = "application/vnd.modeldrop.lease+json"

    model: Name
    release: Digest
    expires: float
    """Unix time. Only operators' machines read it."""


def address_of(target: str, model: str) -> str:
    return f"{model} on {target}"


class Claim(Signed[Deployment]):
    """A verified deployment: one target's claim on a model."""

    @property
    def deployment(self) -> Deployment:
        return self.document


class Ranked(Protocol):
    """What ranking needs of a claim. Only displays may rank deployments that are not verified."""

    @property
    def deployment(self) -> Deployment: ...
    @property
    def key_id(self) -> str: ...
    @property
    def digest(self) -> str: ...


R = TypeVar("R", bound=Ranked)


def newest_by_target(claims: Iterable[R]) -> dict[str, R]:
    by_age = sorted(claims, key=lambda c: (c.deployment.sequence, c.digest, c.key_id))
    return {claim.deployment.target: claim for claim in by_age}


def is_superseded(deployment: Deployment, newest: Mapping[str, Ranked]) -> bool:
    """A rollout's step stands only until its whole target has a deployment that is as new.

    So the step's topic can be cleared, and the copy that its device keeps never comes back.
    """
    if not (deployment.rollout and deployment.is_step):
        return False
    whole = deployment.rollout.target
    later = (newest[target].deployment for target in {whole, ALL} if target in newest)
    return any(
        d.sequence >= deployment.sequence and (d.target == whole or d.action != WITHDRAW)
        for d in later
    )


def winner(claims: Iterable[R], targets: Collection[str]) -> R | None:
    """The one of the trusted `claims` that a device addressed by `targets` obeys."""

    def rank(claim: R) -> tuple[int, int, int, str]:
        narrow = narrowness(claim.deployment.target)
        pinned = narrow + 1 if claim.deployment.pin else 0
        return pinned, claim.deployment.sequence, narrow, claim.digest

    newest = newest_by_target(claims)
    standing = (
        claim
        for target, claim in newest.items()
        if target in targets
        and claim.deployment.action != WITHDRAW
        and not is_superseded(claim.deployment, newest)
    )
    return max(standing, key=rank, default=None)
