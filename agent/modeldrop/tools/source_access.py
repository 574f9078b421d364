"""What the system service needs for its sources, beyond what the shipped unit allows."""

from pathlib import Path

from modeldrop.config.settings import Config
from modeldrop.device.storage import durable
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.tools.installation import CONFIG, UNIT, USER

DROP_IN = f"systemd/system/{UNIT}.d/sources.conf"
"""Below /etc."""
# For each kind: systemd's name for its devices, their group, and the module that registers them.
_DEVICES = {
    "v4l2": ("char-video4linux", "video", "videodev"),
    "alsa": ("char-alsa", "audio", "snd"),
}
_HEADER = "# Written by `modeldrop enroll` for the sources in its config.\n"
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
"""By the unit's ProtectHome and PrivateTmp."""


def check_files(config: Config) -> None:
    """Raises for a video, a folder or a camera's certificate that the service could not see."""
    addresses = config.source_addresses()
    files = (
        each.place if each.kind == "file" else each.options.get("ca_file") for each in addresses
    )
    for path in map(Path, filter(None, files)):
        if hidden := next(filter(path.resolve().is_relative_to, _HIDDEN), None):
            why = f"the service cannot see {hidden}: move {path} elsewhere, such as below /srv"
            raise Rejected(Code.BAD_CONFIG, why)


def write_drop_in(config: Config, etc: Path) -> None:
    """Or remove it, if no source needs anything."""
    kinds = {address.kind for address in config.source_addresses()}
    unit: list[str] = []
    lines: list[str] = []
    if needed := [access for kind, access in _DEVICES.items() if kind in kinds]:
        lines += ["PrivateDevices=no", "DevicePolicy=closed"]
        for devices, group, module in needed:
            lines += [f"DeviceAllow={devices} rw", f"SupplementaryGroups={group}"]
            # systemd allows only the kinds of device that the kernel knows at the start, and a
            # camera may be plugged in later.
            unit += [f"{key}=modprobe@{module}.service" for key in ("Wants", "After")]
    if config.sources_hold_secrets():
        # Not done at once, since an image may get its users only when it first boots.
        lines.append(f"ExecStartPre=+/bin/chgrp {USER} {CONFIG}")
    path = etc / DROP_IN
    if not lines:
        path.unlink(missing_ok=True)
        return
    durable.make_folder(path.parent)
    text = _HEADER + "".join(f"{line}\n" for line in ("[Unit]", *unit, "[Service]", *lines))
    durable.write_durably(path, text.encode(), path.with_name(".draft"))
