"""Who a fleet's admins are, and whether the keys at hand are enough of them."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from modeldrop.config.admins import load_admins
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.keys import offered_versions
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import NOT_MANAGED
from modeldrop.protocol.signed import Document
from modeldrop.protocol.signing import SigningKey, key_id, sign
from modeldrop.protocol.status import Managed
from modeldrop.protocol.text import some_names
from modeldrop.protocol.topics import ALL
from modeldrop.protocol.trust import Admins, Chain

NAME_THE_ADMINS = "name the admins of the boards' config with --admin KEY.pub, or as `admin`"


def managed(devices: Iterable[Device]) -> dict[str, Managed]:
    return {d.name: d.status.managed for d in devices if d.status and d.status.managed}


@dataclass(frozen=True)
class Authority:
    """The chain starts from the config's `admin`, or else from the keys that are to sign."""

    keys: tuple[SigningKey, ...]
    chain: Chain
    reports: dict[str, Managed]
    is_configured: bool

    @classmethod
    def read(cls, view: View, keys: Sequence[SigningKey]) -> Self:
        """Make the view with `trust=True`."""
        config, reports = view.connection.config, managed(view.addressed(ALL))
        # A command may be given release keys too, and what those signed must not be built on.
        named = {name for report in reports.values() for name in report.admins}
        given = [key.public_key() for key in keys]
        anchor = Admins.of([key for key in given if key_id(key) in named] or given, 1)
        chain = Chain(load_admins(config) if config.admin else anchor).walk(offered_versions(view))
        return cls(tuple(keys), chain, reports, bool(config.admin))

    @property
    def ids(self) -> set[str]:
        return {key_id(key.public_key()) for key in self.keys}

    def verifies(self, entry: Entry) -> bool:
        with contextlib.suppress(Rejected):
            self.chain.admins.verify(type(entry.document), entry.envelope, entry.address)
            return True
        return False

    def sign(self, document: Document, admins: Iterable[str] = ()) -> bytes:
        """With the keys that are admins, here or on a device, or among `admins`."""
        named = {*self.chain.admins.keys, *admins}
        named.update(name for report in self.reports.values() for name in report.admins)
        return sign(document, *(key for key in self.keys if key_id(key.public_key()) in named))

    def check_enough(self, devices: Sequence[Device], ahead: bool, flag: str = "--ahead") -> None:
        """Raises if no device would obey these keys. `ahead` allows for boards that are to come."""
        reports = managed(devices)
        if devices and not (reports or ahead):
            names = some_names([device.name for device in devices])
            raise Rejected(
                Code.NOT_MANAGED,
                f"nothing was published, as each of these is {NOT_MANAGED}: {names}. To publish "
                f"for boards that are still to come, give {flag}",
            )
        rules = [(report.admins, report.admin_threshold) for report in reports.values()]
        if self.chain.versions or not rules:
            rules = [(tuple(self.chain.admins.keys), self.chain.admins.threshold)]
        if not any(len(self.ids.intersection(admins)) >= needed for admins, needed in rules):
            raise too_few(self.ids, *rules[0])


def too_few(ids: set[str], admins: Sequence[str], needed: int, who: str = "admins") -> Rejected:
    have = len(ids.intersection(admins))
    return Rejected(
        Code.TOO_FEW_SIGNATURES if have else Code.UNTRUSTED_KEY,
        f"nothing was sent: {needed} of the {who} ({', '.join(admins)}) must sign, and the keys "
        f"given ({', '.join(sorted(ids))}) are {have} of them. Repeat --key for each",
    )
