"""What `policy.decide` is told about a model, and what it orders in return. Plain values."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto

from modeldrop.device.model.desired import Trust
from modeldrop.device.model.state import Attempt, Installed
from modeldrop.protocol.deployment import Claim, Deployment, ReleaseRef
from modeldrop.protocol.phases import Phase
from modeldrop.protocol.status import Timing


class Event:
    """One that is neither an `UpdateEvent` nor a `ReleaseEvent` may come in any phase."""


Report = Callable[[Event], Awaitable[None]]
"""Hands an event to the model's controller, and returns once its effects are ordered."""


@dataclass(frozen=True)
class Booted(Event):
    pass


@dataclass(frozen=True)
class Stopping(Event):
    """The daemon stops cleanly, so its next start counts against no release."""


@dataclass(frozen=True)
class ClaimArrived(Event):
    claim: Claim


@dataclass(frozen=True)
class TrustChanged(Event):
    """Only with this event may the `Trust` that `decide` is given differ from the last."""

    trust: Trust


@dataclass(frozen=True)
class Timed(Event):
    key: str
    timings: tuple[Timing, ...]


class UpdateEvent(Event):
    """The outcome of the last `RunStep`."""


@dataclass(frozen=True)
class Fetched(UpdateEvent):
    pass


@dataclass(frozen=True)
class SpaceNeeded(UpdateEvent):
    """The download would fit if only the step's `essential` releases were kept."""


@dataclass(frozen=True)
class GatePassed(UpdateEvent):
    tested: Installed
    """The candidate, as it would be installed now."""


@dataclass(frozen=True)
class StepFailed(UpdateEvent):
    code: str
    detail: str


@dataclass(frozen=True)
class ReleaseEvent(Event):
    """News of an installed release. It may come after that release has been replaced."""

    release: str


@dataclass(frozen=True)
class FileDamaged(ReleaseEvent):
    pass


@dataclass(frozen=True)
class CheckFailed(ReleaseEvent):
    """It did not load, or it failed one of its own samples."""

    code: str
    detail: str


@dataclass(frozen=True)
class WorkerDied(ReleaseEvent):
    """With no job in hand."""

    code: str
    detail: str


class Previous(Enum):
    """What became of a failed job when an earlier release was given it."""

    ANSWERED = auto()
    FAILED = auto()
    """It crashed, hung or raised a runtime error too."""
    CANNOT_JUDGE = auto()
    """It never ran the job, for instance because it lacks the state of the job's sequence."""


@dataclass(frozen=True)
class JobFailed(ReleaseEvent):
    code: str
    detail: str
    asked: str | None = None
    """The earlier release that was given the job, if one was."""
    previous: Previous = Previous.CANNOT_JUDGE


@dataclass(frozen=True)
class ProbationTick(ReleaseEvent):
    """What it has served without a fault since the last tick."""

    seconds: float
    jobs: int = 0
    samples: int = 0


class Effect:
    """Effects are run in order, after the state is saved."""


@dataclass(frozen=True)
class MustSave(Effect):
    """If the new state cannot be saved, the decision is dropped. Without this, it takes effect."""


@dataclass(frozen=True)
class Announce(Effect):
    attempt: Attempt


@dataclass(frozen=True)
class RunStep(Effect):
    """Fetch the candidate, or run one of its gates."""

    step: Phase
    deployment: Deployment
    wanted: ReleaseRef
    key_id: str
    native_code: bool
    keep: frozenset[str]
    """The releases whose files must stay."""
    essential: frozenset[str]
    """Those of `keep` that are not given up even for space."""
    retry: bool = False


@dataclass(frozen=True)
class StopUpdate(Effect):
    pass


@dataclass(frozen=True)
class Serve(Effect):
    installed: Installed | None
    drain: bool
    """Whether the release that is replaced may finish the jobs that it has."""
    repairing: bool = False
    """Whether a damaged release is being fetched again."""


@dataclass(frozen=True)
class AskPrevious(Effect):
    installed: Installed


@dataclass(frozen=True)
class VerifyFiles(Effect):
    pass


@dataclass(frozen=True)
class CollectGarbage(Effect):
    keep: frozenset[str]
