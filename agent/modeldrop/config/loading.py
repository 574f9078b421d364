"""Settings from a TOML file, then `MODELDROP_*` variables, then flags. The later one wins."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from modeldrop.config.settings import Config, Limits
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.redaction import holds_a_private_key, redacted
from modeldrop.protocol.schema import first_problem

_PREFIX = "MODELDROP_"
_NOT_SETTINGS = ("config", "key", "passphrase_file")
_MAX_FILE_BYTES = 1 << 20


def load_config(
    path: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Config:
    """A flag that is None or an empty list was not given."""
    if path is None and environment.get(f"{_PREFIX}CONFIG"):
        path = Path(environment[f"{_PREFIX}CONFIG"])
    layers = [
        (
            str(path),
            read_toml(path) if path else {},
            path.absolute().parent if path else Path.cwd(),
        ),
        ("the environment", _from_environment(environment), Path.cwd()),
        (
            "the options",
            {k: v for k, v in (flags or {}).items() if v not in (None, [])},
            Path.cwd(),
        ),
    ]
    merged: dict[str, Any] = {}
    for source, values, folder in layers:
        for key, value in values.items():
            if key == "limits" and isinstance(value, dict) and key in merged:
                value = merged[key].model_dump() | value
            merged[key] = check_setting(key, value, source, folder)
    try:
        config = Config.model_validate(merged)
    except ValidationError as error:
        raise Rejected(Code.BAD_CONFIG, first_problem(error)) from None
    if path:
        config.was_read_from(path)
    return config


def read_text(path: Path, what: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        why = f"cannot read {what} {redacted(str(path))}: {error.strerror}"
        raise Rejected(Code.BAD_CONFIG, why) from None
    except UnicodeError:
        raise Rejected(Code.BAD_CONFIG, f"{what} {path} is not UTF-8: save it as that") from None
    if len(text) > _MAX_FILE_BYTES:
        raise Rejected(Code.BAD_CONFIG, f"{what} {path} is larger than 1 MiB")
    return text


def read_secret(path: Path, what: str) -> str:
    check_secret_exists(path, what)
    return read_text(path, what).rstrip("\n")


def check_secret_exists(path: Path, what: str) -> None:
    """The usual slip is to give the secret in place of its file, so the name is not repeated."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise Rejected(
            Code.BAD_CONFIG,
            f"cannot read {what}: {getattr(error, 'strerror', error)}. Give the path of a file "
            "that holds it (the name is not shown, in case it is the secret itself)",
        ) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "the config file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Rejected(Code.BAD_CONFIG, f"{path} is not valid TOML: {error}") from None


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, text in environment.items():
        key = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or key in _NOT_SETTINGS or not text:
            continue
        if key in Limits.model_fields:
            values.setdefault("limits", {})[key] = text
        elif key in Config.model_fields and key not in ("limits", "model"):
            listed = get_origin(Config.model_fields[key].annotation) is tuple
            values[key] = [item.strip() for item in text.split(",")] if listed else text
        elif not key.startswith(("service_", "port")):  # Kubernetes sets these for a service
            known = [*Config.model_fields, *Limits.model_fields, *_NOT_SETTINGS]
            nearest = difflib.get_close_matches(key, known, 1, 0)[0]
            raise Rejected(
                Code.BAD_CONFIG,
                f"{variable} is not a setting; did you mean {_PREFIX}{nearest.upper()}?",
            )
    return values


def check_setting(key: str, value: Any, source: str, folder: Path) -> Any:
    """Check one key by itself, so that an error names where it came from."""
    if holds_a_private_key(repr(value)):
        raise Rejected(
            Code.BAD_CONFIG,
            f"in {source}: {key} holds the text of a key, which is not shown: write the key to a "
            "file, and give that file's path",
        )
    if key in ("broker", "update_broker") and isinstance(value, str):
        # A flag or a variable lists fallbacks with commas. A URL's query may hold commas too.
        urls = re.split(r",\s*(?=(?:mqtt|ws)s?://)", value)
        value = urls if len(urls) > 1 else value
    # Stand-ins for the keys that another layer may supply.
    others = {"username": "", "cert_file": "-"}
    try:
        return getattr(
            Config.model_validate(others | {key: value}, context={"folder": folder}), key
        )
    except ValidationError as error:
        unknown = [e["loc"] for e in error.errors() if e["type"] == "extra_forbidden"]
        problem = _unknown_key(unknown[0]) if unknown else first_problem(error)
        raise Rejected(Code.BAD_CONFIG, f"in {source}: {redacted(problem)}") from None


def _unknown_key(place: tuple[int | str, ...]) -> str:
    name, section = str(place[-1]), ""
    keys = list(_keys(Config, ""))
    for part in map(str, place[:-1]):
        if any(where.startswith(f"{section}{part}.") for where, _ in keys):
            section += f"{part}."

    def closeness(key: tuple[str, str]) -> tuple[float, bool]:
        return difflib.SequenceMatcher(None, name, key[1]).ratio(), key[0] == section

    where, nearest = max(keys, key=closeness)
    if where != section:
        nearest += f" in [{where[:-1]}]" if where else ", above the first [section]"
    return f"unknown key {'.'.join(map(str, place))}; did you mean {nearest}?"


def _keys(annotation: Any, section: str) -> Iterator[tuple[str, str]]:
    if get_origin(annotation) is None and isinstance(annotation, type):
        if issubclass(annotation, BaseModel):
            for name, field in annotation.model_fields.items():
                yield section, name
                yield from _keys(field.annotation, f"{section}{name}.")
    else:
        for inner in get_args(annotation):
            yield from _keys(inner, section)
