"""Showing an operation's notices: bars in a terminal, and one line a change in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from modeldrop.cli.terminal import err, out, warn
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.text import printable

_MAX_BARS = 12
_MAX_FOLLOWED = 24
"""Of more devices than this, only the counts and the troubles are shown."""
_COUNTS_EVERY_S = 2.0
_LOG_EVERY_S = 10.0


def show_note(notice: Notice) -> None:
    warn(printable(f"note: {notice.text}"))


@contextlib.contextmanager
def counting(total: int) -> Iterator[Callable[[], None]]:
    """Progress through files: a bar in a terminal, and a line now and then in a log."""
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # Results pass above the bar on a terminal, and must stay on standard output in a pipe.
    bar = Progress(*columns, console=err, transient=True, redirect_stdout=out.is_terminal)
    task, done, due = bar.add_task("", total=total), 0, time.monotonic() + _LOG_EVERY_S

    def advance() -> None:
        nonlocal done, due
        bar.update(task, completed=(done := done + 1))
        if not err.is_terminal and time.monotonic() > due:
            due = time.monotonic() + _LOG_EVERY_S
            warn(f"{done} of {total} files")

    with bar if err.is_terminal and total > 1 else contextlib.nullcontext():
        yield advance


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
