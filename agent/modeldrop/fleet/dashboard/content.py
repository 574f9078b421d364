"""What the page shows, as plain values. The page puts each of them in as text."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.dashboard import search
from modeldrop.fleet.dashboard.history import History
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.condition import Assessment, Condition, serving_health
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.status import ModelHealth, ModelStatus
from modeldrop.protocol.text import printable

_MAX_TEXT_CHARS = 2000
_MAX_FINDINGS = 50
_READINGS = {"load", "memory_available_bytes", "disk_free_bytes", "temperature_c", "spool"}


def overview(
    fleet: Snapshot, history: History, words: str, limit: int, opened: str = ""
) -> dict[str, Any]:
    """`rows` has the first `limit` devices that match, the most urgent first.

    The device whose panel is `opened` has a row in any case.
    """
    rollouts, urgency = (*fleet.rollouts, *fleet.finished_rollouts), list(Condition)
    every = [search.Candidate(d, d.assess(), rollouts) for d in fleet.devices.values()]
    try:
        matching, complaint = list(filter(search.parse(words), every)), None
    except Rejected as error:
        matching, complaint = [], error.message
    matching.sort(key=lambda each: urgency.index(each.assessment.condition))
    shown = {each.device.name: each for each in matching[:limit]}
    extra = [each for each in every if each.device.name == opened and opened not in shown]
    devices = fleet.devices.values()
    return {
        "now": time.time(),
        "problem": fleet.problem,
        "broker": fleet.broker,
        "prefix": fleet.prefix,
        "trust": fleet.trust,
        "states": Counter(device.state for device in devices),
        "drifting": sum(bool(device.drift) for device in devices),
        "conditions": [(each.device.name, each.assessment.condition) for each in every],
        "agents": sorted(Counter(d.status.agent for d in devices if d.status).items()),
        "models": list(_spread(devices, history)),
        "rollouts": [
            {name: value for name, value in vars(rollout).items() if name != "members"}
            | {"activity": rollout.activity}
            for rollout in rollouts
        ],
        "complaint": complaint,
        "matching": len(matching),
        "listed": len(shown),
        "rows": [_row(each.device, each.assessment) for each in (*extra, *shown.values())],
    }


def details(device: Device, history: History) -> dict[str, Any]:
    """Unlike a row, it has the last readings of a device that is away. `fresh` tells which."""
    row, status, health = _row(device, device.assess()), device.status, device.health
    for model in row["models"]:
        report = device.models.get(model["name"]) or ModelStatus()
        serving, series = report.serving, history.series(device.name, model["name"])
        if not (serving and series and series.release == serving.release):
            series = None
        load = serving_health(health, model["name"], report)
        model |= _figures(load) | {
            "histogram": load.histogram.model_dump() if load and load.histogram else None,
            "key": serving.key_id if serving else None,
            "tuning": serving.tuning.model_dump() if serving and serving.tuning else None,
            "latency": [point._asdict() for point in tuple(series.points)] if series else [],
            "before": {"version": series.before[0], **series.before[1]._asdict()}
            if series and series.before
            else None,
        }
    managed, sources = status and status.managed, (health and health.sources) or {}
    return row | {
        "fresh": bool(device.fresh_health),
        "cpu": status.cpu.model_dump(exclude={"features"}) if status and status.cpu else None,
        "runtimes": list(status.runtimes.items()) if status else [],
        "keys": status.keys if status else (),
        "secrets": status.secrets if status else (),
        "managed": managed.model_dump(include={"trust", "settings", "locked"}) if managed else None,
        "sources": [{"name": name, **source.model_dump()} for name, source in sources.items()],
        **(health.model_dump(include=_READINGS) if health else dict.fromkeys(_READINGS)),
    }


def sanitized(value: Any) -> Any:
    """Text of a bounded length, with nothing that could reorder or hide its neighbours."""
    if isinstance(value, str):
        cut = value if len(value) <= _MAX_TEXT_CHARS else f"{value[:_MAX_TEXT_CHARS]}…"
        return printable(cut)
    if isinstance(value, dict):
        return {sanitized(key): sanitized(item) for key, item in value.items()}
    return [sanitized(item) for item in value] if isinstance(value, list | tuple) else value


def _row(device: Device, assessment: Assessment) -> dict[str, Any]:
    health = device.fresh_health
    return {
        "name": device.name,
        "state": device.state,
        "condition": assessment.condition,
        "findings": [asdict(finding) for finding in assessment.findings[:_MAX_FINDINGS]],
        "groups": device.status.groups if device.status else (),
        "agent": device.status.agent if device.status else None,
        "last_seen": device.last_seen,
        "temperature_c": health.temperature_c if health else None,
        "models": [_model(device, name) for name in device.present_models],
    }


def _model(device: Device, name: str) -> dict[str, Any]:
    report, desired = device.models.get(name) or ModelStatus(), device.wanted.get(name)
    plan = {"version", "runtime", "variant", "threads", "workers"}
    return {
        "name": name,
        "serving": report.serving.model_dump(include=plan) if report.serving else None,
        "update": report.update.model_dump() if report.update else None,
        "wanted": (desired.version or "removal") if desired and name in device.drift else None,
        "pinned": bool(desired and desired.pin),
        **_figures(device.load(name)),
    }


def _figures(load: ModelHealth | None) -> dict[str, Any]:
    """Of the release that serves."""
    if load is None:
        return dict.fromkeys(("jobs", "errors", "queue", "p50_ms", "p99_ms", "last_error"))
    counts = {"jobs": load.release_jobs, "errors": load.release_errors}
    return counts | load.model_dump(include={"queue", "p50_ms", "p99_ms", "last_error"})


def _spread(devices: Iterable[Device], history: History) -> Iterator[dict[str, Any]]:
    counts: dict[str, Counter[str | None]] = defaultdict(Counter)
    for device in devices:
        for name in device.present_models:
            report = device.models.get(name)
            counts[name][report.serving.version if report and report.serving else None] += 1
    for name, versions in sorted(counts.items()):
        ordered = sorted(versions.items(), key=lambda v: (v[0] is None, v[0]))
        yield {
            "name": name,
            "versions": [(v, n, history.colour(name, v or "")) for v, n in ordered],
        }
