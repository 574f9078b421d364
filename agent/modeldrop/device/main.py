"""The daemon as a process: its log, its signals, its name and its state folder."""

import asyncio
import faulthandler
import gc
import logging
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modeldrop.config.copies import read_copies
from modeldrop.config.identity import IDENTITY_FILE, DeviceIdentity, default_state_dir, identify
from modeldrop.config.settings import Config
from modeldrop.device.daemon import Daemon, trusted_keys
from modeldrop.device.storage.durable import write_copies
from modeldrop.device.storage.store import claim_folder
from modeldrop.device.systemd.journal import start_logging
from modeldrop.device.systemd.notify import Notifier, with_credentials
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.status import Problem
from modeldrop.transport.mqtt.connect import check_credentials
from modeldrop.version import __version__

if TYPE_CHECKING:
    from modeldrop.device.management.manager import Management
    from modeldrop.protocol.trust import Chain

log = logging.getLogger(__name__)


def serve(read_config: Callable[[], Config]) -> int:
    """Run until SIGTERM or SIGINT, and return the exit status. SIGHUP reads the config again."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # The watchdog ends us with SIGABRT, and the log then shows where each thread was.
    faulthandler.enable()
    to_journal = start_logging()
    try:
        config = read_config()
        trusted_keys(config)
        status, management = asyncio.run(_serve(config, read_config))
        if management and not status:
            management.restart_if_due()
        return status
    except ModeldropError as error:
        if not to_journal:
            raise
        log.error("cannot start: %s", error, extra={"code": error.code})
        return 1


async def _serve(
    config: Config, read_config: Callable[[], Config]
) -> tuple[int, "Management | None"]:
    loop, status = asyncio.get_running_loop(), 0
    loop.set_default_executor(ThreadPoolExecutor(8))
    state_dir = config.state_dir or default_state_dir()

    def reload() -> None:
        try:
            daemon.reload(now := read_config())
        except ModeldropError as error:
            return log.error("nothing was reloaded: %s", error, extra={"code": error.code})
        changed = (name for name, value in now if value != getattr(config, name))
        if others := [name for name in changed if name != "trust"]:
            log.warning("a change of %s takes a restart", ", ".join(others))
        return None

    def stop() -> None:
        daemon.restarting = False
        daemon.stopping.set()

    def build(effective: Config, chain: "Chain | None" = None) -> Daemon:
        check_credentials(effective)
        logging.getLogger("modeldrop").setLevel(effective.log_level.upper())
        return Daemon(effective, device, state_dir, stored, chain)

    def bug(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # After a bug the daemon's state is unknown, and nobody can inspect the board.
        # So it exits, and systemd starts it again.
        nonlocal status
        log.critical("%s", context["message"], exc_info=context.get("exception"))
        status = 1
        stop()

    with claim_folder(state_dir) as stored:
        device, problems = (config.device, []) if config.device else _own_name(state_dir)
        management = None
        if config.admin:
            from modeldrop.device.management.manager import Management

            management = Management(config, device, state_dir, with_credentials, build, read_config)
        daemon = management.daemon if management else build(with_credentials(config))
        daemon.presence.problems += problems
        log.info("modeldrop %s is device %s, with its state in %s", __version__, device, state_dir)
        notifier = Notifier.if_supervised(daemon)
        loop.set_exception_handler(bug)
        loop.add_signal_handler(
            signal.SIGHUP, lambda: notifier.reload(reload) if notifier else reload()
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop)
        # All that exists now lives for ever; a full collection need not walk it between jobs.
        gc.freeze()
        async with asyncio.TaskGroup() as group:
            helpers = [group.create_task(part.run()) for part in (notifier, management) if part]
            await daemon.run()
            for task in helpers:
                task.cancel()
    return status, management


def _own_name(state_dir: Path) -> tuple[str, list[Problem]]:
    identity, path = identify(state_dir), state_dir / IDENTITY_FILE
    stored = read_copies(path, DeviceIdentity)
    if identity != stored.document or not stored.in_step:
        try:
            write_copies(path, identity)
        except OSError as error:
            log.warning("cannot store the name: %s", error, extra={"code": Code.DISK_ERROR})
    details = [f"{copy} was damaged or missing" for copy in stored.damaged]
    return identity.device, [Problem(code=Code.DISK_ERROR, detail=detail) for detail in details]
