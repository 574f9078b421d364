"""A disk of the test's own, in a private mount namespace: to fill, to lock, and to lose power."""

import fcntl
import os
import signal
import struct
import subprocess
from pathlib import Path

import pytest

_EXT4_IOC_SHUTDOWN, _NOLOGFLUSH = 0x8004587D, 2
_MARK = "this-disk-belongs-to-a-test"


def cut_power(mount):
    """Stop the file system at once. Whatever has not been flushed is lost."""
    assert (mount / _MARK).exists() and os.path.ismount(mount), f"{mount} is not the test's disk"
    descriptor = os.open(mount, os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NOLOGFLUSH))
    finally:
        os.close(descriptor)


class Disk:
    """Programs under `wrapper` see it at `mount`; the test itself sees it at `outside`."""

    def __init__(self, folder, mebibytes=32):
        if os.geteuid() != 0:
            pytest.skip("mounting a disk image needs root")
        self.mount, self._image = folder / "disk", folder / "disk.img"
        self.mount.mkdir()
        (self.mount / _MARK).touch()
        size = f"{mebibytes}M"
        make = ["mkfs.ext4", "-q", "-m0", "-b4096", "-d", self.mount, self._image, size]
        subprocess.run(make, check=True, capture_output=True)
        (self.mount / _MARK).unlink()
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._holder.stdin.write(b"\n")
        assert self._holder.stdout.read(1), "cannot make a mount namespace"
        self.wrapper = ["nsenter", f"--target={self._holder.pid}", "--mount"]
        self.outside = Path(f"/proc/{self._holder.pid}/root") / self.mount.relative_to("/")
        self._attach()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def cut_power_to(self, process):
        """It is stopped first, or it would live to see its disk fail and report that."""
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        cut_power(self.outside)

    def power_on(self):
        # A worker of the daemon that was killed may hold a file for a moment more.
        self._run("sh", "-c", 'until umount "$0" 2>/dev/null; do sleep 0.02; done', self.mount)
        self._attach()

    def remount(self, mode):
        self._run("mount", "-o", f"remount,bind,{mode}", self.mount)

    def _attach(self):
        # No journal commit and no flush on rename but those that the program asks for.
        self._run("mount", "-o", "loop,commit=600,noauto_da_alloc", self._image, self.mount)

    def _run(self, *command):
        subprocess.run([*self.wrapper, *command], check=True, timeout=60)
