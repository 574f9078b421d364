"""captures"""

import contextlib
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from modeldrop import aio
from modeldrop.cli.options import Broker, Json, grouped
from modeldrop.cli.terminal import emit_json, say, warn
from modeldrop.fleet.inference.captures import save_captures
from modeldrop.protocol.text import printable


@grouped
def captures(
    *,
    name: Annotated[str, Argument(metavar="NAME", help="The model's name.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the files and their index go.")],
    device: Annotated[str | None, Option(metavar="D", help="Only from this device.")] = None,
    count: Annotated[
        int | None, Option(min=0, metavar="N", help="Stop after this many. [default: at Ctrl-C]")
    ] = None,
    export: Annotated[
        Path | None,
        Option(metavar="OUT", help="Then write all of DIR as a model-labelled data set."),
    ] = None,
    broker: Broker,
    json: Json = False,
) -> None:
    """Save the inputs that devices capture, for retraining."""

    def show(row: dict[str, Any]) -> None:
        verdict = "" if row["score"] is None else f"  {row['score']:.3f}  {row['label'] or ''}"
        say(printable(f"{folder / row['file']}{verdict}"))

    if export:
        from modeldrop.fleet.inference import capture_export

        capture_export.check_target(export)
    saving = partial(
        save_captures,
        broker.settings(),
        name,
        folder,
        device=device,
        count=count,
        on_listening=lambda: warn(f"listening for captures of {name}"),
        on_saved=emit_json if json else show,
    )
    with contextlib.suppress(KeyboardInterrupt):
        if count != 0:
            aio.run(saving())
    if export:
        written, left_out = capture_export.export(folder, name, export)
        more = f", and left out {left_out} with no labels or no picture" if left_out else ""
        warn(printable(f"wrote {written} model-labelled capture(s) to {export}{more}"))
