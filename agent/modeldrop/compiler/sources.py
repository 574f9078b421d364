"""From MODEL, as a command takes it, to one file: MODEL is a file, an exporter's folder, or
`hf:ORG/NAME[@REVISION][/PATH]`."""

import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from modeldrop.compiler.formats import onnx
from modeldrop.compiler.inspection import Report, inspect
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.text import printable

CONFIG, PREPROCESSOR, POOLING = "config.json", "preprocessor_config.json", "1_Pooling/config.json"
DENSE = "2_Dense/config.json"
_SUFFIXES = (".onnx", ".tflite", ".mnn")
_HUB_NAME = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.+))?")
_MAX_LISTED = 12


class Located(NamedTuple):
    file: Path
    folder: Path | None
    """Where the exporter's configs would be."""


def locate(model: Path) -> Located:
    if _is_on_hub(model):
        return _download(model.as_posix())
    if model.is_dir():
        inside = [*model.glob("*"), *model.glob("*/*")]
        file = model / _choose(
            model, (p.relative_to(model).as_posix() for p in inside if p.is_file())
        )
        return Located(file, _config_folder(file) or model)
    return Located(model, _config_folder(model))


def default_name(model: Path) -> str:
    if _is_on_hub(model) and (parts := _HUB_NAME.fullmatch(model.as_posix())):
        return parts["repo"].partition("/")[2]
    return Path(os.path.normpath(model.absolute())).name if model.is_dir() else model.stem


def in_one_file(report: Report, scratch: Path) -> Report:
    """A release holds one file for each variant, so weights that lie beside it are moved in."""
    if not report.external_files:
        return report
    path = Path(tempfile.mkdtemp(dir=scratch), report.path.name)
    onnx.join_weights(report.path, path)
    return replace(report, path=path, external_files=())


def open_model(model: Path, scratch: Path) -> tuple[Report, Path | None]:
    """The report on a file that can run, and the folder of its exporter's configs."""
    file, folder = locate(model)
    report = inspect(file)
    report.check()
    return in_one_file(report, scratch), folder


def _is_on_hub(model: Path) -> bool:
    return str(model).startswith("hf:") and not model.exists()


def _config_folder(file: Path) -> Path | None:
    """A config beside several models of other names may be any one's, and is not read."""
    folder = file.absolute().parent
    if not re.fullmatch(r"model(_\w+)?", file.stem):
        beside = [path for suffix in _SUFFIXES for path in folder.glob(f"*{suffix}")]
        if any(path.stem != file.stem for path in beside):
            return None
    if folder.name in ("onnx", "tflite") and not (folder / CONFIG).is_file():
        folder = folder.parent
    return folder if (folder / CONFIG).is_file() else None


def _choose(owner: object, names: Iterable[str]) -> str:
    """The only model among these files, or the one that Optimum names as the main one."""
    models = sorted(
        name
        for name in names
        if name.lower().endswith(_SUFFIXES) and not re.search(r"(^|/)\.", name)
    )
    main = [name for name in models if PurePosixPath(name).name == "model.onnx"]
    if len(models) == 1 or len(main) == 1:
        return (main or models)[0]
    if not models:
        problem = "has no ONNX, TFLite or MNN file: export the model to one of these first"
    else:
        more = ", ..." * (len(models) > _MAX_LISTED)
        problem = (
            f"has several models: add one to its name ({', '.join(models[:_MAX_LISTED])}{more})"
        )
    raise Rejected(Code.BAD_MODEL, printable(f"{owner} {problem}"))


def _download(name: str) -> Located:
    """Only the chosen model, its weights and its configs are fetched, into the hub's own cache."""
    parts = _HUB_NAME.fullmatch(name)
    if not parts:
        raise Rejected(Code.BAD_MODEL, printable(f"{name} is not hf:ORG/NAME[@REVISION][/PATH]"))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import huggingface_hub as hub
    except ImportError:
        message = f"fetching {name} takes: pip install huggingface_hub"
        raise Unavailable(Code.RUNTIME_MISSING, printable(message)) from None
    repo, revision, path = parts["repo"], parts["revision"], parts["path"]

    def fetch(file: str) -> Path:
        return Path(hub.hf_hub_download(repo, file, revision=revision))

    try:
        files = hub.list_repo_files(repo, revision=revision)
        within = (file for file in files if not path or file.startswith(f"{path}/"))
        chosen = PurePosixPath(path if path in files else _choose(name, within))
        file = fetch(str(chosen))
        companions = [chosen.parent / weights for weights in inspect(file).external_files]
        for folder in chosen.parents:
            companions += [folder / config for config in (CONFIG, PREPROCESSOR, POOLING, DENSE)]
        for companion in set(map(str, companions)).intersection(files):
            fetch(companion)
    except (Rejected, Unavailable):
        raise
    except Exception as error:  # The hub's errors, and those of whichever HTTP library it uses.
        cause = " ".join(str(error).split())
        raise Rejected(Code.NOT_FOUND, printable(f"cannot fetch {name}: {cause:.300}")) from None
    folders = file.parents[: len(chosen.parts)]
    return Located(file, next((each for each in folders if (each / CONFIG).is_file()), None))
