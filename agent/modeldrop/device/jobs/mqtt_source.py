"""The connections that bring jobs, and the way from a message to its model's queue."""

import itertools
import logging
import os
import secrets
import time
from collections.abc import Callable, Collection, Mapping

from modeldrop.config.settings import Config, Stream
from modeldrop.device.jobs.job import Job
from modeldrop.device.jobs.mqtt_reply import MqttReply
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.jobs.stream_output import StreamOutput
from modeldrop.device.resources import JobMemory
from modeldrop.protocol import topics as names
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import Address, Topics
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.decoder import BUFFER_BYTES
from modeldrop.transport.mqtt.session import Session
from modeldrop.worker.ipc import Failure, JobInfo

log = logging.getLogger(__name__)

_MAX_TAIL_CHARS = 1024
_MAX_RESPONSE_LEVELS = 128
"""Brokers hang up on deeper topics: EMQX beyond this, and Mosquitto beyond about 200."""


def client_id(config: Config, device: str, purpose: str) -> str:
    """Fleets under other prefixes may use the same device names on one broker."""
    fleet = "" if config.prefix == "modeldrop" else f"-{digest_of(config.prefix.encode())[:8]}"
    return f"{device}-{purpose}{fleet}"


def check_streams(config: Config) -> None:
    prefix = config.prefix
    for topic, _ in config.topic_streams():
        if os.path.exists(topic):  # noqa: PTH110
            log.warning("%s is taken as an MQTT topic: to read it, write file:%s", topic, topic)
        levels, depth = topic.split("/"), prefix.count("/") + 1
        ours = ("+", "#", "all", "groups", "devices", "blobs", "pending", "trust")
        if names.wildcard_levels("/".join(levels[:depth]), prefix) is not None and (
            "#" in levels[:depth] or set(levels[depth : depth + 1]) & set(ours)
        ):
            raise Rejected(
                Code.BAD_CONFIG,
                f"the stream {topic} takes in topics under {prefix}/, "
                "so it would feed on results: name the cameras' topics alone",
            )


def _extra_bytes(message: Message) -> int:
    """A job's topic is kept in several forms, and each user property is two more objects."""
    return 4 * message.head_bytes + 160 * len(message.user or ())


