"""What `trust` and `configure` share: their options, and their report of the devices."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from modeldrop.cli.options import Group
from modeldrop.cli.terminal import aligned, counted, emit_json, print_error, say
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.bundle.file import save_bundle
from modeldrop.fleet.deploy.confirm import DeviceState, Waiting, in_states
from modeldrop.fleet.manage.publish import Published
from modeldrop.protocol.errors import Code
from modeldrop.protocol.text import printable, some_names

Ahead = Annotated[bool, Option("--ahead", help="Publish it for boards that are still to come.")]
KnownAdmins = Annotated[
    list[Path] | None,
    Option(metavar="KEY.pub", help="An admin in the boards' config. May be repeated."),
]


@dataclass(frozen=True)
class Wait(Group):
    no_wait: Annotated[bool, Option("--no-wait", help="Only publish.")] = False
    timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Exit 3 if it is not confirmed by then.")
    ] = 120
    min_devices: Annotated[int, Option(min=0, metavar="N", help="How many must confirm.")] = 1

    def waiting(self) -> Waiting:
        return Waiting(None if self.no_wait else "serving", self.timeout, self.min_devices)


def write_out(path: Path, entries: Sequence[Entry], json: bool) -> None:
    save_bundle(path, [entry.envelope for entry in entries])
    if json:
        emit_json({"state": "written", "documents": [entry.address for entry in entries]})
    else:
        say(printable(f"Wrote {path}, and published nothing. Next: `sign` it, and `import` it."))


def report(subject: str, result: Published, wait: Wait, json: bool, **fields: Any) -> None:
    """One line for each outcome. It exits as `push` does."""
    error = None
    if refused := in_states(result.devices, DeviceState.FAILED, DeviceState.OUTRANKED):
        first, count = refused[0], f"{len(refused)} of {len(result.devices)} device(s)"
        error = (
            first.code or Code.CONFLICT,
            f"{count} did not take it; {first.device}: {first.detail}",
        )
    elif result.state == "unconfirmed":
        done = f"{len(in_states(result.devices, DeviceState.DONE))} of {len(result.devices)}"
        why = f"after {wait.timeout:g} s, {done} device(s) have confirmed it"
        error = Code.TIMEOUT, f"{why}. It stays published, and the others take it when they can"
    if json:
        emit_json(
            asdict(result) | fields | ({"code": error[0], "error": error[1]} if error else {})
        )
    else:
        alike = defaultdict(list)
        for device in result.devices:
            why = ": ".join(filter(None, [device.code, device.detail]))
            if why or device.state != DeviceState.DONE:
                alike[device.state, why].append(device.device)
        if rows := [[some_names(devices), state, why] for (state, why), devices in alike.items()]:
            say("\n".join(aligned(["devices", "state", "why"], rows)))
        say(f"{subject}: {counted(Counter(d.state for d in result.devices)) or result.state}")
    if error:
        print_error("error ({}): {}".format(*error))
        raise Exit(3 if result.state == "unconfirmed" else 1)
