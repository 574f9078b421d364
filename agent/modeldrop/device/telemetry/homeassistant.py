"""The device and its models as Home Assistant entities, through MQTT discovery.

It has a connection of its own to the broker that carries jobs. That is where Home Assistant
listens, and the will of the status topic may be on another broker.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from modeldrop.config.settings import Config, Stream
from modeldrop.device.jobs.job import Job
from modeldrop.device.jobs.mqtt_source import client_id
from modeldrop.device.model.snapshot import ModelSnapshot
from modeldrop.pool.process import Reply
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
    options: Mapping[str, str]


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

    def _sensors(self) -> Iterator[_Sensor]:
        for model, now in self._snapshots().items():
            if now.installed:
                health, name = self._health.setdefault(model, now.health), slug(model)
                version = {"value": now.installed.version}
                yield _Sensor(f"{name}-version", f"{model} version", version, _DIAGNOSTIC)
                for rank, ms in (("p50", health.p50_ms), ("p99", health.p99_ms)):
                    title = f"{model} latency {rank}"
                    yield _Sensor(f"{name}-{rank}", title, {"value": ms}, _MILLISECONDS)
        for stream in self._config.streams:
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
        sensors = {sensor.entity: sensor for sensor in self._sensors()}
        # A camera that has sent nothing since our restart keeps its entity.
        streams = tuple(map(_stream_id, self._config.streams))
        for entity in self._announced - sensors.keys():
            if not entity.startswith(streams):
                self._retain(self._topics.config("sensor", entity), b"")
                self._retain(self._topics.state(entity), b"")
        self._announced = set(sensors)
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

    def _announce(self, component: str, entity: str, options: Mapping[str, str]) -> None:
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


def _stream_id(stream: Stream) -> str:
    return slug(stream.model, stream.topic or stream.name or "")


def _prediction(result: ResultInfo | None) -> dict[str, Any]:
    if result is None:
        return {"value": None, "score": None}
    score = None if result.score is None else round(result.score, 2)
    return {"value": (result.label or "nothing")[:_MAX_STATE_CHARS], "score": score}
