"""Faults that are put into a daemon's workers as they start."""

import os
import textwrap


def as_workers_start(code):
    """For a sitecustomize module. A forked worker begins with `os.setsid`."""
    return (
        f"import os, sys\ndef starting():\n{textwrap.indent(code, '    ')}\n"
        "if 'modeldrop.worker' in sys.orig_argv:\n"
        "    starting()\n"
        "elif 'modeldrop.worker.fork_server' in sys.orig_argv:\n"
        "    os.setsid = lambda setsid=os.setsid: (setsid(), starting())\n"
    )


def in_workers(folder, code):
    """A daemon's `wrapper`, and a file. While the file exists, each new worker first runs `code`,
    which knows the file's path as FLAG."""
    site, flag = folder / "site", folder / "flag"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        f"FLAG = {str(flag)!r}\n"
        + as_workers_start("if os.path.exists(FLAG):\n" + textwrap.indent(code, "    "))
    )
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return ["env", f"PYTHONPATH={':'.join(paths)}"], flag
