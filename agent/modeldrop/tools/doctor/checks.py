"""Every check, in order. One that fails skips only those that build on it."""

import os
from collections.abc import Callable, Iterator

from modeldrop import aio, system
from modeldrop.config.identity import default_state_dir, identify
from modeldrop.config.settings import Config
from modeldrop.config.stored_settings import stored_settings
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.redaction import redacted
from modeldrop.tools import installation
from modeldrop.tools.doctor import files, hardware, kernel, service
from modeldrop.tools.doctor.broker import check_brokers
from modeldrop.tools.doctor.findings import Finding, failed, ok, unproved
from modeldrop.worker import sandbox


def run_checks(
    read_config: Callable[[], Config],
    *,
    is_service: bool,
    operator: Config | None = None,
    in_daemon: bool = False,
) -> Iterator[Finding]:
    """`is_service` says that the config is the system service's.

    `in_daemon` says that it is the one that our parent runs with, and that the sources are in use.
    """
    for found in _checks(read_config, is_service, operator, in_daemon):
        yield found._replace(
            detail=redacted(found.detail), remedy=found.remedy and redacted(found.remedy)
        )


def _checks(
    read_config: Callable[[], Config], is_service: bool, operator: Config | None, in_daemon: bool
) -> Iterator[Finding]:
    try:
        config = read_config()
        state_dir = config.state_dir or (
            installation.STATE_DIR if is_service else default_state_dir()
        )
        if not in_daemon:
            config = stored_settings(config, state_dir)
        if system.IS_LINUX:
            files.check_streams(config)
    except ModeldropError as error:
        yield failed("config", error.message, "correct that setting, then run doctor again")
        config = None
    if config:
        device = config.device or identify(state_dir).device
        groups = f", in {', '.join(config.all_groups())}" if config.all_groups() else ""
        yield ok("config", f"this is device {device}{groups}")
        if system.IS_LINUX or config.trust:
            yield files.check_keys(config, state_dir if system.IS_LINUX else None)
        yield from files.check_admins(config)
        yield from files.check_model_keys(config)
        if system.IS_LINUX:
            if is_service and os.geteuid() == 0:
                yield from service.check_access(config, state_dir)
            yield from files.check_state_folder(state_dir, config)
    yield hardware.check_clock(config)
    if config:
        yield from aio.run(check_brokers(config, device, operator))
    yield from aio.run(hardware.check_runtimes(config))
    if not system.IS_LINUX:
        yield ok("system", f"{system.name()} is a workstation, so a board's checks are left out")
        return
    has_sources = config and any(stream.source for stream in config.streams)
    if has_sources and in_daemon:
        why = "not opened, since a camera may serve only one reader, and the daemon is that one"
        yield unproved("source", why, "`modeldrop status` shows how each source fares")
    elif config and has_sources:
        from modeldrop.tools.doctor.sources import check_sources

        yield from aio.run(check_sources(config))
    yield from hardware.check_cpu()
    yield kernel.check_memory_cgroup()
    yield kernel.check_landlock(sandbox.has_landlock())
    if is_service and installation.has_systemd():
        yield service.check_unit(installation.unit_facts())
