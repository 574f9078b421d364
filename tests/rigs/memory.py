"""A process's resident memory, as the kernel counts it."""

from pathlib import Path

from modeldrop.pool.machine import read_numbers

MIB = 1 << 20


def resident(pid):
    return read_numbers(Path(f"/proc/{pid}/status"))["VmRSS"] << 10


def peak(pid):
    return read_numbers(Path(f"/proc/{pid}/status"))["VmHWM"] << 10


def reset_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
