"""Signing keys that stay in a token or a cloud KMS, through securesystemslib's signers.

A URI may have been given a PIN by mistake, so no message quotes one.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.signing import PublicKey, is_public_key

Passphrase = Callable[[], str | None]

# By scheme: the form as users read it, and as a pattern whose groups find the public key.
_FORMS = {
    "hsm": ("hsm:[ID][?label=TOKEN]", r"(\d{1,40})?(?:\?(label=[^&;=]+))?"),
    "awskms": ("awskms:KEY_ID", r"([\w:/-]+)"),
    "gcpkms": ("gcpkms:projects/.../cryptoKeyVersions/N", r"(projects/[\w:./-]+)"),
    "azurekms": (
        "azurekms://VAULT.vault.azure.net/keys/NAME/VERSION",
        r"//([\w-]+)\.vault\.azure\.net/keys/([\w-]+)/\w+",
    ),
    "hv": ("hv:NAME/VERSION", r"([\w.-]+)/\d+"),
}
# PKCS #11 errors have a class and no text.
_EXPLAINED = {
    "PinIncorrect": "the PIN is wrong, and a token locks after a few tries",
    "PinLenRange": "the PIN is wrong, and a token locks after a few tries",
    "PinLocked": "the token has locked its PIN",
    "UnverifiedSignatureError": "its signature does not match its public key",
}


class TokenKey:
    """A `SigningKey`. It asks for the PIN once, and at the start, before anything is under way."""

    def __init__(self, uri: str, passphrase: Passphrase) -> None:
        self._scheme, pin = uri.partition(":")[0], _pin_handler(passphrase)
        key = _import_key(uri, pin)
        self._public = _as_public_key(key)
        with _explained(self._scheme):
            self._signer = _library().Signer.from_priv_key_uri(uri, key, pin)
        if self._scheme == "hsm":
            pin("pin")

    def public_key(self) -> PublicKey:
        return self._public

    def sign(self, data: bytes, /) -> bytes:
        with _explained(self._scheme):
            signature = self._signer.sign(data)
            # Azure and Vault give the newest version's public key, whichever the URI names.
            self._signer.public_key.verify_signature(signature, data)
        return bytes.fromhex(signature.signature)


def read_public_key(uri: str, passphrase: Passphrase) -> PublicKey:
    """Most tokens give it without their PIN."""
    return _as_public_key(_import_key(uri, _pin_handler(passphrase)))


def _import_key(uri: str, pin: Callable[[str], str]) -> Any:
    scheme, _, rest = uri.partition(":")
    if scheme not in _FORMS:
        forms = ", ".join(form for form, _ in _FORMS.values())
        raise Rejected(Code.BAD_KEY, f"a key is an existing file, or one of these URIs: {forms}")
    form, pattern = _FORMS[scheme]
    if not (match := re.fullmatch(pattern, rest)):
        raise Rejected(
            Code.BAD_KEY, f"the key's URI must read {form}; a PIN goes in --passphrase-file"
        )
    arguments: tuple[Any, ...] = match.groups()
    if scheme == "hsm":
        number, query = arguments
        arguments = (number and int(number), query and parse_qs(query)["label"][0], pin)
    with _explained(scheme):
        return _library().SIGNER_FOR_URI_SCHEME[scheme].import_(*arguments)[1]


def _as_public_key(key: Any) -> PublicKey:
    if key.scheme == "ed25519":
        return Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.keyval["public"]))
    if is_public_key(public := load_pem_public_key(key.keyval["public"].encode())):
        return public
    raise Rejected(
        Code.BAD_KEY, f"the key signs with {key.scheme}, and devices verify P-256 and Ed25519 only"
    )


def _pin_handler(passphrase: Passphrase) -> Callable[[str], str]:
    @functools.cache
    def pin(_: str) -> str:
        if not (given := passphrase()):
            raise Rejected(Code.BAD_KEY, "the token needs its PIN (--passphrase-file)")
        return given

    return pin


def _library() -> Any:
    try:
        from securesystemslib import signer
    except ImportError:
        raise Rejected(
            Code.BAD_KEY, "a key in a token or a KMS takes `pip install 'modeldrop[signers]'`"
        ) from None
    return signer


@contextlib.contextmanager
def _explained(scheme: str) -> Iterator[None]:
    try:
        yield
    except ModeldropError:
        raise
    except Exception as error:  # Each vendor's library has errors of its own.
        kind = type(error).__name__
        cause = _EXPLAINED.get(kind) or str(error) or kind
        raise Rejected(Code.BAD_KEY, f"cannot use the {scheme}: key: {cause}") from None
