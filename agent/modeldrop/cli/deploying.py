"""push, rollback, remove, withdraw and prune"""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from modeldrop.cli.options import Broker, Json, Signing, To, grouped
from modeldrop.cli.progress import shown
from modeldrop.cli.release_options import Delivery, Gating, Naming, Preparation, Wait
from modeldrop.cli.terminal import emit_json, say, table, warn
from modeldrop.fleet.client import Client
from modeldrop.fleet.outcome import DeploymentError, Outcome
from modeldrop.protocol.text import printable

Model = Annotated[str, Argument(metavar="NAME", help="The model's name.")]
Models = Annotated[
    list[Path], Argument(metavar="MODEL...", help="Several files are variants of one model.")
]
Pin = Annotated[bool, Option("--pin", help="Hold the target here, against wider and later pushes.")]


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
    broker: Broker,
    json: Json = False,
) -> None:
    """Sign and publish a model, and wait until the devices serve it."""
    options = naming.arguments() | preparation.arguments() | vars(gating) | vars(delivery)
    _deploy(Client.push, models, options | {"pin": pin}, signing, to, wait, broker, json)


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
    broker: Broker,
    json: Json = False,
) -> None:
    """Go back to an earlier release."""
    options = {"version": version, "pin": pin}
    _deploy(Client.rollback, [name], options, signing, to, wait, broker, json)


@grouped
def remove(
    *,
    name: Model,
    signing: Signing,
    to: To,
    pin: Pin = False,
    wait: Wait,
    broker: Broker,
    json: Json = False,
) -> None:
    """Take a model off devices."""
    _deploy(Client.remove, [name], {"pin": pin}, signing, to, wait, broker, json)


@grouped
def withdraw(
    *, name: Model, signing: Signing, to: To, wait: Wait, broker: Broker, json: Json = False
) -> None:
    """Drop a target's own claim or pin, so that its devices follow their other targets."""
    _deploy(Client.withdraw, [name], {}, signing, to, wait, broker, json)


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
    raise Exit(1 if any(result.skipped for result in results) else 0)


def _deploy(
    method: Callable[..., Outcome],
    subjects: list[Any],
    options: dict[str, Any],
    signing: Signing,
    to: To,
    wait: Wait,
    broker: Broker,
    json: bool,
) -> None:
    options |= {"to": to.target, "key": signing.key, "passphrase": signing.passphrase}
    error = None
    with broker.client(trust=signing.trust) as client, shown() as show:
        try:
            outcome = method(client, *subjects, **options, **wait.arguments(), on_progress=show)
        except DeploymentError as failure:
            outcome, error = failure.outcome, failure
    report(outcome, error, json)


def report(outcome: Outcome, error: DeploymentError | None, json: bool) -> None:
    if json:
        emit_json(asdict(outcome) | ({"code": error.code, "error": error.message} if error else {}))
    else:
        counts = Counter(device.state for device in outcome.devices)
        summary = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        subject = " ".join(filter(None, [outcome.model, outcome.version, "on", outcome.target]))
        say(f"{subject}: {summary or outcome.state}")
    if error:
        warn(printable(f"error ({error.code}): {error}"))
        raise Exit(3 if outcome.state == "unconfirmed" else 1)
