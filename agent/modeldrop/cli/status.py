"""status"""

import contextlib
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated

from rich.live import Live
from rich.text import Text
from typer import Exit, Option

from modeldrop.cli import fleet_table
from modeldrop.cli.fleet_table import Extras
from modeldrop.cli.options import Broker, Group, Json, grouped
from modeldrop.cli.terminal import emit_json, out, warn
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.condition import Condition
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.text import some_names


class State(StrEnum):
    ONLINE = "online"
    SILENT = "silent"
    OFFLINE = "offline"
    STOPPED = "stopped"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Filters(Group):
    device: Annotated[
        list[str] | None, Option(metavar="D", help="Only this device; * and ? are wildcards.")
    ] = None
    group: Annotated[list[str] | None, Option(metavar="G", help="Only this group.")] = None
    model: Annotated[list[str] | None, Option(metavar="NAME", help="Only this model.")] = None
    version: Annotated[
        list[str] | None, Option(metavar="V", help="Only where this version serves.")
    ] = None
    state: Annotated[list[State] | None, Option(help="Only devices in this state.")] = None
    condition: Annotated[list[Condition] | None, Option(help="Only devices in this condition.")] = (
        None
    )
    drift: Annotated[
        bool, Option("--drift", help="Only where what serves is not what is wanted.")
    ] = False

    def apply(self, devices: Iterable[Device]) -> Iterator[Device]:
        """A filter that is given twice takes either value."""
        for device in filter(self._takes_device, devices):
            if not (self.model or self.version or self.drift):
                yield device
            elif names := {n for n in (*device.models, *device.wanted) if self._takes(device, n)}:
                yield replace(
                    device,
                    models={n: report for n, report in device.models.items() if n in names},
                    wanted={n: wanted for n, wanted in device.wanted.items() if n in names},
                )

    def _takes_device(self, device: Device) -> bool:
        groups = device.status.groups if device.status else ()
        return (
            (not self.device or any(fnmatchcase(device.name, one) for one in self.device))
            and (not self.group or any(group in groups for group in self.group))
            and (not self.state or device.state in self.state)
            and (not self.condition or device.assess().condition in self.condition)
        )

    def _takes(self, device: Device, model: str) -> bool:
        report = device.models.get(model)
        version = report.serving.version if report and report.serving else None
        return (
            (not self.model or model in self.model)
            and (not self.version or version in self.version)
            and (not self.drift or model in device.drift)
        )


@grouped
def status(
    *,
    filters: Filters,
    tuning: Annotated[bool, Option("--tuning", help="Show every plan that was timed.")] = False,
    details: Annotated[
        bool, Option("--details", help="Show keys, settings, sources, spool, classes and scores.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Exit 1 if a device is in trouble or not as wanted.")
    ] = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    broker: Broker,
    json: Json = False,
) -> None:
    """Show the devices, what they serve and how they fare."""
    if check and watch:
        raise Rejected(Code.BAD_INPUT, "--check gives one answer, so it cannot go with --watch")
    extras = Extras(tuning, details)
    with broker.client() as client, contextlib.closing(client.watch()) as snapshots:
        if watch:
            with until_stopped():
                if out.is_terminal and not json:
                    _fill_screen(snapshots, filters, extras)
                else:
                    _print_changes(snapshots, filters, extras, json)
            return
        fleet = next(snapshots)
    if not (json and fleet.problem):
        _print(fleet, filters, extras, json)
    if fleet.problem:
        raise Unavailable(Code.INCOMPLETE_LISTING, fleet.problem)
    if check and (why := _check(list(filters.apply(fleet.devices.values())))):
        warn(f"check failed: {why}")
        raise Exit(1)


def _check(devices: list[Device]) -> str | None:
    """Why the check fails, if it does. A wrong prefix or filter must not pass it."""
    failing = []
    for device in devices:
        assessment = device.assess()
        behind = any(f.code in ("trust_behind", "settings_behind") for f in assessment.findings)
        if assessment.condition is Condition.TROUBLE or device.drift or behind:
            failing.append(device.name)
    if not failing:
        return None if devices else "there is no device to check"
    names = some_names(failing)
    return f"{len(failing)} of {len(devices)} device(s) are in trouble or not as wanted: {names}"


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """For a command that runs until stopped: Ctrl-C and SIGTERM end it with status 0."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _print(fleet: Snapshot, filters: Filters, extras: Extras, json: bool) -> None:
    devices = list(filters.apply(fleet.devices.values()))
    if json:
        emit_json([device.to_json() for device in devices])
    else:
        lines = [*fleet_table.lines(devices, extras), *fleet_table.summary(fleet, len(devices))]
        print("\n".join(lines), flush=True)


def _print_changes(
    snapshots: Iterable[Snapshot], filters: Filters, extras: Extras, json: bool
) -> None:
    printed, problem = None, None
    for fleet in snapshots:
        if fleet.problem and fleet.problem != problem:
            warn(f"warning: {fleet.problem}")
        problem = fleet.problem
        devices = filters.apply(fleet.devices.values())
        now = [(device, device.state) for device in devices], fleet.rollouts
        if now != printed:
            printed = now
            _print(fleet, filters, extras, json)


def _fill_screen(snapshots: Iterable[Snapshot], filters: Filters, extras: Extras) -> None:
    with Live(console=out, screen=True, auto_refresh=False) as live:
        for fleet in snapshots:
            devices = list(filters.apply(fleet.devices.values()))
            lines = [*filter(None, [fleet.problem]), *fleet_table.summary(fleet, len(devices)), ""]
            lines += fleet_table.lines(devices, extras)
            if len(lines) > (room := max(2, out.height)):
                rest = f"{len(lines) - room + 1} more lines do not fit: use a filter"
                lines[room - 1 :] = [rest]
            live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
