"""Every setting. `configs/modeldrop.toml` explains them."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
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

from modeldrop.config.window import DailyWindow
from modeldrop.protocol import topics
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.runtimes import RUNTIMES

if TYPE_CHECKING:
    from modeldrop.config.sources import Address

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_MAX_BROKERS = 8
_KEY_URI = re.compile(r"[a-z][a-z0-9+]+:")
_DEVICE_OR_FILE = ("/dev/video", "/dev/v4l/", "alsa:", "file:")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


class Endpoint(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, url: str) -> Self:
        if "@" in url:
            raise ValueError("a broker URL holds no credentials: use username and password_file")
        try:
            parts = urlsplit(url)
            _ = parts.port
        except ValueError:  # its message quotes what may be a password
            raise ValueError("a broker URL has a malformed host or port") from None
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError("expected a URL such as mqtt://HOST:1883 (or mqtts, ws, wss)")
        parts.hostname.encode("idna")
        path = (parts.path or "/mqtt") + (f"?{parts.query}" if parts.query else "")
        return cls(parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme], path)

    def __str__(self) -> str:
        # Without the path, whose query may hold a token.
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def _urls(urls: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if not (listed := (urls,) if isinstance(urls, str) else urls) or len(listed) > _MAX_BROKERS:
        raise ValueError(f"expected a URL, or a list of 1 to {_MAX_BROKERS} URLs")
    for url in listed:
        Endpoint.parse(url)
    return urls


def _window(text: str) -> str:
    DailyWindow.parse(text)
    return text


def _key(text: Any, info: ValidationInfo) -> Any:
    is_file = isinstance(text, str | Path) and not _KEY_URI.match(str(text))
    return str(_beside_the_file(Path(text), info)) if is_file else text


def _one_or_more(value: Any) -> Any:
    return (value,) if isinstance(value, str | Path) else value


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
    if re.match(r"(?i)(rtsp|http)s?://", text):
        raise ValueError("this is a camera's URL and no MQTT topic: give it as `source`")
    if not topics.is_filter(text) or text.startswith("$share/"):
        raise ValueError("expected a topic, in which + and a final # may stand for whole levels")
    return text


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    # Path.expanduser raises for a user that this machine lacks.
    return Path((info.context or {}).get("folder", Path.cwd())) / os.path.expanduser(path)  # noqa: PTH111


def _trust(value: Any) -> Any:
    return {"key": value} if isinstance(value, str | Path) else value


def _stream(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    where, equals, model = value.rpartition("=")
    # What follows a = in a URL may be a password, which the error about a name would show.
    is_source = where.startswith(_DEVICE_OR_FILE) or _URL.match(where)
    if not equals or (is_source and not topics.is_name(model)):
        raise ValueError("expected TOPIC=MODEL or SOURCE=MODEL")
    if _URL.match(where) and re.search(r"[?&]\w+$", where):
        raise ValueError(
            "the URL seems to lack its =MODEL, as its last = belongs to its query. "
            "If it does not, write #=MODEL"
        )
    return {"source" if is_source else "topic": where, "model": model}


def _address(source: str) -> "Address":
    from modeldrop.config.sources import Address

    return Address.parse(source)


def _source(text: str, info: ValidationInfo) -> str:
    _address(text)
    if text.startswith("file:"):
        return f"file:{_beside_the_file(Path(text[5:].removeprefix('//')), info)}"
    return text


def _default_name(source: str) -> str:
    """A URL's host, since any other part may hold a password, or else the last part of a path."""
    address = _address(source)
    if address.kind in ("rtsp", "http"):
        text = urlsplit(address.shown).hostname or ""
    else:
        text = Path(address.shown.removeprefix("file:")).stem
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:60] or "stream"


def _named(streams: tuple["Stream", ...]) -> tuple["Stream", ...]:
    """Give each source a name. One name stands for one source, which may feed several models."""
    sources = {stream.name: stream.source for stream in streams if stream.name and stream.source}
    named: list[Stream] = []
    for stream in streams:
        if stream.source and not stream.name:
            first = _default_name(stream.source)
            names = (first, *(f"{first}-{n}" for n in range(2, len(streams) + 2)))
            name = next(n for n in names if sources.setdefault(n, stream.source) == stream.source)
            stream = stream.model_copy(update={"name": name})
        if stream.source and sources[stream.name or ""] != stream.source:
            raise ValueError(f"two sources are named {stream.name}")
        if stream.name and any((s.name, s.model) == (stream.name, stream.model) for s in named):
            raise ValueError(f"two streams of {stream.model} are named {stream.name}")
        named.append(stream)
    return tuple(named)


def _lockable(path: str) -> str:
    """A misspelt lock would lock nothing."""
    first, _, rest = path.partition(".")
    inner = {"limits": Limits.model_fields, "model": (rest,)}.get(first, ())
    if first not in Config.model_fields or (rest and rest not in inner):
        raise ValueError("expected a setting, such as broker, limits.max_job_bytes or model.birds")
    return path


