"""Showing an operation's notices: bars in a terminal, and one line a change in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from modeldrop.cli.terminal import err, warn
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.text import printable

_MAX_BARS = 12
_MAX_FOLLOWED = 24
"""Of more devices than this, only the counts and the troubles are shown."""
_COUNTS_EVERY_S = 2.0


@contextlib.contextmanager
def shown() -> Iterator[Notify]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bars: dict[str, TaskID] = {}
    said: dict[str, str] = {}
    many, counts_due = False, 0.0

    def show(notice: Notice) -> None:
        nonlocal many, counts_due
        if notice.kind == "fleet":
            many = (notice.total or 0) > _MAX_FOLLOWED
            if many and time.monotonic() > counts_due:
                counts_due = time.monotonic() + _COUNTS_EVERY_S
                warn(notice.text)
            return
        if many and notice.device and not notice.code and notice.device not in bars:
            return
        subject = notice.device or notice.kind
        text = f"{notice.device}: {notice.text}" if notice.device else notice.text
        if notice.kind == "upload":
            text += f" {(notice.total or 0) / 1000:,.0f} kB"
        if notice.total and not err.is_terminal and notice.total > 1 << 22:
            text += f" ({(notice.done or 0) * 4 // notice.total * 25}%)"
        if notice.kind == "note":
            warn(printable(f"note: {text}"))
        elif said.get(subject) != text:
            said[subject] = text
            warn(printable(text))
        if notice.total and notice.done != notice.total:
            if subject not in bars and len(bars) < _MAX_BARS:
                if err.is_terminal:
                    progress.start()
                bars[subject] = progress.add_task(printable(subject))
            if subject in bars:
                progress.update(bars[subject], completed=notice.done, total=notice.total)
        elif subject in bars:
            progress.remove_task(bars.pop(subject))

    # It starts with the first bar, so that a passphrase can be asked for before.
    progress = Progress(*columns, console=err, transient=True)
    try:
        yield show
    finally:
        if progress.live.is_started:
            progress.stop()
