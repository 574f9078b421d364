"""A digest of all that a release is built from, which takes no runtime or compiler to compute.

A deployment carries it as an annotation. While it matches, the release need not be built again to
know that it has not changed. Paths are left out, so that a clone elsewhere has the same one.
"""

import hashlib
import json
import mmap
import tomllib
from pathlib import Path
from typing import Any

from modeldrop.compiler import sources
from modeldrop.compiler.formats import onnx
from modeldrop.compiler.inspection import inspect
from modeldrop.config.model_keys import load_model_key
from modeldrop.fleet.plan.file import Entry
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of

_CONFIGS = (sources.CONFIG, sources.PREPROCESSOR, sources.POOLING, sources.DENSE)
_VALUES = {"version", "label_offset", "mean", "std", "shapes", "optimize"}
_MAX_TEXT_BYTES = 64 << 20


class Fingerprints:
    """Reads each model once, however many entries name it."""

    def __init__(self) -> None:
        self._models: dict[Path, list[Any]] = {}

    def of(self, entry: Entry) -> str:
        inputs = entry.inputs
        try:
            for model in inputs.models:
                self._models[model] = self._models.get(model) or _model(model)
            parts = entry.table.model_dump(include=_VALUES, exclude_defaults=True) | {
                "models": [self._models[model] for model in inputs.models],
                "labels": inputs.labels and _text(inputs.labels),
                "recipe": inputs.recipe and _recipe(inputs.recipe, not inputs.labels),
                "params": inputs.params and _file(inputs.params),
                "samples": [(path.name, _file(path), label) for path, label in inputs.samples],
            }
        except OSError as error:
            problem = f"cannot read {error.filename}: {error.strerror}"
            raise Rejected(Code.NOT_FOUND, problem) from None
        if inputs.encrypt:
            # The digest is public, and must not confirm a guess at the weights or the labels.
            parts["encrypt"] = load_model_key(inputs.encrypt).version_salt(entry.model)
        text = json.dumps(parts, sort_keys=True, default=str).encode()
        return digest_of(text)[:32]


def _model(model: Path) -> list[Any]:
    file, folder = sources.locate(model)
    digest = _file(file)
    weights = inspect(file).external_files if _may_have_external_weights(file) else ()
    configs = [name for name in _CONFIGS if folder and (folder / name).is_file()]
    return [
        digest,
        [_file(file.parent / name) for name in sorted(weights)],
        {name: _text(folder / name) for name in configs if folder},
    ]


def _may_have_external_weights(file: Path) -> bool:
    """Parsing a graph is slow, and ONNX names each such file under the key `location`."""
    with file.open("rb") as opened:
        if not onnx.MARK.match(opened.read(64)):
            return False
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b"location") >= 0


def _recipe(path: Path, with_labels: bool) -> Any:
    try:
        recipe = tomllib.loads(_read(path).decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return _file(path)  # Building it says what is wrong.
    if with_labels and isinstance(labels := recipe.get("labels"), str):
        recipe["labels"] = _text(path.parent / labels)
    if isinstance(code := recipe.get("code"), dict) and isinstance(code.get("file"), str):
        code["digest"] = _file(path.parent / code["file"])
    return recipe


def _text(path: Path) -> str:
    """The same for a checkout with other line ends, as the release is."""
    return digest_of(_read(path).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))


def _read(path: Path) -> bytes:
    if _regular(path).stat().st_size > _MAX_TEXT_BYTES:
        raise Rejected(Code.TOO_LARGE, f"{path} is larger than {_MAX_TEXT_BYTES >> 20} MiB")
    return path.read_bytes()


def _file(path: Path) -> str:
    with _regular(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _regular(path: Path) -> Path:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise Rejected(Code.NOT_FOUND, f"{path} {problem}")
    return path
