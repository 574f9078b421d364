"""Writes that survive a power cut, made off the event loop."""

import asyncio
import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from modeldrop.aio import uninterrupted
from modeldrop.protocol.errors import Code, Unavailable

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
