"""Faults that are put into a daemon's workers as they start."""

import os
import textwrap


def in_workers(folder, code):
    """A daemon's `wrapper`, and a file. While the file exists, each new worker first runs `code`,
    which knows the file's path as FLAG."""
    site, flag = folder / "site", folder / "flag"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        f"import os, sys\nFLAG = {str(flag)!r}\n"
        "if 'modeldrop.worker' in sys.orig_argv and os.path.exists(FLAG):\n"
        + textwrap.indent(code, "    ")
    )
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return ["env", f"PYTHONPATH={':'.join(paths)}"], flag
