"""Pictures and sounds that come inside text."""

import binascii
import re
from typing import Any

from modeldrop.worker import tensors
from modeldrop.worker.tensors import bad_input, shown

_FILE_KEYS = ("image", "picture", "audio", "payload", "data")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# A data URL, or how files begin in base64: JPEG, PNG, BMP, RIFF, RIFX, RF64, FLAC, Ogg, AIFF, MP3.
_BASE64_START = re.compile(
    rb'\s*"?(?:data:[\w/+.;=-]{0,80},|'
    rb"(?=/9j/|iVBOR|Qk[0-3]|UklG[RW]|UkY2N|ZkxhQ|T2dnU|Rk9ST|SUQz|//[IJKLMNOPopqrstuv]|/\+[I-P]))"
)


def file_in(document: dict[str, Any]) -> bytes | None:
    """A file as Node-RED puts it into JSON: in base64, or as a serialised Buffer."""
    value: Any = document
    if document.get("type") != "Buffer":
        value = next((document[key] for key in _FILE_KEYS if key in document), None)
    if isinstance(value, str):
        if data := from_base64(value.encode()):
            return data
        raise bad_input(f"{shown(value)} is not a picture or a sound in base64")
    if isinstance(value, dict) and value.get("type") == "Buffer":
        return tensors.from_json(value.get("data"), "UINT8", None, "Buffer").tobytes()
    return None


def from_base64(text: bytes) -> bytes | None:
    start = _BASE64_START.match(text)
    if start is None:
        return None
    try:
        # Encoders differ on padding and on two letters of the alphabet.
        return binascii.a2b_base64(text[start.end() :].translate(_URL_SAFE) + b"==")
    except binascii.Error:
        raise bad_input("the job's base64 is cut short or damaged") from None
