"""What a command can know of a fleet whose broker it does not reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import Connection
from modeldrop.fleet.broker.view import Scope, View
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.signed import Document
from modeldrop.protocol.trust import FleetKeys

_NO_DEVICES = "the devices' keys, platforms, inputs and outputs were not checked"


@dataclass(frozen=True)
class Base:
    """A bundle that stands for the broker."""

    path: Path
    documents: Sequence[tuple[Document, bytes]]
    """Each with its envelope, oldest first. They are not verified."""
    read_blob: Callable[[str], bytes]


def offline_view(config: Config, base: Base | None, notify: Notify) -> View:
    """It has no devices, and only the documents of `base`."""
    view = View(Connection(config, config.brokers(updates=True)), Scope(), 0)
    if base is None:
        text = (
            f"with no broker, {_NO_DEVICES}, nor whether the version is new and the key is still "
            "trusted. The deployment has no history for `rollback` to go back to, and its "
            "sequence rests on this machine's clock. `--base FILE` builds on an `export`"
        )
        notify(Notice("note", text))
        return view
    for document, envelope in base.documents:
        if isinstance(document, Deployment):
            view.desired.setdefault(document.model, {})[document.target] = envelope
        elif isinstance(document, FleetKeys):
            view.trust[document.version] = envelope
    notify(Notice("note", f"this builds on {base.path} and asks no broker, so {_NO_DEVICES}"))
    return view
