"""The form of an encrypted release's files and labels. No pydantic: workers import this.

A file is a row of records, each of which is one blob: a length, and one piece under AES-256-SIV
(RFC 5297). That needs no nonce, so a piece that stays the same keeps its ciphertext and is not sent
again. The order of the records is vouched for by the file's digest, which the release signs.
"""

import hmac
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from modeldrop.protocol.errors import Code, Rejected

_LENGTH = struct.Struct(">H")
_TAG_BYTES = 16
RECORD_OVERHEAD_BYTES = _LENGTH.size + _TAG_BYTES
_LABEL_BLOCK_BYTES = 32


@dataclass(frozen=True)
class ModelKey:
    """What a key file holds. All that is used is derived from it."""

    secret: bytes = field(repr=False)

    @property
    def id(self) -> str:
        return self._derive("id")[:8].hex()

    def cipher_key(self, model: str) -> bytes:
        """Each model has its own, so that code in one model's worker cannot decrypt another."""
        return self._derive(f"aes-siv {model}")

    def chunking_seed(self, model: str) -> int:
        """With a public one, the sizes of the pieces would identify a known model."""
        return int.from_bytes(self._derive(f"chunking {model}")[:8])

    def version_salt(self, model: str) -> str:
        return self._derive(f"version {model}").hex()

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, f"modeldrop 1 {purpose}".encode(), "sha512")


class Cipher:
    def __init__(self, cipher_key: bytes) -> None:
        self._siv = AESSIV(cipher_key)

    def encrypt_piece(self, piece: bytes) -> bytes:
        ciphertext = self._siv.encrypt(piece, [b"piece"])
        return _LENGTH.pack(len(ciphertext)) + ciphertext

    def decrypt_piece(self, ciphertext: bytes) -> bytes:
        return self._decrypt(ciphertext, b"piece")

    def encrypt_label(self, label: str) -> str:
        """For one that stands in the release's own JSON. Padding hides its length."""
        text = json.dumps(label).encode()
        return self._siv.encrypt(text + b" " * (-len(text) % _LABEL_BLOCK_BYTES), [b"label"]).hex()

    def decrypt_label(self, text: str) -> str:
        return str(json.loads(self._decrypt(bytes.fromhex(text), b"label")))

    def _decrypt(self, ciphertext: bytes, kind: bytes) -> bytes:
        try:
            return self._siv.decrypt(ciphertext, [kind])
        except (InvalidTag, ValueError):
            raise Rejected(
                Code.LOAD_FAILED,
                "the model key does not decrypt the release: it was encrypted for a model of "
                "another name, or is damaged",
            ) from None


def read_records(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each piece's offset in the plain file, and its ciphertext."""
    offset = 0
    while length := file.read(_LENGTH.size):
        yield offset, (ciphertext := file.read(int.from_bytes(length)))
        offset += len(ciphertext) - _TAG_BYTES


def with_labels_changed(recipe: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Devices read a recipe without the key, so only the labels in it are encrypted."""
    if not (labels := recipe.get("then", {}).get("labels")):
        return recipe
    return recipe | {"then": recipe["then"] | {"labels": list(map(change, labels))}}
