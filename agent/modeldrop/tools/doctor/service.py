"""Checks of the system service."""

import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from modeldrop.config.settings import Config
from modeldrop.tools.doctor.findings import Finding, failed, ok, warning
from modeldrop.tools.installation import CONFIG, STATE_DIR, USER

_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # ProtectHome and PrivateTmp


def check_unit(facts: Mapping[str, str]) -> Finding:
    if facts["LoadState"] != "loaded":
        return failed(
            "service",
            f"the unit is {facts['LoadState']}",
            "install the package, or `systemctl unmask modeldrop`",
        )
    if facts["ActiveState"] not in ("active", "reloading"):
        return failed(
            "service",
            f"it is {facts['ActiveState']} ({facts['SubState']})",
            "`systemctl start modeldrop`; `journalctl -u modeldrop -n 20` says why it ended",
        )
    if facts["UnitFileState"] != "enabled":
        return warning("service", "it will not start at boot", "`systemctl enable modeldrop`")
    return ok("service", facts["StatusText"])


def check_access(config: Config, state_dir: Path) -> Iterator[Finding]:
    """Run as root, who can read what the service cannot."""
    # Neither loads on a workstation.
    import pwd

    from modeldrop.device.systemd.notify import CREDENTIALS

    try:
        user = pwd.getpwnam(USER)
    except KeyError:
        yield failed("service", f"there is no user {USER}", "run `systemd-sysusers`")
        return

    def may(right: str, path: Path) -> bool:
        test = ["test", right, str(path)]
        done = subprocess.run(test, user=user.pw_uid, group=user.pw_gid, extra_groups=[])
        return not done.returncode and not any(map(path.resolve().is_relative_to, _HIDDEN))

    paths = [CONFIG, config.ca_file, config.cert_file, config.mirror_ca_file]
    paths += [*(entry.key for entry in config.trust), *config.admin]
    paths += [*config.secret, *(stream.password_file for stream in config.streams)]
    credentials = CONFIG.parent / "credentials"  # systemd hands these to the service
    paths += [
        getattr(config, setting)
        for setting, name in CREDENTIALS.items()
        if not (credentials / name).exists()
    ]
    for path in paths:
        if path and path.parent != credentials and path.exists() and not may("-r", path):
            yield failed(
                "service",
                f"the service may not read {path}",
                "`modeldrop enroll` puts each file in its place, with the right mode",
            )
    # systemd itself makes the usual folder, and corrects its owner.
    if state_dir != STATE_DIR and not may("-w", state_dir):
        yield failed(
            "service",
            f"the service may not write {state_dir}",
            f"make that folder, `chown {USER}:` it, and add it to the unit's ReadWritePaths=",
        )
