"""configure"""

import json as json_
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tomlkit
from typer import Argument, BadParameter, Option

from modeldrop import aio
from modeldrop.cli.managed import Ahead, KnownAdmins, Wait, report, write_out
from modeldrop.cli.options import Broker, Json, Out, Signing, To, grouped
from modeldrop.cli.terminal import aligned, emit_json, say, warn
from modeldrop.config.loading import read_toml
from modeldrop.config.overlay import check_values, merge
from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.deploy.targets import nearest_target
from modeldrop.fleet.manage.authority import NAME_THE_ADMINS, Authority, managed
from modeldrop.fleet.manage.publish import publish_and_wait
from modeldrop.fleet.manage.settings import changes, current_settings, new_settings, without
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import NOT_MANAGED, settings_address
from modeldrop.protocol.signing import SigningKey
from modeldrop.protocol.text import printable, some_names
from modeldrop.protocol.topics import ALL

_NOT_THE_ADMINS = "on the broker or a device are not signed by enough of today's admins"


@dataclass(frozen=True)
class _Edit:
    whole: Mapping[str, Any] | None
    """In place of all that the target sets."""
    values: Mapping[str, Any]
    unset: Sequence[Sequence[str]]

    def applied_to(self, old: Mapping[str, Any], target: str) -> dict[str, Any]:
        values = dict(old if self.whole is None else self.whole)
        for path in self.unset:
            try:
                values = without(values, path)
            except KeyError:
                why = f"{settings_address(target)} do not set {'.'.join(path)}"
                raise Rejected(Code.NOT_FOUND, f"{why}, so there is nothing to unset") from None
        return merge(values, self.values)


@grouped
def configure(
    *,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="TOML that replaces all that the target sets.")
    ] = None,
    to: To,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="VALUE is TOML, or plain text.")
    ] = None,
    unset: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Let a wider target or the board decide."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only check it and show it.")] = False,
    ahead: Ahead = False,
    signing: Signing,
    admin: KnownAdmins = None,
    out: Out = None,
    wait: Wait,
    broker: Broker,
    json: Json = False,
) -> None:
    """Change the settings of boards, as their admins. With no change, show them."""
    config, targets = broker.settings(admin=admin), to.targets
    if not (file or set_ or unset):
        return aio.run(_show(config, targets, json))
    values: dict[str, Any] = {}
    for text in set_ or ():
        values = merge(values, _assignment(text))
    edit = _Edit(read_toml(file) if file else None, values, [_path(key) for key in unset or ()])
    for target in targets:
        check_values(merge(edit.whole or {}, values), target)
    keys = signing.keys(config, required=not (out or dry_run))

    async def change() -> None:
        async with (
            connect(config) as connection,
            watch(connection, trust=True, settings=True, targets=targets) as view,
        ):
            entries = await _prepare(view, keys, targets, edit, not (out or dry_run), ahead)
            if dry_run:
                return emit_json({"state": "planned"}) if json else say("Nothing was published.")
            if out:
                return write_out(out, entries, json)
            result = await publish_and_wait(view, entries, wait.waiting())
        documents = [entry.document.model_dump(mode="json") for entry in entries]
        return report(settings_address(", ".join(targets)), result, wait, json, settings=documents)

    return aio.run(change())


