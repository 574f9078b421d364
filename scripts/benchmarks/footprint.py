"""The memory of a family of processes, in MiB, and its CPU time."""

import array
import mmap
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_PRESENT, _OF_A_FILE = 1 << 63, 1 << 61
_MIB = 1 << 20


def pss(processes: Sequence[psutil.Process]) -> float:
    """As the kernel gives it. It falls whenever another program maps the same libraries."""
    return float(sum(process.memory_full_info().pss for process in processes) / _MIB)


def pss_alone(processes: Sequence[psutil.Process]) -> float:
    """What the PSS would be if no other program shared a page: each resident page, once."""
    private, shared = 0, set[tuple[str, str, int]]()
    for process in processes:
        # Forked workers share anonymous pages, and only with each other.
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        private += int(rollup.partition("Pss_Anon:")[2].split()[0]) * 1024 // mmap.PAGESIZE
        with Path(f"/proc/{process.pid}/pagemap").open("rb", buffering=0) as pagemap:
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                span, rights, offset, disk, inode, *_ = line.split()
                if "r" not in rights:
                    continue
                first, end = (int(address, 16) // mmap.PAGESIZE for address in span.split("-"))
                pagemap.seek(8 * first)
                entries = array.array("Q", pagemap.read(8 * (end - first)))
                for page, entry in enumerate(entries, int(offset, 16) // mmap.PAGESIZE):
                    if entry & _PRESENT and entry & _OF_A_FILE:
                        shared.add((disk, inode, page))
    return (private + len(shared)) * mmap.PAGESIZE / _MIB


def reset_peak(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_rss(processes: Sequence[psutil.Process]) -> float:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    """/proc counts in ticks of 10 ms, which is too coarse. This is clock_getcpuclockid(3)."""
    ended = processes[0].cpu_times()
    living = sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)
    return float(living + ended.children_user + ended.children_system)
