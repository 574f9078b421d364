"""One model's state, kept the same in memory and on disk."""

import asyncio
import logging
from collections.abc import Callable

from modeldrop.aio import uninterrupted
from modeldrop.device.model.state import Attempt, ModelState
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.store import Store
from modeldrop.protocol.errors import Unavailable

log = logging.getLogger(__name__)

Change = Callable[[ModelState], ModelState]


class Ledger:
    def __init__(self, model: str, store: Store, announce: Callable[[Attempt], None]) -> None:
        self.model, self.store, self.announce = model, store, announce
        self.state = store.read_state()
        self.unsaved: Unavailable | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._lock = asyncio.Lock()

    async def commit(self, change: Change) -> None:
        """Make a change that must not take effect unless it is on disk."""
        await uninterrupted(self._apply(change, must_save=True))

    async def record(self, change: Change) -> None:
        """Make a change that a failing disk must not prevent, such as a rollback."""
        await uninterrupted(self._apply(change, must_save=False))

    async def _apply(self, change: Change, must_save: bool) -> None:
        async with self._lock:
            state = change(self.state)
            if state == self.state and not self.unsaved:
                return
            try:
                await on_disk(lambda: self.store.write_state(state))
                self.unsaved = None
            except Unavailable as error:
                if must_save:
                    raise
                if not self.unsaved:
                    fields = {"model": self.model, "code": error.code}
                    log.error("%s: %s", self.model, error, extra=fields)
                self.unsaved = error
                if state == self.state:
                    return
            self.state = state
        self.on_change()
