"""A fleet as lines of text, each of which is safe to print."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modeldrop.cli.terminal import aligned, counted
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.condition import Assessment, Condition
from modeldrop.protocol.errors import Code
from modeldrop.protocol.phases import Phase
from modeldrop.protocol.status import ModelHealth, ModelStatus, Serving, Update
from modeldrop.protocol.text import printable

_HEADERS = (
    *("device", "state", "condition", "seen", "agent", "temp", "model", "version", "wanted"),
    *("runtime", "threads", "p50 ms", "p99 ms", "jobs", "errors", "update"),
)
_TIMING_HEADERS = ("", "variant", "threads", "workers", "latency ms", "jobs/s")


class Extras(NamedTuple):
    """What else to print under the table."""

    tuning: bool = False
    details: bool = False


def lines(devices: Sequence[Device], extras: Extras) -> Iterator[str]:
    assessed = [(device, device.assess()) for device in devices]
    if devices:
        yield from aligned(_HEADERS, [row for each in assessed for row in _rows(*each)])
    if remarks := [printable(line) for each in assessed for line in _remarks(*each, extras)]:
        yield ""
        yield from remarks


def summary(fleet: Snapshot, shown: int) -> Iterator[str]:
    devices = fleet.devices.values()
    if not devices:
        if not fleet.problem:
            yield (
                f"The broker shows no device (it is {fleet.broker}, and the prefix {fleet.prefix}"
                "). Check the prefix and this user's rights; where wildcards bring no retained "
                "messages, list `devices` in the config."
            )
        return
    drifting = sum(bool(device.drift) for device in devices)
    troubled = sum(device.assess().condition is Condition.TROUBLE for device in devices)
    yield (
        f"{len(devices)} device(s): {counted(Counter(device.state for device in devices))}"
        + (f"; {troubled} in trouble" if troubled else "")
        + (f"; {drifting} not as wanted" if drifting else "")
        + (f"; the filters leave {shown}" if shown != len(devices) else "")
    )
    for r in (*fleet.rollouts, *fleet.finished_rollouts):
        wave = "" if r.state == "finished" else f" in wave {r.wave} of {len(r.waves)}"
        yield printable(
            f"rollout of {r.model} {r.version} to {r.target}: {r.state}{wave}; {counted(r.devices)}"
            + (f"; {r.reason}" if r.reason else "")
            + ("; interrupted: run it again to go on" if r.interrupted else "")
        )


def _rows(device: Device, assessment: Assessment) -> Iterator[list[str]]:
    health, drift, names = device.fresh_health, device.drift, device.present_models
    about = [device.name, device.state, assessment.condition, _age(device.last_seen)]
    about.append(device.status.agent if device.status else "")
    about.append(_number(health.temperature_c if health else None, " C"))
    for name in names:
        report, desired = device.models.get(name) or ModelStatus(), device.wanted.get(name)
        serving, load = report.serving, device.load(name)
        wanted = (desired.version or "removal") if desired and name in drift else ""
        yield [
            *about,
            name,
            serving.version if serving else "-",
            f"{wanted} (pinned)".strip() if desired and desired.pin else wanted,
            serving.runtime if serving else "",
            _threads(serving) if serving else "",
            *(_figures(load) if load else [""] * 4),
            _progress(report.update) if report.update else "",
        ]
    if not names:
        yield about


def _figures(load: ModelHealth) -> list[str]:
    errors = f"{load.release_errors} {load.last_error.code if load.last_error else ''}".strip()
    return [_number(load.p50_ms), _number(load.p99_ms), str(load.release_jobs), errors]


def _remarks(device: Device, assessment: Assessment, extras: Extras) -> Iterator[str]:
    in_table = (device.state, "drift", Code.UPDATE_HELD, *Phase)
    for finding in assessment.findings:
        if finding.condition is Condition.WELL:
            yield f"{device.name}: warning: {finding}"
        elif finding.condition is Condition.TROUBLE or finding.code not in in_table:
            yield f"{device.name}: {finding}"
    for name, report in sorted(device.models.items()):
        last = load.last_error if (load := device.load(name)) else None
        if last and not any(last.detail in finding.detail for finding in assessment.findings):
            yield f"{device.name}: {name}: last error: {last.code}: {last.detail}"
        if report.serving:
            yield from _tuning_lines(f"{device.name}: {name}", report.serving, extras.tuning)
    if extras.details:
        yield from (f"{device.name}: {line}" for line in _details(device))


def _details(device: Device) -> Iterator[str]:
    if status := device.status:
        yield f"trusts {', '.join(status.keys) or 'no key'}"
        if status.secrets:
            yield f"model keys: {', '.join(status.secrets)}"
        if managed := status.managed:
            settings = ", ".join(f"{target} {n}" for target, n in managed.settings.items())
            yield f"version {managed.trust} of the fleet's keys; settings: {settings or 'none'}"
    if not (health := device.fresh_health):
        return
    if spool := health.spool:
        yield f"spool: {spool.waiting} result(s) waiting, {spool.dropped} dropped"
    for name, source in (health.sources or {}).items():
        yield (
            f"source {name}: {'connected' if source.connected else 'not connected'}, "
            f"{_number(source.fps)} fps, {source.frames} frame(s), {source.skipped} skipped, "
            f"{source.restarts} restart(s)"
        )
    for name in device.present_models:
        if (load := device.load(name)) and (recent := load.histogram):
            counts = [*recent.classes.items(), ("other", recent.other), ("nothing", recent.empty)]
            yield f"{name}: classes: {', '.join(f'{what} {n}' for what, n in counts if n)}"
            yield f"{name}: scores, in tenths from 0 to 1: {' '.join(map(str, recent.scores))}"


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
