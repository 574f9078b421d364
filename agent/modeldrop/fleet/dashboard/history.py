"""What the dashboard remembers. The broker keeps only a device's last health message."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.status import Health

_MAX_POINTS = 240
_COLOURS = 8
"""As many as dashboard.css has."""


class Point(NamedTuple):
    time: float
    p50_ms: float
    p99_ms: float
    after_gap: bool
    """The device was away, or was restarted, since the point before."""


@dataclass
class Series:
    """The latency of one release on one device."""

    release: str
    version: str
    before: tuple[str, Point] | None = None
    """The version that served before, and its last point."""
    points: deque[Point] = field(default_factory=lambda: deque(maxlen=_MAX_POINTS))
    _health: Health | None = None
    _broken: bool = False

    def add(self, device: Device, model: str, is_current: bool) -> None:
        health, load = device.fresh_health, device.load(model)
        if not (is_current and health and load) or load.p50_ms is None or load.p99_ms is None:
            self._broken = True
        elif health != self._health:
            restarted = bool(self._health and health.uptime_s < self._health.uptime_s)
            when = device.last_seen or time.time()
            self.points.append(Point(when, load.p50_ms, load.p99_ms, self._broken or restarted))
            self._health, self._broken = health, False


class History:
    """Owns the plots' points and the versions' colours. One thread adds, and any may read."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], Series] = {}
        self._colours: dict[str, dict[str, int]] = {}

    def add(self, fleet: Snapshot) -> None:
        # A listing that is being read again lacks devices for a moment.
        kept = dict(self._series) if fleet.problem else {}
        versions: dict[str, set[str]] = {}
        for device in fleet.devices.values():
            for model, report in device.models.items():
                key, serving = (device.name, model), report.serving
                series = self._series.get(key)
                if serving:
                    versions.setdefault(model, set()).add(serving.version)
                    if series is None or series.release != serving.release:
                        last = (
                            (series.version, series.points[-1])
                            if series and series.points
                            else None
                        )
                        series = Series(serving.release, serving.version, last)
                if series:
                    series.add(device, model, fleet.is_connected)
                    kept[key] = series
        self._series = kept
        colours = {m: _assign(self._colours.get(m, {}), now) for m, now in versions.items()}
        self._colours = (self._colours if fleet.problem else {}) | colours

    def series(self, device: str, model: str) -> Series | None:
        return self._series.get((device, model))

    def colour(self, model: str, version: str) -> int:
        return self._colours.get(model, {}).get(version, 0)


def _assign(known: dict[str, int], present: set[str]) -> dict[str, int]:
    """A version keeps its colour, even while it is absent, until another needs that colour."""
    colours = dict(known)
    for version in sorted(present - known.keys()):
        in_use = [colour for name, colour in colours.items() if name in present]
        free = min(range(_COLOURS), key=lambda c: (in_use.count(c), c in colours.values()))
        colours = {name: c for name, c in colours.items() if name in present or c != free}
        colours[version] = free
    return colours
