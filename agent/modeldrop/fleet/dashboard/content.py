"""What the page shows, as plain values. The page puts each of them in as text."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.phases import REFUSED
from modeldrop.protocol.status import Health, ModelHealth, ModelStatus
from modeldrop.protocol.text import printable

_MAX_POINTS = 240
_MAX_TEXT_CHARS = 2000
_CONDITIONS = ("trouble", "updating", "away", "well")


class Point(NamedTuple):
    time: float
    p50_ms: float
    p99_ms: float
    version: str | None


class Latencies:
    """The broker keeps only the last health message, so a plot begins when the dashboard does."""

    def __init__(self) -> None:
        self._last: dict[str, Health] = {}
        self._points: dict[str, dict[str, deque[Point]]] = {}

    def add(self, fleet: Snapshot) -> None:
        if not fleet.problem:
            for name in self._last.keys() - fleet.devices.keys():
                del self._last[name], self._points[name]
        for name, device in fleet.devices.items():
            if not device.health or device.health == self._last.get(name):
                continue
            self._last[name], before = device.health, self._points.get(name, {})
            now = {model: before.get(model) or deque(maxlen=_MAX_POINTS) for model in device.models}
            for model, report in device.models.items():
                load, serving = device.health.models.get(model), report.serving
                if load and load.p50_ms is not None and load.p99_ms is not None:
                    current = serving and serving.release == load.release
                    version = serving.version if serving and current else None
                    when = device.last_seen or time.time()
                    now[model].append(Point(when, load.p50_ms, load.p99_ms, version))
            self._points[name] = now

    def of(self, device: str, model: str) -> list[dict[str, Any]]:
        return [point._asdict() for point in tuple(self._points.get(device, {}).get(model, ()))]


def overview(fleet: Snapshot, search: str, limit: int) -> dict[str, Any]:
    """`rows` has the first `limit` devices that match, those that need attention first."""
    devices = list(fleet.devices.values())
    conditions = {device.name: _condition(device) for device in devices}
    words = search.casefold().split()
    matching = [d for d in devices if all(w in _searchable(d, conditions[d.name]) for w in words)]
    matching.sort(key=lambda device: _CONDITIONS.index(conditions[device.name]))
    return {
        "now": time.time(),
        "problem": fleet.problem,
        "states": Counter(device.state for device in devices),
        "drifting": sum(bool(device.drift) for device in devices),
        "conditions": list(conditions.items()),
        "models": list(_spread(devices)),
        "rollouts": [asdict(rollout) for rollout in fleet.rollouts],
        "matching": len(matching),
        "rows": [_row(device) for device in matching[:limit]],
    }


def details(device: Device, latencies: Latencies) -> dict[str, Any]:
    row, status, health = _row(device), device.status, device.health
    for model in row["models"]:
        report = device.models.get(model["name"])
        serving = report.serving if report else None
        model["tuning"] = serving.tuning.model_dump() if serving and serving.tuning else None
        model["latency"] = latencies.of(device.name, model["name"])
    return row | {
        "agent": status.agent if status else None,
        "cpu": status.cpu.model_dump(exclude={"features"}) if status and status.cpu else None,
        "runtimes": list(status.runtimes.items()) if status else [],
        "load": health.load if health else None,
        "memory_available_bytes": health.memory_available_bytes if health else None,
        "disk_free_bytes": health.disk_free_bytes if health else None,
    }


def sanitized(value: Any) -> Any:
    """Text of a bounded length, with nothing that could reorder or hide its neighbours."""
    if isinstance(value, str):
        cut = value if len(value) <= _MAX_TEXT_CHARS else f"{value[:_MAX_TEXT_CHARS]}…"
        return printable(cut)
    if isinstance(value, dict):
        return {sanitized(key): sanitized(item) for key, item in value.items()}
    return [sanitized(item) for item in value] if isinstance(value, list | tuple) else value


def _row(device: Device) -> dict[str, Any]:
    health = device.health
    return {
        "name": device.name,
        "state": device.state,
        "condition": _condition(device),
        "groups": device.status.groups if device.status else (),
        "last_seen": device.last_seen,
        "temperature_c": health.temperature_c if health else None,
        "problems": list(_problems(device)),
        "models": [_model(device, name) for name in sorted({*device.models, *device.drift})],
    }


def _model(device: Device, name: str) -> dict[str, Any]:
    report, desired = device.models.get(name) or ModelStatus(), device.wanted.get(name)
    load = (device.health and device.health.models.get(name)) or ModelHealth()
    plan = {"version", "runtime", "variant", "threads", "workers"}
    return {
        "name": name,
        "serving": report.serving.model_dump(include=plan) if report.serving else None,
        "update": report.update.model_dump() if report.update else None,
        "wanted": (desired.version or "removal") if desired and name in device.drift else None,
        "pinned": bool(desired and desired.pin),
        **load.model_dump(include={"jobs", "errors", "queue", "p50_ms", "p99_ms"}),
    }


def _problems(device: Device) -> Iterator[str]:
    yield from (f"its {part} cannot be read: {why}" for part, why in device.unreadable.items())
    if (health := device.health) and device.state == "online":
        yield from (f"{problem.code}: {problem.detail}" for problem in health.problems)
        if health.throttling:
            yield f"throttling: {', '.join(health.throttling)}"


def _condition(device: Device) -> str:
    updates = [report.update for report in device.models.values() if report.update]
    if any(_problems(device)) or any(u.code or u.phase in REFUSED for u in updates):
        return "trouble"
    if device.state != "online":
        return "away"
    busy = device.drift or any(update.phase not in ("active", "removed") for update in updates)
    return "updating" if busy else "well"


def _searchable(device: Device, condition: str) -> str:
    versions = (report.serving.version for report in device.models.values() if report.serving)
    groups = device.status.groups if device.status else ()
    words = [device.name, device.state, condition, *groups, *device.models, *versions]
    return " ".join([*words, "drift" if device.drift else ""]).casefold()


def _spread(devices: list[Device]) -> Iterator[dict[str, Any]]:
    counts: dict[str, Counter[str | None]] = defaultdict(Counter)
    for device in devices:
        served = {name: m.serving.version for name, m in device.models.items() if m.serving}
        for name in {*served, *device.drift}:
            counts[name][served.get(name)] += 1
    for name, versions in sorted(counts.items()):
        yield {
            "name": name,
            "versions": sorted(versions.items(), key=lambda v: (v[0] is None, v[0])),
        }
