"""run"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from modeldrop import system
from modeldrop.cli.options import (
    Admin,
    Broker,
    Device,
    Groups,
    Secrets,
    Streams,
    Trust,
    UpdateGroups,
    grouped,
)


@grouped
def run(
    *,
    trust: Trust = None,
    admin: Admin = None,
    secret: Secrets = None,
    device: Device = None,
    group: Groups = None,
    update_group: UpdateGroups = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="For models. [default: ~/.local/state/modeldrop]")
    ] = None,
    stream: Streams = None,
    objective: Annotated[
        str | None,
        Option(metavar="latency|throughput", help="What to tune for. [default: latency]"),
    ] = None,
    update_broker: Annotated[
        str | None, Option(metavar="URL", help="Another broker for updates, status and health.")
    ] = None,
    broker: Broker,
) -> None:
    """Be a device: take signed models and serve jobs."""
    system.require_linux("a device")
    from modeldrop.device.main import serve

    flags = {
        "trust": trust,
        "device": device,
        "groups": group,
        "update_groups": update_group,
        "admin": admin,
        "secret": secret,
        "state_dir": state_dir,
        "streams": stream,
        "objective": objective,
        "update_broker": update_broker,
    }
    raise Exit(serve(lambda: broker.settings(**flags)))
