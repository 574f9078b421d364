"""The jobs in the files and folders that an operator names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modeldrop.protocol.errors import Code, Rejected

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
SOUNDS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".ogv", ".mpg"),
    *(".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
)
JOBS = (*PICTURES, *SOUNDS, ".npy", ".npz", ".json")
_MAX_FILE_BYTES = 256 << 20


class Item(NamedTuple):
    payload: bytes
    position: Mapping[str, Any] = {}
    """Where it lies in a file that holds several jobs. These fields join its result."""


def items_in(path: Path) -> Iterator[Item]:
    """The jobs in one file, made as they are needed."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise Rejected(Code.TOO_LARGE, f"the file is over {_MAX_FILE_BYTES >> 20} MiB")
        payload = path.read_bytes()
    except OSError as error:
        raise Rejected(Code.BAD_INPUT, f"cannot read {path}: {error.strerror}") from None
    yield Item(payload)


def expand(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the job files in it. A file is taken whatever its suffix."""
    files = []
    for path in paths:
        found = files_in(path) if path.is_dir() else [path]
        if not found:
            raise Rejected(Code.NOT_FOUND, f"{path} holds no file that ends in {', '.join(JOBS)}")
        files += found
    return files


def files_in(
    folder: Path, suffixes: Collection[str] = JOBS, above: tuple[Path, ...] = ()
) -> list[Path]:
    """At any depth, in order of name. A link back to a folder `above` is not followed."""
    found, above = [], (*above, folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            found += [path] if path.suffix.lower() in suffixes else []
        elif not any(each.is_relative_to(path.resolve()) for each in above):
            found += files_in(path, suffixes, above)
    return found


def visible(folder: Path) -> list[Path]:
    """Without what editors, file servers and macOS leave behind."""
    hidden = (".", "__MACOSX", "@eaDir")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))
