"""Writes that survive a power cut, made off the event loop."""

import asyncio
import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from modeldrop.aio import uninterrupted
from modeldrop.config.copies import paths_of, seal
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.schema import Versioned

T = TypeVar("T")


async def on_disk(work: Callable[[], T]) -> T:
    """An SD card can take seconds over one write, and jobs must not wait for it."""
    try:
        return await uninterrupted(asyncio.to_thread(work))
    except OSError as error:
        code = Code.NO_SPACE if error.errno in (errno.ENOSPC, errno.EDQUOT) else Code.DISK_ERROR
        raise Unavailable(code, f"the state folder cannot be used: {error}") from None


def write_durably(path: Path, data: bytes, draft: Path) -> None:
    draft.write_bytes(data)
    move_durably(draft, path)


def write_copies(path: Path, document: Versioned) -> None:
    """Neither copy is replaced until both are whole on disk, so a full disk changes nothing."""
    data, drafts = seal(document), {copy: copy.with_suffix(".new") for copy in paths_of(path)}
    make_folder(path.parent)
    for draft in drafts.values():
        draft.write_bytes(data)
        sync(draft)
    # The first copy is the one that counts, so it goes last.
    for copy, draft in reversed(drafts.items()):
        draft.replace(copy)
    sync(path.parent)


def move_durably(source: Path, path: Path) -> None:
    sync(source)
    source.replace(path)
    sync(path.parent)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
