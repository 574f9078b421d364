"""run"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from modeldrop import system
from modeldrop.cli.options import Broker, Device, Groups, Streams, Trust, grouped


@grouped
def run(
    *,
    trust: Trust = None,
    device: Device = None,
    group: Groups = None,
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
        "state_dir": state_dir,
        "streams": stream,
        "objective": objective,
        "update_broker": update_broker,
    }
    raise Exit(serve(lambda: broker.settings(**flags)))
