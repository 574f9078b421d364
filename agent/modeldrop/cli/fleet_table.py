"""A fleet as lines of text, each of which is safe to print."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from modeldrop.cli.terminal import aligned, counted
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.status import ModelHealth, ModelStatus, Serving, Update
from modeldrop.protocol.text import printable

_HEADERS = (
    *("device", "state", "seen", "temp", "model", "version", "wanted", "runtime", "threads"),
    *("p50 ms", "p99 ms", "update"),
)
_TIMING_HEADERS = ("", "variant", "threads", "workers", "latency ms", "jobs/s")


def lines(devices: Sequence[Device], tuning: bool) -> Iterator[str]:
    if devices:
        yield from aligned(_HEADERS, [row for device in devices for row in _rows(device)])
    if remarks := [printable(line) for device in devices for line in _remarks(device, tuning)]:
        yield ""
        yield from remarks


def summary(fleet: Snapshot, shown: int) -> Iterator[str]:
    devices = fleet.devices.values()
    if not devices:
        if not fleet.problem:
            yield (
                "The broker shows no device. Check the prefix and this user's rights; where "
                "wildcards bring no retained messages, list `devices` in the config."
            )
        return
    drifting = sum(bool(device.drift) for device in devices)
    yield (
        f"{len(devices)} device(s): {counted(Counter(device.state for device in devices))}"
        + (f"; {drifting} not as wanted" if drifting else "")
        + (f"; the filters leave {shown}" if shown != len(devices) else "")
    )
    for r in fleet.rollouts:
        yield printable(
            f"rollout of {r.model} {r.version} to {r.target}: {r.state} in wave {r.wave} of "
            f"{len(r.waves)}; {counted(r.devices)}" + (f"; {r.reason}" if r.reason else "")
        )


def _rows(device: Device) -> Iterator[list[str]]:
    health, drift = device.health, device.drift
    degrees = health.temperature_c if health else None
    about = [device.name, device.state, _age(device.last_seen), _number(degrees, " C")]
    names = sorted({*(n for n, m in device.models.items() if m.serving or m.update), *drift})
    for name in names:
        report, desired = device.models.get(name) or ModelStatus(), device.wanted.get(name)
        serving, load = report.serving, (health and health.models.get(name)) or ModelHealth()
        wanted = (desired.version or "removal") if desired and name in drift else ""
        yield [
            *about,
            name,
            serving.version if serving else "-",
            f"{wanted} (pinned)".strip() if desired and desired.pin else wanted,
            serving.runtime if serving else "",
            _threads(serving) if serving else "",
            _number(load.p50_ms),
            _number(load.p99_ms),
            _progress(report.update) if report.update else "",
        ]
    if not names:
        yield about


def _remarks(device: Device, tuning: bool) -> Iterator[str]:
    for part, why in sorted(device.unreadable.items()):
        yield f"{device.name}: its {part} cannot be read: {why}"
    if (health := device.health) and device.state == "online":
        for problem in health.problems:
            yield f"{device.name}: {problem.code}: {problem.detail}"
        if not (health.ready or health.problems):
            yield f"{device.name}: not ready for jobs"
        if health.throttling:
            yield f"{device.name}: throttling: {', '.join(health.throttling)}"
    for name, report in sorted(device.models.items()):
        if report.serving:
            yield from _tuning_lines(f"{device.name}: {name}", report.serving, tuning)


def _tuning_lines(subject: str, serving: Serving, in_full: bool) -> Iterator[str]:
    """Why this variant serves, where there was a choice."""
    if not (tuning := serving.tuning):
        return
    by_speed = sorted(tuning.timings, key=lambda timing: timing.latency_ms)
    by_latency = tuning.objective == "latency"
    best: dict[str, str] = {}
    for t in by_speed if by_latency else sorted(by_speed, key=lambda t: -t.jobs_per_s):
        rate = "" if by_latency else f" and {t.jobs_per_s:,.0f} jobs/s"
        best.setdefault(t.variant, f"{t.variant} {_number(t.latency_ms)} ms{rate}")
    if in_full or len(best) > 1 or tuning.dropped:
        times = f": {', '.join(best.values())}" if best else ""
        yield f"{subject} runs on {serving.variant}, for {tuning.objective} ({tuning.basis}){times}"
    for variant, why in tuning.dropped.items():
        yield f"{subject} dropped {variant}: {why}"
    if in_full and by_speed:
        plan = (serving.variant, serving.threads, serving.workers)
        rows = [
            [
                "*" if (t.variant, t.threads, t.workers) == plan else " ",
                *(t.variant, t.threads, t.workers, _number(t.latency_ms), f"{t.jobs_per_s:,.0f}"),
            ]
            for t in by_speed
        ]
        yield from aligned(_TIMING_HEADERS, rows)


def _threads(serving: Serving) -> str:
    return f"{serving.threads} x {serving.workers}" if serving.workers > 1 else str(serving.threads)


def _progress(update: Update) -> str:
    phase, progress = update.phase, update.progress
    if progress and 0 <= progress.done <= progress.total > 0:
        phase += f" {100 * progress.done // progress.total}%"
    return ": ".join(filter(None, [phase, update.code, update.detail]))


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return (f"{value:.0f}" if 100 <= value < 1e9 else f"{value:.3g}") + unit


def _age(when: float | None) -> str:
    if when is None:
        return "?"
    seconds = max(0.0, time.time() - when)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return _number(seconds // size, f" {unit}")
    return f"{seconds:.0f} s"
