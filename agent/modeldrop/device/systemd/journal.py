"""The daemon's log: entries with fields where stderr is the journal, and plain lines elsewhere."""

import contextlib
import logging
import os
import syslog

from modeldrop.protocol.text import printable

_FIELDS = ("model", "version", "code")
_PRIORITIES = {
    logging.DEBUG: syslog.LOG_DEBUG,
    logging.INFO: syslog.LOG_INFO,
    logging.WARNING: syslog.LOG_WARNING,
    logging.ERROR: syslog.LOG_ERR,
}


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _Journal(logging.Handler):
    """systemd-python's own handler would store some twenty more fields of each record."""

    def __init__(self) -> None:
        from systemd import journal

        super().__init__()
        self._send = journal.sendv
        self.setFormatter(_OneLine())

    def emit(self, record: logging.LogRecord) -> None:
        values = {name.upper(): getattr(record, name, None) for name in _FIELDS}
        try:
            self._send(
                f"MESSAGE={self.format(record)}",
                f"PRIORITY={_PRIORITIES.get(record.levelno, syslog.LOG_CRIT)}",
                "SYSLOG_IDENTIFIER=modeldrop",
                *(f"{name}={printable(str(value))}" for name, value in values.items() if value),
            )
        except Exception:
            self.handleError(record)


def start_logging() -> bool:
    """Says whether the log goes to the journal."""
    handler: logging.Handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    if _stderr_is_journal():
        with contextlib.suppress(ImportError):
            handler = _Journal()
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    return isinstance(handler, _Journal)


def _stderr_is_journal() -> bool:
    # The variable alone says little: a terminal inherits it from the service that started it.
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
