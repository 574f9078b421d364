"""`python -m modeldrop.reader FD`: read one source until it fails, or the parent closes FD."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modeldrop import system
from modeldrop.protocol.errors import Code, ModeldropError, Unavailable
from modeldrop.reader.confinement import confine
from modeldrop.reader.folder import Folder
from modeldrop.reader.messages import Failed, Kind, Open
from modeldrop.reader.parent import Parent


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    system.die_with_parent()
    # A core dump would hold the password.
    system.disable_core_dumps()
    parent = Parent(descriptor)
    _run(parent, lambda: _read(parent.receive()[1], parent))


def _read(request: Open, parent: Parent) -> None:
    def in_thread(work: Callable[[], None]) -> None:
        threading.Thread(target=partial(_run, parent, work), daemon=True).start()

    if request["kind"] == "file" and os.path.isdir(request["place"]):  # noqa: PTH112
        read, certificates = Folder(request, parent).read, None
    else:
        try:
            from modeldrop.reader.media import Media, ca_file
        except ImportError as error:
            why = f"it needs PyAV, so install modeldrop with its `camera` extra: {error}"
            raise Unavailable(Code.RUNTIME_MISSING, why) from None
        read, certificates = Media(request, parent, in_thread).read, ca_file(request)
        if (given := request["options"].get("ca_file")) and not os.access(Path(given), os.R_OK):
            raise Unavailable(Code.BAD_CONFIG, f"its ca_file, {given}, cannot be read")
    confine(request, certificates)
    parent.alive()
    in_thread(parent.follow_requests)
    read()


def _run(parent: Parent, work: Callable[[], None]) -> None:
    """When any thread's work ends, so does the process. A traceback could show the password."""
    with contextlib.suppress(ConnectionError):
        try:
            work()
        except ModeldropError as error:
            parent.send(Kind.FAILED, Failed(error.code, error.message))
        except Exception as error:
            why = f"its reader failed with {type(error).__name__}"
            parent.send(Kind.FAILED, Failed(Code.SOURCE_UNAVAILABLE, why))
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
