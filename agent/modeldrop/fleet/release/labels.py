"""Reads a label file into one name, or None, for each class. It never shifts them on its own."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable

MAX_LABELS = 1_000_000
Labels = list[str | None]

_GAPS = ("", "n/a", "???")
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*([:,;\t])|\s)\s*(.*)")
# In order of preference.
_NAME_COLUMNS = ("display name", "label", "class name", "name", "label name", "class", "category")
_INDEX_COLUMNS = ("index", "class index", "class id", "label id", "idx", "id")


class _Unreadable(Exception):
    pass


def parse_labels(text: str, file_name: str) -> Labels:
    try:
        return checked_labels(_parse(text, file_name.lower()))
    except (_Unreadable, Rejected, csv.Error) as error:
        raise Rejected(Code.BAD_RECIPE, printable(f"{file_name}: {error}")) from None


def checked_labels(names: Sequence[Any]) -> Labels:
    labels: Labels = []
    for index, name in enumerate(names):
        if type(name) not in (str, int, type(None)):
            raise Rejected(Code.BAD_RECIPE, f"label {index} is {name!r:.40}, not text")
        label = "" if name is None else str(name).strip()
        if re.search("[\0\ud800-\udfff]", label):
            raise Rejected(Code.BAD_RECIPE, f"label {index} is not text: save the file as UTF-8")
        labels.append(None if label.lower() in _GAPS else label)
    if not any(labels) or len(labels) > MAX_LABELS:
        raise Rejected(Code.BAD_RECIPE, f"there must be from 1 to {MAX_LABELS} labels")
    return labels


def shift_labels(labels: Labels, offset: int) -> Labels:
    """`offset` is the class that the first label names."""
    if not -len(labels) < offset <= MAX_LABELS:
        raise Rejected(
            Code.BAD_RECIPE, f"--label-offset {offset} is too far for {len(labels)} labels"
        )
    return [*[None] * offset, *labels[max(-offset, 0) :]]


def _parse(text: str, file_name: str) -> Sequence[Any]:
    if file_name.endswith(".json") or re.match(r'\s*(\{\s*["\'0-9]|\[\s*("|null))', text):
        return _from_json(text)
    if re.search(r"^item\s*\{", text, re.MULTILINE):
        raise _Unreadable(
            "this is a protobuf label map: give a line of `index name` for each class"
        )
    # Not splitlines(), which also splits at characters that a label may hold.
    lines = re.split(r"\r*\n|\r", text.rstrip())
    filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        return []
    is_table = file_name.endswith((".csv", ".tsv"))
    if (table := _from_table(lines, is_table)) is not None:
        return table
    if (numbered := _from_numbered(filled)) is not None:
        return numbered
    return lines


def _from_json(text: str) -> Sequence[Any]:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"not valid JSON: {error}") from None
    for key in ("id2label", "labels", "names", "classes"):
        if isinstance(document, dict) and isinstance(document.get(key), dict | list):
            document = document[key]
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        if all(type(value) is int for value in document.values()):
            return _by_index((index, name) for name, index in document.items())
        if all(map(_is_index, document)):
            # Keras lists an id before each name.
            return _by_index(
                (int(key), name[-1] if isinstance(name, list) and name else name)
                for key, name in document.items()
            )
    raise _Unreadable("JSON labels are a list of names, or a map between indexes and names")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise _Unreadable(f"{key:.40} is given twice")
        document[key] = value
    return document


def _from_table(lines: list[str], is_table: bool) -> Sequence[Any] | None:
    """A file that is not named as a table counts as one only under a header, since names such as
    "tench, Tinca tinca" hold commas."""
    if is_table and re.fullmatch("sep=.", lines[0]) and any(map(str.strip, lines[1:])):
        lines = lines[1:]  # a hint for Excel
    first = next(line for line in lines if line.strip())
    delimiter = max("\t;,", key=lambda mark: len(next(csv.reader([first], delimiter=mark))))
    if delimiter not in first and not is_table:
        return None
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip().replace("\n", " ") for cell in row]) for row in reader]
    filled = [(number, row) for number, row in rows if any(row)]
    if not filled:
        return []
    header = [re.sub("[_-]", " ", cell.lower()) for cell in filled[0][1]]
    name = next((header.index(title) for title in _NAME_COLUMNS if title in header), None)
    index = next((header.index(title) for title in _INDEX_COLUMNS if title in header), None)
    if name is not None and (is_table or index is not None):
        rows = [row for row in rows if row[0] > filled[0][0]]
        filled = filled[1:]
        numeric = [i for i in range(len(header)) if all(_is_index(_cell(r, i)) for _, r in filled)]
        if index is None and numeric[:1] == [0] != [name]:
            index = 0
        for number, row in filled:
            if any(row[len(header) :]):
                raise _Unreadable(f"line {number} has more columns than the header: quote the name")
    elif not is_table:
        return None
    elif not any(cell for _, row in filled for cell in row[1:]):
        name, index = 0, None
        if (numbered := _from_numbered([(number, row[0]) for number, row in filled])) is not None:
            return numbered
    elif len(filled) == 1 and not _is_index(header[0]):
        return filled[0][1]
    elif any(map(_is_index, header[:2])) and not any(c for _, row in filled for c in row[2:]):
        index, name = (0, 1) if _is_index(header[0]) else (1, 0)
    else:
        raise _Unreadable("the columns are unclear: put the header `index,name` on the first line")
    if index is None:
        last = filled[-1][0] if filled else 0
        return [_cell(row, name) for number, row in rows if number <= last]
    for number, row in filled:
        # pandas writes 3.0 for 3 in a column that once had a gap.
        if not _is_index(_cell(row, index).removesuffix(".0")):
            raise _Unreadable(f"line {number} has {_cell(row, index)!r:.40} for its index")
    return _by_index((int(float(row[index])), _cell(row, name)) for _, row in filled)


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _from_numbered(lines: list[tuple[int, str]]) -> Sequence[Any] | None:
    matches = [_NUMBERED.fullmatch(line) for _, line in lines]
    found = [match for match in matches if match]
    if len(found) * 2 <= len(lines):
        return None
    # "20 km/h" and "30 km/h" are names.
    if not found[0][2] and min(int(match[1]) for match in found) > 1:
        return None
    for (number, line), match in zip(lines, matches, strict=True):
        if not match and not _is_index(line):
            raise _Unreadable(f"line {number} ({line:.40}) has no index, unlike the others")
    return _by_index(
        (int(match[1]), _unquoted(match[3])) if match else (int(line), None)
        for (_, line), match in zip(lines, matches, strict=True)
    )


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"" else name


def _is_index(text: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", text))


def _by_index(pairs: Iterable[tuple[int, Any]]) -> list[Any]:
    names: dict[int, Any] = {}
    for index, name in pairs:
        if index in names:
            raise _Unreadable(f"index {index} is given twice")
        if not 0 <= index < MAX_LABELS:
            raise _Unreadable(f"index {index} is not from 0 to {MAX_LABELS - 1}")
        names[index] = name
    return [names.get(index) for index in range(max(names, default=-1) + 1)]
