"""Keeps a worker, which shares the daemon's user, from reading the daemon's credentials."""

import contextlib
import ctypes
import os
import struct

from modeldrop import system

CREDENTIALS = "/run/credentials"
"""Where systemd puts them."""

# Landlock's system calls have the same numbers on x86 and ARM.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_READ_FILE, _PATH_BENEATH = 1 << 2, 1
_ASK_VERSION = 1
_PR_SET_NO_NEW_PRIVS = 38


def has_landlock() -> bool:
    return system.IS_LINUX and _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION) > 0


def forbid_reading(secret: str) -> bool:
    """A file or a folder, for good, for this thread and its children. False without Landlock.

    It also bars them from other processes' memory, descriptors and environment.
    """
    folder = os.path.realpath(secret)
    if not (os.path.exists(folder) and has_landlock()):  # noqa: PTH110
        return False
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("Q", _READ_FILE), 8, 0)
    if ruleset < 0:
        return False
    try:
        # A folder of secrets, such as /etc/ssl/private, may not be listable. Shut all of it.
        if not os.access(parent := os.path.split(folder)[0], os.R_OK):
            folder = parent
        # Rules can only allow, so allow all that stands beside each step of the way to the secret.
        while folder != "/":
            folder, step = os.path.split(folder)
            for entry in os.scandir(folder):
                if entry.name != step and not entry.is_symlink():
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


def _call(function: str, *arguments: int | bytes) -> int:
    wide = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    return int(getattr(ctypes.CDLL(None), function)(*wide))
