"""Checks of the keys and the state folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modeldrop.config.admins import load_admins
from modeldrop.config.keys import load_public_key, load_trusted_keys
from modeldrop.config.model_keys import load_model_key
from modeldrop.config.settings import Config
from modeldrop.pool.machine import read_line
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.signing import key_id
from modeldrop.protocol.trust import Chain
from modeldrop.tools.doctor.findings import Finding, failed, ok, size, warning

_ROOM_BYTES = 100 << 20
"""For an update of a typical model beside the two releases that are kept."""


def check_streams(config: Config) -> None:
    """Raises for what the daemon would refuse at its start. Nothing connects."""
    from modeldrop.device.jobs.mqtt_source import MqttJobSource  # only on Linux

    MqttJobSource(config, "doctor", {})


def check_keys(config: Config, state_dir: Path | None = None) -> Finding:
    """With what the admins have added and revoked, as `state_dir` holds it."""
    remedy = "copy KEY.pub from `modeldrop keygen KEY` here, and name it in `trust` or --trust"
    try:
        keys = load_trusted_keys(config.trust)
    except ModeldropError as error:
        return failed("keys", error.message, remedy)
    chain = _stored_chain(config, state_dir) if config.admin and state_dir else None
    if chain:
        keys = chain.release_keys(keys)
    if not keys and config.admin:
        detail = "no release key is trusted yet, or each is revoked, so no model would be taken"
        return warning("keys", detail, "add one with `modeldrop trust --add KEY.pub`")
    if not keys:
        return failed("keys", "no key is trusted, so no model would be taken", remedy)
    basis = f", by version {chain.version} of the fleet's keys" if chain and chain.version else ""
    return ok("keys", f"trusts {', '.join(keys)}{basis}")


def _stored_chain(config: Config, state_dir: Path) -> Chain | None:
    from modeldrop.device.management.keys import load_chain  # only on Linux

    try:
        return load_chain(load_admins(config), state_dir, mend=False)[0]
    except ModeldropError:  # `check_admins` reports it
        return None


def check_admins(config: Config) -> Iterator[Finding]:
    """Those of the board's own config, from which the chain of the fleet's keys starts."""
    if not config.admin:
        return
    try:
        admins = list(dict.fromkeys(key_id(load_public_key(path)) for path in config.admin))
    except ModeldropError as error:
        yield failed("admin keys", error.message, "name each admin's KEY.pub in `admin` or --admin")
        return
    needed = config.admin_threshold
    if needed > len(admins):
        detail = f"{needed} admins must sign, and only {len(admins)} different key(s) are named"
        yield failed("admin keys", detail, "name more of them, or lower admin_threshold")
        return
    yield ok("admin keys", f"the config asks for {needed} of {', '.join(admins)}")
    with contextlib.suppress(ModeldropError):  # `check_keys` reports it
        if len(both := [k for k in load_trusted_keys(config.trust) if k in admins]) >= needed:
            yield warning(
                "admin keys",
                f"{', '.join(both)} also signs releases, so its thief could lock you out",
                "make a key for admins alone, and keep it off the machines that push",
            )


def check_model_keys(config: Config) -> Iterator[Finding]:
    for path in config.secret:
        if (folder := os.environ.get("CREDENTIALS_DIRECTORY")) and not os.access(path, os.R_OK):
            path = Path(folder, f"broker_{path.name}")  # the service's copy of a file of root's
        try:
            yield ok("model key", f"holds {load_model_key(path).id}")
        except ModeldropError as error:
            remedy = "copy the file from `modeldrop keygen --secret`; for the service, use sudo"
            yield failed("model key", error.message, remedy)


def check_state_folder(folder: Path, config: Config) -> Iterator[Finding]:
    """It takes no lock and leaves no file: a daemon may be starting."""
    nearest = next(p for p in (folder, *folder.parents) if os.path.lexists(p))
    try:
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        yield failed(
            "state folder",
            f"cannot write in {nearest}: {error.strerror}",
            "make it a folder that the daemon's user may write, or set state_dir; "
            "to check the system service, use sudo",
        )
    else:
        yield _check_mount(folder, nearest)
    if nearest.is_dir():
        yield _check_space(shutil.disk_usage(nearest).free, config.limits.min_free_bytes)


def _check_mount(folder: Path, nearest: Path) -> Finding:
    if _file_system(nearest) in ("tmpfs", "ramfs"):
        return warning(
            "state folder",
            f"{folder} is in memory, so every boot starts with no model",
            "put it on a disk",
        )
    if os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        return warning(
            "state folder",
            f"{folder} is mounted noexec, so TVM variants cannot load",
            "mount it with `exec`",
        )
    return ok("state folder", f"{folder} {'is writable' if nearest == folder else 'can be made'}")


def _check_space(free: int, reserve: int) -> Finding:
    detail = f"{size(free)} free, of which min_free_bytes reserves {size(reserve)}"
    remedy = "free some space: an update needs room for the whole new release"
    if free <= reserve:
        return failed("free space", detail, remedy)
    if free < reserve + _ROOM_BYTES:
        return warning("free space", detail, remedy)
    return ok("free space", size(free))


def _file_system(path: Path) -> str | None:
    number = path.stat().st_dev
    for line in read_line(Path("/proc/self/mountinfo")).splitlines():
        if line.split()[2] == f"{os.major(number)}:{os.minor(number)}":
            return line.partition(" - ")[2].split()[0]
    return None
