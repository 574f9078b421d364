"""What a reader may touch: the programs that it runs on, and its own source."""

import os
import sys
from pathlib import Path

from modeldrop.reader.messages import Open
from modeldrop.worker import sandbox

_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/proc/cpuinfo", "/sys/devices/system/cpu")
_NAMES = ("hosts", "host.conf", "resolv.conf", "nsswitch.conf", "gai.conf", "services", "gnutls")
_PACKAGE = str(Path(__file__).parents[1])
_ALSA_DATA = "/usr/share/alsa"


def confine(request: Open, ca_file: str | None) -> None:
    """Call it before any thread starts. It does nothing on a kernel without Landlock."""
    sandbox.forbid_reading(sandbox.CREDENTIALS, *request["secrets"])
    kind, place = request["kind"], request["place"]
    readable = [*_SYSTEM, "/dev/urandom", "/dev/full", *sys.path, _PACKAGE]
    writable = ["/dev/null"]
    if kind in ("rtsp", "http"):
        readable += [*(f"/etc/{name}" for name in _NAMES), *filter(None, [ca_file])]
    elif kind == "alsa":
        # The ALSA library in PyAV's wheel would look in the folder where it was built.
        folder = os.environ.setdefault("ALSA_CONFIG_DIR", _ALSA_DATA)
        os.environ.setdefault("ALSA_CONFIG_UCM2", f"{_ALSA_DATA}/ucm2")
        readable += [folder, "/etc/asound.conf", "/etc/alsa", "/etc/group", "/etc/nsswitch.conf"]
        writable.append("/dev/snd")
    else:
        (writable if kind == "v4l2" else readable).append(place)
    existing = [path for path in readable if path and Path(path).is_absolute()]
    sandbox.allow_only(existing, writable, network=kind in ("rtsp", "http"))
