"""`modeldrop`, with the power cut right after a chosen step on disk.

    doomed.py MOUNT FUSE SKIPPED ARGUMENT...

Once the file FUSE exists, it holds the number of steps left. SKIPPED is `nothing`, or the kind of
fsync to leave out, `file` or `folder`, to show that the tests would notice.
"""

import contextlib
import os
import signal
import stat
import sys
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from modeldrop.cli.main import main
from rigs.disks import cut_power

mount, fuse, skipped = Path(sys.argv.pop(1)), Path(sys.argv.pop(1)), sys.argv.pop(1)
turn = threading.Lock()


def counted(step):
    def run(*arguments, **options):
        step(*arguments, **options)
        with turn, contextlib.suppress(FileNotFoundError):
            with fuse.open("r+") as file:
                left = int(file.read()) - 1
                file.seek(0)
                file.write(f"{left:<4}")
            if not left:
                cut_power(mount)
                os.kill(os.getpid(), signal.SIGKILL)

    return run


def fsync(descriptor, real=os.fsync):
    if skipped != ("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file"):
        real(descriptor)


os.fsync, os.replace, os.unlink = map(counted, (fsync, os.replace, os.unlink))
main()
