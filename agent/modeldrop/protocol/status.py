"""What a device says about itself. To a reader, all of it is untrusted."""

from typing import Annotated, Any

from pydantic import Field

from modeldrop.protocol.phases import Phase
from modeldrop.protocol.release import Platform
from modeldrop.protocol.schema import Digest, Name, Schema

HEALTH_EXPIRY_S = 365 * 86400
"""On MQTT 5 the broker counts this down, which tells a health message's age without a clock."""

RECENT_JOBS = 20

Number = Annotated[float, Field(allow_inf_nan=False)]


class Cpu(Schema):
    arch: str
    model: str = ""
    features: tuple[str, ...] = ()
    count: int = 1
    """How many the daemon may use."""


class Problem(Schema):
    code: str
    detail: str


class Managed(Schema):
    """What a device with admin keys holds of the fleet's keys and settings."""

    admins: tuple[str, ...]
    admin_threshold: int
    trust: int = 0
    """The version of the fleet's keys, or 0 before the first."""
    trust_digest: Digest | None = None
    settings: dict[str, int] = {}
    """The sequence of each target's settings that are in effect."""
    settings_seen: dict[str, int] = {}
    settings_problem: Problem | None = None
    """Why the settings that it has seen are not in effect. Without it, they are being applied."""
    locked: tuple[str, ...] = ()
    moved_to: str | None = None
    """Where it reports now, in the last status that it left on this broker."""
    nonce: str = ""
    """For the next request."""
    held: tuple[str, ...] = ()
    """The envelopes of the keys and settings that it has, and that the broker has lost."""


class Status(Schema):
    """On `devices/D/status`."""

    state: str
    """`online`, `stopped` or `offline`."""
    instance: str = ""
    """Differs for each run of the daemon."""
    agent: str = ""
    groups: tuple[Name, ...] = ()
    cpu: Cpu | None = None
    runtimes: dict[str, str] = {}
    keys: tuple[str, ...] = ()
    supports: tuple[str, ...] = ()
    """What it accepts in a recipe's `requires`, beyond what release 0.1.0 does."""
    secrets: tuple[str, ...] = ()
    """The ids of the model keys with which it can decrypt a release."""
    managed: Managed | None = None

    def platform(self) -> Platform | None:
        if self.cpu is None:
            return None
        return Platform(
            arch=self.cpu.arch,
            cpu_model=self.cpu.model,
            cpu_features=self.cpu.features,
            runtimes=self.runtimes,
        )


class Histogram(Schema):
    """The serving release's last 512 predictions: each box, or else the best of each result."""

    classes: dict[str, int] = {}
    """The 8 that are most frequent."""
    other: int = 0
    empty: int = 0
    """Results in which nothing was found."""
    scores: tuple[int, ...] = ()
    """Ten equal bins from 0 to 1."""


class ModelHealth(Schema):
    """Counts run from the daemon's start. Percentiles cover the serving release's recent jobs."""

    release: str | None = None
    jobs: int = 0
    errors: int = 0
    faults: int = 0
    """The errors that were the model's or the device's, and not the sender's."""
    skipped: int = 0
    queue: int = 0
    restarts: int = 0
    p50_ms: Number | None = None
    p99_ms: Number | None = None
    release_jobs: int = 0
    release_errors: int = 0
    """Of `jobs` and `errors`, those since the serving release took over."""
    on_probation: bool = False
    histogram: Histogram | None = None
    recent_errors: int | None = None
    """Of the serving release's last 20 jobs."""
    last_error: Problem | None = None
    """Of the serving release."""


class SpoolHealth(Schema):
    """Streams' results at QoS 1, on disk or in memory."""

    waiting: int = 0
    dropped: int = 0
    """For lack of room, or by damage. With a spool, the count outlives a restart."""


class SourceHealth(Schema):
    """A camera, microphone, file or folder. Counts run from the daemon's start."""

    connected: bool = False
    fps: Number = 0
    """Of the frames that arrived in the last ten seconds."""
    frames: int = 0
    skipped: int = 0
    """The frames that went to no model."""
    age_ms: Number | None = None
    """Of the last result: from the arrival of its frame or sound until it was answered."""
    width: int | None = None
    height: int | None = None
    restarts: int = 0
    gaps: int = 0
    lost_s: Number = 0
    """How often the sound was interrupted, and how much of it no model heard."""


class Refusal(Schema):
    """A deployment that is on the broker, and that the device does not accept."""

    model: str
    target: str
    envelope: Digest
    """The digest of the refused message."""
    code: str
    detail: str


class Health(Schema):
    """On `devices/D/health`. A reading that the board does not offer is left out."""

    time: Number | None
    """Unix time, or null while the clock is unset."""
    interval_s: Number
    ready: bool
    uptime_s: Number = 0
    problems: tuple[Problem, ...] = ()
    load: Number | None = None
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None
    disk_free_bytes: int | None = None
    temperature_c: Number | None = None
    throttling: tuple[str, ...] | None = None
    models: dict[str, ModelHealth] = {}
    spool: SpoolHealth | None = None
    sources: dict[str, SourceHealth] | None = None
    refusals: tuple[Refusal, ...] = ()
    warnings: tuple[Problem, ...] = ()
    """What may be a mistake, and stops nothing."""

    def encode(self) -> bytes:
        missing = {name for name, value in self if value is None and name != "time"}
        missing |= {name for name in ("refusals", "warnings") if not getattr(self, name)}
        return self.model_dump_json(exclude=missing).encode()


class Timing(Schema):
    variant: str
    runtime: str
    threads: int
    workers: int
    latency_ms: Number
    jobs_per_s: Number


class Tuning(Schema):
    objective: str
    basis: str
    """`measured`, `provisional` (not yet timed in peace) or `configured`."""
    timings: tuple[Timing, ...] = ()
    dropped: dict[str, str] = {}
    """Why each variant that is out of the race is out."""


class Serving(Schema):
    version: str
    release: Digest
    target: str
    sequence: int
    key_id: str
    runtime: str
    variant: str
    threads: int
    workers: int
    wider: tuple[int, ...] = ()
    """Larger counts of threads, which a job uses while other models' cores are idle."""
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    signatures: dict[str, dict[str, Any]] = {}
    stateful: bool = False
    tuning: Tuning | None = None
    then: str | None = None
    """The model that it hands its boxes to."""
    secret: str | None = None
    """The id of the model key, if the release is encrypted."""


class Progress(Schema):
    done: int
    total: int
    """Bytes while fetching, and jobs while shadowing."""


class Update(Schema):
    sequence: int
    version: str | None = None
    phase: str
    code: str | None = None
    detail: str | None = None
    progress: Progress | None = None
    release: Digest | None = None
    target: str = ""
    pin: bool = False


class ModelStatus(Schema):
    """On `devices/D/models/MODEL`."""

    serving: Serving | None = None
    update: Update | None = None
    seen: dict[str, int] = {}
    """The newest trusted sequence of each target."""
    held: tuple[str, ...] = ()
    """The envelopes of those deployments, where the broker has an older one or none."""

    def is_removed(self) -> bool:
        return not self.serving and (not self.update or self.update.phase == Phase.REMOVED)


class Event(Schema):
    """On `devices/D/events`: a change of phase, of keys or of settings, or a refused document."""

    time: Number | None
    device: str
    model: str
    """Empty unless it is about a deployment."""
    event: str
    """`phase`, `refused`, `trust`, `settings` or `request`."""
    target: str = ""
    sequence: int | None = None
    version: str | None = None
    phase: str | None = None
    code: str | None = None
    detail: str | None = None
    envelope: Digest | None = None
    """The digest of the refused message."""
