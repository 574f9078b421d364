"""Signing keys: PEM files of Ed25519 or ECDSA P-256, and URIs of keys that are kept elsewhere."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256

from modeldrop.config.loading import read_text
from modeldrop.config.settings import Trust
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import PublicKey, SigningKey, TrustedKey, is_public_key, key_id

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+]{1,15}):")  # one letter would be a Windows drive
_MARKS_OF_SECRETS = re.compile(r"-----|PRIVATE KEY|modeldrop-secret-\d|pin(-value)?=|\n", re.I)
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/\\]{40,}")


@dataclass(frozen=True)
class _P256Key:
    private: ec.EllipticCurvePrivateKey

    def public_key(self) -> PublicKey:
        return self.private.public_key()

    def sign(self, data: bytes, /) -> bytes:
        return self.private.sign(data, ec.ECDSA(SHA256()))


def generate_key(path: Path, passphrase: str | None = None) -> str:
    """Write `path` and `path.pub`, and return the key's id."""
    refuse_to_overwrite(path, Path(f"{path}.pub"))
    key = Ed25519PrivateKey.generate()
    lock = pem.BestAvailableEncryption(passphrase.encode()) if passphrase else pem.NoEncryption()
    write_key_file(path, key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock))
    return write_public_key(Path(f"{path}.pub"), key.public_key())


def write_public_key(path: Path, public: PublicKey) -> str:
    """Returns the key's id."""
    text = public.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    write_key_file(path, text, 0o666)
    return key_id(public)


def write_key_file(path: Path, text: bytes, mode: int = 0o600) -> None:
    refuse_to_overwrite(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(text)


def refuse_to_overwrite(*paths: Path) -> None:
    if existing := next((path for path in paths if path.exists()), None):
        raise Rejected(Code.CONFLICT, f"{existing} exists, and a key is never overwritten")


def load_private_key(source: str | Path, passphrase: Callable[[], str | None]) -> SigningKey:
    """`source` is a file or a URI. `passphrase` is called only if the key has one, or a PIN."""
    if _scheme(source):
        from modeldrop.config.tokens import TokenKey

        return TokenKey(str(source), passphrase)
    text, secret = read_key_file(source, "the key"), None
    if "PUBLIC KEY" in text:
        raise Rejected(Code.BAD_KEY, f"{source} is a public key: sign with the private one")
    if "ENCRYPTED" in text and not (secret := passphrase()):
        raise Rejected(Code.BAD_KEY, f"{source} needs its passphrase (--passphrase-file)")
    try:
        key = pem.load_pem_private_key(text.encode(), secret.encode() if secret else None)
    except (ValueError, UnsupportedAlgorithm):
        if secret:
            raise Rejected(Code.BAD_KEY, f"the passphrase does not open {source}") from None
        key = None
    if isinstance(key, Ed25519PrivateKey):
        return key
    if isinstance(key, ec.EllipticCurvePrivateKey) and is_public_key(key.public_key()):
        return _P256Key(key)
    raise Rejected(Code.BAD_KEY, _not_ours(source, "private"))


def public_half(source: str | Path, passphrase: Callable[[], str | None]) -> PublicKey:
    """Of a private key's file or URI."""
    if _scheme(source):
        from modeldrop.config.tokens import read_public_key

        return read_public_key(str(source), passphrase)
    return load_private_key(source, passphrase).public_key()


def load_public_key(path: Path) -> PublicKey:
    text = read_key_file(path, "the key")
    if "PRIVATE KEY" in text:
        raise Rejected(
            Code.BAD_KEY, f"{path} is a private key: keep it off devices, and trust {path}.pub"
        )
    try:
        key = pem.load_pem_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not is_public_key(key):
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


def key_name(source: str | Path) -> str:
    """What a prompt or a message may call a key. It never holds a PIN or a key's own text."""
    if scheme := _scheme(source):
        return f"the {scheme}: key"
    return "the key" if _may_be_a_secret(source) else str(source)


def read_key_file(source: str | Path, what: str) -> str:
    """CI systems keep keys in variables, so a key's text is often given in place of its path."""
    if _may_be_a_secret(source):
        raise Rejected(
            Code.BAD_KEY,
            f"no file has the name that was given for {what}. The name is not shown, since it "
            "looks like a key itself: write the key to a file, and give that file's path",
        )
    return read_text(Path(source), what)


def _scheme(source: str | Path) -> str | None:
    found = _URI.match(str(source))
    return found[1] if found and not os.path.exists(source) else None  # noqa: PTH110


def _may_be_a_secret(source: str | Path) -> bool:
    # Path.exists raises for a name that is too long, and quotes it.
    if os.path.exists(text := str(source)):  # noqa: PTH110
        return False
    # Base64 has many more capitals than a path, and hexadecimal many more digits.
    dense = (sum(c.isupper() or c.isdigit() for c in run) for run in _BASE64_RUN.findall(text))
    return bool(_MARKS_OF_SECRETS.search(text)) or max(dense, default=0) >= 12


def _not_ours(path: str | Path, kind: str) -> str:
    return (
        f"{path} is not an Ed25519 or P-256 {kind} key in PEM form: "
        "make one with `modeldrop keygen`"
    )
