"""Where the system service keeps its files, and what systemd says of it."""

import subprocess
from pathlib import Path

from modeldrop.protocol.errors import Code, Rejected

UNIT, USER = "modeldrop.service", "modeldrop"
CONFIG = Path("/etc/modeldrop/modeldrop.toml")
STATE_DIR = Path("/var/lib/modeldrop")


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def unit_facts() -> dict[str, str]:
    names = "LoadState,ActiveState,SubState,UnitFileState,StatusText"
    lines = systemctl("show", f"--property={names}").splitlines()
    return dict(line.partition("=")[::2] for line in lines)


def systemctl(*arguments: str) -> str:
    """systemd bounds the wait."""
    done = subprocess.run(["systemctl", *arguments, UNIT], capture_output=True, text=True)
    if done.returncode:
        raise Rejected(
            Code.BAD_CONFIG,
            f"`systemctl {arguments[0]}` failed: {done.stderr.strip()}\n"
            "`journalctl -u modeldrop -n 20` may say why",
        )
    return done.stdout
