"""Pictures and sounds that come inside text."""

import binascii
import re
from typing import Any

from modeldrop.runtimes.base import Signature
from modeldrop.worker import tensors
from modeldrop.worker.tensors import bad_input, described, shown

_FILE_KEYS = ("image", "picture", "audio", "payload")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# A data URL, or how JPEG, PNG, BMP and RIFF files begin in base64.
_BASE64_START = re.compile(rb'\s*"?(?:data:[\w/+.;=-]{0,80},|(?=/9j/|iVBOR|Qk[0-3]|UklGR))')


def wrapped_file(document: dict[str, Any], signature: Signature) -> bytes:
    """A file as Node-RED puts it into JSON: in base64, or as a serialised Buffer."""
    value = next((document[key] for key in _FILE_KEYS if key in document), document)
    if isinstance(value, str):
        if data := from_base64(value.encode()):
            return data
        raise bad_input(f"{shown(value)} is not a JPEG, PNG, BMP, WebP or WAV file in base64")
    if isinstance(value, dict) and value.get("type") == "Buffer":
        return tensors.from_json(value.get("data"), "UINT8", None, "Buffer").tobytes()
    raise bad_input(
        'the job needs "inputs": [{name, shape, datatype, data}] for '
        f'{", ".join(map(described, signature.inputs))}, or "image" with a file in base64'
    )


def from_base64(text: bytes) -> bytes | None:
    start = _BASE64_START.match(text)
    if start is None:
        return None
    try:
        # Encoders differ on padding and on two letters of the alphabet.
        return binascii.a2b_base64(text[start.end() :].translate(_URL_SAFE) + b"==")
    except binascii.Error:
        raise bad_input("the job's base64 is cut short or damaged") from None
