"""Output. Text from files and devices is untrusted: it is never markup or an escape sequence."""

import json
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from modeldrop.protocol.text import printable

out = Console(highlight=False)
err = Console(highlight=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    return Text("\n".join(map(printable, str(text).split("\n"))), style=style)


def say(text: object, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


def warn(text: object, style: str = "") -> None:
    err.print(plain(text, style), soft_wrap=True)


def grid(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*(c if isinstance(c, Text) else Text(printable(str(c))) for c in row))
    return result


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # In a pipe, a row stays on one line.
    console = out if out.is_terminal else Console(highlight=False, width=10_000)
    console.print(grid(headers, rows))


def emit_json(value: object) -> None:
    print(json.dumps(value), flush=True)
