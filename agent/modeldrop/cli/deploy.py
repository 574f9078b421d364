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
from modeldrop.cli.terminal import aligned, counted, emit_json, say, table, warn
from modeldrop.fleet.client import Client
from modeldrop.fleet.deploy.confirm import DeploymentError, DeviceState, Outcome
from modeldrop.protocol.errors import Code
from modeldrop.protocol.text import printable

_AS_EXPECTED = (DeviceState.DONE, DeviceState.QUEUED, DeviceState.UNTOUCHED)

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
    deploy(
        Client.push, models, options | {"pin": pin} | wait.arguments(), signing, to, broker, json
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
    broker: Broker,
    json: Json = False,
) -> None:
    """Go back to an earlier release, or halt an unfinished rollout."""
    options = {"version": version, "pin": pin, **wait.arguments()}
    deploy(Client.rollback, [name], options, signing, to, broker, json)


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
    deploy(Client.remove, [name], {"pin": pin, **wait.arguments()}, signing, to, broker, json)


@grouped
def withdraw(
    *, name: Model, signing: Signing, to: To, wait: Wait, broker: Broker, json: Json = False
) -> None:
    """Drop a target's own claim or pin, so that its devices follow their other targets."""
    deploy(Client.withdraw, [name], wait.arguments(), signing, to, broker, json)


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
        warn(printable(f"error ({Code.CONFLICT}): {skipped.model}: {skipped.skipped}"))
        raise Exit(1)


def deploy(
    method: Callable[..., Outcome],
    subjects: list[Any],
    options: dict[str, Any],
    signing: Signing,
    to: To,
    broker: Broker,
    json: bool,
) -> None:
    (target,) = to.targets
    options |= {"to": target, "key": signing.keys(broker.settings(), required=True)}
    error = None
    with broker.client(trust=signing.trust) as client, shown() as show:
        try:
            outcome = method(client, *subjects, **options, on_progress=show)
        except DeploymentError as failure:
            outcome, error = failure.outcome, failure
        except KeyboardInterrupt:
            warn("Interrupted. What was published stays so: `modeldrop history` shows it.")
            raise
    report(outcome, error, json)


def report(outcome: Outcome, error: DeploymentError | None, json: bool) -> None:
    if json:
        emit_json(asdict(outcome) | ({"code": error.code, "error": error.message} if error else {}))
    else:
        if outcome.state == "planned":
            for number, wave in enumerate(outcome.waves, 1):
                names = [device.device for device in outcome.devices if device.wave == number]
                say(f"wave {number} ({wave}): {' '.join(names) or 'no further device'}")
        if exceptions := [d for d in outcome.devices if d.state not in _AS_EXPECTED]:
            rows = (
                [d.device, d.state, ": ".join(filter(None, [d.code, d.detail]))] for d in exceptions
            )
            say("\n".join(aligned(["device", "state", "why"], rows)))
        summary = counted(Counter(device.state for device in outcome.devices))
        subject = " ".join(filter(None, [outcome.model, outcome.version, "on", outcome.target]))
        dry = "; nothing was published" if outcome.state == "planned" else ""
        say(f"{subject}: {summary or outcome.state}{dry}")
    if error:
        warn(printable(f"error ({error.code}): {error}"))
        raise Exit(3 if outcome.state == "unconfirmed" else 1)
