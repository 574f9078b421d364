"""Showing an operation's notices: bars in a terminal, and one line a change in a log."""

import contextlib
import time
from collections import Counter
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

from modeldrop.cli.terminal import counted, err, out, warn
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.text import printable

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


class _Display:
    """Devices are shown as counts by stage. The command's report says what became of each."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        # It starts with the first bar, so that a passphrase can be asked for before.
        self._progress = Progress(*columns, console=err, transient=True)
        self._bars: dict[str, TaskID] = {}
        self._said: dict[str, str] = {}
        self._stage_of: dict[str, str] = {}
        self._stages = Counter[str]()
        self._fleet = 0, 0
        self._due = time.monotonic() + _LOG_EVERY_S

    def show(self, notice: Notice) -> None:
        if notice.kind == "note":
            show_note(notice)
        elif notice.kind == "fleet":
            self._fleet = notice.done or 0, notice.total or 0
        elif notice.device:
            self._show_device(notice.device, notice)
        else:
            self._show_step(notice)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def _show_step(self, notice: Notice) -> None:
        text, done, total = notice.text, notice.done or 0, notice.total or 0
        if notice.kind == "upload":
            text += f" {total / 1000:,.0f} kB"
        if not err.is_terminal and total > 1 << 22:
            text += f" ({done * 4 // total * 25}%)"
        self._say_once(notice.kind, text)
        self._draw(notice.kind, notice.kind, done, total)

    def _show_device(self, device: str, notice: Notice) -> None:
        stage = notice.text.partition(": ")[0] + (f" ({notice.code})" if notice.code else "")
        if before := self._stage_of.get(device):
            self._stages[before] -= 1
        self._stage_of[device] = stage
        self._stages[stage] += 1
        text, (done, total) = counted(+self._stages), self._fleet
        if total == 1 and notice.total:  # a lone device's bytes or jobs
            done, total = notice.done or 0, notice.total
        if err.is_terminal:
            self._draw("devices", text, done, total)
        elif time.monotonic() > self._due:
            self._due = time.monotonic() + _LOG_EVERY_S
            self._say_once("devices", text)

    def _say_once(self, subject: str, text: str) -> None:
        if self._said.get(subject) != text:
            self._said[subject] = text
            warn(printable(text))

    def _draw(self, subject: str, text: str, done: int, total: int) -> None:
        progress = self._progress
        if err.is_terminal and done < total:
            if subject not in self._bars:
                progress.start()
                self._bars[subject] = progress.add_task("")
            task, text = self._bars[subject], printable(text)
            progress.update(task, description=text, completed=done, total=total)
        elif subject in self._bars:
            progress.remove_task(self._bars.pop(subject))


@contextlib.contextmanager
def shown() -> Iterator[Notify]:
    with contextlib.closing(_Display()) as display:
        yield display.show
