"""A managed device: the daemon, with its keys, its settings and its admins' requests."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from modeldrop.config.admins import load_admins
from modeldrop.config.settings import Config
from modeldrop.device.daemon import Daemon, trusted_keys
from modeldrop.device.management.keys import DeviceKeys, load_chain
from modeldrop.device.management.log_ring import LogRing
from modeldrop.device.management.requests import Requests
from modeldrop.device.management.restart import GroupJobs, Handover
from modeldrop.device.management.settings import DeviceSettings
from modeldrop.protocol import trust
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import request_address, settings_address
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import MAX_ENVELOPE_BYTES
from modeldrop.protocol.status import Managed
from modeldrop.protocol.topics import PROBE_PAYLOAD, Address, Topics, is_name, targets_of
from modeldrop.transport.mqtt.codec import Message


class Management:
    """It builds the daemon, since the stored keys and settings decide what that starts with."""

    def __init__(
        self,
        config: Config,
        device: str,
        state_dir: Path,
        with_credentials: Callable[[Config], Config],
        build: Callable[[Config, trust.Chain], Daemon],
        read_config: Callable[[], Config],
    ) -> None:
        if config.credentials_dir and state_dir.is_relative_to(config.credentials_dir):
            why = "credentials_dir holds the state folder: name a folder with credentials only"
            raise Rejected(Code.BAD_CONFIG, why)
        self._read_config, handover = read_config, Handover.receive()
        self._ring = LogRing(handover.lines, handover.cursor)
        logging.getLogger().addHandler(self._ring)
        chain, problems = load_chain(load_admins(config), state_dir)
        self._settings = DeviceSettings(config, device, state_dir, with_credentials, chain.admins)
        daemon = self.daemon = self._settings.start(lambda c: build(c, chain), handover.trial)
        self._device, self._topics = device, Topics(daemon.host.config.prefix)
        # The keys are subscribed to first, so that a revocation arrives ahead of what it forbids.
        self._keys = DeviceKeys(chain, daemon, state_dir, self._changed)
        self._requests = Requests(daemon, state_dir, self._ring, self._check_start, self._restart)
        self._group_jobs = GroupJobs(daemon, handover.collected)
        self._serving, self._trial = handover.serving, False
        self._next_config: Config | None = None
        self._targets: set[str] = set()
        self._last: tuple[object, str, bytes] | None = None
        self._follow_config()
        self._settings.on_change, self._settings.check_start = self._changed, self._check_start
        daemon.handlers |= dict.fromkeys(("trust", "settings", "requests"), self._arrived)
        daemon.before_stop = self._before_stop
        daemon.presence.problems += problems
        daemon.presence.managed = self._status
        daemon.presence.managed_problems = lambda: self._keys.problems() + self._settings.problems()

    async def run(self) -> None:
        """Until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keys.run())
                group.create_task(self._settings.run(self.daemon, self._restart, self._serving))
                group.create_task(self._group_jobs.resume(self._settings.was_interrupted))
        finally:
            await self._requests.stop()

    def restart_if_due(self) -> None:
        """Call it when the daemon has stopped. If a restart is due, it does not return."""
        if self.daemon.restarting:
            lines, cursor = self._ring.after("")
            Handover(
                trial=self._trial,
                collected=self._group_jobs.collected,
                serving=self._serving,
                lines=tuple(lines),
                cursor=cursor,
            ).restart()

    def _check_start(self) -> None:
        """Raises if the board's own files have been spoiled since the daemon read them."""
        try:
            trusted_keys(config := self._read_config())
            load_admins(config)
        except Rejected as error:
            raise Rejected(error.code, f"the daemon would not start again: {error}") from None

    def _restart(self, config: Config | None = None, trial: bool = False) -> None:
        """`config` is the one that the next run will have, if that is another."""
        if not self.daemon.stopping.is_set():
            models = self.daemon.snapshots().items()
            self._serving = tuple(name for name, m in models if m.installed and not m.load_error)
            self._next_config, self._trial, self.daemon.restarting = config, trial, True
            self.daemon.stopping.set()

    async def _before_stop(self) -> None:
        # What is collected on a broker that we leave would never be run.
        now = self.daemon.host.config
        then = self._next_config or now
        stays = self.daemon.intake.own.endpoint in then.brokers() and then.prefix == now.prefix
        if self.daemon.restarting and stays:
            await self._group_jobs.collect()

    def _changed(self) -> None:
        """A new connection has a will that is up to date, and brings what was refused again."""
        self._follow_config()
        self.daemon.updates.reconnect()

    def _follow_config(self) -> None:
        config, updates = self.daemon.host.config, self.daemon.updates
        self._ring.hide_secrets_of(config)
        targets = set(targets_of(self._device, config.all_groups()))
        updates.subscribe(map(self._topics.settings, sorted(targets - self._targets)))
        updates.unsubscribe(map(self._topics.settings, self._targets - targets))
        self._targets = targets

    def _arrived(self, message: Message, address: Address) -> None:
        kind, name, envelope = address.kind, address.model, message.payload
        # The next version of the keys matches two subscriptions, so it may come twice in a row.
        before, self._last = self._last, (self.daemon.updates.link, message.topic, envelope)
        if envelope == PROBE_PAYLOAD or (kind == "trust" and before == self._last):
            return
        if kind == "trust" and name.isdecimal() and len(name) < 9:
            what = trust.address_of(int(name))
        elif kind == "requests" and is_name(name):
            what = request_address(self._device, name)
        elif kind == "settings":
            what = settings_address(address.target)
        else:
            return
        self.daemon.copies.replaced(what)
        try:
            if message.discarded_bytes:
                raise Rejected(Code.TOO_LARGE, f"a document has at most {MAX_ENVELOPE_BYTES} bytes")
            if not envelope:  # an emptied topic changes nothing
                return
            if kind == "trust":
                self._keys.arrived(int(name), envelope)
                self._settings.follow(self._keys.chain.admins)
            elif kind == "settings":
                self.daemon.copies.shown(self._settings.arrived(address.target, envelope))
            else:
                self._requests.arrived(name, envelope, self._keys.chain.admins)
        except Rejected as error:
            told = self.daemon.events.refused("", address.target, digest_of(envelope), error, what)
            if told and kind == "requests":
                self._requests.refuse(name, error)

    def _status(self) -> Managed:
        chain, settings = self._keys.saved, self._settings
        seen = {t: signed for t, signed in settings.verified.items() if t in self._targets}
        admins = self._keys.chain.admins
        return Managed(
            admins=tuple(admins.keys),
            admin_threshold=admins.threshold,
            trust=chain.version,
            trust_digest=chain.versions[-1].digest if chain.versions else None,
            settings={layer.target: layer.sequence for layer in settings.in_effect},
            settings_seen={target: signed.document.sequence for target, signed in seen.items()},
            settings_problem=settings.problem,
            locked=self.daemon.host.config.locked,
            nonce=self._requests.nonce,
            held=self.daemon.copies.lacking([*seen.values(), *chain.versions]),
        )
