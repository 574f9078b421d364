"""Turning settings into the system service's config, with a copy of each file that they name."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from modeldrop.config.keys import load_public_key
from modeldrop.config.loading import check_secret_exists, load_config, read_secret, read_text
from modeldrop.config.model_keys import load_model_key
from modeldrop.config.settings import Config, Trust
from modeldrop.device.daemon import trusted_keys
from modeldrop.device.storage import durable
from modeldrop.device.systemd.notify import CREDENTIALS
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import key_id
from modeldrop.protocol.topics import is_name
from modeldrop.tools import installation, source_access
from modeldrop.tools.doctor.files import check_admins, check_streams
from modeldrop.transport.mqtt.connect import check_credentials

_HEADER = """\
# Written by `modeldrop enroll`, which keeps your edits and comments.
# /usr/share/doc/modeldrop/modeldrop.toml explains every setting.

"""
_PUBLIC = {"ca_file": "ca.crt", "cert_file": "device.crt", "mirror_ca_file": "mirror-ca.crt"}
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


class File(NamedTuple):
    text: str
    mode: int = 0o644


@dataclass(frozen=True)
class Enrolment:
    config: Config
    """As it will be, but with each file still where it was found."""
    path: Path
    files: dict[str, File]
    """By path below the config's folder. The config comes last."""

    def write(self) -> None:
        """Each file is replaced whole, so that a power cut leaves a board that starts."""
        folder, before = self.path.parent, os.umask(0o022)
        try:
            for name, mode in (("trust", 0o755), ("admin", 0o755), ("credentials", 0o700)):
                durable.make_folder(folder / name)
                (folder / name).chmod(mode)
            for name, file in self.files.items():
                draft = folder / ".draft"
                draft.unlink(missing_ok=True)
                draft.touch(file.mode)
                durable.write_durably(folder / name, file.text.encode(), draft)
        finally:
            os.umask(before)
        # The service would go on using a model key that the config no longer names.
        for path in (folder / "credentials").iterdir():
            if _is_ours(path.name) and f"credentials/{path.name}" not in self.files:
                path.unlink()
        source_access.write_drop_in(self.config, folder.parent)


def check_system() -> None:
    """Fail before anything is written where the service could not be started."""
    if os.geteuid():
        raise Rejected(Code.NOT_PERMITTED, "enroll sets up a system service: run it with sudo")
    if not installation.has_systemd():
        raise Rejected(
            Code.UNSUPPORTED,
            "systemd is not running here: use `modeldrop run`, or --root to prepare an image",
        )
    if (state := installation.unit_facts()["LoadState"]) != "loaded":
        raise Rejected(
            Code.NOT_FOUND,
            f"{installation.UNIT} is {state}: install the .deb, or the unit from packaging/",
        )


def prepare(
    path: Path, base: Path | None, flags: Mapping[str, Any], credentials: Sequence[Path] = ()
) -> Enrolment:
    """Lay `flags` over `base`, or over the config at `path`. Raises for what could not start.

    `credentials` are files that signed settings may name later.
    """
    base = base or (path if path.exists() else None)
    old = load_config(base, environment={}) if base else Config()
    config = load_config(base, flags)
    if "broker" not in config.model_fields_set:
        raise Rejected(Code.BAD_CONFIG, "name the broker: --broker mqtts://HOST")
    trusted_keys(config)
    if fault := next((f for f in check_admins(config) if f.verdict == "failed"), None):
        raise Rejected(Code.BAD_CONFIG, f"{fault.detail}: {fault.remedy}")
    check_credentials(config)
    check_streams(config)
    source_access.check_files(config)

    document = tomlkit.parse(read_text(base, "the config file") if base else _HEADER)
    given = config.model_dump(mode="json", exclude_unset=True, exclude={"trust"})
    before = old.model_dump(mode="json", exclude_unset=True)
    changes = {key: value for key, value in given.items() if value != before.get(key)}
    if config.state_dir:
        changes["state_dir"] = str(config.state_dir)
    if base != path and any((s.source or "").startswith("file:") for s in config.streams):
        # Their paths may be relative to a config in another folder.
        changes["streams"] = given["streams"]
    files: dict[str, File] = {}
    changes |= _copy_login(config, files)
    changes |= _copy_management(config, files, credentials, path.parent)
    if any(stream.password_file for stream in config.streams):
        changes["streams"] = _copy_stream_passwords(config, files)
    changes["trust"] = [_copy_key(entry, old, files) for entry in config.trust]
    if not all(isinstance(entry, str) for entry in changes["trust"]):
        changes["trust"] = [{"key": e} if isinstance(e, str) else e for e in changes["trust"]]
    for key, value in changes.items():
        if document.get(key) != value:
            document[key] = value
    mode = 0o640 if config.sources_hold_secrets() else 0o644
    return Enrolment(config, path, files | {path.name: File(tomlkit.dumps(document), mode)})


