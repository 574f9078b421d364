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
from typer import Option

from modeldrop.cli import fleet_table
from modeldrop.cli.options import Broker, Group, Json, grouped
from modeldrop.cli.terminal import emit_json, out, warn
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.errors import Code, Unavailable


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
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    broker: Broker,
    json: Json = False,
) -> None:
    """Show the devices, what they serve and how they fare."""
    with broker.client() as client, contextlib.closing(client.watch()) as snapshots:
        if watch:
            with until_stopped():
                if out.is_terminal and not json:
                    _fill_screen(snapshots, filters, tuning)
                else:
                    _print_changes(snapshots, filters, tuning, json)
            return
        fleet = next(snapshots)
    if not (json and fleet.problem):
        _print(fleet, filters, tuning, json)
    if fleet.problem:
        raise Unavailable(Code.INCOMPLETE_LISTING, fleet.problem)


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """For a command that runs until stopped: Ctrl-C and SIGTERM end it with status 0."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _print(fleet: Snapshot, filters: Filters, tuning: bool, json: bool) -> None:
    devices = list(filters.apply(fleet.devices.values()))
    if json:
        emit_json([device.to_json() for device in devices])
    else:
        lines = [*fleet_table.lines(devices, tuning), *fleet_table.summary(fleet, len(devices))]
        print("\n".join(lines), flush=True)


def _print_changes(
    snapshots: Iterable[Snapshot], filters: Filters, tuning: bool, json: bool
) -> None:
    printed, problem = None, None
    for fleet in snapshots:
        if fleet.problem and fleet.problem != problem:
            warn(f"warning: {fleet.problem}")
        problem = fleet.problem
        now = [(device, device.state) for device in filters.apply(fleet.devices.values())]
        if now != printed:
            printed = now
            _print(fleet, filters, tuning, json)


def _fill_screen(snapshots: Iterable[Snapshot], filters: Filters, tuning: bool) -> None:
    with Live(console=out, screen=True, auto_refresh=False) as live:
        for fleet in snapshots:
            devices = list(filters.apply(fleet.devices.values()))
            lines = [*filter(None, [fleet.problem]), *fleet_table.summary(fleet, len(devices)), ""]
            lines += fleet_table.lines(devices, tuning)
            if len(lines) > (room := max(2, out.height)):
                rest = f"{len(lines) - room + 1} more lines do not fit: use a filter"
                lines[room - 1 :] = [rest]
            live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
