"""push, rollback, remove, withdraw and prune"""

import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, confirm

from modeldrop.cli.options import Broker, Group, Json, Out, Signing, To, grouped
from modeldrop.cli.progress import shown
from modeldrop.cli.release_options import Delivery, Gating, Naming, Preparation, Wait
from modeldrop.cli.terminal import aligned, counted, emit_json, print_error, say, table, warn
from modeldrop.fleet.client import Client
from modeldrop.fleet.deploy.confirm import (
    DeploymentError,
    DeviceOutcome,
    DeviceState,
    Outcome,
    in_states,
)
from modeldrop.fleet.deploy.targets import UnknownTarget
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable, some_names

_AS_EXPECTED = (DeviceState.DONE, DeviceState.QUEUED, DeviceState.UNTOUCHED)
_NAMED, _NAMED_IF_AMISS, _MAX_REASONS = 4, 40, 4

Model = Annotated[str, Argument(metavar="NAME", help="The model's name.")]
Models = Annotated[
    list[Path], Argument(metavar="MODEL...", help="Several files are variants of one model.")
]
Pin = Annotated[bool, Option("--pin", help="Hold the target here, against wider and later pushes.")]


@dataclass(frozen=True)
class Mode(Group):
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check it, show the plan, and publish nothing.")
    ] = False
    out: Out = None
    base: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --out: build on this export, and ask no broker."),
    ] = None
    outrank: Annotated[
        int,
        Option(
            min=0,
            metavar="SEQUENCE",
            show_default=False,
            help="Outrank a deployment that devices report and that cannot be verified.",
        ),
    ] = 0


@grouped
def push(
    *,
    models: Models,
    signing: Signing,
    to: To,
    naming: Naming,
    preparation: Preparation,
    pin: Pin = False,
    gating: Gating,
    delivery: Delivery,
    wait: Wait,
    mode: Mode,
    broker: Broker,
    json: Json = False,
) -> None:
    """Sign and publish a model, and wait until the devices serve it."""
    options = naming.arguments() | preparation.arguments() | vars(gating) | vars(delivery)
    deploy(
        Client.push,
        models,
        options | {"pin": pin} | wait.arguments(),
        signing,
        to,
        mode,
        broker,
        json,
    )


@grouped
def rollback(
    *,
    name: Model,
    signing: Signing,
    to: To,
    version: Annotated[
        str | None, Option("--to", metavar="VERSION", help="[default: the one before this]")
    ] = None,
    pin: Pin = False,
    wait: Wait,
    mode: Mode,
    broker: Broker,
    json: Json = False,
) -> None:
    """Go back to an earlier release, or halt an unfinished rollout."""
    options = {"version": version, "pin": pin, **wait.arguments()}
    deploy(Client.rollback, [name], options, signing, to, mode, broker, json)


@grouped
def remove(
    *,
    name: Model,
    signing: Signing,
    to: To,
    pin: Pin = False,
    wait: Wait,
    mode: Mode,
    broker: Broker,
    json: Json = False,
) -> None:
    """Take a model off devices."""
    deploy(Client.remove, [name], {"pin": pin, **wait.arguments()}, signing, to, mode, broker, json)


@grouped
def withdraw(
    *,
    name: Model,
    signing: Signing,
    to: To,
    wait: Wait,
    mode: Mode,
    broker: Broker,
    json: Json = False,
) -> None:
    """Drop a target's own claim or pin, so that its devices follow their other targets."""
    deploy(Client.withdraw, [name], wait.arguments(), signing, to, mode, broker, json)


@grouped
def prune(
    *,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    broker: Broker,
    json: Json = False,
) -> None:
    """Clear the blobs on the broker that nothing reaches."""
    with broker.client() as client:
        results = client.prune(dry_run=dry_run)
    if json:
        emit_json([asdict(result) for result in results])
    elif results:
        table(
            ["model", "blobs kept", "to clear" if dry_run else "cleared", "bytes", "left alone"],
            [
                [r.model, r.kept, r.cleared, f"{r.cleared_bytes:,}", r.skipped or ""]
                for r in results
            ],
        )
    else:
        say("The broker shows no blobs.")
    if skipped := next((result for result in results if result.skipped), None):
        print_error(f"error ({Code.CONFLICT}): {skipped.model}: {skipped.skipped}")
        raise Exit(1)


