"""Options that several commands share."""

import functools
import getpass
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from modeldrop.config.loading import load_config, read_secret
from modeldrop.config.settings import Config
from modeldrop.protocol.topics import ALL, check_target, device_target, group_target

if TYPE_CHECKING:
    from modeldrop.fleet.client import Client
    from modeldrop.protocol.signing import SigningKey

Json = Annotated[bool, Option("--json", help="Print JSON for programs.")]
Out = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write a bundle for `sign` and `import`, and publish nothing."),
]
Trust = Annotated[
    list[Path] | None, Option(metavar="KEY.pub", help="Take models that this key signed.")
]
Device = Annotated[
    str | None, Option(metavar="D", help="This device's name. [default: from its hardware]")
]
Groups = Annotated[list[str] | None, Option(metavar="G", help="Join this group.")]
UpdateGroups = Annotated[
    list[str] | None, Option(metavar="G", help="Join this group, and take none of its jobs.")
]
Admin = Annotated[
    list[Path] | None,
    Option(metavar="KEY.pub", help="Let this key change the keys and settings from afar."),
]
Secrets = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A model key, for encrypted releases.")
]
Streams = Annotated[
    list[str] | None,
    Option(metavar="SOURCE=MODEL", help="Run the model on a camera, microphone, file or topic."),
]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a group of options as one argument: a `Group`."""
    parameters = inspect.signature(command).parameters.values()
    groups = {
        p.name: p.annotation for p in parameters if Group in getattr(p.annotation, "__mro__", ())
    }
    members = {name: inspect.signature(kind).parameters for name, kind in groups.items()}
    flat = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for p in parameters
        for member in (members[p.name].values() if p.name in groups else [p])
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        made = {n: kind(**{m: given.pop(m) for m in members[n]}) for n, kind in groups.items()}
        command(**given, **made)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


class Group:
    """The base of a dataclass whose fields are options."""


@dataclass(frozen=True)
class Broker(Group):
    broker: Annotated[
        str | None,
        Option(metavar="URL", help="mqtt, mqtts, ws or wss. [default: mqtt://localhost:1883]"),
    ] = None
    username: Annotated[str | None, Option(metavar="NAME", help="For the broker.")] = None
    password_file: Annotated[Path | None, Option(metavar="FILE", help="Its password.")] = None
    ca_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="A private CA that signed the broker's certificate."),
    ] = None
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML.")] = None

    def settings(self, **more: Any) -> Config:
        return load_config(self.config, self._flags() | more)

    def client(self, **more: Any) -> "Client":
        from modeldrop.fleet.client import Client

        return Client(config=self.config, **self._flags(), **more)

    def _flags(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "config"}


@dataclass(frozen=True)
class To(Group):
    device: Annotated[
        list[str] | None, Option(metavar="D", help="To this device. May be repeated.")
    ] = None
    group: Annotated[
        list[str] | None, Option(metavar="G", help="To this group. May be repeated.")
    ] = None
    all_: Annotated[bool, Option("--all", help="To every device.")] = False

    @property
    def targets(self) -> list[str]:
        named = [*map(group_target, self.group or ()), *map(device_target, self.device or ())]
        if bool(named) == self.all_:
            raise BadParameter("give either --all, or one or more of --device and --group")
        return [check_target(target) for target in dict.fromkeys(named)] or [ALL]


@dataclass(frozen=True)
class Signing(Group):
    key: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|URI",
            help="A private key to sign with. May be repeated. "
            "[default: MODELDROP_KEY, or the setting `key`]",
        ),
    ] = None
    passphrase_file: Annotated[
        Path | None,
        Option(metavar="FILE", envvar="MODELDROP_PASSPHRASE_FILE", help="The key's passphrase."),
    ] = None
    trust: Annotated[
        list[Path] | None,
        Option(metavar="KEY.pub", help="Build on deployments that this key signed, too."),
    ] = None

    def keys(self, config: Config, *, required: bool = False) -> list["SigningKey"]:
        """Those of --key, or else that of MODELDROP_KEY, or else those of the setting `key`."""
        from modeldrop.config.keys import load_private_key

        # Not as the option's `envvar`, which would be split at each space in a path.
        variable = os.environ.get("MODELDROP_KEY")
        names = self.key or ([variable] if variable else config.key)
        if required and not names:
            raise BadParameter("name a private key: --key, MODELDROP_KEY or the setting `key`")
        return [
            load_private_key(name, functools.partial(self._passphrase, name))
            for name in dict.fromkeys(names)
        ]

    def _passphrase(self, key: str) -> str | None:
        if self.passphrase_file:
            return read_secret(self.passphrase_file, "the passphrase")
        from modeldrop.config.keys import key_name

        prompt = f"Passphrase of {key_name(key)}: "
        return getpass.getpass(prompt) if sys.stdin.isatty() else None