class MqttJobSource:
    def __init__(
        self,
        config: Config,
        device: str,
        queues: Mapping[str, JobQueue],
        memory: JobMemory | None = None,
    ) -> None:
        self._memory = memory or JobMemory(config.limits)
        self._config, self._device, self._queues = config, device, queues
        self._topics = Topics(config.prefix)
        self._replies = f"{config.prefix}/{config.replies}/"
        self._ids = (f"{run}-{n}" for run in [secrets.token_hex(4)] for n in itertools.count(1))
        self.shared_filters: set[str] = set()
        self._probe = b""
        self._stopping = False
        self._probed, self.timeout_s = 0.0, min(5.0, config.health_interval_s / 2)
        self._echoed = False
        self.on_change: Callable[[], None] = lambda: None
        self._streams: list[tuple[str, Stream]] = []
        self.own = self.new_session(config, "jobs", self._own_job, persistent=True)
        # Not on connecting: aedes handles a message before the subscription that preceded it.
        self.own.on_settled, self.own.on_disconnect = self.probe, self._disconnected
        self.own.subscribe([self._topics.infer(names.device_target(device), "#")])
        self.sessions = [self.own]
        # Clean, so that an absent member is dealt no jobs, and no old frames are kept for it.
        self._shared = self.new_session(config, "shared", self._shared_job, persistent=False)
        self.streams = StreamOutput(config, device, self._shared, self._results_session)
        if self.streams.backlog:
            self._memory.outboxes.append(self.streams.backlog.memory_bytes)
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        """Follow its streams, and its groups from the next `share`. It may add to `sessions`."""
        check_streams(config)
        before = {topic for topic, _ in self._streams}
        self._config, self._streams = config, config.topic_streams()
        wanted = {topic for topic, _ in self._streams}
        self._shared.subscribe(sorted(wanted - before), qos=0)
        self._shared.unsubscribe(before - wanted)
        self.streams.streams_changed()
        if (config.groups or config.streams) and self._shared not in self.sessions:
            self.sessions.append(self._shared)

    def probe(self) -> None:
        """A broker may grant a subscription and deliver nothing, so only an echo proves one."""
        self._echoed = self.is_ready()
        if self.own.link and not self._stopping:
            self._probe, self._probed = secrets.token_hex(8).encode(), time.monotonic()
            self.own.publish(self._topics.probe(self._device), self._probe, qos=0)

    def is_ready(self) -> bool:
        return bool(
            self._echoed and self.own.link and not self.probe_failure() and not self._stopping
        )

    def probe_failure(self) -> Rejected | None:
        """Set while the broker has our probe and does not send it back."""
        if not (self._probe and self.own.link) or time.monotonic() - self._probed < self.timeout_s:
            return None
        topic = self._topics.probe(self._device)
        return Rejected(
            Code.BROKER_REFUSED,
            f"a message on {topic} does not come back, so jobs may not arrive: check the ACL",
        )

    def problems(self) -> list[ModeldropError]:
        """All that health should say of the job connections."""
        found = [self.probe_failure(), *(p for s in self.sessions for p in s.problems())]
        found += self.streams.backlog.problems() if self.streams.backlog else []
        return list({str(error): error for error in found if error}.values())

    def share(self, models: Collection[str]) -> None:
        """Take part in our groups' work for exactly these models."""
        groups = () if self._stopping else self._config.groups
        wanted = {self._topics.shared_jobs(group, model) for group in groups for model in models}
        if wanted != self.shared_filters:
            self._shared.subscribe(wanted - self.shared_filters)
            self._shared.unsubscribe(self.shared_filters - wanted)
            self.shared_filters = wanted

    async def stop_taking(self) -> None:
        """Leave the groups. From now on, our own QoS 1 jobs stay with the broker."""
        self._stopping = True
        self.own.hold_acks()
        self.share(())
        self._shared.unsubscribe(topic for topic, _ in self._streams)
        await self.settled()

    async def groups_joined(self) -> None:
        if self._shared in self.sessions:
            await self._shared.settled()

    async def settled(self) -> None:
        """Wait until the broker knows which shared jobs we take."""
        if self._shared.link:
            await self._shared.settled()

    def new_session(
        self, config: Config, purpose: str, on_message: Callable[[Message], None], persistent: bool
    ) -> Session:
        identity = ClientOptions.of(
            config.brokers(), client_id(config, self._device, purpose), persistent=persistent
        )
        limit = config.limits.max_job_bytes
        # A group's job is not dealt again after a crash, so its session has no need of probes.
        probe_topic = self._topics.probe(self._device) if purpose == "jobs" else None
        session = Session(
            config,
            identity,
            on_message,
            max_payload_bytes=limit,
            manual_ack=True,
            probe_topic=probe_topic,
        )
        session.on_writable, session.has_room = self._pump, self._memory.fits_refusal
        self._memory.outboxes.append(lambda: session.buffered_bytes)
        return session

    def _results_session(self) -> Session:
        """A connection of its own, so that no job's answer waits behind a backlog."""
        config = self._config
        name = client_id(config, self._device, "streams")
        identity = ClientOptions.of(config.brokers(), name)
        self.sessions.append(Session(config, identity, lambda _: None, max_payload_bytes=0))
        return self.sessions[-1]

    def _disconnected(self) -> None:
        self._probe, self._echoed = b"", False
        self.on_change()

    def _pump(self) -> None:
        for queue in self._queues.values():
            queue.pump()

    def _own_job(self, message: Message) -> None:
        address = self._topics.parse(message.topic)
        if address and address.kind == "infer" and address.model != names.PROBE:
            if not (self._stopping and message.qos):
                self.take(self.own, message, address)
            return
        if message.receipt:
            self.own.ack(message.receipt)
        if self._probe and message.payload == self._probe:
            if window := self.own.window:
                echo_s = time.monotonic() - self._probed
                window.echo_s = min(window.echo_s or echo_s, echo_s)
            was_ready, self._probe, self._echoed = self.is_ready(), b"", True
            if not was_ready:
                self.on_change()

    def _shared_job(self, message: Message) -> None:
        address = self._topics.parse(message.topic)
        if address and address.kind == "infer":
            return self.take(self._shared, message, address)
        if message.receipt:
            self._shared.ack(message.receipt)
        for topic, stream in self._streams:
            levels = names.wildcard_levels(topic, message.topic)
            queue = self._queues.get(stream.model)
            if levels is None or queue is None or message.retain or not message.payload:
                continue
            levels = [stream.name, *levels] if stream.name else levels
            tail = "/".join(levels[: names.MAX_TAIL_LEVELS])[:_MAX_TAIL_CHARS] or None
            info = JobInfo(next(self._ids), time.monotonic(), None, message.user, message.topic)
            reply = self.streams.reply_to(stream, message.topic, tail)
            job = Job(stream.model, tail, message.payload, info, reply, _extra_bytes(message))
            if message.discarded_bytes:
                queue.fail(job, self._too_large(message))
            else:
                queue.submit_frame(job)
        return None

    def take(self, session: Session, message: Message, address: Address) -> None:
        now, (target, _, model, tail) = time.monotonic(), address
        misaddressed = len(model) > _MAX_TAIL_CHARS or len(tail or "") > _MAX_TAIL_CHARS
        if misaddressed:
            model, tail = model[:64], None
        deadline = None if message.expiry_s is None else now + max(message.expiry_s, 0.5)
        info = JobInfo(tail or next(self._ids), now, deadline, message.user)
        reply = MqttReply(
            session,
            model,
            info.id,
            None,
            1 if message.qos else 0,
            self._topics.results(target, model, tail),
            None,
            message.correlation,
            message.receipt,
        )
        asked = message.response_topic
        if (
            asked
            and asked.startswith(self._replies)
            and names.is_publishable(asked)
            and asked.count("/") < _MAX_RESPONSE_LEVELS
        ):
            reply.response_topic = asked
        job = Job(model, tail, message.payload, info, reply, _extra_bytes(message))
        queue = self._queues.get(model)
        if misaddressed or (tail and tail.count("/") >= names.MAX_TAIL_LEVELS):
            job.fail(
                Code.BAD_INPUT,
                f"a job's topic may have {names.MAX_TAIL_LEVELS} levels, of {_MAX_TAIL_CHARS} "
                "characters in all, after the model's name",
            )
        elif message.retain:
            job.fail(Code.RETAINED_JOB, "a retained job would run at each reconnection: clear it")
        elif queue is None:
            served = ", ".join(name for name, known in self._queues.items() if known.pool) or "none"
            job.fail(Code.UNKNOWN_MODEL, f"{self._device} has no model {model!r}; it has: {served}")
        elif message.discarded_bytes:
            queue.fail(job, self._too_large(message))
        else:
            queue.submit(job)

    def _too_large(self, message: Message) -> Failure:
        limit = self._config.limits.max_job_bytes
        if message.discarded_bytes <= limit:
            return Failure(Code.TOO_LARGE, f"the job's properties have over {BUFFER_BYTES} bytes")
        return Failure(
            Code.TOO_LARGE, f"the job has {message.discarded_bytes} bytes; max_job_bytes is {limit}"
        )
