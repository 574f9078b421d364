"""An operator's signing key, and the keys whose deployments a new one may inherit from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from modeldrop.config.keys import load_private_key, load_trusted_keys
from modeldrop.config.settings import Trust
from modeldrop.protocol.signing import TrustedKey, TrustedKeys, key_id


@dataclass(frozen=True)
class Signer:
    private: Ed25519PrivateKey
    id: str
    trusted: TrustedKeys
    """This key, and the config's. What the broker shows under any other key is never re-signed."""

    @classmethod
    def load(cls, path: Path, passphrase: Callable[[], str | None], trust: Iterable[Trust]) -> Self:
        private = load_private_key(path, passphrase)
        own = key_id(private.public_key())
        return cls(private, own, load_trusted_keys(trust) | {own: TrustedKey(private.public_key())})
