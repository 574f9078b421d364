"""An operator's signing keys, and the keys whose deployments a new one may inherit from."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from modeldrop.config.keys import load_private_key
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.keys import announced_keys, fleet_chain
from modeldrop.fleet.broker.view import View
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import SigningKey, TrustedKey, TrustedKeys, key_id

Key = str | os.PathLike[str] | SigningKey
"""A file, the URI of a key in a token, or a key that is loaded already."""
Keys = Key | Sequence[Key]


def load_signing_keys(keys: Keys, passphrase: Callable[[], str | None]) -> list[SigningKey]:
    given = keys if isinstance(keys, Sequence) and not isinstance(keys, str) else [keys]
    return [
        load_private_key(os.fspath(key), passphrase) if isinstance(key, str | os.PathLike) else key
        for key in given
    ]


@dataclass(frozen=True)
class Signer:
    keys: tuple[SigningKey, ...]
    """Each signs every document. There may be none if the document goes to a file."""
    ids: tuple[str, ...]
    trusted: TrustedKeys
    """These keys and the operator's others. What any other key signed is never signed again."""
    of_fleet: frozenset[str] = frozenset()
    """The ids of the release keys in the latest version of the fleet's keys. It only tells which
    devices will take a deployment, so it need not be verified."""

    @classmethod
    def of(cls, keys: Iterable[SigningKey], others: TrustedKeys) -> Self:
        by_id = {key_id(key.public_key()): key for key in keys}
        own = {name: TrustedKey(key.public_key()) for name, key in by_id.items()}
        return cls(tuple(by_id.values()), tuple(by_id), {**others, **own})

    def within(self, view: View) -> Self:
        """With the release keys of the fleet, and without those that it has revoked."""
        if (chain := fleet_chain(view)) is None:
            return replace(self, of_fleet=announced_keys(view))
        if revoked := sorted(chain.revoked.intersection(self.ids)):
            raise Rejected(
                Code.UNTRUSTED_KEY, f"key {revoked[0]} is revoked, so nothing was signed with it"
            )
        trusted, of_fleet = chain.release_keys(self.trusted), frozenset(chain.release_keys({}))
        return replace(self, trusted=trusted, of_fleet=of_fleet)

    def reaches(self, device: Device) -> bool:
        """Whether it trusts one of the keys, or will once it has the fleet's latest keys."""
        status = device.status
        coming = self.of_fleet if status and status.managed else ()
        return not status or any(name in status.keys or name in coming for name in self.ids)

    def __str__(self) -> str:
        return f"key {' or '.join(self.ids)}"
