"""Model keys in files. A file is one line, so that a CI system can keep it in a variable."""

import re
import secrets
from pathlib import Path

from modeldrop.config.keys import read_key_file, write_key_file
from modeldrop.protocol.encryption import ModelKey
from modeldrop.protocol.errors import Code, Rejected

_LINE = re.compile(r"modeldrop-secret-(\d{1,9}):(.*)", re.DOTALL)
_FIELDS = re.compile(r"([0-9a-f]{16}):([0-9a-f]{64})")


def generate_model_key(path: Path) -> str:
    """Returns the key's id."""
    key = ModelKey(secrets.token_bytes(32))
    write_key_file(path, f"modeldrop-secret-1:{key.id}:{key.secret.hex()}\n".encode())
    return key.id


def load_model_key(path: Path) -> ModelKey:
    if not (line := _LINE.fullmatch(read_key_file(path, "the model key").strip())):
        raise Rejected(
            Code.BAD_KEY, f"{path} is not a model key: make one with `modeldrop keygen --secret`"
        )
    if line[1] != "1":
        raise Rejected(
            Code.UNSUPPORTED, f"{path} has format {line[1]} and this modeldrop reads 1: upgrade it"
        )
    # The id is a checksum too: a changed digit would otherwise make a key that no device has.
    fields = _FIELDS.fullmatch(line[2])
    if not fields or (key := ModelKey(bytes.fromhex(fields[2]))).id != fields[1]:
        raise Rejected(Code.BAD_KEY, f"the model key in {path} is cut short or altered")
    return key