def start() -> str:
    """Returns the service's status line, once it is ready."""
    # This also makes systemd read the drop-in.
    installation.systemctl("enable")
    installation.systemctl("restart")
    return installation.unit_facts()["StatusText"]


def _copy_login(config: Config, files: dict[str, File]) -> dict[str, str]:
    sources = {setting: getattr(config, setting) for setting in (*_PUBLIC, *CREDENTIALS)}
    # One PEM file may hold both the certificate and its key.
    sources["cert_key_file"] = config.cert_key_file or config.cert_file
    settings = {}
    for setting, source in sources.items():
        if source is None:
            continue
        if setting in CREDENTIALS:
            check_secret_exists(source, setting)
        text = read_text(source, setting)
        if setting in _PUBLIC:
            settings[setting] = _PUBLIC[setting]
            files[_PUBLIC[setting]] = File("".join(f"{c}\n" for c in _CERTIFICATE.findall(text)))
        else:
            settings[setting] = f"credentials/{CREDENTIALS[setting]}"
            files[settings[setting]] = File(text, 0o600)
    return settings


def _copy_management(
    config: Config, files: dict[str, File], credentials: Sequence[Path], folder: Path
) -> dict[str, Any]:
    admins = {f"admin/{key_id(load_public_key(p))}.pub": p for p in config.admin}
    secrets = {f"credentials/{load_model_key(p).id}.secret": p for p in config.secret}
    files |= {name: File(read_text(p, "the key")) for name, p in admins.items()}
    files |= {name: File(read_text(p, "the model key"), 0o600) for name, p in secrets.items()}
    settings: dict[str, Any] = {"admin": list(admins), "secret": list(secrets)}
    if admins and config.credentials_dir in (None, folder / "credentials"):
        settings["credentials_dir"] = "credentials"
    elif credentials:
        why = "--credential is for signed settings: it needs --admin, and no other credentials_dir"
        raise Rejected(Code.BAD_CONFIG, why)
    elif config.credentials_dir:
        settings["credentials_dir"] = str(config.credentials_dir)
    for path in credentials:
        check_secret_exists(path, "a credential")
        if _is_ours(path.name) or not is_name(path.name) or f"credentials/{path.name}" in files:
            raise Rejected(
                Code.BAD_CONFIG,
                f"rename {path}: each credential needs a name of its own, of letters, digits, '.', "
                "'_' and '-', and not password, key, *.secret or stream-*.password",
            )
        files[f"credentials/{path.name}"] = File(read_text(path, "the credential"), 0o600)
    return {key: value for key, value in settings.items() if value}


def _copy_stream_passwords(config: Config, files: dict[str, File]) -> list[dict[str, Any]]:
    streams = [stream.model_dump(mode="json", exclude_defaults=True) for stream in config.streams]
    for number, (stream, entry) in enumerate(zip(config.streams, streams, strict=True), 1):
        if stream.password_file:
            name = entry["password_file"] = f"credentials/stream-{number}.password"
            files[name] = File(read_secret(stream.password_file, "a camera's password"), 0o600)
    return streams


def _is_ours(credential: str) -> bool:
    """Whether the config names it. Other credentials are for signed settings, and stay."""
    ours = re.fullmatch(r".*\.secret|stream-.*\.password", credential)
    return bool(ours) or credential in CREDENTIALS.values()


def _copy_key(entry: Trust, old: Config, files: dict[str, File]) -> str | dict[str, Any]:
    """A key that is named again keeps its limits."""
    name = key_id(load_public_key(entry.key))
    files[f"trust/{name}.pub"] = File(read_text(entry.key, "the key"))
    limits = entry.model_dump(mode="json", exclude_defaults=True, exclude={"key"})
    for known in old.trust:
        with contextlib.suppress(Rejected):
            if not limits and key_id(load_public_key(known.key)) == name:
                limits = known.model_dump(mode="json", exclude_defaults=True, exclude={"key"})
    return {"key": f"trust/{name}.pub", **limits} if limits else f"trust/{name}.pub"
