"""Says what a model file is and where it can run. The content decides, not the suffix."""

import mmap
import struct
from pathlib import Path

from modeldrop.compiler.formats import mnn, onnx
from modeldrop.compiler.report import Report
from modeldrop.protocol.errors import Code, Rejected

__all__ = ["Report", "inspect"]

_MISTAKES = {
    b"version https://git-lfs": "is a Git LFS pointer: fetch the model with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive: unpack it or, if PyTorch or Keras saved it, export the model",
    b"\x89HDF": "is a Keras HDF5 file: convert it to TFLite or ONNX",
    b"\x1f\x8b": "is compressed with gzip: unpack it",
}


def inspect(path: Path) -> Report:
    """Raises Rejected(BAD_MODEL) for a file that is unreadable, damaged or no model at all."""
    try:
        if path.exists() and not path.is_file():
            raise Rejected(Code.BAD_MODEL, f"{path} is not a file")
        if not path.stat().st_size:
            raise Rejected(Code.BAD_MODEL, f"{path} is empty")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _read(path, data)
    except OSError as error:
        raise Rejected(Code.BAD_MODEL, f"cannot read {path}: {error.strerror}") from None


def _read(path: Path, data: mmap.mmap) -> Report:
    head = data[:64]
    if head[4:8] == b"TFL3":
        from modeldrop.compiler.formats import litert

        try:
            return litert.read(path, data)
        except (struct.error, IndexError):
            raise Rejected(
                Code.BAD_MODEL, f"{path} is a TFLite model that is cut short or damaged"
            ) from None
    if head.startswith(b"\x7fELF"):
        return _library(path)
    if onnx.MARK.match(head):
        return onnx.read(path)
    for mark, advice in _MISTAKES.items():
        if head.startswith(mark):
            raise Rejected(Code.BAD_MODEL, f"{path} {advice}")
    # MNN files carry no mark: it is one if it reads as one.
    try:
        return mnn.read(path, data)
    except (struct.error, IndexError):
        raise Rejected(
            Code.BAD_MODEL,
            f"{path} is not a model, or is cut short: expected TFLite, ONNX, MNN or a TVM library",
        ) from None


def _library(path: Path) -> Report:
    from modeldrop.compiler.formats import tvm as library

    try:
        found = library.read(path)
    except Rejected as error:
        raise Rejected(error.code, f"{path}: {error}") from None
    details = {"target": found.target} if found.target else {}
    return Report(path, "tvm", found.description, {"tvm": ()}, found.needs, details=details)
