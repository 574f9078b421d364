"""A device's copy of the fleet's keys: walking the chain of versions, and storing it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from modeldrop.aio import wait_for
from modeldrop.config.copies import read_copies
from modeldrop.device.daemon import Daemon
from modeldrop.device.storage.durable import on_disk, write_copies
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.schema import Versioned, digest_of
from modeldrop.protocol.signing import peek_document
from modeldrop.protocol.status import Problem
from modeldrop.protocol.topics import Topics
from modeldrop.protocol.trust import Admins, Chain, FleetKeys, address_of

log = logging.getLogger(__name__)

TRUST_FILE = "trust.json"
_MAX_EARLY = 64
_GAP_S = 3.0
"""Retained messages come in any order, so a missing version gets this long to arrive."""
_SAVE_RETRY_S = 30.0


class StoredTrust(Versioned):
    versions: dict[int, str] = {}
    """The envelopes, which are verified again at each start."""


def load_chain(
    anchor: Admins, state_dir: Path, *, mend: bool = True
) -> tuple[Chain, list[Problem]]:
    """Blocks. Other admins in the config start a new chain, which is how a board is taken back."""
    copies = read_copies(state_dir / TRUST_FILE, StoredTrust)
    versions = copies.document.versions if copies.document else {}
    chain = Chain(anchor, passed=min(versions, default=1) - 1)
    chain = chain.walk((version, envelope.encode()) for version, envelope in versions.items())
    if versions and not chain.versions:
        log.warning("the admins in the config did not sign the stored keys, so those are dropped")
        chain = Chain(anchor)
    elif mend and versions and not copies.in_step:
        with contextlib.suppress(OSError):
            write_copies(state_dir / TRUST_FILE, StoredTrust(versions=versions))
    lost = "" if copies.document else ", so revocations are unknown until the broker sends them"
    details = [f"{copy} was damaged or missing{lost}" for copy in copies.damaged[:1]]
    return chain, [Problem(code=Code.DISK_ERROR, detail=detail) for detail in details]


class DeviceKeys:
    """A new version takes effect at once. It is reported when it is on disk."""

    def __init__(
        self, chain: Chain, daemon: Daemon, state_dir: Path, on_change: Callable[[], None]
    ) -> None:
        self.chain = self.saved = chain
        self._daemon, self._path, self._on_change = daemon, state_dir / TRUST_FILE, on_change
        self._topics = Topics(daemon.host.config.prefix)
        self._early: dict[int, bytes] = {}
        self._unreported: set[int] = set()
        self._unsaved: Problem | None = None
        self._due = asyncio.Event()
        # The exact topic is for brokers whose wildcards bring no retained messages.
        self._next = self._topics.trust(chain.next_version)
        daemon.updates.subscribe([self._topics.trust("+"), self._next])

    def problems(self) -> list[Problem]:
        return [self._unsaved] if self._unsaved else []

    def arrived(self, version: int, envelope: bytes) -> None:
        before = self.chain
        if version > before.next_version:
            if self._early.get(version) != envelope:
                self._unreported.add(version)
            self._early[version] = envelope
            if len(self._early) > _MAX_EARLY:
                del self._early[max(self._early)]
        else:
            self._take(version, envelope)
        while waiting := self._early.pop(self.chain.next_version, None):
            self._take(self.chain.next_version, waiting)
        if self.chain.versions != before.versions:
            self._daemon.follow(self.chain)
        if (topic := self._topics.trust(self.chain.next_version)) != self._next:
            self._daemon.updates.unsubscribe([self._next])
            self._daemon.updates.subscribe([topic])
            self._next = topic
        self._due.set()

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            self._due.clear()
            if self.saved.versions != self.chain.versions:
                await self._save()
            self._unreported &= self._early.keys()
            retry_s = _SAVE_RETRY_S if self._unsaved else None
            await wait_for(self._due, _GAP_S if self._unreported else retry_s)
            if not self._due.is_set():
                for version in sorted(self._unreported):
                    self._take(version, self._early[version])
                self._unreported.clear()

    def _take(self, version: int, envelope: bytes) -> None:
        chain, copies = self.chain, self._daemon.copies
        known = next((s for s in chain.versions if s.document.version == version), None)
        first = chain.versions[0].document.version if chain.versions else chain.anchor.since
        try:
            if known and peek_document(FleetKeys, envelope) == known.document:
                copies.shown(known)
            elif version >= first:
                self.chain = chain.with_version(version, envelope)
                copies.shown(self.chain.versions[-1])
        except Rejected as error:
            self.chain = chain.passing_over(version, envelope)
            self._daemon.events.refused("", "", digest_of(envelope), error, address_of(version))

    async def _save(self) -> None:
        chain = self.chain
        stored = StoredTrust(versions={n: e.decode() for n, e in chain.envelopes().items()})
        try:
            await on_disk(lambda: write_copies(self._path, stored))
        except Unavailable as error:
            why = f"{address_of(chain.version)} is in effect, and a restart would lose it: {error}"
            if not self._unsaved:
                self._daemon.events.managed("trust", why, error.code, sequence=chain.version)
                self._on_change()
            self._unsaved = Problem(code=error.code, detail=why)
            return
        self.saved, self._unsaved = chain, None
        took = f"{address_of(chain.version)} is in effect"
        self._daemon.events.managed("trust", took, sequence=chain.version)
        self._on_change()
