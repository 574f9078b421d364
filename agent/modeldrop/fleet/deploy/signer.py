"""An operator's signing keys, and the keys whose deployments a new one may inherit from."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from modeldrop.config.keys import load_private_key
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

    @classmethod
    def of(cls, keys: Iterable[SigningKey], others: TrustedKeys) -> Self:
        by_id = {key_id(key.public_key()): key for key in keys}
        own = {name: TrustedKey(key.public_key()) for name, key in by_id.items()}
        return cls(tuple(by_id.values()), tuple(by_id), {**others, **own})

    @property
    def id(self) -> str:
        return self.ids[0]
