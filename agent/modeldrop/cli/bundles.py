"""export, import and sign"""

import asyncio
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, confirm

from modeldrop.cli.options import Broker, Json, Signing, grouped
from modeldrop.cli.progress import shown
from modeldrop.cli.release_options import Wait
from modeldrop.cli.terminal import aligned, counted, emit_json, print_error, say, warn
from modeldrop.config.keys import load_public_key
from modeldrop.config.loading import load_config
from modeldrop.fleet.bundle import export as exporting
from modeldrop.fleet.bundle.changes import Action
from modeldrop.fleet.bundle.documents import Entry, listed
from modeldrop.fleet.bundle.file import open_bundle
from modeldrop.fleet.bundle.importing import Imported, ImportOptions, import_bundle
from modeldrop.fleet.bundle.signing import Reviewed, add_to_bundle, review
from modeldrop.fleet.deploy.confirm import DeviceState, Waiting
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import key_id
from modeldrop.protocol.text import printable

_MAX_ROWS = 40
"""Of more documents than this, those that need no attention are only counted."""
_LABEL_CELLS = 24

File = Annotated[Path, Argument(metavar="FILE", help="A bundle, from `export` or `--out`.")]
Trust = Annotated[
    list[Path] | None, Option(metavar="KEY.pub", help="Verify deployments with this key.")
]
Admin = Annotated[
    list[Path] | None,
    Option(metavar="KEY.pub", help="Verify the fleet's keys and settings with this key."),
]


@grouped
def export(
    *,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The bundle to write.")],
    with_mirrors: Annotated[
        bool, Option("--with-mirrors", help="Also download the releases that are on a mirror.")
    ] = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Write it even if it lacks something in use.")
    ] = False,
    trust: Trust = None,
    admin: Admin = None,
    broker: Broker,
    json: Json = False,
) -> None:
    """Save the fleet's signed documents and releases in one file."""
    config = broker.settings(trust=trust, admin=admin)
    with shown() as show:
        result = asyncio.run(
            exporting.export(
                config, out, show, with_mirrors=with_mirrors, allow_missing=allow_missing
            )
        )
    size = out.stat().st_size
    if json:
        documents = [
            _document(entry) | {"from_device": entry.address in result.from_devices}
            for entry in result.documents
        ]
        lacking = {"missing": result.missing, "left_out": result.left_out}
        emit_json({"bytes": size, "documents": documents, "releases": result.releases} | lacking)
        return
    for heading, lines in (
        ("Handed back by devices, since the broker has lost them:", result.from_devices),
        ("Left out:", result.left_out),
        ("MISSING:", result.missing),
    ):
        if lines:
            warn(heading + listed(lines).replace("\n", "\n  "))
    counts = f"{len(result.documents)} document(s), {result.releases} release(s), {size:,} bytes"
    say(printable(f"{out}: {counts}"))


@grouped
def import_(
    *,
    file: File,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    skip_invalid: Annotated[
        bool, Option("--skip-invalid", help="Publish the other documents if some are invalid.")
    ] = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Publish deployments whose files are lost, too.")
    ] = False,
    ignore_devices: Annotated[
        bool, Option("--ignore-devices", help="Compare with the broker, not with devices' reports.")
    ] = False,
    mirror_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Write the files of releases on a mirror here.")
    ] = None,
    trust: Trust = None,
    admin: Admin = None,
    wait: Wait,
    broker: Broker,
    json: Json = False,
) -> None:
    """Publish a bundle, and wait until the devices have taken it. It needs no key."""
    config = broker.settings(trust=trust, admin=admin)
    options = ImportOptions(dry_run, skip_invalid, allow_missing, ignore_devices, mirror_dir)
    waiting = Waiting(wait.arguments()["wait"], wait.timeout, wait.min_devices)
    with shown() as show:
        try:
            result = asyncio.run(import_bundle(config, file, options, waiting, show))
        except KeyboardInterrupt:
            warn("Interrupted. What was published stays so: import again to publish the rest.")
            raise
    problem = _problem(result, waiting)
    if json:
        emit_json(
            _imported(result) | ({"code": problem[0], "error": problem[1]} if problem else {})
        )
    else:
        _show_imported(result)
    if problem:
        print_error("error ({}): {}".format(*problem))
        raise Exit(3 if result.state == "unconfirmed" else 1)


