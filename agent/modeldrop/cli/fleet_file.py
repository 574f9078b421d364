"""plan and apply"""

import contextlib
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from modeldrop import aio
from modeldrop.cli import managed
from modeldrop.cli.deploy import report
from modeldrop.cli.options import Broker, Group, Json, Out, Signing, grouped
from modeldrop.cli.progress import shown
from modeldrop.cli.release_options import Until
from modeldrop.cli.terminal import counted, emit_json, print_error, say, warn
from modeldrop.fleet.deploy.confirm import Waiting
from modeldrop.fleet.plan import apply as applying
from modeldrop.fleet.plan.file import read_fleet_file
from modeldrop.fleet.plan.planning import Choices, Plan, open_fleet, planned
from modeldrop.fleet.plan.write import write_fleet_file
from modeldrop.protocol.text import printable

_COLOURS = {"+": "green", "-": "red", "~": "yellow"}

File = Annotated[Path, Argument(metavar="FLEET.toml", help="What the fleet should run.")]


@dataclass(frozen=True)
class Extent(Group):
    prune: Annotated[
        bool, Option("--prune", help="Also take away what the file does not name.")
    ] = False
    no_waves: Annotated[
        bool, Option("--no-waves", help="Give each release to its whole target at once.")
    ] = False
    skip_blobs: Annotated[
        bool, Option("--skip-blobs", help="Do not download releases to see that they are whole.")
    ] = False
    outrank: Annotated[
        int, Option(min=0, metavar="SEQUENCE", show_default=False, help="As in `push`.")
    ] = 0

    def choices(self) -> Choices:
        return Choices(self.prune, not self.no_waves, not self.skip_blobs, self.outrank)


@grouped
def plan(
    *,
    file: File,
    check: Annotated[bool, Option("--check", help="Exit 1 if there is a change.")] = False,
    write: Annotated[
        bool, Option("--write", help="Write FLEET.toml from the fleet as it is now.")
    ] = False,
    extent: Extent,
    signing: Signing,
    admin: managed.KnownAdmins = None,
    broker: Broker,
    json: Json = False,
) -> None:
    """Show what `apply` would change. It publishes nothing, and needs no key."""
    if write and (check or extent != Extent()):
        raise BadParameter("--write compares nothing, so it takes no option that is about that")
    fleet = None if write else read_fleet_file(file)
    config = broker.settings(trust=signing.trust, admin=admin)
    keys = signing.keys(config)

    async def run() -> bool:
        with shown() as show:
            if fleet:
                async with planned(config, keys, fleet, extent.choices(), show) as made:
                    emit_json(_as_json(made)) if json else _print(made)
                    return bool(made.changes)
            async with open_fleet(config, keys) as (view, signer):
                count = await write_fleet_file(view, signer, file, show)
        result = {"file": str(file), "tables": count}
        emit_json(result) if json else say(f"Wrote {count} table(s) to {file}.")
        return False

    if aio.run(run()) and check:
        raise Exit(1)


@grouped
def apply(
    *,
    file: File,
    extent: Extent,
    signing: Signing,
    admin: managed.KnownAdmins = None,
    out: Out = None,
    wait: Annotated[Until, Option(help="`active` also waits out probation.")] = Until.SERVING,
    no_wait: Annotated[bool, Option("--no-wait", help="Only publish.")] = False,
    timeout: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help="Exit 3 if online devices, or a wave, take longer."),
    ] = 300,
    broker: Broker,
    json: Json = False,
) -> None:
    """Bring the fleet to what the file says. Run it again to go on after an interruption."""
    fleet = read_fleet_file(file)
    config = broker.settings(trust=signing.trust, admin=admin)
    keys = signing.keys(config, required=out is None)
    # A file may name devices that are away, or that do not exist yet.
    waiting = Waiting(None if no_wait else wait.value, timeout, min_devices=0)

    async def run() -> tuple[Plan, applying.Applied]:
        with shown() as show:
            async with planned(config, keys, fleet, extent.choices(), show) as made:
                if not json:
                    _print(made)
                if out is None:
                    return made, await applying.apply(made, waiting)
                applying.write_out(made, out)
                warn(f"Wrote {out}. Next: `modeldrop sign` it if need be, and `modeldrop import`.")
                return made, applying.Applied()

    try:
        _report(*aio.run(run()), timeout, json)
    except KeyboardInterrupt:
        warn("Interrupted. Run this again to go on.")
        raise Exit(130) from None


def _as_json(made: Plan) -> dict[str, Any]:
    return {"changes": [change.to_json() for change in made.changes], "notes": made.notes}


def _print(made: Plan) -> None:
    for change in made.changes:
        for line in change.lines():
            say(printable(line), _COLOURS.get(line.lstrip()[0], ""))
    for note in made.notes:
        say(printable(f"note: {note}"))
    actions = Counter(f"to {change.action}" for change in made.changes)
    say(f"Plan: {counted(actions)}." if actions else "No changes.")


def _report(made: Plan, applied: applying.Applied, timeout_s: float, json: bool) -> None:
    errors, settings = applied.errors, applied.settings
    states = {error.outcome.state for error in errors} | {settings.state if settings else "done"}
    if json:
        result = {
            "outcomes": [asdict(outcome) for outcome in applied.outcomes],
            "settings": settings and asdict(settings),
            "complete": applied.is_complete,
        }
        failure = {"code": errors[0].code, "error": errors[0].message} if errors else {}
        emit_json(_as_json(made) | result | failure)
    else:
        for outcome in applied.outcomes:
            report(outcome, None, json=False)
        if settings:
            with contextlib.suppress(Exit):  # The exit status is that of the worst outcome.
                managed.report("settings", settings, managed.Wait(timeout=timeout_s), json=False)
    for error in errors:
        subject = f"{error.outcome.model} on {error.outcome.target}"
        print_error(f"error ({error.code}): {subject}: {error}")
    if errors and not applied.is_complete:
        warn("The changes after that rollout were not published.")
    if troubles := states - {"done", "published"}:
        raise Exit(3 if troubles == {"unconfirmed"} else 1)
