"""Ed25519 keys in PEM files."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from modeldrop.config.loading import read_text
from modeldrop.config.settings import Trust
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import TrustedKey, key_id


def generate_key(path: Path, passphrase: str | None = None) -> str:
    """Write `path` and `path.pub`, and return the key's id."""
    public_path = Path(f"{path}.pub")
    if existing := next((p for p in (path, public_path) if p.exists()), None):
        raise Rejected(Code.CONFLICT, f"{existing} exists, and a key is never overwritten")
    key = Ed25519PrivateKey.generate()
    lock = pem.BestAvailableEncryption(passphrase.encode()) if passphrase else pem.NoEncryption()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock))
    public_path.write_bytes(
        key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    )
    return key_id(key.public_key())


def load_private_key(path: Path, passphrase: Callable[[], str | None]) -> Ed25519PrivateKey:
    """`passphrase` is called only if the key has one."""
    text, secret = read_text(path, "the key"), None
    if "PUBLIC KEY" in text:
        raise Rejected(Code.BAD_KEY, f"{path} is a public key: sign with the private one")
    if "ENCRYPTED" in text and not (secret := passphrase()):
        raise Rejected(Code.BAD_KEY, f"{path} needs its passphrase (--passphrase-file)")
    try:
        key = pem.load_pem_private_key(text.encode(), secret.encode() if secret else None)
    except (ValueError, UnsupportedAlgorithm):
        if secret:
            raise Rejected(Code.BAD_KEY, f"the passphrase does not open {path}") from None
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Rejected(Code.BAD_KEY, _not_ours(path, "private"))
    return key


def load_public_key(path: Path) -> Ed25519PublicKey:
    text = read_text(path, "the key")
    if "PRIVATE KEY" in text:
        raise Rejected(
            Code.BAD_KEY, f"{path} is a private key: keep it off devices, and trust {path}.pub"
        )
    try:
        key = pem.load_pem_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise Rejected(Code.BAD_KEY, _not_ours(path, "public"))
    return key


def load_trusted_keys(entries: Iterable[Trust]) -> dict[str, TrustedKey]:
    keys: dict[str, TrustedKey] = {}
    for entry in entries:
        public = load_public_key(entry.key)
        if key_id(public) in keys:
            raise Rejected(Code.BAD_CONFIG, f"the key in {entry.key} is trusted twice: keep one")
        keys[key_id(public)] = TrustedKey(public, entry.models, entry.native_code, entry.signatures)
    return keys


def _not_ours(path: Path, kind: str) -> str:
    return f"{path} is not an Ed25519 {kind} key in PEM form: make one with `modeldrop keygen`"