Urls = Annotated[str | tuple[str, ...], AfterValidator(_urls)]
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
    signatures: Annotated[int, Field(ge=1, le=8)] = 1


class Stream(Section):
    """It has a `topic` or a `source`. Within a `Config`, one with a source always has a `name`."""

    topic: Annotated[str, AfterValidator(_filter)] | None = None
    source: Annotated[str, AfterValidator(_source)] | None = Field(None, repr=False)
    """It may hold a password: show `name` in its place."""
    password_file: File | None = None
    """The password of the user that the source's URL names."""
    name: Name | None = None
    model: Name
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    qos: Annotated[int, Field(ge=0, le=1)] | None = None
    """Unless set, 1 on a device with `spool_bytes`, and otherwise 0."""
    publish: Literal["all", "changes"] = "all"
    hold_frames: Count = 3
    heartbeat_s: Seconds = 60

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.topic is None) == (self.source is None):
            raise ValueError("a stream has either a topic or a source")
        if self.topic and self.fps:
            raise ValueError("fps goes with a source: a topic's sender sets its own rate")
        if self.password_file and not (self.source and _address(self.source).lacks_a_password):
            raise ValueError(
                "password_file goes with a source whose URL has a user and no password"
            )
        return self


class Capture(Section):
    min_score: float = 0.0
    max_score: float
    bytes_per_day: Count
    empty_share: Annotated[float, Field(ge=0, le=1)] = 0.0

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
    source_timeout_s: Seconds = 10
    drain_timeout_s: Seconds = 20
    download_bytes_per_s: Count | None = None
    min_free_bytes: Annotated[int, Field(ge=0)] = 16 << 20


class Config(Section):
    _secret_file: Path | None = None

    broker: Urls = "mqtt://localhost:1883"
    update_broker: Urls | None = None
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
    key: Annotated[
        tuple[Annotated[str, BeforeValidator(_key)], ...], BeforeValidator(_one_or_more)
    ] = Field(default=(), repr=False)

    device: Name | None = None
    groups: tuple[Name, ...] = ()
    trust: tuple[Annotated[Trust, BeforeValidator(_trust)], ...] = ()
    update_groups: tuple[Name, ...] = ()
    admin: Annotated[tuple[File, ...], BeforeValidator(_one_or_more)] = ()
    admin_threshold: Annotated[int, Field(ge=1, le=8)] = 1
    trust_version: Annotated[int, Field(ge=1, le=1000)] = 1
    locked: tuple[Annotated[str, AfterValidator(_lockable)], ...] = ()
    credentials_dir: File | None = None
    secret: Annotated[tuple[File, ...], BeforeValidator(_one_or_more)] = ()
    update_window: Annotated[str, AfterValidator(_window)] | None = None
    hold_updates: bool = False
    state_dir: File | None = None
    mirror_ca_file: File | None = None
    streams: Annotated[
        tuple[Annotated[Stream, BeforeValidator(_stream)], ...], AfterValidator(_named)
    ] = ()
    spool_bytes: Annotated[int, Field(ge=0)] = 0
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

    def brokers(self, *, updates: bool = False) -> tuple[Endpoint, ...]:
        """The broker for jobs or for updates, and then its fallbacks."""
        urls = (updates and self.update_broker) or self.broker
        return tuple(map(Endpoint.parse, (urls,) if isinstance(urls, str) else urls))

    def all_groups(self) -> tuple[str, ...]:
        """Those whose deployments and settings reach the device. It takes jobs in `groups` only."""
        return tuple(dict.fromkeys((*self.groups, *self.update_groups)))

    def topic_streams(self) -> list[tuple[str, Stream]]:
        """The streams whose frames come from the broker, each with its filter."""
        return [(stream.topic, stream) for stream in self.streams if stream.topic]

    def source_addresses(self) -> list["Address"]:
        return [_address(stream.source) for stream in self.streams if stream.source]

    def sources_hold_secrets(self) -> bool:
        return any(address.may_hold_a_secret for address in self.source_addresses())

    def was_read_from(self, path: Path) -> None:
        if self.sources_hold_secrets():
            self._secret_file = path.absolute()

    def secret_files(self) -> list[str]:
        """Those that no child process may read."""
        paths = (self.password_file, self.cert_key_file or self.cert_file, self._secret_file)
        cameras = (stream.password_file for stream in self.streams)
        files = (*paths, *cameras, *self.secret)
        others = (path for path in files if path and path.parent != self.credentials_dir)
        return [str(path) for path in (self.credentials_dir, *others) if path]

    def for_model(self, name: str) -> ModelSettings:
        return self.model.get(name) or ModelSettings()
