"""Every setting. `configs/modeldrop.toml` explains them."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from modeldrop.protocol import topics
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.runtimes import RUNTIMES

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


class Endpoint(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = urlsplit(url)
        if "@" in url:
            raise ValueError("a broker URL holds no credentials: use username and password_file")
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError("expected a URL such as mqtt://HOST:1883 (or mqtts, ws, wss)")
        parts.hostname.encode("idna")
        path = (parts.path or "/mqtt") + (f"?{parts.query}" if parts.query else "")
        return cls(parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme], path)

    def __str__(self) -> str:
        # Without the path, whose query may hold a token.
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def _url(url: str) -> str:
    Endpoint.parse(url)
    return url


def _name(text: str, info: ValidationInfo) -> str:
    try:
        return topics.check_name(text, (info.field_name or "model").removesuffix("s"))
    except Rejected as error:
        raise ValueError(error.message) from None


def _levels(text: str) -> str:
    if not topics.is_publishable(text) or text.startswith("$") or "" in text.split("/"):
        raise ValueError("expected topic levels with no wildcard, such as site-7/modeldrop")
    return text


def _filter(text: str) -> str:
    if not topics.is_filter(text) or text.startswith("$share/"):
        raise ValueError("expected a topic, in which + and a final # may stand for whole levels")
    return text


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd())) / path.expanduser()


def _trust(value: Any) -> Any:
    return {"key": value} if isinstance(value, str | Path) else value


def _stream(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    topic, equals, model = value.rpartition("=")
    if not equals:
        raise ValueError("expected TOPIC=MODEL")
    return {"topic": topic, "model": model}


Url = Annotated[str, AfterValidator(_url)]
Name = Annotated[str, AfterValidator(_name)]
Levels = Annotated[str, AfterValidator(_levels)]
File = Annotated[Path, AfterValidator(_beside_the_file)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Objective = Literal["latency", "throughput"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class Trust(Section):
    key: File
    models: tuple[str, ...] = ("*",)
    native_code: bool = True


class Stream(Section):
    topic: Annotated[str, AfterValidator(_filter)]
    model: Name


class Capture(Section):
    min_score: float = 0.0
    max_score: float
    bytes_per_day: Count

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if not self.min_score <= self.max_score:
            raise ValueError("min_score must not exceed max_score")
        return self


class ModelSettings(Section):
    objective: Objective | None = None
    runtime: Literal[*RUNTIMES] | None = None  # type: ignore[valid-type]
    threads: Annotated[int, Field(ge=1, le=256)] | None = None
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    job_timeout_s: Seconds | None = None
    publish_labels: bool = False
    capture: Capture | None = None


class Limits(Section):
    max_job_bytes: Count = 16 << 20
    max_result_bytes: Annotated[int, Field(ge=1024)] = 16 << 20
    max_tensor_bytes: Count = 256 << 20
    max_picture_pixels: Count = 50_000_000
    max_queue_jobs: Count = 4096
    max_queue_bytes: Count = 32 << 20
    max_buffered_bytes: Count | None = None
    max_unacked_jobs: Annotated[int, Field(ge=0, le=60_000)] | None = None
    max_sequences: Count = 16
    sequence_idle_s: Seconds = 60
    job_timeout_s: Seconds = 30
    load_timeout_s: Seconds = 120
    drain_timeout_s: Seconds = 20
    download_bytes_per_s: Count | None = None
    min_free_bytes: Annotated[int, Field(ge=0)] = 16 << 20


class Config(Section):
    broker: Url = "mqtt://localhost:1883"
    update_broker: Url | None = None
    username: str | None = None
    password_file: File | None = None
    ca_file: File | None = None
    cert_file: File | None = None
    cert_key_file: File | None = None
    alpn: str | None = None
    mqtt_version: Annotated[Literal["auto", "5", "3.1.1"], BeforeValidator(str)] = "auto"
    keepalive_s: Annotated[int, Field(ge=1, le=0xFFFF)] = 30
    session_expiry_s: Annotated[int, Field(ge=0, lt=2**32)] = 7 * 86400
    max_packet_bytes: Annotated[int, Field(ge=1024)] | None = None
    max_publishes_per_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    prefix: Levels = "modeldrop"
    replies: Levels = "replies"
    models: tuple[Name, ...] = ()
    devices: tuple[Name, ...] = ()

    device: Name | None = None
    groups: tuple[Name, ...] = ()
    trust: tuple[Annotated[Trust, BeforeValidator(_trust)], ...] = ()
    state_dir: File | None = None
    mirror_ca_file: File | None = None
    streams: tuple[Annotated[Stream, BeforeValidator(_stream)], ...] = ()
    objective: Objective = "latency"
    tuning_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 10
    cpus: Count | None = None
    swap: Literal["auto", "overlap", "unload_first"] = "auto"
    health_interval_s: Seconds = 30
    home_assistant: bool = False
    home_assistant_prefix: Levels = "homeassistant"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    limits: Limits = Limits()
    model: dict[Name, ModelSettings] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.password_file and self.username is None:
            raise ValueError("password_file needs a username")
        if self.cert_key_file and not self.cert_file:
            raise ValueError("cert_key_file needs a cert_file")
        if self.replies.split("/")[0] in ("all", "groups", "devices", "blobs", "pending"):
            raise ValueError(f"replies must not begin with {self.replies.split('/')[0]}")
        return self

    def for_model(self, name: str) -> ModelSettings:
        return self.model.get(name) or ModelSettings()
