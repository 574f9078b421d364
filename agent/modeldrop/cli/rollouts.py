"""rollout and promote"""

from dataclasses import dataclass
from typing import Annotated

from typer import BadParameter, Exit, Option

from modeldrop.cli.deploy import Mode, Model, Models, deploy
from modeldrop.cli.options import Broker, Group, Json, Signing, To, grouped
from modeldrop.cli.release_options import Delivery, Gating, Naming, Preparation, Wait
from modeldrop.cli.terminal import warn
from modeldrop.fleet.client import Client
from modeldrop.fleet.rollout.waves import parse_waves
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.topics import ALL, group_target

_WAVES = "How many devices have it after each wave."


def _waves(text: str | None) -> str | None:
    try:
        return text if text is None else ",".join(parse_waves(text))
    except Rejected as error:
        raise BadParameter(error.message) from None


@dataclass(frozen=True)
class Limits(Group):
    max_error_rate: Annotated[
        float | None,
        Option(
            min=0, max=1, metavar="SHARE", help="Halt if more of a device's jobs end in errors."
        ),
    ] = None
    max_p99_ms: Annotated[
        float | None, Option(metavar="MS", help="Halt if a device's live jobs take longer.")
    ] = None
    min_jobs: Annotated[
        int, Option(min=0, metavar="N", help="Live jobs that a device needs before it is judged.")
    ] = 0


@grouped
def rollout(
    *,
    models: Models,
    signing: Signing,
    to: To,
    waves: Annotated[str, Option(metavar="N,P%,...", callback=_waves, help=_WAVES)] = "1,10%,100%",
    limits: Limits,
    naming: Naming,
    preparation: Preparation,
    gating: Gating,
    delivery: Delivery,
    timeout: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help="Exit 3 if a wave outlasts its probation by this."),
    ] = 300,
    min_devices: Annotated[
        int, Option(min=1, metavar="N", help="How many must pass before it is everyone's.")
    ] = 1,
    mode: Mode,
    broker: Broker,
    json: Json = False,
) -> None:
    """Push in waves. If one fails, halt and roll back. Run it again to resume."""
    options = naming.arguments() | preparation.arguments() | vars(gating) | vars(delivery)
    options |= vars(limits) | {"waves": waves, "timeout": timeout, "min_devices": min_devices}
    try:
        deploy(Client.rollout, models, options, signing, to, mode, broker, json)
    except KeyboardInterrupt:
        warn("Interrupted. Run this again to go on, or `modeldrop rollback` to halt.")
        raise Exit(130) from None


@grouped
def promote(
    *,
    name: Model,
    from_: Annotated[
        str, Option("--from", metavar="TARGET", help="The canaries: G, groups/G or devices/D.")
    ],
    signing: Signing,
    to: To,
    waves: Annotated[
        str | None,
        Option(metavar="N,P%,...", callback=_waves, help=f"{_WAVES} [default: all at once]"),
    ] = None,
    limits: Limits,
    allow_interface_change: Annotated[
        bool, Option("--allow-interface-change", help="Let names, shapes or types change.")
    ] = False,
    wait: Wait,
    mode: Mode,
    broker: Broker,
    json: Json = False,
) -> None:
    """Give the release that canaries have proved to more devices, with no upload."""
    options = {
        "from_": from_ if from_ == ALL or "/" in from_ else group_target(from_),
        "waves": waves,
        "allow_interface_change": allow_interface_change,
        **vars(limits),
        **wait.arguments(),
    }
    deploy(Client.promote, [name], options, signing, to, mode, broker, json)
