"""A stored document that survives the loss or damage of one file: two copies, with checksums.

Each copy is the document's JSON, with `layout` and `sha256` as its first keys. The checksum covers
the bytes after them. Layout 1 had one copy and neither key, and its readers ignore both.
"""

import re
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import Versioned, digest_of

V = TypeVar("V", bound=Versioned)

_SEALED = re.compile(rb'\{"layout":\d+,"sha256":"(.{64})",(.*)', re.DOTALL)


class Copies(NamedTuple, Generic[V]):
    document: V | None
    """None if no copy is whole."""
    damaged: list[Path]
    """Also a copy that is missing where it should be."""
    sealed: bool = False
    in_step: bool = False
    """Whether both files hold the document already."""


def paths_of(path: Path) -> tuple[Path, Path]:
    return path, path.with_suffix(".backup.json")


def seal(document: Versioned) -> bytes:
    rest = document.encode().removeprefix(b"{")
    return b'{"layout":2,"sha256":"%b",%b' % (digest_of(rest).encode(), rest)


def read_copies(path: Path, kind: type[V]) -> Copies[V]:
    """The first whole copy. Raises if a later modeldrop wrote it."""
    found: dict[Path, tuple[V, bytes]] = {}
    missing, (_, backup) = [], paths_of(path)
    for copy in (path, backup):
        try:
            data = copy.read_bytes()
            found[copy] = _unseal(data, kind), data
        except FileNotFoundError:
            missing.append(copy)
        except (OSError, Rejected) as error:
            if isinstance(error, Rejected) and error.code == Code.UNSUPPORTED and not found:
                raise Rejected(error.code, f"{copy} is from a later modeldrop") from None
    damaged = [copy for copy in (path, backup) if copy not in found]
    if not found:
        return Copies(None, [copy for copy in damaged if copy not in missing])
    (document, data), *others = found.values()
    if not _SEALED.match(data):
        return Copies(document, [copy for copy in damaged if copy not in missing])
    return Copies(document, damaged, True, in_step=[other for _, other in others] == [data])


def _unseal(data: bytes, kind: type[V]) -> V:
    sealed = _SEALED.match(data)
    if sealed and digest_of(sealed[2]).encode() != sealed[1]:
        raise Rejected(Code.MALFORMED, "its checksum is wrong")
    Versioned.decode(data).check_supported()
    return kind.decode(data)
