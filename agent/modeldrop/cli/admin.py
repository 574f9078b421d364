"""history, events and forget"""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modeldrop.cli.options import Broker, Json, grouped
from modeldrop.cli.status import until_stopped
from modeldrop.cli.terminal import emit_json, say, table, warn

Trust = Annotated[
    list[Path] | None, Option(metavar="KEY.pub", help="Verify deployments with this key.")
]


@grouped
def history(
    *,
    name: Annotated[str, Argument(metavar="NAME", help="The model's name.")],
    trust: Trust = None,
    broker: Broker,
    json: Json = False,
) -> None:
    """Show what each target has of a model, and the releases that it can go back to."""
    with broker.client(trust=trust) as client:
        entries = client.history(name)
    if json:
        return emit_json([asdict(entry) for entry in entries])
    rows = [
        [
            *(e.target, e.version or "-", e.state, e.issued_at, e.serving, (e.release or "")[:12]),
            e.key_id or "unverified",
            e.reason or " ".join(f"{key}={value}" for key, value in e.annotations.items()),
        ]
        for e in entries
    ]
    return table(["target", "version", "state", "issued", "devices", "release", "key", ""], rows)


@grouped
def events(
    *,
    device: Annotated[list[str] | None, Option(metavar="D", help="Only this device's.")] = None,
    model: Annotated[list[str] | None, Option(metavar="NAME", help="Only this model's.")] = None,
    session: Annotated[
        str | None, Option(metavar="NAME", help="Have the broker keep events between two runs.")
    ] = None,
    trust: Trust = None,
    broker: Broker,
    json: Annotated[bool, Option("--json", hidden=True)] = True,
) -> None:
    """Print each deployment, change of phase and refusal as a line of JSON, until Ctrl-C."""
    with broker.client(trust=trust) as client, until_stopped():
        records = client.events(session=session, on_progress=lambda notice: warn(notice.text))
        with contextlib.closing(records):
            for record in records:
                # A record that names no device, such as a gap, concerns them all.
                filters = (("device", device), ("model", model))
                if all(record[key] in some for key, some in filters if some and key in record):
                    emit_json(record)


@grouped
def forget(
    *,
    device: Annotated[str, Argument(metavar="DEVICE", help="A device that is not online.")],
    broker: Broker,
    json: Json = False,
) -> None:
    """Clear a retired device's reports and deployments from the broker."""
    with broker.client() as client:
        cleared = client.forget(device)
    if json:
        emit_json({"device": device, "cleared": cleared})
    else:
        say(f"{device} is forgotten: {len(cleared)} topic(s) cleared")
