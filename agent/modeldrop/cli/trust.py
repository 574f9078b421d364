"""trust"""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option, confirm

from modeldrop import aio
from modeldrop.cli.managed import Ahead, KnownAdmins, Wait, report, write_out
from modeldrop.cli.options import Broker, Json, Out, Signing, grouped
from modeldrop.cli.progress import show_note
from modeldrop.cli.terminal import aligned, emit_json, say, warn
from modeldrop.config.keys import load_public_key
from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.keys import fleet_chain, offered_versions
from modeldrop.fleet.broker.view import watch
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.manage import trust as changing
from modeldrop.fleet.manage.authority import NAME_THE_ADMINS, managed
from modeldrop.fleet.manage.keys import KeyChange, describe
from modeldrop.fleet.manage.resign import Resigned
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import NOT_MANAGED
from modeldrop.protocol.signing import PublicKey, encode_public_key, key_id, peek_document
from modeldrop.protocol.text import printable, some_names
from modeldrop.protocol.topics import ALL
from modeldrop.protocol.trust import Admins, Chain, FleetKeys, ReleaseKey

_Files = list[Path] | None
_FilesOrIds = list[str] | None


@grouped
def trust(
    *,
    add: Annotated[_Files, Option(metavar="KEY.pub", help="Let this key sign releases.")] = None,
    model: Annotated[
        list[str] | None, Option(metavar="GLOB", help="With --add: only of these models.")
    ] = None,
    no_native_code: Annotated[
        bool, Option("--no-native-code", help="With --add: no TVM library and no Python code.")
    ] = False,
    signatures: Annotated[
        int, Option(min=1, max=8, metavar="N", help="With --add: only if N trusted keys sign.")
    ] = 1,
    revoke: Annotated[
        _FilesOrIds, Option(metavar="KEY.pub|ID", help="Never take a release from this key again.")
    ] = None,
    resign_with: Annotated[
        _FilesOrIds,
        Option(metavar="FILE|URI", help="With --revoke: sign its deployments with this key."),
    ] = None,
    add_admin: Annotated[_Files, Option(metavar="KEY.pub", help="Make this key an admin.")] = None,
    remove_admin: Annotated[
        _FilesOrIds, Option(metavar="KEY.pub|ID", help="Make this key an admin no longer.")
    ] = None,
    threshold: Annotated[
        int | None, Option(min=1, max=8, metavar="N", help="How many admins must sign.")
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Sign again without asking.")] = False,
    ignore_devices: Annotated[
        bool, Option("--ignore-devices", help="Go on even if a device reports other keys.")
    ] = False,
    ahead: Ahead = False,
    signing: Signing,
    admin: KnownAdmins = None,
    out: Out = None,
    wait: Wait,
    broker: Broker,
    json: Json = False,
) -> None:
    """Add and revoke the fleet's keys, as its admins. With no change, show them."""
    if (model or no_native_code or signatures > 1) and not add:
        raise BadParameter("--model, --no-native-code and --signatures go with --add")
    if resign_with and not revoke:
        raise BadParameter("--resign-with goes with --revoke")
    config = broker.settings(admin=admin)
    rights = {"models": model or ["*"], "native_code": not no_native_code, "signatures": signatures}
    added = (encode_public_key(load_public_key(path)) for path in add or ())
    revoked = _by_id(revoke)
    change = KeyChange(
        tuple(ReleaseKey.model_validate({"key": key} | rights) for key in added),
        tuple(revoked),
        tuple(map(load_public_key, add_admin or ())),
        tuple(_by_id(remove_admin)),
        threshold,
    )
    if change == KeyChange():
        return aio.run(_show(config, json))
    keys = signing.keys(config, required=not (out and config.admin))
    request = changing.TrustRequest(
        keys,
        change,
        {name: key for name, key in revoked.items() if key},
        replace(signing, key=resign_with).keys(config) if resign_with else (),
        ignore_devices,
        publishes=not out,
        ahead=ahead,
    )
    prepared = aio.run(changing.prepare(config, request, show_note))
    warn("\n".join(aligned(["role", "key", "rights"], describe(prepared.keys))))
    resigned = _confirmed(prepared.resigned, yes)
    if out:
        return write_out(out, [prepared.versions[-1], *resigned], json)
    result = aio.run(changing.publish(config, prepared, resigned, wait.waiting()))
    fields = {"version": prepared.keys.version, "resigned": [entry.address for entry in resigned]}
    return report(prepared.keys.address(), result, wait, json, **fields)


def _by_id(given: Sequence[str] | None) -> dict[str, PublicKey | None]:
    keys: dict[str, PublicKey | None] = {}
    for text in given or ():
        if re.fullmatch("[0-9a-f]{16}", text):
            keys[text] = None
        else:
            key = load_public_key(Path(text))
            keys[key_id(key)] = key
    return keys


def _confirmed(resigned: Sequence[Resigned], yes: bool) -> list[Entry]:
    """Whoever stole a key may have signed some of them, and only a person can tell."""
    doubtful = [each.entry for each in resigned if not each.is_vouched_for]
    if doubtful:
        warn("\nThese were signed by a key that goes:")
        rows = ([entry.address, _content(entry), entry.document.issued_at] for entry in doubtful)
        warn("\n".join(aligned(["document", "holds", "issued, by its own word"], rows)))
    if doubtful and not (yes or sys.stdin.isatty()):
        raise Rejected(
            Code.BAD_INPUT,
            "nothing was published. If all of these are yours, give --yes to sign them again. "
            "Otherwise run this in a terminal, which asks about each",
        )
    agreed = [e for e in doubtful if yes or confirm(f"Sign {e.address} again?", err=True)]
    for entry in (each for each in doubtful if each not in agreed):
        remedy = "`configure` that target with a FILE"
        if isinstance(entry.document, Deployment):
            remedy = "`push` to that target, or `withdraw` or `remove` it, with the new key"
        warn(printable(f"note: the broker keeps {entry.address} until you {remedy}"))
    return [*(each.entry for each in resigned if each.is_vouched_for), *agreed]


def _content(entry: Entry) -> str:
    if isinstance(document := entry.document, Deployment):
        return entry.summary + (f", release {document.release[:12]}" if document.release else "")
    return document.model_dump_json(include={"values"})


async def _show(config: Config, json: bool) -> None:
    async with connect(config) as connection, watch(connection, trust=True) as view:
        devices, chain = view.addressed(ALL), fleet_chain(view)
        if chain is None:
            chain = _unverified(sorted(offered_versions(view)))
        is_lost = not chain.envelopes().keys() <= view.trust.keys()
    reports, keys = managed(devices), chain.latest
    rows = list(describe(keys)) if keys else []
    if json:
        fields = {"admins", "admin_threshold", "trust", "trust_digest"}
        shown = {name: report.model_dump(include=fields) for name, report in reports.items()}
        return emit_json(
            {
                "version": chain.version,
                "verified": bool(config.admin),
                "keys": keys.model_dump(mode="json") if keys else None,
                "ids": [{"role": role, "id": name} for role, name, _ in rows],
                "devices": {device.name: shown.get(device.name) for device in devices},
            }
        )
    if keys:
        say(f"Version {keys.version} of the fleet's keys, issued {printable(keys.issued_at)}:")
        say("\n".join(aligned(["role", "key", "rights"], rows)) + "\n")
    else:
        say("The fleet has no keys of its own yet: each board trusts what its config names.\n")
    alike = defaultdict(list)
    for device in devices:
        report = reports.get(device.name)
        trusted = " ".join(device.status.keys) if device.status else ""
        admins = f"{report.admin_threshold} of {' '.join(report.admins)}" if report else NOT_MANAGED
        alike[report.trust if report else "-", trusted, admins].append(device.name)
    lines = ([some_names(each), *row] for row, each in alike.items())
    say("\n".join(aligned(["devices", "version", "release keys", "admins"], lines)))
    if keys and not config.admin:
        warn(f"note: this is the broker's word. To verify it, {NAME_THE_ADMINS}")
    if is_lost:
        warn("note: the broker has lost versions that devices hold: `export`, then `import`")
    return None


def _unverified(versions: Sequence[tuple[int, bytes]]) -> Chain:
    """Starting from the admins that the first version names itself."""
    for version, envelope in versions:
        try:
            anchor = peek_document(FleetKeys, envelope).admin_keys()
        except Rejected:
            continue
        return Chain(anchor, passed=version - 1).walk(versions)
    return Chain(Admins({}, 1))
