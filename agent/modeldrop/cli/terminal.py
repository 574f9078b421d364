"""Output. Text from files and devices is untrusted: it is never markup or an escape sequence."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from modeldrop.protocol.redaction import redacted
from modeldrop.protocol.text import printable

_MAX_COLUMN_CELLS = 72

out = Console(highlight=False)
err = Console(highlight=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    return Text("\n".join(map(printable, str(text).split("\n"))), style=style)


def say(text: object, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


def warn(text: object, style: str = "") -> None:
    err.print(plain(text, style), soft_wrap=True)


def print_error(text: str) -> None:
    """One line, for an error that is not raised. It may quote an argument, so secrets go."""
    warn(printable(redacted(text)))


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


def aligned(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """One line for each row, fast enough for thousands. An overlong cell shifts only its row."""
    cells = [[printable(str(cell)) for cell in row] for row in (headers, *rows)]
    sizes = [[len(cell) if cell.isascii() else cell_len(cell) for cell in row] for row in cells]
    widths = [
        max(row[at] for row in sizes if at < len(row) and row[at] <= _MAX_COLUMN_CELLS)
        for at in range(len(headers))
    ]
    for row, used in zip(cells, sizes, strict=True):
        padded = (
            c + " " * (width - size) for c, size, width in zip(row, used, widths, strict=False)
        )
        yield "  ".join(padded).rstrip()


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))


def emit_json(value: object) -> None:
    print(json.dumps(value), flush=True)