def deploy(
    method: Callable[..., Outcome],
    subjects: list[Any],
    options: dict[str, Any],
    signing: Signing,
    to: To,
    mode: Mode,
    broker: Broker,
    json: bool,
) -> None:
    targets = to.targets
    keys = signing.keys(broker.settings(), required=not (mode.out or mode.dry_run))
    options |= vars(mode) | {"to": targets, "key": keys}
    # Only a person is asked. A script goes on, as does whoever does not wait for devices.
    waits = options.get("wait", True) and not (mode.out or mode.dry_run)
    asks = waits and not json and sys.stdin.isatty() and sys.stdout.isatty()
    error = None
    with broker.client(trust=signing.trust) as client, shown() as show:
        run = partial(method, client, *subjects, **options, on_progress=show)
        try:
            try:
                outcome = run(ahead=not asks)
            except UnknownTarget as unknown:
                warn(printable(unknown.message))
                if not confirm("Publish it all the same, for devices to come?", err=True):
                    raise Rejected(unknown.code, "nothing was published") from None
                outcome = run()
        except DeploymentError as failure:
            outcome, error = failure.outcome, failure
        except KeyboardInterrupt:
            warn("Interrupted. What was published stays so: `modeldrop history` shows it.")
            raise
    if mode.out and not json:
        file, then = shlex.quote(str(mode.out)), "`modeldrop import {0}`"
        then = then if keys else f"`modeldrop sign {{0}} --key KEY`, then {then}"
        say(f"{_subject(outcome)}: written to {mode.out}; nothing was published")
        return say(f"Next: {then.format(file)}")
    return report(outcome, error, json)


def report(outcome: Outcome, error: DeploymentError | None, json: bool) -> None:
    if json:
        emit_json(asdict(outcome) | ({"code": error.code, "error": error.message} if error else {}))
    else:
        planned, devices = outcome.state == "planned", outcome.devices
        for number, wave in enumerate(outcome.waves if planned else (), 1):
            names = [device.device for device in devices if device.wave == number]
            say(f"wave {number} ({wave}): {' '.join(names) or 'no further device'}")
        for names_done, _, how in _by_outcome(in_states(devices, DeviceState.DONE), _NAMED):
            warn(printable(f"{names_done}: {how or DeviceState.DONE}"))
        expected = () if planned and not outcome.waves else _AS_EXPECTED
        if listed := [device for device in devices if device.state not in expected]:
            say(
                "\n".join(aligned(["device", "state", "why"], _by_outcome(listed, _NAMED_IF_AMISS)))
            )
        summary = counted(Counter(map(_state, devices)))
        dry = "; nothing was published" if planned else ""
        say(f"{_subject(outcome)}: {summary or outcome.state}{dry}")
    if error:
        print_error(f"error ({error.code}): {error}")
        raise Exit(3 if outcome.state == "unconfirmed" else 1)


def _subject(outcome: Outcome) -> str:
    return " ".join(filter(None, [outcome.model, outcome.version, "on", outcome.target]))


def _state(device: DeviceOutcome) -> str:
    return "held" if device.code == Code.UPDATE_HELD else device.state


def _by_outcome(devices: Iterable[DeviceOutcome], named: int) -> Iterator[list[str]]:
    """A row of names, state and reason for each outcome."""
    kinds: dict[tuple[str, str | None], dict[str | None, list[str]]] = {}
    for each in devices:
        names = kinds.setdefault((_state(each), each.code), {}).setdefault(each.detail, [])
        names.append(each.device)
    for (state, code), by_detail in sorted(kinds.items(), key=lambda kind: kind[0][0]):
        if len(by_detail) > _MAX_REASONS:  # they differ in figures, such as a latency
            first, (name, *_) = next(iter(by_detail.items()))
            by_detail = {f"for one, {name}: {first}": sorted(chain(*by_detail.values()))}
        for detail, names in by_detail.items():
            yield [some_names(names, named), state, ": ".join(filter(None, [code, detail]))]
