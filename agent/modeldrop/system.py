"""What differs between Linux, which devices run, and the macOS or Windows of a workstation.

Code that operators run makes Linux-only calls through this module and `worker/sandbox.py` alone.
Standard library only: workers import this.
"""

import contextlib
import functools
import os
import platform
import signal
import struct
import sys
from collections.abc import Collection, Iterator

from modeldrop.protocol.errors import Code, Rejected

IS_LINUX = sys.platform == "linux"

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_M_MMAP_THRESHOLD = -3
_LINUX_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}


def name() -> str:
    return {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)


def require_linux(what: str) -> None:
    if not IS_LINUX:
        raise Rejected(
            Code.UNSUPPORTED,
            f"{what} needs Linux, and this is {name()}: use a board, a container or WSL",
        )


def architecture() -> str:
    """The architecture that this Python was built for, as Linux spells it."""
    machine = platform.machine().lower()
    machine = _LINUX_NAMES.get(machine, machine)
    if struct.calcsize("P") == 4 and machine in ("aarch64", "armv8l"):
        return "armv7l"  # 32-bit Raspberry Pi OS runs on a 64-bit kernel
    return machine


def others_can_write(found: os.stat_result) -> bool:
    """False on Windows, where a file's mode does not tell."""
    if not hasattr(os, "geteuid"):
        return False
    return bool(found.st_mode & 0o022) or found.st_uid != os.geteuid()


def allowed_cpus() -> tuple[int, ...]:
    if not IS_LINUX:
        return tuple(range(os.cpu_count() or 1))
    # Each thread has a set of its own, and workers inherit the main thread's.
    return tuple(sorted(os.sched_getaffinity(os.getpid())))


def schedule_worker(pid: int, cpus: Collection[int], background: bool) -> None:
    """Set a worker's priority, CPUs and OOM score. Each is a preference that a sandbox may deny."""
    if not IS_LINUX:
        return
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("800" if background else "500")
    with contextlib.suppress(OSError):
        if background:
            os.setpriority(os.PRIO_PROCESS, pid, 19)
        if cpus:
            os.sched_setaffinity(pid, cpus)


def limit_data(pid: int, size_bytes: int) -> None:
    """Make a process's allocations fail beyond this size, unless a sandbox denies that."""
    if IS_LINUX:
        import resource

        with contextlib.suppress(OSError, ValueError, OverflowError):
            soft, hard = resource.prlimit(pid, resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or size_bytes < soft:
                resource.prlimit(pid, resource.RLIMIT_DATA, (size_bytes, hard))


def unmap_freed_blocks() -> None:
    """From now on, a large block is given back when it is freed, at the cost of page faults."""
    if IS_LINUX:
        import ctypes

        with contextlib.suppress(AttributeError):  # only glibc has it, or needs it
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def map_resident(descriptor: int) -> object:
    """Linux only. While the result is kept, the whole file counts towards this process's size."""
    import mmap

    return mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)


def die_with_parent() -> None:
    """Have the kernel kill this process, even inside native code, when its parent ends."""
    if IS_LINUX:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def name_process(name: str) -> None:
    """The name that `top` shows, of at most 15 letters."""
    _prctl(_PR_SET_NAME, name.encode())


@functools.cache
def can_adopt_orphans() -> bool:
    """Under qemu's user mode, a process cannot."""
    return IS_LINUX and _prctl(_PR_SET_CHILD_SUBREAPER, 0)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Meanwhile, a descendant whose parent ends becomes this process's child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _prctl(option: int, value: int | bytes) -> bool:
    import ctypes

    argument = value if isinstance(value, bytes) else ctypes.c_ulong(value)
    return not ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)


def disable_core_dumps() -> None:
    """macOS and Windows write none by default."""
    if IS_LINUX:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The kernel ignores that limit where dumps go to a program. Then they hold no memory.
        with contextlib.suppress(OSError), open("/proc/self/coredump_filter", "w") as kinds:  # noqa: PTH123
            kinds.write("0")