@grouped
def sign(
    *,
    file: File,
    signing: Signing,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check and show it. This needs no key.")
    ] = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Sign for releases whose files it lacks, too.")
    ] = False,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="[default: replace FILE]")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML.")] = None,
) -> None:
    """Show what a bundle holds, and add a signature to each document. It uses no network."""
    settings = load_config(config, {"trust": signing.trust})
    with open_bundle(file) as bundle:
        keys = [] if dry_run else signing.keys(settings, required=True)
        known = map(load_public_key, (*(entry.key for entry in settings.trust), *settings.admin))
        reviewed = review(bundle, [*known, *(key.public_key() for key in keys)])
        _show_review(reviewed)
        if dry_run:
            return
        if not allow_missing and (lacking := [r.entry.address for r in reviewed if r.lacks_files]):
            raise Rejected(
                Code.BLOB_MISSING,
                "nothing was signed, since the files of these are not all in the bundle. If you "
                f"know the release by its digest, sign with --allow-missing{listed(lacking)}",
            )
        names = ", ".join(key_id(key.public_key()) for key in keys)
        what = f"{len(reviewed)} document(s) with key {names}"
        if not yes and not sys.stdin.isatty():
            raise Rejected(
                Code.BAD_INPUT, "nothing was signed: with no terminal to ask, give --yes"
            )
        if not yes:
            confirm(f"Sign {what}?", abort=True)
        add_to_bundle(bundle, keys, out or file)
    say(printable(f"{out or file}: signed {what}"))


def _show_review(reviewed: Sequence[Reviewed]) -> None:
    for number, each in enumerate(reviewed, 1):
        signers = [
            ("signed by", name if verified else f"{name!a}, unverified (--trust KEY.pub)")
            for name, verified in each.signers.items()
        ]
        lines = [
            *each.lines,
            ("digest", each.entry.digest),
            *(signers or [("signed by", "nobody")]),
        ]
        say(f"{number} of {len(reviewed)}: {each.entry.address}", "bold")
        say("".join(f"  {label:<{_LABEL_CELLS}}  {value}\n" for label, value in lines))


def _document(entry: Entry) -> dict[str, Any]:
    return {
        "address": entry.address,
        "summary": entry.summary,
        "position": entry.document.position(),
        "digest": entry.digest,
    }


def _imported(result: Imported) -> dict[str, Any]:
    return {
        "state": result.state,
        "uploaded_bytes": result.uploaded_bytes,
        "documents": [
            _document(c.entry)
            | {"action": c.action, "verified": c.verified, "code": c.code, "detail": c.why or None}
            for c in result.changes
        ],
        "devices": [{"address": r.entry.address} | asdict(r.outcome) for r in result.devices],
    }


def _show_imported(result: Imported) -> None:
    published = "to publish" if result.state == "planned" else "published"
    words = {action: published if action == Action.PUBLISH else str(action) for action in Action}
    devices = defaultdict[str, Counter[str]](Counter)
    for entry, outcome in result.devices:
        devices[entry.digest][outcome.state] += 1
    rows = [
        [entry.address, entry.summary, words[action], why or counted(devices[entry.digest])]
        for entry, action, why in ((c.entry, c.action, c.why) for c in result.changes)
        if why or len(result.changes) <= _MAX_ROWS
    ]
    if rows:
        say("\n".join(aligned(["document", "holds", "result", "detail"], rows)))
    if troubles := [
        [o.device, entry.address, o.state, ": ".join(filter(None, [o.code, o.detail]))]
        for entry, o in result.devices
        if o.state in (DeviceState.FAILED, DeviceState.WAITING) or o.code == Code.UPDATE_HELD
    ]:
        say("\n".join(aligned(["device", "document", "state", "why"], troubles)))
    summary = counted(Counter(words[change.action] for change in result.changes)) or "no documents"
    dry = result.state == "planned"
    say(
        f"{summary}; "
        + ("nothing was published" if dry else f"{result.uploaded_bytes:,} bytes uploaded")
    )


def _problem(result: Imported, waiting: Waiting) -> tuple[str, str] | None:
    if result.state == "unconfirmed":
        return Code.TIMEOUT, (
            f"after {waiting.timeout_s:g} s, not all devices have confirmed it. It stays "
            "published, and they take it when they can"
        )
    if result.state != "failed":
        return None
    failed = [r for r in result.devices if r.outcome.state == DeviceState.FAILED]
    elsewhere = (DeviceState.PINNED, DeviceState.OUTRANKED)
    failed = failed or [r for r in result.devices if r.outcome.state in elsewhere]
    (entry, first), count = failed[0], len({r.outcome.device for r in failed})
    return first.code or Code.CONFLICT, (
        f"it is published, and {count} device(s) did not take all of it; "
        f"{first.device}, of {entry.address}: {first.detail}"
    )
