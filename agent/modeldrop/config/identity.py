"""A device's name and state folder, where the config gives none."""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from modeldrop.config.copies import read_copies
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.schema import Name, Versioned

IDENTITY_FILE = "identity.json"
_SERIALS = ("sys/firmware/devicetree/base/serial-number", "sys/devices/soc0/serial_number")


class DeviceIdentity(Versioned):
    device: Name
    marks: dict[str, tuple[str, ...]]
    """Digests of what tells this board from others, by kind."""


def identify(state_dir: Path, root: Path = Path("/")) -> DeviceIdentity:
    """The host name and a digest of the hardware: boards flashed from one image share the rest.

    A name that is stored for this board stays, whatever becomes of its host name and network
    cards. One that came along with an image does not.
    """
    marks, stored = _marks(root), stored_identity(state_dir)
    if stored:
        kind = next((kind for kind in marks if kind in stored.marks), None)
        if kind is None or set(marks[kind]) & set(stored.marks[kind]):
            return DeviceIdentity(device=stored.device, marks=marks | stored.marks)
    # DHCP may change the kernel's host name, but not the file.
    host = _read(root / "etc/hostname").decode(errors="replace") or socket.gethostname()
    host = re.sub(r"[^A-Za-z0-9]+", "-", host.partition(".")[0])[:40].strip("-") or "device"
    best = next(iter(marks.values()), ())
    return DeviceIdentity(device=f"{host}-{_digest(''.join(best).encode())[:8]}", marks=marks)


def stored_identity(state_dir: Path) -> DeviceIdentity | None:
    with contextlib.suppress(Rejected):
        return read_copies(state_dir / IDENTITY_FILE, DeviceIdentity).document
    return None


def default_state_dir() -> Path:
    if folder := os.environ.get("STATE_DIRECTORY"):
        return Path(folder.partition(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "modeldrop"


def _marks(root: Path) -> dict[str, tuple[str, ...]]:
    """Hardware ids, the most distinctive first. All are world-readable, so users agree."""
    cards = [
        card
        for card in root.glob("sys/class/net/*")
        if (card / "device").exists() and _read(card / "addr_assign_type") == b"0"  # burnt in
    ]
    places: dict[str, Iterable[Path]] = {
        "serial": (root / path for path in _SERIALS),
        "network": (card / "address" for card in cards),
        "storage": root.glob("sys/block/mmcblk*/device/cid"),
        "machine": [root / "etc/machine-id"],
    }
    found = {
        kind: sorted({_digest(mark) for mark in map(_read, paths) if mark.strip(b"0:")})
        for kind, paths in places.items()
    }
    return {kind: tuple(digests) for kind, digests in found.items() if digests}


def _digest(mark: bytes) -> str:
    return hashlib.sha256(b"modeldrop " + mark).hexdigest()[:16]


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes().strip(b"\0\n ")
    return b""
