"""The device and its models as Home Assistant entities, through MQTT discovery.

It has a connection of its own to the broker that carries jobs. That is where Home Assistant
listens, and the will of the status topic may be on another broker.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from modeldrop.config.settings import Config, Stream
from modeldrop.device.jobs.job import Job
from modeldrop.device.jobs.mqtt_source import client_id
from modeldrop.device.model.snapshot import ModelSnapshot
from modeldrop.pool.process import Reply
from modeldrop.protocol.condition import Assessment, Condition, Evidence, assess
from modeldrop.protocol.homeassistant import AVAILABILITY, DiscoveryTopics, slug
from modeldrop.protocol.status import Health, ModelHealth, Status
from modeldrop.protocol.topics import Topics, is_publishable, wildcard_levels
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.session import Session
from modeldrop.version import __version__
from modeldrop.worker.ipc import ResultInfo

_TICK_S = 1.0
"""Home Assistant stores every change, so it must not get one for each frame."""
_MAX_SOURCES = 64
_MAX_STATE_CHARS = 255  # Home Assistant's own limit
_DIAGNOSTIC = {"entity_category": "diagnostic"}
_MILLISECONDS = _DIAGNOSTIC | {"unit_of_measurement": "ms", "state_class": "measurement"}


class _Sensor(NamedTuple):
    entity: str
    name: str
    state: dict[str, Any]
    options: Mapping[str, Any]


class HomeAssistant:
    def __init__(
        self,
        config: Config,
        device: str,
        snapshots: Callable[[], Mapping[str, ModelSnapshot]],
        reports: Callable[[], tuple[Status, Health]],
    ) -> None:
        self._reports = reports
        self._config, self._device, self._snapshots = config, device, snapshots
        self._topics = DiscoveryTopics(Topics(config.prefix), config.home_assistant_prefix, device)
        self._availability = self._topics.state(AVAILABILITY)
        identity = ClientOptions.of(
            config.brokers(),
            client_id(config, device, "homeassistant"),
            will=lambda: (self._availability, b"offline"),
        )
        self._session = Session(config, identity, self._arrived, max_payload_bytes=1 << 16)
        self._published: dict[str, bytes] = {}
        self._session.on_connect = self._published.clear
        # The broker remembers what an earlier run announced, which saves the disk from doing so.
        self._session.subscribe([self._topics.config("sensor", "+")], qos=0)
        self._announced: set[str] = set()
        self._health: dict[str, ModelHealth] = {}
        self._health_due = 0.0
        self._assessment: Assessment | None = None
        self._latest: dict[tuple[str, str], ResultInfo] = {}

    async def run(self) -> None:
        connecting = asyncio.create_task(self._session.run())
        try:
            while True:
                self._refresh()
                if self._session.link and not self._session.congested:
                    self._publish()
                await asyncio.sleep(_TICK_S)
        finally:
            connecting.cancel()
            if self._session.link:
                self._session.link.close("the daemon stops")  # with no goodbye, so the will fires
            await asyncio.wait([connecting])

    def _refresh(self) -> None:
        if time.monotonic() >= self._health_due:
            self._health_due = time.monotonic() + self._config.health_interval_s
            self._health.clear()
            self._assessment = None
            # The will of our last connection can be published after our new `online`.
            self._published.pop(self._availability, None)

    def observe(self, job: Job, reply: Reply) -> None:
        if source := job.info.source:
            key = (job.model, source)
            if key in self._latest or len(self._latest) < _MAX_SOURCES:
                self._latest[key] = ResultInfo(*reply.meta)

    def _arrived(self, message: Message) -> None:
        if message.payload:
            self._announced.add(message.topic.split("/")[-2])

    def _condition(self, snapshots: Mapping[str, ModelSnapshot]) -> _Sensor:
        models = {model: now.status for model, now in snapshots.items()}
        latest = assess(Evidence("online", *self._reports(), models))
        # A reason may hold counts, which are renewed with health and not with each job.
        if not self._assessment or _codes(latest) != _codes(self._assessment):
            self._assessment = latest
        reason = self._assessment.reason
        state = {
            "value": self._assessment.condition,
            "code": reason and reason.code,
            "reason": reason and reason.detail[:_MAX_STATE_CHARS],
        }
        options = {
            "device_class": "enum",
            "options": [condition for condition in Condition if condition is not Condition.AWAY],
            "json_attributes_topic": self._topics.state("condition"),
        }
        return _Sensor("condition", "Condition", state, options)

    def _sensors(
        self, snapshots: Mapping[str, ModelSnapshot], streams: Sequence[Stream]
    ) -> Iterator[_Sensor]:
        yield self._condition(snapshots)
        for model, now in snapshots.items():
            if now.installed:
                if model not in self._health or self._health[model].release != now.health.release:
                    self._health[model] = now.health
                health, name = self._health[model], slug(model)
                version = {"value": now.installed.version}
                yield _Sensor(f"{name}-version", f"{model} version", version, _DIAGNOSTIC)
                for rank, ms in (("p50", health.p50_ms), ("p99", health.p99_ms)):
                    title = f"{model} latency {rank}"
                    yield _Sensor(f"{name}-{rank}", title, {"value": ms}, _MILLISECONDS)
        for stream in streams:
            wanted = stream.topic or stream.name or ""
            heard = [
                source
                for model, source in self._latest
                if model == stream.model and wildcard_levels(wanted, source) is not None
            ]
            for source in [wanted] if is_publishable(wanted) else heard:
                entity = f"{_stream_id(stream)}-{slug(source)}"
                options = {"json_attributes_topic": self._topics.state(entity)}
                state = _prediction(self._latest.get((stream.model, source)))
                yield _Sensor(entity, f"{stream.model} {source[:100]}", state, options)

    def _publish(self) -> None:
        snapshots = self._snapshots()
        installed = {model for model, now in snapshots.items() if now.installed}
        self._latest = {key: result for key, result in self._latest.items() if key[0] in installed}
        streams = [stream for stream in self._config.streams if stream.model in installed]
        sensors = {sensor.entity: sensor for sensor in self._sensors(snapshots, streams)}
        # A camera that has sent nothing since our restart keeps its entity.
        prefixes = tuple(map(_stream_id, streams))
        kept = {entity for entity in self._announced if entity.startswith(prefixes)} | set(sensors)
        for entity in self._announced - kept:
            self._retain(self._topics.config("sensor", entity), b"")
            self._retain(self._topics.state(entity), b"")
        self._announced = kept
        for entity, name, state, options in sensors.values():
            shared = {
                "state_topic": self._topics.state(entity),
                "value_template": "{{ value_json.value }}",
                "availability_topic": self._availability,
            }
            self._announce("sensor", entity, {"name": name, **shared, **options})
            self._retain(self._topics.state(entity), json.dumps(state).encode())
        online = {
            "name": "Online",
            "device_class": "connectivity",
            "state_topic": self._availability,
            "payload_on": "online",
            "payload_off": "offline",
        }
        self._announce("binary_sensor", AVAILABILITY, online | _DIAGNOSTIC)
        self._retain(self._availability, b"online")

    def _announce(self, component: str, entity: str, options: Mapping[str, Any]) -> None:
        node = self._topics.node
        device = {
            "identifiers": [node],
            "name": self._device,
            "model": "modeldrop",
            "sw_version": __version__,
        }
        config = {**options, "unique_id": f"{node}-{entity}", "device": device}
        self._retain(self._topics.config(component, entity), json.dumps(config).encode())

    def _retain(self, topic: str, payload: bytes) -> None:
        # QoS 0: only a lost connection loses one, and the next connection sends them all again.
        if self._published.get(topic) != payload:
            self._published[topic] = payload
            self._session.publish(topic, payload, qos=0, retain=True)


def _codes(assessment: Assessment) -> list[str]:
    return [finding.code for finding in assessment.findings]


def _stream_id(stream: Stream) -> str:
    return slug(stream.model, stream.topic or stream.name or "")


def _prediction(result: ResultInfo | None) -> dict[str, Any]:
    if result is None:
        return {"value": None, "score": None}
    score = None if result.score is None else round(result.score, 2)
    return {"value": (result.label or "nothing")[:_MAX_STATE_CHARS], "score": score}
