"""The daemon as a process: its log, its signals and its state folder."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from modeldrop import __version__
from modeldrop.config.identity import default_device_id, default_state_dir
from modeldrop.config.settings import Config
from modeldrop.device.daemon import Daemon, trusted_keys
from modeldrop.device.store import claim_folder
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.text import printable
from modeldrop.transport.dialling import check_credentials

log = logging.getLogger(__name__)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def serve(read_config: Callable[[], Config]) -> int:
    """Run until SIGTERM or SIGINT, and return the exit status. SIGHUP reads the config again."""
    config = read_config()
    trusted_keys(config)
    check_credentials(config)
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("modeldrop").setLevel(config.log_level.upper())
    return asyncio.run(_serve(config, read_config))


async def _serve(config: Config, read_config: Callable[[], Config]) -> int:
    loop, status = asyncio.get_running_loop(), 0
    loop.set_default_executor(ThreadPoolExecutor(8))
    device, state_dir = (
        config.device or default_device_id(),
        config.state_dir or default_state_dir(),
    )

    def reload() -> None:
        try:
            daemon.reload(read_config())
        except ModeldropError as error:
            log.error("nothing was reloaded: %s", error, extra={"code": error.code})

    def bug(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # Nobody can come and look at a board that limps on. A restart is an ordinary event.
        nonlocal status
        log.critical("%s", context["message"], exc_info=context.get("exception"))
        status = 1
        daemon.stopping.set()

    with claim_folder(state_dir) as stored:
        daemon = Daemon(config, device, state_dir, stored)
        log.info("modeldrop %s is device %s, with its state in %s", __version__, device, state_dir)
        loop.set_exception_handler(bug)
        loop.add_signal_handler(signal.SIGHUP, reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, daemon.stopping.set)
        # All that exists now lives for ever; a full collection need not walk it between jobs.
        gc.freeze()
        await daemon.run()
    return status
