"""Makes a Python on Linux lack what macOS or Windows lacks. Put this folder on PYTHONPATH.

It takes away names and abilities, in every child process too. It is no test of those systems.
"""

import asyncio
import ctypes
import mmap
import os
import platform
import selectors
import signal
import socket
import stat
import subprocess
import sys
import sysconfig

sysconfig.get_config_vars()  # read from a file that is named after the platform
sys.platform = "workstation"
_MACHINE = {"x86_64": "AMD64"}.get(platform.machine(), "arm64")
platform.machine = lambda: _MACHINE

for module in ("resource", "fcntl", "pwd", "grp", "termios"):
    sys.modules[module] = None
for module, names in {
    os: "sched_getaffinity sched_setaffinity setpriority nice geteuid getuid getloadavg statvfs "
    "fork killpg setsid chown fchmod pread set_blocking O_PATH O_DIRECTORY O_NOFOLLOW",
    signal: "SIGHUP SIGKILL SIGUSR1 SIGALRM alarm setitimer",
    socket: "AF_UNIX TCP_QUICKACK MSG_DONTWAIT",
    mmap: "PROT_READ MAP_SHARED MAP_PRIVATE",
}.items():
    for name in names.split():
        delattr(module, name)


def _missing(*_, **__):
    raise NotImplementedError("Windows lacks this")


def _loopback_pair(*_):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        return server.accept()[0], client


class _Selector(selectors.SelectSelector):
    def register(self, file, *arguments):
        if not stat.S_ISSOCK(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode):
            raise OSError("Windows can select only sockets")
        return super().register(file, *arguments)


def _start(self, *arguments, start=subprocess.Popen.__init__, **options):
    assert not options.keys() & {"pass_fds", "preexec_fn"}, "Windows passes no descriptors"
    start(self, *arguments, **options)


def _open_library(self, name, *arguments, load=ctypes.CDLL.__init__, **options):
    if name is None:
        raise TypeError("Windows has no C library to open by None")
    load(self, name, *arguments, **options)


def _hide_kernel_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


class _DefaultLoop(asyncio.SelectorEventLoop):
    add_reader = add_writer = _missing


socket.socketpair = _loopback_pair
selectors.DefaultSelector = _Selector
subprocess.Popen.__init__ = _start
subprocess.Popen.kill = lambda self: self.send_signal(9)
ctypes.CDLL.__init__ = _open_library
sys.addaudithook(_hide_kernel_files)
asyncio.SelectorEventLoop.add_signal_handler = _missing
asyncio.SelectorEventLoop.create_unix_connection = _missing
asyncio.DefaultEventLoopPolicy._loop_factory = _DefaultLoop
