"""What can be told about a document's signatures from the public keys at hand. No I/O."""

import contextlib
from collections.abc import Iterable

from modeldrop.fleet.bundle.documents import Entry
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.signing import TrustedKeys, verify
from modeldrop.protocol.trust import Admins, FleetKeys


class Verifier:
    """Holds the operator's public keys, and the versions of the fleet's keys that it was given.

    Boards may trust keys of their own config too. So a document under an unknown key is neither
    verified nor wrong.
    """

    def __init__(self, own: TrustedKeys, admins: Admins | None) -> None:
        self._own, self._anchor = own, admins
        self._versions: dict[int, FleetKeys] = {}
        self._keys, self._revoked = dict(own), set[str]()

    def learn(self, entries: Iterable[Entry]) -> None:
        """Take the versions of the fleet's keys that are not wrong. The first of a number stays."""
        versions = [(e.document, e) for e in entries if isinstance(e.document, FleetKeys)]
        for document, entry in sorted(versions, key=lambda pair: pair[0].version):
            with contextlib.suppress(Rejected):
                self.verifies(entry)
                self._versions.setdefault(document.version, document)
        if self._versions:
            self._revoked = {name for each in self._versions.values() for name in each.revoked}
            self._keys = self._versions[max(self._versions)].release_keys(self._own, self._revoked)

    def verifies(self, entry: Entry) -> bool:
        """False if the keys at hand cannot tell. Raises if they show that it is wrong."""
        if not entry.key_ids:
            raise Rejected(Code.UNSIGNED, "nobody has signed it: add a signature with `sign`")
        if isinstance(entry.document, FleetKeys):
            return self._verifies_keys(entry, entry.document)
        if isinstance(entry.document, Settings):
            return self._verifies_settings(entry)
        return self._verifies_deployment(entry, entry.document)

    def is_wrong(self, entry: Entry) -> bool:
        try:
            self.verifies(entry)
        except Rejected:
            return True
        return False

    def is_verified(self, entry: Entry) -> bool:
        with contextlib.suppress(Rejected):
            return self.verifies(entry)
        return False

    def _verifies_deployment(self, entry: Entry, deployment: Deployment) -> bool:
        try:
            verify(
                entry.envelope, target=deployment.target, model=deployment.model, keys=self._keys
            )
        except Rejected as error:
            if self._revoked.issuperset(entry.key_ids):
                why = f"key {entry.key_ids[0]}, which signed it, is revoked"
                raise Rejected(Code.UNTRUSTED_KEY, why) from None
            unknown = set(entry.key_ids) - self._keys.keys() - self._revoked
            if error.code == Code.BAD_SIGNATURE or not unknown:
                raise
            return False
        return True

    def _verifies_keys(self, entry: Entry, document: FleetKeys) -> bool:
        _check_admins(document.admin_keys(), entry)
        if before := self._versions.get(document.version - 1):
            _check_admins(before.admin_keys(), entry)
            return True
        # A board's chain starts at the first version that the admins of its config signed.
        return self._signed_by_any(entry, [self._anchor] if self._anchor else [])

    def _verifies_settings(self, entry: Entry) -> bool:
        newest_first = [self._versions[n].admin_keys() for n in sorted(self._versions)[::-1]]
        return self._signed_by_any(entry, newest_first + ([self._anchor] if self._anchor else []))

    def _signed_by_any(self, entry: Entry, candidates: Iterable[Admins]) -> bool:
        errors = []
        for admins in candidates:
            try:
                _check_admins(admins, entry)
            except Rejected as error:
                if error.code == Code.BAD_SIGNATURE or admins.keys.keys() >= set(entry.key_ids):
                    errors.append(error)
            else:
                return True
        if errors:
            raise errors[0]
        return False


def _check_admins(admins: Admins, entry: Entry) -> None:
    admins.verify_signatures(type(entry.document), entry.envelope, entry.address)
