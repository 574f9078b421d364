"""A fleet in Prometheus's terms."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.condition import Assessment, Condition
from modeldrop.protocol.text import printable
from modeldrop.protocol.topics import is_name

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MAX_LABEL_CHARS = 128
_MAX_VALUE = 1e300
_STATES = ("online", "silent", "offline", "stopped", "unknown")
_DEVICE, _MODEL, _ROLLOUT = ("device",), ("device", "model"), ("model", "target", "version")
_SOURCE = ("device", "source")
_FAMILIES: dict[str, tuple[Sequence[str], str]] = {
    "view_current": ((), "1 while the dashboard is connected and its listing is whole."),
    "devices": (("state",), "Devices in each state."),
    "devices_in_condition": (("condition",), "Devices in each condition."),
    "trust_version": ((), "The broker's newest version of the fleet's keys."),
    "device_condition": ((*_DEVICE, "condition", "code"), "Its condition, and the reason's code."),
    "device_info": ((*_DEVICE, "agent"), "The version of modeldrop that it runs."),
    "device_trust_version": (_DEVICE, "Its version of the fleet's keys, if it has admin keys."),
    "device_settings_sequence": ((*_DEVICE, "target"), "The settings that are in effect."),
    "device_online": (_DEVICE, "1 while the device is connected and its health is fresh."),
    "device_ready": (_DEVICE, "1 while jobs reach the device."),
    "device_last_seen_timestamp_seconds": (_DEVICE, "When its last health message was sent."),
    "device_problems": (_DEVICE, "Problems that it reports, and reports that cannot be read."),
    "device_temperature_celsius": (_DEVICE, "The board's temperature."),
    "device_load": (_DEVICE, "The board's load average."),
    "device_memory_available_bytes": (_DEVICE, "Memory that the daemon could still use."),
    "device_disk_free_bytes": (_DEVICE, "Free space in the state folder."),
    "model_info": ((*_MODEL, "version", "runtime", "variant"), "What serves."),
    "model_update_info": ((*_MODEL, "version", "phase", "code"), "Where its update stands."),
    "model_drift": (_MODEL, "1 while what serves is not what is wanted."),
    "model_jobs_total": (_MODEL, "Jobs answered since the daemon started."),
    "model_errors_total": (_MODEL, "Jobs answered with an error."),
    "model_faults_total": (_MODEL, "Errors that were not the sender's."),
    "model_skipped_frames_total": (_MODEL, "Frames of streams that gave way to newer ones."),
    "model_worker_restarts_total": (_MODEL, "Workers that died."),
    "model_queued_jobs": (_MODEL, "Jobs that wait."),
    "model_latency_p50_seconds": (_MODEL, "Median time from receipt to answer, of recent jobs."),
    "model_latency_p99_seconds": (_MODEL, "The 99th percentile of that time."),
    "model_recent_predictions": (
        (*_MODEL, "class"),
        "Recent predictions of its commonest classes.",
    ),
    "model_recent_other_predictions": (_MODEL, "Recent predictions of all other classes."),
    "model_recent_empty_results": (_MODEL, "Recent results in which nothing was found."),
    "model_recent_scores": ((*_MODEL, "from"), "Recent scores in the tenth that starts there."),
    "device_spool_waiting_results": (_DEVICE, "Streams' results that the broker does not have."),
    "device_spool_dropped_results_total": (_DEVICE, "Those lost for lack of room, or by damage."),
    "source_connected": (_SOURCE, "1 while the camera, microphone, file or folder is open."),
    "source_frames_per_second": (_SOURCE, "Frames that arrive from it."),
    "source_skipped_frames_total": (_SOURCE, "Its frames that went to no model."),
    "source_result_age_seconds": (_SOURCE, "From the arrival of a frame to its result."),
    "source_restarts_total": (_SOURCE, "How often it failed."),
    "source_lost_sound_seconds_total": (_SOURCE, "Its sound that a model did not hear."),
    "rollout_info": ((*_ROLLOUT, "state"), "It is running, interrupted, halted or finished."),
    "rollout_wave": (_ROLLOUT, "The wave that a rollout has reached."),
    "rollout_halted": (_ROLLOUT, "1 if the rollout has halted."),
    "rollout_devices": ((*_ROLLOUT, "state"), "The rollout's devices in each state."),
}

Sample = tuple[str, Sequence[str], float | None]


def exposition(fleet: Snapshot) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Fleet(fleet))
    return generate_latest(registry)


class _Fleet(Collector):
    def __init__(self, fleet: Snapshot) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"modeldrop_{name}", text, labels=labels
            )
            for name, (labels, text) in _FAMILIES.items()
        }
        for name, labels, value in _samples(self._fleet):
            # JSON's integers have no bound, and one that no float holds must not spoil the rest.
            if value is not None and abs(value) < _MAX_VALUE:
                shown = [printable(label[:_MAX_LABEL_CHARS]) for label in labels]
                families[name].add_metric(shown, value)
        yield from families.values()


def _samples(fleet: Snapshot) -> Iterator[Sample]:
    yield "view_current", (), fleet.problem is None
    states = Counter(device.state for device in fleet.devices.values())
    yield from (("devices", [state], states[state]) for state in _STATES)
    yield "trust_version", (), fleet.trust
    conditions = Counter[Condition]()
    for device in fleet.devices.values():
        assessment = device.assess()
        conditions[assessment.condition] += 1
        yield from _standing(device, assessment)
        yield from _readings(device)
    yield from (("devices_in_condition", [each], conditions[each]) for each in Condition)
    for r in (*fleet.rollouts, *fleet.finished_rollouts):
        yield "rollout_info", [r.model, r.target, r.version or "", r.activity], 1
    for rollout in fleet.rollouts:
        which = [rollout.model, rollout.target, rollout.version or ""]
        yield "rollout_wave", which, rollout.wave
        yield "rollout_halted", which, rollout.state == "halted"
        yield from (("rollout_devices", [*which, s], n) for s, n in rollout.devices.items())


def _standing(device: Device, assessment: Assessment) -> Iterator[Sample]:
    who, online, health, drift = (
        [device.name],
        device.state == "online",
        device.health,
        device.drift,
    )
    code = assessment.reason.code if assessment.reason else ""
    yield "device_condition", [*who, assessment.condition, code], 1
    if status := device.status:
        yield "device_info", [*who, status.agent], 1
        if managed := status.managed:
            yield "device_trust_version", who, managed.trust
            for target in managed.settings.keys() & device.targets:
                yield "device_settings_sequence", [*who, target], managed.settings[target]
    yield "device_online", who, online
    yield "device_ready", who, bool(online and health and health.ready)
    yield "device_last_seen_timestamp_seconds", who, device.last_seen
    yield "device_problems", who, len(device.unreadable) + len(health.problems if health else ())
    for name, report in device.models.items():
        if s := report.serving:
            yield "model_info", [*who, name, s.version, s.runtime, s.variant], 1
        if u := report.update:
            yield "model_update_info", [*who, name, u.version or "", u.phase, u.code or ""], 1
    yield from (("model_drift", [*who, name], name in drift) for name in device.wanted)


def _readings(device: Device) -> Iterator[Sample]:
    """Only while they are fresh: a dead board has no temperature."""
    if not (health := device.fresh_health):
        return
    who = [device.name]
    yield "device_temperature_celsius", who, health.temperature_c
    yield "device_load", who, health.load
    yield "device_memory_available_bytes", who, health.memory_available_bytes
    yield "device_disk_free_bytes", who, health.disk_free_bytes
    if health.spool:
        yield "device_spool_waiting_results", who, health.spool.waiting
        yield "device_spool_dropped_results_total", who, health.spool.dropped
    for name, source in (health.sources or {}).items():
        if is_name(name):
            which = [*who, name]
            yield "source_connected", which, source.connected
            yield "source_frames_per_second", which, source.fps
            yield "source_skipped_frames_total", which, source.skipped
            yield "source_result_age_seconds", which, source.age_ms and source.age_ms / 1000
            yield "source_restarts_total", which, source.restarts
            yield "source_lost_sound_seconds_total", which, source.lost_s
    for name in sorted(health.models.keys() & device.models.keys()):
        load, which = health.models[name], [*who, name]
        yield "model_jobs_total", which, load.jobs
        yield "model_errors_total", which, load.errors
        yield "model_faults_total", which, load.faults
        yield "model_skipped_frames_total", which, load.skipped
        yield "model_worker_restarts_total", which, load.restarts
        yield "model_queued_jobs", which, load.queue
        if not device.load(name):
            continue  # the rest is of the release that served before
        yield "model_latency_p50_seconds", which, load.p50_ms and load.p50_ms / 1000
        yield "model_latency_p99_seconds", which, load.p99_ms and load.p99_ms / 1000
        if recent := load.histogram:
            # Two labels that are shown alike must not make one series twice.
            shown = {printable(c[:64])[:64]: n for c, n in list(recent.classes.items())[:8]}
            yield from (("model_recent_predictions", [*which, c], n) for c, n in shown.items())
            yield "model_recent_other_predictions", which, recent.other
            yield "model_recent_empty_results", which, recent.empty
            for tenth, count in enumerate(recent.scores[:10]):
                yield "model_recent_scores", [*which, f"{tenth / 10:.1f}"], count
