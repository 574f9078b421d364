"""What a stream's `source` names. No message here repeats it, since it may hold a password."""

import re
from typing import Literal, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

Kind = Literal["rtsp", "http", "v4l2", "alsa", "file"]

_KINDS: dict[Kind, str] = {
    "rtsp": r"(?i:rtsps?)://",
    "http": r"(?i:https?)://",
    "v4l2": r"/dev/(video\d+(#|$)|v4l/.)",
    "alsa": r"alsa:[^#]",
    "file": r"file:.",
}
_TLS = {"ca_file": ("/.+", "an absolute path"), "verify": ("yes|no", "yes or no")}
_NUMBER = (r"[1-9]\d{0,5}", "a whole number")
# For each option: a pattern for its value, and the same in words.
_OPTIONS: dict[Kind, dict[str, tuple[str, str]]] = {
    "rtsp": {"transport": ("tcp|udp", "tcp or udp"), **_TLS},
    "http": _TLS,
    "v4l2": {
        "size": (r"[1-9]\d{0,4}x[1-9]\d{0,4}", "such as 1280x720"),
        "format": (r"\w+", "such as mjpeg or yuyv422"),
        "rate": _NUMBER,
    },
    "alsa": {"rate": _NUMBER, "channels": _NUMBER},
}
_ESCAPES = "in a password, write / as %2F, ? as %3F and # as %23"


class Address(NamedTuple):
    kind: Kind
    place: str
    """A URL, a path or an ALSA device."""
    options: dict[str, str]
    """What follows a #."""
    shown: str
    """For messages. Of a URL it has only the scheme, host and port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        kind = next((kind for kind, start in _KINDS.items() if re.match(start, text)), None)
        if kind is None:
            scheme = re.match(r"[A-Za-z][\w+.-]{0,15}://", text)
            raise ValueError(
                f"{f'{scheme[0]} is no kind of source: ' if scheme else ''}expected rtsp://, "
                "rtsps://, http:// or https:// and an address, /dev/videoN, alsa:DEVICE, "
                "file:VIDEO or file:FOLDER"
            )
        if "\0" in text:
            raise ValueError("a source holds no NUL character")
        if kind == "file":
            return cls(kind, text.removeprefix("file:"), {}, text)
        place, _, options = text.partition("#")
        shown = place
        if kind in ("rtsp", "http"):
            scheme_text, _, rest = place.partition("://")
            place, shown = f"{scheme_text.lower()}://{rest}", _origin(text)
        return cls(kind, place.removeprefix("alsa:"), _options(kind, options, shown), shown)

    @property
    def may_hold_a_secret(self) -> bool:
        """Cameras also take passwords and tokens in a URL's path and query."""
        return self.place.rstrip("/") != self.shown and self.kind in ("rtsp", "http")

    @property
    def lacks_a_password(self) -> bool:
        """Whether it names a user, and no more."""
        url = urlsplit(self.place if self.kind in ("rtsp", "http") else "")
        return bool(url.username) and url.password is None

    def with_password(self, password: str) -> Self:
        user, _, rest = self.place.rpartition("@")
        return self._replace(place=f"{user}:{quote(password, safe='')}@{rest}")

    def __repr__(self) -> str:
        return self.shown


def _origin(url: str) -> str:
    if re.search(r"[\s\x00-\x1f]", url):
        raise ValueError("a source's URL holds no space: write it as %20")
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ValueError(f"a source's URL has a malformed host or port: {_ESCAPES}") from None
    # What seems to be the host may then be a user's name and the start of a password.
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError(f"a source's URL has an @ after its host: write it as %40, and {_ESCAPES}")
    if not parts.hostname:
        raise ValueError(f"a source's URL needs a host after {parts.scheme}://")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _options(kind: Kind, text: str, shown: str) -> dict[str, str]:
    options, known = {}, _OPTIONS[kind]
    for pair in filter(None, text.split("&")):
        key, _, value = pair.partition("=")
        if key not in known:
            raise ValueError(f"after its #, {shown} takes only {', '.join(known)}")
        if not re.fullmatch(known[key][0], unquote(value)):
            raise ValueError(f"the {key} of {shown} must be {known[key][1]}")
        options[key] = unquote(value)
    return options
