"""Reads a label file into one name, or None, for each class. It never shifts them on its own."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from modeldrop.fleet.release.label_map import read_items
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable

MAX_LABELS = 1_000_000
MAX_LABEL_BYTES = 16 << 20
Labels = list[str | None]

_GAPS = ("", "n/a", "???")
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*([:,;\t])|\s)\s*(.*)")
# In order of preference.
_NAME_COLUMNS = ("display name", "label", "class name", "name", "label name", "class", "category")
_INDEX_COLUMNS = ("index", "class index", "class id", "label id", "idx", "id")
_LIST_KEYS = ("id2label", "labels", "names", "classes", "Label")
_MAX_TITLE_LINES = 20
# Python's parser takes about 200 times a text's size in memory, and PyYAML a second for 100 kB.
_MAX_SOURCE_CHARS = 2 << 20

_ASSIGNMENT = re.compile(r"\s*[A-Za-z_]\w*\s*=\s*(?=[\[{])")
_LITERAL = re.compile(r"""\s*(\{\s*["'0-9]|\[\s*(["'{]|null|None))""")
_YAML = re.compile(r"^(names|nc|labels|classes)\s*:(\s|$)|\A(---\s*)?(- \S.*\s*)++\Z", re.MULTILINE)
_OTHER_SUFFIXES = re.compile(r"\.(xml|html?|toml|ini|cfg|data|py|md|rtf|docx|xlsx|pkl|np[yz]|pb)$")
_OTHER_FORMATS = {
    "XML or HTML": r"(?is)\A\s*(<\?xml|<!doctype|<(\w++)[^>]*+>.*<.*</\2>\s*\Z)",
    "rich text": r"\A\{\\rtf",
    "a Git LFS pointer": r"\Aversion https://git-lfs",
    "a file of settings": r"(?m)^(names|nc|labels|classes|valid|val) *= *\S|^val: \S*/",
}


class _Unreadable(ValueError):
    pass


class _Numbered(list[Any]):
    """Names that the file gave with their indexes."""

    counts_from_one = False


class LabelFile(NamedTuple):
    names: Labels
    numbered: bool
    counts_from_one: bool
    """Whether its format keeps 0 for the background, which most models do not count."""


def parse_label_file(text: str, file_name: str) -> LabelFile:
    try:
        names = _parse(text, file_name.lower())
        from_one = isinstance(names, _Numbered) and names.counts_from_one
        return LabelFile(checked_labels(names), isinstance(names, _Numbered), from_one)
    except (ValueError, Rejected, csv.Error) as error:
        raise Rejected(Code.BAD_RECIPE, printable(f"{file_name}: {error}")) from None


def labels_in(document: Any) -> Labels:
    """From a list or a map, as an export's metadata has them. Raises ValueError or Rejected."""
    return checked_labels(_from_document(document))


def parse_literal(text: str) -> Any:
    """JSON, or what Python prints for the same. Raises ValueError."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        problem = _Unreadable(f"not valid JSON, nor a Python literal: {error}")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(_short(text).strip(), mode="eval")
        value = ast.literal_eval(tree)
        maps = (node for node in ast.walk(tree) if isinstance(node, ast.Dict))
        keys = [[ast.literal_eval(key) for key in node.keys if key] for node in maps]
    except _Unreadable:
        raise
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise problem from None
    for each in keys:
        _without_repeats([(str(key), None) for key in each])
    return value


def _short(text: str) -> str:
    if len(text) > _MAX_SOURCE_CHARS:
        raise _Unreadable(f"over {_MAX_SOURCE_CHARS >> 20} MiB, labels must be lines, CSV or JSON")
    return text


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
    if (structured := _from_structure(re.sub(r"\r+\n?", "\n", text), file_name)) is not None:
        return structured
    # Not splitlines(), which also splits at characters that a label may hold.
    lines = re.split(r"\r*\n|\r", text.rstrip())
    filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        return []
    is_table = file_name.endswith((".csv", ".tsv"))
    if (table := _from_table(_without_title(lines), is_table)) is not None:
        return table
    if (numbered := _from_numbered(filled)) is not None:
        return numbered
    return lines


def _from_structure(text: str, file_name: str) -> Sequence[Any] | None:
    """None for lines or a table. A file in any other format is read as that, or refused."""
    if file_name.endswith((".yaml", ".yml")):
        return _from_yaml(text)
    if file_name.endswith(".json") or _LITERAL.match(text):
        return _from_document(parse_literal(text))
    if assignment := _ASSIGNMENT.match(text):
        return _from_document(parse_literal(text[assignment.end() :]))
    if file_name.endswith(".pbtxt") or re.search(r"^[ \t]*item\s*+:?\s*\{", text, re.MULTILINE):
        names = _by_index(read_items(text))
        names.counts_from_one = bool(names) and "background" in (names[0] or "background").lower()
        return names
    if _YAML.search(text) and not file_name.endswith((".csv", ".tsv")):
        return _from_yaml(text)
    kinds = [kind for kind, mark in _OTHER_FORMATS.items() if re.search(mark, text)]
    if suffix := _OTHER_SUFFIXES.search(file_name):
        kinds.append(f"a {suffix[0]} file")
    if kinds:
        raise _Unreadable(
            f"this is {kinds[0]}: give labels as a .txt with one a line, CSV, JSON, YAML or .pbtxt"
        )
    return None


def _from_yaml(text: str) -> Sequence[Any]:
    """Every value is text, since a class may well be called `no` or `007`."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _without_repeats([(key.value, None) for key, _ in node.value if key.id == "scalar"])
            return super().construct_mapping(node, deep)

    try:
        document = yaml.load(_short(text), Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _Unreadable(f"not valid YAML: {' '.join(str(error).split()):.200}") from None
    names = _from_document(document)
    if isinstance(document, dict) and document.get("nc", str(len(names))) != str(len(names)):
        raise _Unreadable(f"nc differs from the number of names, which is {len(names)}")
    return names


def _from_document(document: Any) -> Sequence[Any]:
    for key in _LIST_KEYS:
        if isinstance(document, dict) and isinstance(document.get(key), dict | list):
            document = document[key]
    if isinstance(document, list | tuple):
        return document
    if isinstance(document, dict):
        if all(type(value) is int for value in document.values()) and not any(
            type(key) is int for key in document
        ):
            return _by_index((index, name) for name, index in document.items())
        if all(_is_index(str(key)) for key in document):
            # Keras lists an id before each name.
            return _by_index(
                (int(key), name[-1] if isinstance(name, list) and name else name)
                for key, name in document.items()
            )
    raise _Unreadable(
        "expected a list of names or a map between indexes and names, alone or under `names`"
    )


def _without_title(lines: list[str]) -> list[str]:
    """Blanks whatever stands above a header that names both columns."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        cells = {_heading(cell.strip(' "')) for cell in re.split("[\t;,]", line)}
        if cells.intersection(_NAME_COLUMNS) and cells.intersection(_INDEX_COLUMNS):
            return [""] * number + lines[number:]
    return lines


def _heading(cell: str) -> str:
    return re.sub("[_-]", " ", cell.lower())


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
    header = [_heading(cell) for cell in filled[0][1]]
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
    elif index is not None and len(header) == 1:
        raise _Unreadable("there is a column of indexes, and none of names")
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
    # A long title may outnumber a short list.
    ending = [int(match[1]) if match else None for match in matches[-len(found) :]]
    if len(found) * 2 <= len(lines) and not (len(found) > 1 and ending == list(range(len(found)))):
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


def _by_index(pairs: Iterable[tuple[int, Any]]) -> _Numbered:
    names: dict[int, Any] = {}
    for index, name in pairs:
        if index in names:
            raise _Unreadable(f"index {index} is given twice")
        if not 0 <= index < MAX_LABELS:
            raise _Unreadable(f"index {index} is not from 0 to {MAX_LABELS - 1}")
        names[index] = name
    return _Numbered(names.get(index) for index in range(max(names, default=-1) + 1))
