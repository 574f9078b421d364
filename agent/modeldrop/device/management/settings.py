"""A device's signed settings: which it has seen, which are in effect, and trying new ones."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from modeldrop.aio import wait_for
from modeldrop.config.copies import read_copies
from modeldrop.config.loading import read_secret
from modeldrop.config.overlay import addressed_to, overlaid
from modeldrop.config.settings import Config
from modeldrop.config.stored_settings import SETTINGS_FILE, StoredSettings
from modeldrop.device.daemon import Daemon
from modeldrop.device.jobs.mqtt_source import check_streams
from modeldrop.device.management import moving
from modeldrop.device.storage.durable import on_disk, write_copies
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.management import Settings, settings_address
from modeldrop.protocol.redaction import redacted
from modeldrop.protocol.signed import Signed
from modeldrop.protocol.status import Problem
from modeldrop.protocol.trust import Admins
from modeldrop.transport.mqtt.connect import check_credentials

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
_GATHER_S = 0.2
"""The settings of several targets, which arrive together, are applied together."""
_RETRY_S = 30.0
_INTERRUPTED = f"the daemon or the board went down {MAX_ATTEMPTS} times while it tried them"

Layers = tuple[Settings, ...]


class DeviceSettings:
    """The newest settings of each of its targets are applied together, or not at all.

    Those that need a restart are a trial in the new process. The disk names them as good only
    after it, so a start after a crash or a power cut has the last good ones.
    """

    def __init__(
        self,
        base: Config,
        device: str,
        state_dir: Path,
        with_credentials: Callable[[Config], Config],
        admins: Admins,
    ) -> None:
        self.problem: Problem | None = None
        """Why the settings that it has seen are not in effect."""
        self.verified: dict[str, Signed[Settings]] = {}
        """Those that it has seen and that today's admins signed, by target."""
        self.on_change: Callable[[], None] = lambda: None
        self.check_start: Callable[[], None] = lambda: None
        """Raises if the daemon would not come back from a restart."""
        self._base, self._device, self._path = base, device, state_dir / SETTINGS_FILE
        self._with_credentials, self._admins = with_credentials, Admins({}, 1)
        copies = read_copies(self._path, StoredSettings)
        self._stored = copies.document or StoredSettings()
        self._saved = self._stored if copies.in_step or not copies.damaged else None
        self._seen = dict(self._stored.seen)
        self.in_effect: Layers = ()
        self._on_trial = False
        self.was_interrupted = bool(self._stored.attempts and not self._stored.failure)
        """Whether the last run left a trial with no verdict."""
        self._due = asyncio.Event()
        self.follow(admins)

    def start(self, build: Callable[[Config], Daemon], trial: bool) -> Daemon:
        """Build the daemon on the first of the trial's, the good and no settings that works."""
        if trial:
            try:
                with _refusing_odd_values():
                    daemon = build(self._config_of(self._stored.tried))
            except ModeldropError as error:
                self._stored = self._changed(failure=_problem(error))
            else:
                self.in_effect, self._on_trial = self._stored.good, True
                self.was_interrupted = False
                return daemon
        if not self._stored.good:
            return build(self._config_of(()))
        try:
            with _refusing_odd_values():
                daemon = build(self._config_of(self._stored.good, skip_locked=True))
        except ModeldropError as error:
            log.error("the stored settings are left out: %s", error, extra={"code": error.code})
            return build(self._config_of(()))
        self.in_effect = self._stored.good
        return daemon

    def arrived(self, target: str, envelope: bytes) -> Signed[Settings]:
        """Raises unless they are genuine, and no older than the last."""
        new = self._admins.verify(Settings, envelope, settings_address(target))
        old = self.verified.get(target)
        if old and new.order_key < old.order_key:
            sequence = new.document.sequence
            raise Rejected(Code.STALE, f"sequence {sequence} is older than one already seen")
        if not old or new.order_key > old.order_key or set(new.signers) > set(old.signers):
            self._seen[target], self.verified[target] = envelope.decode(), new
            if not old or new.digest != old.digest:
                self.problem = None
            self._due.set()
        return new

    def follow(self, admins: Admins) -> None:
        """What a removed admin signed stays in effect, but no longer uses up sequences."""
        before = self._admins
        if admins.keys.keys() == before.keys.keys() and admins.threshold == before.threshold:
            return
        self.verified, self._admins = {}, admins
        for target, envelope in self._seen.items():
            with contextlib.suppress(Rejected):
                address = settings_address(target)
                self.verified[target] = admins.verify(Settings, envelope.encode(), address)
        self._due.set()

    def problems(self) -> list[Problem]:
        orphans = (s for s in self.in_effect if s.values and s.target not in self.verified)
        why = "are in effect, and were signed by an admin who is removed: run `configure` again"
        return [Problem(code=Code.KEY_REVOKED, detail=f"{s.address()} {why}") for s in orphans]

    async def run(
        self, daemon: Daemon, restart: Callable[[Config, bool], None], served: Collection[str]
    ) -> None:
        """Until cancelled. `restart` takes the next run's config, and whether that is a trial.

        `served` names the models that took jobs in the last run.
        """
        if self._on_trial and not await self._passes_trial(daemon, served):
            return restart(self._last_good(), False)
        may_pass = was_offline = False

        def retry_once_connected() -> None:
            if may_pass and was_offline and daemon.updates.link:
                self._due.set()

        daemon.listeners.append(retry_once_connected)
        while True:
            await asyncio.sleep(_GATHER_S)
            self._due.clear()
            may_pass, was_offline = False, not daemon.updates.link
            try:
                if config := await self._apply(daemon):
                    return restart(config, True)
                self.problem = None
            except ModeldropError as error:
                was_offline |= not daemon.updates.link
                may_pass = was_offline or error.code in (Code.NO_SPACE, Code.DISK_ERROR)
                if not self._due.is_set() and self.problem != _problem(error):
                    self.problem = _problem(error)
                    why = f"the new settings are not in effect: {error}"
                    daemon.events.managed("settings", why, error.code)
            daemon.presence.status.changed()
            await wait_for(self._due, _RETRY_S if may_pass else None)

    async def _apply(self, daemon: Daemon) -> Config | None:
        """Gives the config to restart with, if the settings need a restart."""
        await self._save(seen=dict(self._seen))
        known = {s.target: s for s in self._stored.good}
        known |= {target: signed.document for target, signed in self.verified.items()}
        with _refusing_odd_values():
            wanted, stored = tuple(addressed_to(self._base, self._device, known)), self._stored
            config = self._config_of(wanted)
        if wanted == self.in_effect or daemon.stopping.is_set():
            return None
        attempts = stored.attempts if wanted == stored.tried else 0
        if attempts and stored.failure:
            raise Rejected(stored.failure.code, stored.failure.detail)
        if attempts >= MAX_ATTEMPTS:
            raise Rejected(Code.KEEPS_RESTARTING, _INTERRUPTED)
        with _refusing_odd_values():
            _check_usable(config)
        if needs_restart := daemon.needs_restart_for(config):
            self.check_start()
            daemon.presence.status.changed()
            link = daemon.updates.link
            try:
                with _refusing_odd_values():
                    await moving.check_brokers(daemon, config)
            except ModeldropError as error:
                # Without a network, as after a power cut, the settings are not to blame.
                if link and daemon.updates.link:
                    await self._save(tried=wanted, attempts=attempts + 1, failure=_problem(error))
                raise
            if self._due.is_set():  # newer settings may have taken these back
                return None
        await self._save(tried=wanted, attempts=attempts + 1, failure=None)
        if needs_restart:
            return config
        if not daemon.stopping.is_set():
            daemon.reconfigure(config)
            await self._commit(daemon)
        return None

    async def _passes_trial(self, daemon: Daemon, served: Collection[str]) -> bool:
        before = self._last_good()
        try:
            await moving.hear_own_probe(daemon)
            await moving.load_again(daemon, served)
            await self._commit(daemon)
        except ModeldropError as error:
            undone = Problem(code=error.code, detail=f"they were tried and undone: {error}")
            log.warning("going back to the last good settings: %s", error)
            with contextlib.suppress(Unavailable):
                await self._save(failure=undone)
            return False
        await moving.leave_notice(daemon, before)
        return True

    async def _commit(self, daemon: Daemon) -> None:
        await self._save(good=self._stored.tried, tried=(), attempts=0)
        self.in_effect = self._stored.good
        names = ", ".join(layer.target for layer in self.in_effect)
        daemon.events.managed("settings", f"the settings of {names} are in effect")
        self.on_change()

    def _last_good(self) -> Config:
        with contextlib.suppress(Rejected), _refusing_odd_values():
            return self._config_of(self._stored.good, skip_locked=True)
        return self._config_of(())

    def _config_of(self, layers: Sequence[Settings], skip_locked: bool = False) -> Config:
        return self._with_credentials(overlaid(self._base, layers, skip_locked=skip_locked))

    def _changed(self, **changes: Any) -> StoredSettings:
        return self._stored.model_copy(update=changes)

    async def _save(self, **changes: Any) -> None:
        if (stored := self._changed(**changes)) != self._saved:
            await on_disk(lambda: write_copies(self._path, stored))
        self._stored = self._saved = stored


@contextlib.contextmanager
def _refusing_odd_values() -> Iterator[None]:
    """A library may raise anything for a value that the schema lets through.

    The settings are on disk by then, so the daemon would fail in the same way at every start.
    """
    try:
        yield
    except ModeldropError:
        raise
    except Exception as error:
        why = redacted(f"a value cannot be used: {type(error).__name__}: {error}")
        raise Rejected(Code.BAD_CONFIG, why) from None


def _check_usable(config: Config) -> None:
    check_credentials(config)
    check_streams(config)
    for file in filter(None, (stream.password_file for stream in config.streams)):
        read_secret(file, "a camera's password")


def _problem(error: ModeldropError) -> Problem:
    return Problem(code=error.code, detail=error.message[:2000])
