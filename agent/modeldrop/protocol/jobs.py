"""Jobs, results and errors in JSON, for the published schemas. Workers read them without this."""

from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from modeldrop.protocol.schema import Digest, Schema

Datatype = Literal[
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "FP32",
    "FP64",
    "BYTES",
]
Count = Annotated[int, Field(ge=0)]
Id = Annotated[str, StringConstraints(max_length=256)] | int


class InputParameters(Schema):
    binary_data_size: Count | None = None


class Input(Schema):
    """It has either `data`, flat or nested, or a `binary_data_size`."""

    name: str | None = None
    shape: list[Count] | None = None
    datatype: Datatype | None = None
    data: Any = None
    parameters: InputParameters | None = None


class WantedParameters(Schema):
    binary_data: bool | None = None


class WantedOutput(Schema):
    name: str
    parameters: WantedParameters | None = None


class RequestParameters(Schema):
    binary_data_output: bool = False
    dequantize: bool = False
    signature: str | None = None
    timeout: Annotated[float, Field(ge=0, description="Microseconds from receipt.")] | None = None
    sequence_id: Id | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    threshold: float | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    labels: list[str | int] | str | int | None = None


class Request(Schema):
    """On `TARGET/infer/MODEL`: an Open Inference Protocol request."""

    id: Id | None = None
    inputs: list[Input]
    outputs: list[WantedOutput] | None = None
    parameters: RequestParameters | None = None


class OutputParameters(InputParameters):
    scale: float | None = None
    zero_point: int | None = None


class Output(Schema):
    """`data` is flat, with null for NaN and infinity. It is absent where bytes follow the JSON."""

    name: str
    datatype: Datatype
    shape: list[Count]
    data: list[bool | float | str | None] | None = None
    parameters: OutputParameters | None = None


class Box(Schema):
    xmin: float
    ymin: float
    xmax: float
    ymax: float


class Point(Schema):
    x: float
    y: float


class Keypoint(Point):
    score: float | None


class Prediction(Schema):
    """Places are fractions of the picture that was sent. `item` is the place in a batch."""

    label: str | None
    index: int | None
    score: float | None
    box: Box | None = None
    point: Point | None = None
    keypoints: list[Keypoint] | None = None
    corners: list[Point] | None = None
    mask: str | None = None
    item: Count | None = None
    then: "Then | None" = None


class Then(Schema):
    """A second model's answer for a box: a version and predictions, or a code and an error."""

    model_name: str
    model_version: str | None = None
    predictions: list[Prediction] | None = None
    embedding: list[float | None] | None = None
    mask: str | None = None
    details: dict[str, Any] | None = None
    code: str | None = None
    error: str | None = None


class ResultParameters(Schema):
    device: str
    release: Digest
    runtime: str
    time: float | None
    queue_ms: float
    infer_ms: float
    source: str | None = None
    ignored: list[str] | None = None


class Segment(Schema):
    """A window or a frame of a sound. Times are seconds from its start."""

    start: float
    end: float
    predictions: list[Prediction]
    embedding: list[float | None] | None = None
    details: dict[str, Any] | None = None


class Result(Schema):
    """On `TARGET/results/MODEL`. A mask is a grey PNG in base64."""

    id: str
    model_name: str
    model_version: str
    outputs: list[Output]
    parameters: ResultParameters
    predictions: list[Prediction] | None = None
    mask: str | None = None
    masks: list[str] | None = None
    embedding: list[float | None] | None = None
    embeddings: list[list[float | None]] | None = None
    segments: list[Segment] | None = None
    details: dict[str, Any] | None = None


class Error(Schema):
    """On `TARGET/results/MODEL`, in place of a result."""

    id: str
    model_name: str
    code: str
    error: str
    source: str | None = None
    time: float | None = None
    """Only a stream's errors have it."""
