"""The last lines of the daemon's log, in memory, with no secret in them."""

import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from modeldrop.config.loading import read_secret
from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.redaction import redacted
from modeldrop.protocol.text import printable

MAX_CHARS = 128 * 1024
MAX_LINE_CHARS = 2000
_MIN_SECRET_CHARS = 4
"""A shorter one would match ordinary words, and the gaps would give it away."""


class LogRing(logging.Handler):
    """The daemon logs no secret itself. But it quotes what workers and FFmpeg print."""

    def __init__(self, lines: Iterable[str] = (), cursor: str = "") -> None:
        """It goes on from what `after` gave in the run before a restart."""
        super().__init__()
        self.lines: deque[str] = deque()
        self._run, self._count, self._chars = secrets.token_hex(4), 0, 0
        self._secrets: set[str] = set()
        formatter = logging.Formatter("%(asctime)sZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
        formatter.converter = time.gmtime
        self.setFormatter(formatter)
        for line in lines:
            self._add(line)
        if cursor:
            self._run, _, count = cursor.partition(":")
            self._count = int(count)

    def hide_secrets_of(self, config: Config) -> None:
        found = [urlsplit(address.place).password for address in config.source_addresses()]
        for file in (config.password_file, *(stream.password_file for stream in config.streams)):
            with contextlib.suppress(Rejected):
                found.append(read_secret(file, "a password") if file else None)
        for secret in filter(None, found):
            forms = (secret, unquote(secret), quote(secret, safe=""))
            self._secrets |= {form for form in forms if len(form) >= _MIN_SECRET_CHARS}

    def emit(self, record: logging.LogRecord) -> None:
        text = redacted(self.format(record))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        first, *others = text.split("\n")
        for line in (first, *(f"    {line}" for line in others)):
            self._add(printable(line)[:MAX_LINE_CHARS])

    def after(self, cursor: str) -> tuple[list[str], str]:
        """The lines since `cursor`, or all if it is from before a crash, and the next cursor."""
        run, _, count = cursor.partition(":")
        assert self.lock
        with self.lock:
            seen = int(count[:18]) if run == self._run and count.isdecimal() else 0
            skip = max(len(self.lines) - (self._count - seen), 0)
            return list(self.lines)[skip:], f"{self._run}:{self._count}"

    def _add(self, line: str) -> None:
        self.lines.append(line)
        self._count, self._chars = self._count + 1, self._chars + len(line) + 64
        while self._chars > MAX_CHARS:
            self._chars -= len(self.lines.popleft()) + 64
