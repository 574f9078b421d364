"""Watches a folder, and sends each picture that is written or moved into it, oldest first."""

import contextlib
import ctypes
import os
import select
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.reader.messages import Kind, Open, Opened, Picture
from modeldrop.reader.parent import ALIVE_S, Parent

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_HIDDEN = (".", "lost+found")
"""Only root may open the second, which lies at the top of a disk."""
_MAX_WAITING = 10_000
# From inotify(7).
_CLOSE_WRITE, _MOVED_TO, _CREATE, _MOVE_SELF = 0x8, 0x80, 0x100, 0x800
_IGNORED, _IS_FOLDER = 0x8000, 0x40000000
_EVENT = struct.Struct("iIII")
_SETTLE_S = 1.0
"""A file that is found in a new folder may still be open, so it waits this long."""


class Folder:
    def __init__(self, request: Open, parent: Parent) -> None:
        self._top, self._max_bytes = Path(request["place"]), request["max_file_bytes"]
        self._parent, self._libc = parent, ctypes.CDLL(None, use_errno=True)
        self._events = self._libc.inotify_init1(os.O_CLOEXEC)
        self._watched: dict[int, Path] = {}
        self._waiting: dict[Path, float] = {}
        """Each file, with the time from which it is complete."""

    def read(self) -> None:
        """Until the folder is gone. Pictures that it holds already are left alone."""
        self._watch(self._top)
        self._parent.send(Kind.OPENED, Opened(True, False, is_folder=True))
        while True:
            ready = next((p for p, at in self._waiting.items() if at <= time.monotonic()), None)
            if select.select([self._events], [], [], 0 if ready else ALIVE_S)[0]:
                for mask, path in self._read_events():
                    self._on_event(mask, path)
            if ready and self._parent.wait_until_wanted(ALIVE_S):
                self._send(ready)
            self._parent.alive()

    def _watch(self, top: Path) -> list[Path]:
        """At any depth. Returns the files that are there."""
        found: list[Path] = []
        folders = [top]
        for folder in folders:
            mask = _CLOSE_WRITE | _MOVED_TO | _CREATE | _MOVE_SELF
            if (watch := self._libc.inotify_add_watch(self._events, bytes(folder), mask)) >= 0:
                self._watched[watch] = folder
            elif folder.exists():
                why = os.strerror(ctypes.get_errno())
                raise Unavailable(Code.SOURCE_UNAVAILABLE, f"{folder} cannot be watched: {why}")
            with contextlib.suppress(OSError):
                for entry in os.scandir(folder):
                    if not entry.name.startswith(_HIDDEN):
                        is_folder = entry.is_dir(follow_symlinks=False)
                        (folders if is_folder else found).append(Path(entry))
        return found

    def _read_events(self) -> Iterator[tuple[int, Path]]:
        data, at = os.read(self._events, 1 << 16), 0
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            if watch < 0:
                raise Unavailable(Code.OVERLOADED, "it changed too fast, and pictures were missed")
            if folder := (self._watched.pop if mask & _IGNORED else self._watched.get)(watch):
                yield mask, folder / os.fsdecode(data[at - length : at].rstrip(b"\0"))

    def _on_event(self, mask: int, path: Path) -> None:
        if path == self._top:
            raise Unavailable(Code.SOURCE_UNAVAILABLE, "the folder was removed")
        if mask & _IS_FOLDER and mask & (_CREATE | _MOVED_TO) and not path.name.startswith(_HIDDEN):
            for file in sorted(self._watch(path)):
                self._add(file, _SETTLE_S)
        elif mask & (_CLOSE_WRITE | _MOVED_TO):
            self._add(path, 0.0)

    def _add(self, path: Path, after_s: float) -> None:
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(_HIDDEN):
            self._parent.alive(frames=path not in self._waiting)
            self._waiting[path] = time.monotonic() + after_s
            if len(self._waiting) > _MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]

    def _send(self, path: Path) -> None:
        """A file that is gone or empty counts as skipped."""
        name = bytes(path.relative_to(self._top)).decode(errors="replace")
        about, data = Picture(self._waiting.pop(path), name=name), b""
        try:
            if path.stat().st_size > self._max_bytes:
                about = about._replace(obstacle="too_large")
            elif path.is_file():
                with path.open("rb") as file:
                    data = file.read(self._max_bytes)
        except PermissionError:
            about = about._replace(obstacle="not_permitted")
        except OSError:
            return
        if data or about.obstacle:
            self._parent.send_picture(about, [data])
