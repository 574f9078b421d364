"""Keeps a worker, which shares the daemon's user, from reading the daemon's credentials."""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from modeldrop import system

CREDENTIALS = "/run/credentials"
"""Where systemd puts them."""

# Landlock's system calls have the same numbers on x86 and ARM.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_READ_FILE, _PATH_BENEATH = 1 << 2, 1
_WRITE_FILE, _READ_FOLDER, _TRUNCATE = 1 << 1, 1 << 3, 1 << 14
_FIRST_FILE_RIGHTS, _TCP = (1 << 13) - 1, 0b11
_ASK_VERSION = 1
_PR_SET_NO_NEW_PRIVS = 38


def has_landlock() -> bool:
    return system.IS_LINUX and _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION) > 0


def forbid_reading(*secrets: str) -> bool:
    """Files or folders, for good, for this thread and its children. False without Landlock.

    It also bars them from other processes' memory, descriptors and environment. Name all secrets
    in one call: the kernel takes 16 rule sets at most.
    """
    paths = [path for path in map(os.path.realpath, secrets) if os.path.exists(path)]  # noqa: PTH110
    if not (paths and has_landlock()):
        return False
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("Q", _READ_FILE), 8, 0)
    if ruleset < 0:
        return False
    try:
        for entry in _all_but(paths):
            with contextlib.suppress(OSError):
                place = os.open(entry, os.O_PATH)
                rule = struct.pack("=Qi", _READ_FILE, place)
                _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
                os.close(place)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        return _call("syscall", _RESTRICT_SELF, ruleset, 0) == 0
    except OSError:
        return False
    finally:
        os.close(ruleset)


def _all_but(secrets: list[str]) -> Iterator[str]:
    """Rules can only allow, so allow all that stands beside each step of the way to a secret."""
    # A folder of secrets, such as /etc/ssl/private, may not be listable. Shut all of it.
    shut = {path if os.access(path.parent, os.R_OK) else path.parent for path in map(Path, secrets)}
    ways = {folder for path in shut for folder in path.parents}
    for folder in ways:
        if shut.isdisjoint((folder, *folder.parents)):
            beside = set(folder.iterdir()) - ways - shut
            yield from (str(entry) for entry in beside if not os.path.islink(entry))  # noqa: PTH114


def allow_only(readable: list[str], writable: list[str], network: bool) -> bool:
    """Files and folders, for good, for this thread and its children. False without Landlock.

    Nothing may be run, made or removed. Linux 6.7 and later also bar TCP, unless `network` is set.
    """
    version = _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION) if system.IS_LINUX else 0
    if version < 1:
        return False
    files = _FIRST_FILE_RIGHTS | (_TRUNCATE if version >= 3 else 0)
    handled = struct.pack("QQ", files, _TCP if version >= 4 and not network else 0)
    if (ruleset := _call("syscall", _CREATE_RULESET, handled, len(handled), 0)) < 0:
        return False
    for path in (*readable, *writable):
        rights = _READ_FILE | (_WRITE_FILE if path in writable else 0)
        with contextlib.suppress(OSError):
            place = os.open(path, os.O_PATH)
            rights |= _READ_FOLDER if stat.S_ISDIR(os.fstat(place).st_mode) else 0
            _call(
                "syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0
            )
            os.close(place)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    restricted = _call("syscall", _RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return restricted


def _call(function: str, *arguments: int | bytes) -> int:
    wide = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    return int(getattr(ctypes.CDLL(None), function)(*wide))
