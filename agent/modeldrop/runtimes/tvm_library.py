"""What a TVM library says of itself, read from its ELF tables without running any of it."""

import json
import mmap
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modeldrop import system
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import DTYPES, Description, Signature, TensorSpec

MANIFEST_SYMBOL = "modeldrop_manifest"
_FORMAT = 1
_MAX_MANIFEST_BYTES = 1 << 20
_MODULES_SYMBOL = "__tvm_ffi__library_bin"
_ARCHES = {62: "x86_64", 183: "aarch64", 243: "riscv64", 40: "armv7l", 3: "i686"}
_SHARED_OBJECT, _DYNAMIC_SYMBOLS = 3, 11
_RECOMPILE = "recompile the model with `modeldrop compile --to tvm`, or with TVM's Relax compiler"


@dataclass(frozen=True)
class Header:
    """A library that plain TVM built states nothing but its architecture."""

    arch: str
    cpu_features: tuple[str, ...] = ()
    tvm_version: str | None = None
    target: str | None = None
    description: Description | None = None


def encode_manifest(header: Header) -> bytes:
    return json.dumps({"format": _FORMAT, **asdict(header)}).encode()


def read_header(path: Path, code: Code) -> Header:
    """Raises Rejected(`code`) for a file that this TVM runtime could not load."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                raise Rejected(code, "the file is not a TVM library (a Linux shared object)")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(data, code)
    except OSError as error:
        raise Rejected(code, f"the library cannot be read: {error.strerror}") from None
    except (struct.error, LookupError, ValueError, TypeError, OverflowError, RecursionError):
        raise Rejected(code, "the TVM library is cut short or damaged") from None


def this_cpu() -> tuple[str, frozenset[str]]:
    """The architecture, and the features as /proc/cpuinfo spells them."""
    if not system.IS_LINUX:
        return system.name(), frozenset()  # no library's architecture, since each is for Linux
    with Path("/proc/cpuinfo").open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return system.architecture(), frozenset(listed.partition(":")[2].split())


def tensor_spec(fields: Any) -> TensorSpec:
    """Raises KeyError, TypeError or ValueError."""
    if DTYPES[fields["datatype"]].hasobject:
        raise ValueError("TVM has no strings")
    scale = fields.get("scale")
    return TensorSpec(
        str(fields["name"]),
        fields["datatype"],
        tuple(int(size) for size in fields["shape"]),
        None if scale is None else float(scale),
        int(fields.get("zero_point") or 0),
    )


def _parse(data: mmap.mmap, code: Code) -> Header:
    kind, machine = struct.unpack_from("<HH", data, 16)
    if kind != _SHARED_OBJECT:
        raise Rejected(code, "the file is not a shared object: export the library as a .so file")
    arch = _ARCHES.get(machine, f"ELF machine {machine}")
    symbols = _tvm_symbols(data)
    if _MODULES_SYMBOL not in symbols:
        if any(name.startswith("__tvm_ffi_") for name in symbols):
            raise Rejected(code, f"the TVM library holds no model that this TVM runs: {_RECOMPILE}")
        if symbols:
            raise Rejected(
                code,
                "the library was built by an old TVM, for the graph executor or another that "
                f"TVM no longer has: {_RECOMPILE}",
            )
        raise Rejected(code, "the file is a shared object, but not one that TVM built")
    if MANIFEST_SYMBOL not in symbols:
        return Header(arch)
    start, size = symbols[MANIFEST_SYMBOL]
    manifest = json.loads(data[start : start + min(size, _MAX_MANIFEST_BYTES)])
    if manifest["format"] != _FORMAT:
        raise Rejected(code, "the library was built by a newer modeldrop: upgrade, or recompile it")
    signatures = tuple(
        Signature(
            str(signature["name"]),
            tuple(map(tensor_spec, signature["inputs"])),
            tuple(map(tensor_spec, signature["outputs"])),
        )
        for signature in manifest["description"]["signatures"]
    )
    return Header(
        arch,
        tuple(map(str, manifest["cpu_features"])),
        str(manifest["tvm_version"]),
        str(manifest["target"]),
        Description(signatures),
    )


def _tvm_symbols(data: mmap.mmap) -> dict[str, tuple[int, int]]:
    """The file offset and size of each exported symbol that TVM or modeldrop defines."""
    wide = data[4] == 2
    table, entry_size, count = struct.unpack_from("<40xQ10xHH" if wide else "<32xI10xHH", data)
    # Each section as (type, address, offset, size, link).
    layout = "<4xI8xQQQI" if wide else "<4xI4xIIII"
    sections = [struct.unpack_from(layout, data, table + i * entry_size) for i in range(count)]
    _, _, start, size, link = {section[0]: section for section in sections}[_DYNAMIC_SYMBOLS]
    names = sections[link][2]
    symbols = {}
    for entry in struct.iter_unpack("<I2xHQQ" if wide else "<III2xH", data[start : start + size]):
        name_at, home, address, length = entry if wide else (entry[0], entry[3], *entry[1:3])
        name = data[names + name_at : names + name_at + 64].partition(b"\0")[0].decode("latin-1")
        if 0 < home < count and name.startswith(("__tvm_", "__TVM", "tvmgen_", MANIFEST_SYMBOL)):
            _, home_address, home_offset, _, _ = sections[home]
            symbols[name] = (address - home_address + home_offset, length)
    return symbols
