"""Variants that were compiled before, and the reasons why others could not be.

The cache only saves time. An entry that is damaged, or that cannot be written, counts as absent.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from modeldrop import system
from modeldrop.compiler.report import Report
from modeldrop.compiler.tvm.targets import Target
from modeldrop.runtimes.tvm_library import this_cpu

MAX_BYTES = 2 << 30
# A lack of memory or of disk space can look like a fault of the model.
FAILURE_LASTS_S = 86400
_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "MNN", "ai-edge-litert", "onnx", "onnxruntime")
_OWN_CODE = ("compiler", "runtimes", "worker/checks")


class Entry:
    """The place of one model's variant for one runtime and target, whether it is filled or not."""

    def __init__(self, source: Report, to: str, target: Target | None) -> None:
        self._files = [source.path, *(source.path.parent / name for name in source.external_files)]
        self._digests = [*map(_digest, self._files)]
        arch, features = this_cpu()  # They decide whether the variant could be checked.
        made_from = [*self._digests, to, target and asdict(target), arch, sorted(features)]
        self._name = hashlib.sha256(json.dumps([*made_from, _compilers()]).encode()).hexdigest()

    def fetch(self, out: Path) -> dict[str, Any] | None:
        """Copy the variant to `out`, and return the facts that were stored with it."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._path(".json").read_bytes())
            shutil.copyfile(self._path(".variant"), out)
            if self._checksum(out, record["facts"]) == record["sha256"]:
                for suffix in (".variant", ".json"):
                    os.utime(self._path(suffix))
                return dict(record["facts"])
        out.unlink(missing_ok=True)
        return None

    def store(self, variant: Path, facts: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            if self._source_changed():
                return
            self._path(".failure").unlink(missing_ok=True)
            with self._replacing(".variant") as draft:
                shutil.copyfile(variant, draft)
            record = {"sha256": self._checksum(variant, facts), "facts": facts}
            with self._replacing(".json") as draft:
                draft.write_text(json.dumps(record))
            _trim(_folder())

    def failure(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            path = self._path(".failure")
            if abs(time.time() - path.stat().st_mtime) < FAILURE_LASTS_S:
                return path.read_text("utf-8")
        return None

    def store_failure(self, message: str) -> None:
        """It takes the place of any variant from before, which may have the same fault."""
        with contextlib.suppress(OSError):
            if self._source_changed():
                return
            self._path(".variant").unlink(missing_ok=True)
            with self._replacing(".failure") as draft:
                draft.write_text(message, "utf-8", "replace")

    def _source_changed(self) -> bool:
        """If a new export replaced the file meanwhile, the compiler may have read either."""
        return self._digests != [*map(_digest, self._files)]

    def _checksum(self, variant: Path, facts: dict[str, Any]) -> str:
        """It fits no other entry, and no other account of how the variant was checked."""
        covered = json.dumps([self._name, _digest(variant), facts])
        return hashlib.sha256(covered.encode()).hexdigest()

    def _path(self, suffix: str) -> Path:
        return _folder() / (self._name + suffix)

    @contextlib.contextmanager
    def _replacing(self, suffix: str) -> Iterator[Path]:
        descriptor, name = tempfile.mkstemp(dir=_folder())
        os.close(descriptor)
        try:
            yield Path(name)
            Path(name).replace(self._path(suffix))
        finally:
            Path(name).unlink(missing_ok=True)


def _folder() -> Path:
    """`push` signs what it finds here, so nobody else may be able to write to it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if not home.is_absolute():
        raise FileNotFoundError(home)
    folder = home / "modeldrop" / "variants"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if system.others_can_write(folder.stat()):
        raise PermissionError(folder)
    return folder


def _trim(folder: Path) -> None:
    """What was used longest ago goes first."""
    files, size_bytes = [(path.stat(), path) for path in folder.iterdir()], 0
    for found, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if (size_bytes := size_bytes + found.st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _compilers() -> list[str]:
    """modeldrop's own code counts by content, since its version stays the same in a checkout."""
    top = Path(__file__).parents[1]
    files = (path for name in _OWN_CODE for path in sorted((top / name).rglob("*")))
    found = [_digest(path) for path in files if path.suffix in (".py", ".c")]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return found
