"""Whether updates must wait, for `hold_updates` or for `update_window`."""

import asyncio
import time
from collections.abc import Callable

from modeldrop.config.settings import Config
from modeldrop.config.window import DailyWindow
from modeldrop.protocol.clock import wall_time

CLOCK_WAIT_S = 60.0
"""The time that NTP gets after a start. If the clock is still unset then, no window applies."""
_CHECK_S = 5.0


def reason_to_hold(config: Config, now: float | None, uptime_s: float) -> str | None:
    """`now` is Unix time, or None while the clock is unset."""
    if config.hold_updates:
        return "it holds updates, since hold_updates is set"
    if not (window := config.update_window):
        return None
    if now is None:
        waits = uptime_s < CLOCK_WAIT_S
        return "it waits for its clock to be set, since it has an update_window" if waits else None
    local = time.localtime(now)
    if DailyWindow.parse(window).contains(60 * local.tm_hour + local.tm_min):
        return None
    return f"it waits for its update_window, {window} {local.tm_zone}"


class UpdateHold:
    """While there is a window it reads the clock often, since that may be set at any time."""

    def __init__(self, config: Config, on_change: Callable[[], None]) -> None:
        self._on_change, self._started = on_change, time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self.reason: str | None = None
        self.follow(config)

    def follow(self, config: Config) -> None:
        self.reason = reason_to_hold(config, wall_time(), time.monotonic() - self._started)
        if self._timer:
            self._timer.cancel()
        if config.update_window:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_S, self._check, config)

    def _check(self, config: Config) -> None:
        before = self.reason
        self.follow(config)
        if self.reason != before:
            self._on_change()
