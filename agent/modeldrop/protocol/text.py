"""Other people's text, made safe to show."""

import unicodedata
from collections.abc import Sequence

_BIDI_CONTROLS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


def printable(text: str) -> str:
    """One line with no control characters, which could forge log lines or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1]
        if c in _BIDI_CONTROLS or unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")
        else c
        for c in text
    )


def some_names(names: Sequence[str], at_most: int = 8) -> str:
    more = f" and {len(names) - at_most} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + more
