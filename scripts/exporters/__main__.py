import argparse
import importlib
import os
import sys
from pathlib import Path

from exporters import EXPORTERS


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compare-exporters")
    parser.add_argument("exporters", nargs="*", help=f"any of {', '.join(EXPORTERS)}; default: all")
    parser.add_argument("--folder", type=Path, default=Path("build/exports"), help="keeps exports")
    arguments = parser.parse_args()
    if unknown := set(arguments.exporters) - set(EXPORTERS):
        parser.error(f"there is no exporter {', '.join(unknown)}")
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    failures = 0
    for name in arguments.exporters or EXPORTERS:
        folder = arguments.folder.absolute() / name
        folder.mkdir(parents=True, exist_ok=True)
        for verdict in importlib.import_module(f"exporters.{name}").compare(folder):
            word = "same" if verdict.same else "DIFFERENT"
            print(f"{word:9} {verdict.model:34} {verdict.detail}", flush=True)
            failures += not verdict.same
    return int(failures > 0)


sys.exit(main())
