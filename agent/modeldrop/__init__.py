"""Signed model updates and inference jobs over MQTT, for Linux boards.

The names exported here are the whole public API. They load on first use, so that the daemon and
its workers, which share this package, do not pay for them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from modeldrop.version import __version__ as __version__

if TYPE_CHECKING:
    from modeldrop.fleet.broker.device import Device
    from modeldrop.fleet.client import Client
    from modeldrop.fleet.deploy.confirm import DeploymentError, Outcome
    from modeldrop.fleet.inference.codec import Result
    from modeldrop.fleet.progress import Notice
    from modeldrop.fleet.snapshot import Snapshot
    from modeldrop.protocol.errors import ModeldropError, Rejected, Unavailable

__all__ = [
    "Client",
    "DeploymentError",
    "Device",
    "ModeldropError",
    "Notice",
    "Outcome",
    "Rejected",
    "Result",
    "Snapshot",
    "Unavailable",
]
_HOMES = {
    "Client": "fleet.client",
    "DeploymentError": "fleet.deploy.confirm",
    "Device": "fleet.broker.device",
    "ModeldropError": "protocol.errors",
    "Notice": "fleet.progress",
    "Outcome": "fleet.deploy.confirm",
    "Rejected": "protocol.errors",
    "Result": "fleet.inference.codec",
    "Snapshot": "fleet.snapshot",
    "Unavailable": "protocol.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'modeldrop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"modeldrop.{_HOMES[name]}"), name)