async def _prepare(
    view: View,
    keys: Sequence[SigningKey],
    targets: Sequence[str],
    edit: _Edit,
    publishes: bool,
    ahead: bool,
) -> list[Entry]:
    authority, entries = Authority.read(view, keys), []
    genuine, shown = current_settings(view, authority), current_settings(view, None)
    if view.problem:
        warn(printable(f"note: {view.problem}"))
    for target in targets:
        devices, old = view.addressed(target), genuine.get(target)
        if publishes:
            authority.check_enough(devices, ahead)
        if not (devices or target == ALL or view.problem):
            text, nearest = (
                f"no device of {target} has reported",
                await nearest_target(view, target),
            )
            text += f"; did you mean {nearest}?" if nearest else ""
            if nearest and not (ahead or target in shown):
                raise Rejected(
                    Code.NOT_FOUND, f"{text} To set it ahead of its boards, give --ahead"
                )
            warn(f"note: {text}")
        reported = (report.settings.get(target, -1) for report in managed(devices).values())
        newest = max([shown[target].sequence if target in shown else -1, *reported])
        if edit.whole is None and newest > (old.sequence if old else -1):
            why = f"cannot be verified here, so they are not built on. Either {NAME_THE_ADMINS}, or"
            if authority.is_configured:
                why = f"{_NOT_THE_ADMINS}, so they are not built on. To replace them,"
            raise Rejected(
                Code.CONFLICT,
                f"{settings_address(target)} {why} give a FILE with all that the target should set",
            )
        values = edit.applied_to(old.values if old else {}, target)
        entries.append(new_settings(view, authority, target, values, old))
        warn(f"{settings_address(target)}, for {len(devices)} device(s):")
        for path, before, after in changes(old.values if old else {}, values):
            for sign, value in (("-", before), ("+", after)):
                if value is not None:
                    warn(printable(f"  {sign} {path} = {json_.dumps(value, ensure_ascii=False)}"))
    return entries


def _assignment(text: str) -> dict[str, Any]:
    """A shell takes the quotes off a text, so what cannot be meant as TOML is taken as one."""
    key, equals, value = text.partition("=")
    if not equals:
        raise BadParameter("expected KEY=VALUE", param_hint="--set")
    try:
        (parsed,) = tomllib.loads(f"value = {value}").values()
    except (ValueError, RecursionError):
        if value.lstrip().startswith(("[", "{", '"', "'")):
            raise BadParameter(
                f"the value of {key} is not TOML. Quote it for the shell, as in "
                '--set \'groups=["a", "b"]\'',
                param_hint="--set",
            ) from None
        parsed = value
    for name in reversed(_path(key)):
        parsed = {name: parsed}
    return dict(parsed)


def _path(key: str) -> list[str]:
    try:
        table, path = tomllib.loads(f"{key} = 0"), []
    except (ValueError, RecursionError):
        raise BadParameter("expected a key, such as groups or model.birds.threads") from None
    while isinstance(table, dict):
        name, table = table.popitem()
        path.append(name)
    return path


async def _show(config: Config, targets: Sequence[str], json: bool) -> None:
    async with (
        connect(config) as connection,
        watch(connection, trust=True, settings=True, targets=targets) as view,
    ):
        current = current_settings(view, Authority.read(view, ()) if config.admin else None)
        claimed = current_settings(view, None)
        devices = {device.name: device for t in targets for device in view.addressed(t)}
    reports = managed(devices.values())
    for target in targets:
        if claimed.get(target) != current.get(target):
            warn(f"note: {settings_address(target)} {_NOT_THE_ADMINS}, and those are not shown")
    if not (config.admin or json) and current.keys() & set(targets):
        warn(f"note: this is the broker's word. To verify it, {NAME_THE_ADMINS}")
    if json:
        fields = {"settings", "settings_seen", "settings_problem", "locked", "moved_to"}
        shown = {name: each.model_dump(include=fields) for name, each in reports.items()}
        documents = {t: current[t].model_dump(mode="json") for t in targets if t in current}
        states = {name: shown.get(name) for name in devices}
        return emit_json({"settings": documents, "verified": bool(config.admin), "devices": states})
    for target in targets:
        text = tomlkit.dumps(current[target].values) if target in current else ""
        say(f"# {settings_address(target)}{'' if text else ': none'}\n{text}".rstrip("\n"))
    alike = defaultdict(list)
    for name, device in devices.items():
        state = NOT_MANAGED
        if each := reports.get(name):
            wanted = {t: current[t].sequence for t in device.targets if t in current}
            state = "in effect" if wanted.items() <= each.settings.items() else "not in effect yet"
            if problem := each.settings_problem:
                state = f"{problem.code}: {problem.detail}"
        alike[state].append(name)
    warn(
        "\n".join(aligned(["devices", "settings"], ([some_names(d), s] for s, d in alike.items())))
    )
    return None
