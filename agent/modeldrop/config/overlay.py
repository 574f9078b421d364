"""Settings that admins sign, laid over a board's own config, and the rules for them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modeldrop.config.loading import check_setting
from modeldrop.config.settings import Config
from modeldrop.config.sources import Address
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import Settings, settings_address
from modeldrop.protocol.schema import first_problem
from modeldrop.protocol.topics import ALL, device_target, narrowness, targets_of

MAX_STREAMS = 64
_BOARDS_OWN = {
    **dict.fromkeys(("trust", "admin", "admin_threshold"), "change keys with `modeldrop trust`"),
    **dict.fromkeys(
        ("device", "trust_version", "locked", "state_dir", "credentials_dir", "secret"),
        "only the board's own config may set it",
    ),
    **dict.fromkeys(("key", "devices"), "it is a setting of commands, and not of a board"),
}
_FILES = ("password_file", "ca_file", "cert_file", "cert_key_file", "mirror_ca_file")
_GROUPS = ("groups", "update_groups")
_PASSWORD = re.compile(
    r"(?i)://[^/@\s:]*:[^@\s]*@|[/?&;_-]"
    r"(pass|pwd?|auth|sig\w{0,32}|\w{0,32}(pas|passwd|password|pwd|token|secret|key|credential))="
)
_CAPTURE_DEVICE = re.compile(r"(?!.*\b(file|tee)\b)\w+(:[\w,=.-]+)?")
"""ALSA's `file` plugin would write a file, or run a command."""


def check_values(values: Mapping[str, Any], target: str) -> None:
    """Raises unless a board could take these from `target`. No error repeats a value."""
    where = settings_address(target)
    for path, value in leaves(values):
        if path.rpartition(".")[2] == "password" or _PASSWORD.search(str(value)):
            raise Rejected(
                Code.BAD_CONFIG,
                f"in {where}: {path} holds a password or a token, and settings can be read on the "
                "broker: put it in a file on the board, and name that as password_file",
            )
    for key, value in values.items():
        if key in _BOARDS_OWN:
            raise Rejected(Code.SETTING_LOCKED, f"{key} cannot be set: {_BOARDS_OWN[key]}")
        if key in _GROUPS and narrowness(target) == 1:
            raise Rejected(Code.BAD_CONFIG, f"{key} may be set only for all, or for a device")
        checked = check_setting(key, _or_none(value), where, Path("/"))
        if key == "streams":
            if len(checked) > MAX_STREAMS:
                raise Rejected(Code.TOO_LARGE, f"settings may have {MAX_STREAMS} streams at most")
            for source in filter(None, (stream.source for stream in checked)):
                _check_source(Address.parse(source), where)


def locked_in(values: Mapping[str, Any], locked: Sequence[str]) -> list[str]:
    """The keys in `values` that a board's `locked` list covers."""
    # Either broker gets the board's password.
    locks = [*locked, *(["update_broker"] if "broker" in locked else [])]
    paths = (path for path, _ in leaves(values, into_lists=False))
    return [path for path in paths if any(_overlaps(path, lock) for lock in locks)]


def addressed_to(base: Config, device: str, documents: Mapping[str, Settings]) -> list[Settings]:
    """Those of `documents` that reach the device, the widest first. They may set its groups."""
    groups = {name: getattr(base, name) for name in _GROUPS}
    for own in filter(None, map(documents.get, (ALL, device_target(device)))):
        for name in groups.keys() & own.values.keys() - set(base.locked):
            groups[name] = check_setting(name, own.values[name], own.address(), Path("/"))
    targets = targets_of(device, base.model_copy(update=groups).all_groups())
    return [documents[target] for target in targets if target in documents]


def overlaid(base: Config, layers: Sequence[Settings], *, skip_locked: bool = False) -> Config:
    """Tables are merged key by key, and any other value is replaced whole."""
    merged: dict[str, Any] = {}
    for layer in layers:
        check_values(layer.values, layer.target)
        if (locked := locked_in(layer.values, base.locked)) and not skip_locked:
            why = f"{layer.address()} set {', '.join(locked)}, which this board's config locks"
            raise Rejected(Code.SETTING_LOCKED, why)
        merged = merge(merged, _without(layer.values, locked))
    values = {key: _with_files(key, value, base) for key, value in merged.items()}
    values = merge(base.model_dump(), values)
    for key in ("broker", "update_broker", "limits", "model"):
        values[key] = check_setting(key, values[key], "the settings", Path("/"))
    try:
        whole = Config.model_validate(values)
    except ValidationError as error:
        raise Rejected(Code.BAD_CONFIG, first_problem(error)) from None
    return base.model_copy(update={key: getattr(whole, key) for key in merged})


def merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def _or_none(value: Any) -> Any:
    """TOML has no null, so "" takes back what the board's own config or a wider target sets."""
    return None if value == "" else value


def _with_files(key: str, value: Any, base: Config) -> Any:
    if key in _FILES and value:
        return _credential(key, value, base)
    if key == "streams":
        return [
            {name: _with_files(name, given, base) for name, given in stream.items()}
            if isinstance(stream, dict)
            else stream
            for stream in value
        ]
    return _or_none(value)


def _credential(key: str, name: str, base: Config) -> Path:
    """An admin who could name any file could have it sent to a broker as a password."""
    if (folder := base.credentials_dir) is None:
        why = f"{key} cannot be set, since this board's config has no credentials_dir"
        raise Rejected(Code.SETTING_LOCKED, why)
    path = Path(os.path.normpath(folder / name))
    if path.parent != Path(os.path.normpath(folder)):
        raise Rejected(
            Code.SETTING_LOCKED, f"{key} must name a file in the board's credentials_dir"
        )
    if path.suffix == ".secret" or path in base.secret:
        raise Rejected(Code.SETTING_LOCKED, f"{key} must not name a model key")
    return path


def _check_source(address: Address, where: str) -> None:
    is_path = address.kind == "file" or (address.kind == "v4l2" and ".." in address.place)
    if is_path or (address.kind == "alsa" and not _CAPTURE_DEVICE.fullmatch(address.place)):
        raise Rejected(
            Code.SETTING_LOCKED,
            f"in {where}: a source must be a camera or a microphone, since only the board's own "
            "config may name its files",
        )


def leaves(value: Any, path: str = "", into_lists: bool = True) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}" if path else key, into_lists)
    elif isinstance(value, list) and into_lists:
        for inner in value:
            yield from leaves(inner, path)
    else:
        yield path, value


def _overlaps(path: str, other: str) -> bool:
    return f"{path}.".startswith(f"{other}.") or other.startswith(f"{path}.")


def _without(values: Mapping[str, Any], paths: Sequence[str], above: str = "") -> dict[str, Any]:
    return {
        key: _without(value, paths, f"{above}{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if f"{above}{key}" not in paths
    }
