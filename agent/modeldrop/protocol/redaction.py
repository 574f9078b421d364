"""Keeping secrets out of errors, where one was given in place of a path, a name or a URL.

A plain password looks like any other word. So what reads a secret's file never repeats the name
of one that does not exist: see `config.loading.read_secret`.
"""

import re

HIDDEN = "[hidden]"
_WINDOW, _LONGEST_PATH = 32, 4096
_KEY_TEXT = r"-----BEGIN [A-Z ]*PRIVATE KEY-----|modeldrop-secret-\d"
_SECRETS = (
    # Up to its end, or to the end of the text if it was cut short.
    r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)",
    r"()modeldrop-secret-\d\S+",
    # A URL's login and query. A path has folded the two slashes into one.
    r"(?i)(\b[a-z][a-z0-9+]{1,15}:/+)[^\s/:]*:\S{0,1000}(?=@)",
    r"(?i)(\b[a-z][a-z0-9+]{1,15}://)[^\s/]+(?=@)",
    r"(?i)(\b[a-z][a-z0-9+]{1,15}:/[^\s?]{0,1000}\?)[^\s'\"]*[^\s'\":,]",
    r"(?i)(\b(?:pin|pin-value|password|passphrase|token)=)[^\s'\"]+",
    # The base64 of private keys and of PEM files, JSON web tokens, and tokens with a known prefix.
    r"()\b(?:MC4CAQ|MIGHAg|MHcCAQ|MII|LS0tLS1|eyJ|hf_|gh[oprsu]_|glpat-|hvs\.)[\w+/=.-]{30,}",
)
# With such an ending it is a file's name, whatever its capitals: SSDMobileNetV2FPNLite320.tflite.
_ENDINGS = "tflite|onnx|mnn|so|py|toml|json|txt|csv|jpe?g|png|bmp|webp|wav|flac|ogg|mp[34]|np[yz]"
_LONG_RUN = rf"[\w+/=-]{{{_WINDOW},}}(\.(?i:{_ENDINGS})\b)?"


def holds_a_private_key(text: str) -> bool:
    return re.search(_KEY_TEXT, text) is not None


def redacted(text: str) -> str:
    for pattern in _SECRETS:
        text = re.sub(pattern, rf"\1{HIDDEN}", text)
    return re.sub(_LONG_RUN, lambda m: m[0] if m[1] or not _is_random(m[0]) else HIDDEN, text)


def _is_random(run: str) -> bool:
    """Base64 mixes capitals and small letters far more than paths do. Digests have no capitals."""
    if sum(map(str.isupper, run)) < 7:
        return False
    windows = (run[start : start + _WINDOW] for start in range(len(run) - _WINDOW + 1))
    return len(run) > _LONGEST_PATH or any(
        min(sum(map(str.isupper, window)), sum(map(str.islower, window))) >= 7
        and sum(map(window.count, "/_-")) <= 2
        for window in windows
    )
