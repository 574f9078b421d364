"""Reads the label map of TensorFlow's Object Detection API, which is protobuf's text format."""

import ast
import re
import warnings

_TOKEN = re.compile(
    r"""\#[^\n]*|(?P<key>\w+)\s*(?::\s*(?P<value>-?[\w.]+|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
    r"""|:?\s*\{)|(?P<end>\})|(?P<stray>[^\s,;]\w*)"""
)


def read_items(text: str) -> list[tuple[int, str]]:
    """Each item's id and name. Raises ValueError."""
    items: list[dict[str, str]] = []
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["stray"] or (depth == 0 and (token["end"] or token["value"])):
            line = text.count("\n", 0, token.start()) + 1
            raise ValueError(f"line {line} is not part of a label map's item")
        if token["value"] and depth == 1:
            items[-1][token["key"]] = token["value"]
        elif token["key"] and not token["value"]:
            items += [] if depth else [{}]
            depth += 1
        depth -= bool(token["end"])
    if depth or not all("id" in i and i.keys() & {"name", "display_name"} for i in items):
        raise ValueError("each item of a label map needs an id, a name and a closing brace")
    return [(int(item["id"]), _text(item.get("display_name") or item["name"])) for item in items]


def _text(quoted: str) -> str:
    """Protobuf escapes the bytes of UTF-8 as Python does those of a bytes literal."""
    escaped = quoted.encode().decode("ascii", "backslashreplace")
    try:
        with warnings.catch_warnings(action="ignore"):
            name: bytes = ast.literal_eval(f"b{escaped}")
    except (SyntaxError, ValueError):
        raise ValueError(f"the name {quoted:.40} is not text in quotes") from None
    return name.decode()
