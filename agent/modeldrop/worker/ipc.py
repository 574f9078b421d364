"""The frames between a parent and its worker. Standard library only: the daemon imports this.

A frame is a header, a `meta` value and a body. A worker answers each request with exactly one
frame, in order: DONE, or FAILED with a `Failure`. A request's meta value is marshalled, since the
worker trusts its parent. A reply's is JSON, which the parent checks against the types here.
"""

import marshal
import struct
from enum import IntEnum
from typing import Any, NamedTuple, NotRequired, TypedDict

HEADER = struct.Struct("<BII")
"""Kind, length of the meta value, length of the body."""
FORKED = struct.Struct("<i")
"""The fork server's reply: a new worker's process id."""
PROCESS_NAME = "modeldrop-work"
HEADER_LENGTH = "Inference-Header-Content-Length"
SEED_PREFIX = b"modeldrop-seed-1 "
"""A sample may be this and a decimal number, in place of a job: the worker makes up the inputs."""
FRAME_PREFIX = b"YUV4MPEG2 "
"""A job that begins so is a camera's frame, in raw pixels. Workers read it as a picture."""


class Kind(IntEnum):
    LOAD = 1
    """`Load` -> `Loaded`. Always the first request, and the only one of its kind."""
    JOB = 2
    """`JobInfo` and the job -> `ResultInfo` and the result, ready to publish."""
    TIME = 3
    """`Time` -> `Timed`."""
    CHECK = 4
    """`Check` -> None, or fails with SAMPLE_FAILED."""
    COMPARE = 5
    """`Compare`, a job and another version's result -> whether this one's answer agrees."""
    RECORD = 6
    """`Record` -> `Recorded`, and in the body the reference outputs, if any can be compared."""
    JPEG = 7
    """A camera's frame in the body -> None, and the same picture as a JPEG, to publish."""
    DONE = 100
    FAILED = 101


class Limits(TypedDict):
    max_tensor_bytes: int
    """Of one job's inputs, once decoded."""
    max_picture_pixels: int
    max_result_bytes: int
    max_sequences: int
    sequence_idle_s: float


class Load(TypedDict):
    runtime: str
    files: dict[str, str]
    threads: int
    wider: NotRequired[tuple[int, ...]]
    """Larger counts of threads that a job may ask for, the largest first."""
    recipe: dict[str, Any]
    labels: str | None
    """The path of a JSON list with one string or null per class."""
    model_name: str
    model_version: str
    release: str
    device: str
    limits: Limits
    code: NotRequired[str | None]
    """The path of the user's Python. It is not among `files`, whose roles any variant can name."""
    secrets: NotRequired[list[str]]
    """Files that the worker locks itself out of before it reads the model."""
    cipher_key: NotRequired[bytes]
    """Given if the release is encrypted: each file that any request names, and each label."""


class Loaded(TypedDict):
    inputs: list[dict[str, Any]]
    """`{name, datatype, shape}`, plus `parameters: {scale, zero_point}` where quantised."""
    outputs: list[dict[str, Any]]
    signatures: dict[str, dict[str, Any]]
    """`{inputs, outputs}` by name; empty unless the model has several."""
    stateful: bool
    window: tuple[int, int, int, int] | None
    """For a sound: its rate, and in samples a window's length (0 if open), hop and context."""


Box = tuple[float, float, float, float]
"""xmin, ymin, xmax and ymax, in fractions of the picture."""


class JobInfo(NamedTuple):
    """Times are `time.monotonic()`, which all processes on a machine share."""

    id: str
    """Used unless the job names its own."""
    received: float
    deadline: float | None = None
    properties: dict[str, str] | None = None
    """MQTT 5 user properties: the header length, and request parameters as text."""
    source: str | None = None
    """The topic that a stream's frame came from."""
    crops: list[Box] | None = None
    """Another model's boxes. The job is that model's picture, and each box gets an answer."""
    threads: int = 0
    """One of the load's `wider` counts, or 0."""


class Crops(NamedTuple):
    """The predictions that the recipe's `[then]` hands to `model`."""

    model: str
    positions: list[int]
    picture_bytes: int
    """If the job wrapped its picture, that follows the result in the body and has this length."""


class ResultInfo(NamedTuple):
    header_length: int
    """The length of the JSON where bytes follow it, else 0."""
    label: str | None = None
    """Of the best prediction, as is `score`."""
    score: float | None = None
    found: list[tuple[str | None, float | None]] | None = None
    """The label and score of each box, point or crop. None where only the best one counts."""
    crops: Crops | None = None


class Failure(NamedTuple):
    code: str
    error: str
    id: str | None = None
    """The job's own id, if decoding got that far."""


class Time(TypedDict):
    """Run bare inference for `seconds` and at least `runs` times, on the sample or on noise."""

    seconds: float
    runs: int
    sample: str | None


class Timed(TypedDict):
    spans: list[tuple[float, float]]
    """The monotonic start and end of each run."""


class Check(TypedDict):
    sample: str
    label: str | None
    reference: str | None
    tolerance: dict[str, Any]


class Compare(TypedDict):
    job: tuple[Any, ...]
    """A `JobInfo`."""
    job_bytes: int
    """Where in the body the job ends and the other result begins."""
    header_length: int


class Record(TypedDict):
    sample: str
    options: NotRequired[dict[str, Any]]
    """`label`: fail with SAMPLE_FAILED unless that is the model's answer."""


class Recorded(TypedDict):
    tolerance: dict[str, Any]
    unstable: list[str]
    """The outputs that differ too much between healthy kernels to be compared."""
    faint: bool
    """Whether the other outputs are all near zero, as a damaged model's might be too."""


def head(kind: int, meta: Any, body_bytes: int = 0) -> bytes:
    """Everything before a request's body."""
    packed = marshal.dumps(tuple(meta) if isinstance(meta, tuple) else meta)
    return HEADER.pack(kind, len(packed), body_bytes) + packed


def read_meta(packed: bytes | memoryview) -> Any:
    return marshal.loads(packed)
