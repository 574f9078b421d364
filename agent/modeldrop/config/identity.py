"""A device's name and state folder, where the config gives none."""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path


def default_device_id(root: Path = Path("/")) -> str:
    """The host name and a digest of the hardware: boards flashed from one image share the rest."""
    host = re.sub(r"[^A-Za-z0-9-]+", "-", socket.gethostname().partition(".")[0]).strip("-")
    return f"{host[:40] or 'device'}-{hashlib.sha256(next(_marks(root), b'')).hexdigest()[:8]}"


def default_state_dir() -> Path:
    if folder := os.environ.get("STATE_DIRECTORY"):
        return Path(folder.partition(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "modeldrop"


def _marks(root: Path) -> Iterator[bytes]:
    burnt_in = [
        card / "address"
        for card in sorted((root / "sys/class/net").glob("*"))
        if (card / "device").exists() and _read(card / "addr_assign_type") == b"0"
    ]
    serial = root / "sys/firmware/devicetree/base/serial-number"
    for path in (serial, *burnt_in, root / "etc/machine-id"):
        if (mark := _read(path)).strip(b"0:"):
            yield mark


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes().strip(b"\0\n ")
    return b""
