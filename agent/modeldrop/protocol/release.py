"""A release: the root of the tree of hashes that a deployment signs.

The release's own JSON is one blob. Each of its files lists index blobs, and each index blob lists
the pieces of the file in order.
"""

import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.protocol.schema import Digest, Name, Schema, Version, Versioned

MAX_BLOB_BYTES = 60 * 1024
_INDEX_ENTRY = struct.Struct(">32sI")
_ENTRIES_PER_INDEX = MAX_BLOB_BYTES // _INDEX_ENTRY.size


class File(Schema):
    sha256: Digest
    size: Annotated[int, Field(ge=0)]
    index: tuple[Digest, ...]


class Piece(NamedTuple):
    sha256: str
    offset: int
    size: int


def encode_index(pieces: Sequence[Piece]) -> list[bytes]:
    entries = [_INDEX_ENTRY.pack(bytes.fromhex(piece.sha256), piece.size) for piece in pieces]
    starts = range(0, len(entries), _ENTRIES_PER_INDEX)
    return [b"".join(entries[start : start + _ENTRIES_PER_INDEX]) for start in starts]


def decode_index(file: File, blobs: Iterable[bytes]) -> list[Piece]:
    entries = b"".join(blobs)
    if len(entries) % _INDEX_ENTRY.size:
        raise Rejected(Code.MALFORMED, f"the index of file {file.sha256[:12]} is cut short")
    pieces, offset = [], 0
    for sha256, size in _INDEX_ENTRY.iter_unpack(entries):
        pieces.append(Piece(sha256.hex(), offset, size))
        offset += size
    if offset != file.size:
        raise Rejected(
            Code.MALFORMED,
            f"the index of file {file.sha256[:12]} lists {offset} bytes, not {file.size}",
        )
    return pieces


class Platform(Schema):
    """What a device offers to variants."""

    arch: str
    cpu_model: str = ""
    cpu_features: tuple[str, ...] = ()
    """As /proc/cpuinfo spells them."""
    runtimes: dict[str, str] = {}
    """The version of each installed runtime."""


class Needs(Schema):
    """What a variant asks of a device."""

    arch: str | None = None
    cpu_features: tuple[str, ...] = ()
    runtime_version: str | None = None
    """Leading parts of the version: "0.27" admits 0.27.0.post1."""


class Variant(Schema):
    name: Name
    runtime: Name
    files: dict[Name, File]
    """By role: always `model`, and `params` for a TVM library with separate weights."""
    needs: Needs = Needs()

    @property
    def is_native_code(self) -> bool:
        return self.runtime in RUNTIMES and RUNTIMES[self.runtime].native_code

    def obstacle(self, platform: Platform) -> str | None:
        """Why this variant cannot run on `platform`, or None if it can."""
        runtime, needs = RUNTIMES.get(self.runtime), self.needs
        if runtime is None:
            return f"runtime {self.runtime} is unknown to this modeldrop: upgrade it"
        if needs.arch not in (None, platform.arch):
            return f"it is built for {needs.arch} and this is {platform.arch}"
        if missing := sorted(set(needs.cpu_features) - set(platform.cpu_features)):
            return f"this CPU lacks {', '.join(missing)}"
        installed = platform.runtimes.get(self.runtime)
        if installed is None:
            return f"{runtime.title} is not installed ({runtime.install})"
        if needs.runtime_version and not f"{installed}.".startswith(f"{needs.runtime_version}."):
            return f"it needs {runtime.title} {needs.runtime_version} and this is {installed}"
        return None


class Sample(Schema):
    """A job that a variant must answer properly before it serves."""

    name: str
    job: File
    label: str | None = None
    reference: File | None = None
    """The outputs at push time. Without them only shapes and finiteness are checked."""
    tolerance: dict[str, Any] = {}
    """How far the outputs may be from the reference; the worker reads it."""


class Encryption(Schema):
    """Every file of the release, and each label in it, is as `protocol.encryption` describes."""

    format: int = 1
    key_id: Name


class Release(Versioned):
    version: Version
    variants: Annotated[tuple[Variant, ...], Field(min_length=1)]
    """The first is the source model, whose names, shapes and types clients see."""
    recipe: dict[str, Any] = {}
    labels: File | None = None
    """A JSON list with one string or null per class."""
    samples: tuple[Sample, ...] = ()
    code: File | None = None
    """The user's Python, which the recipe's `[code]` runs."""
    encryption: Encryption | None = None

    @property
    def runs_code(self) -> bool:
        """Whether it carries the user's Python, which only a key with `native_code` may sign."""
        return self.code is not None

    def encode(self) -> bytes:
        # A release that uses nothing new has the bytes, and so the digest, that 0.1.0 gives it.
        unused = {name for name in ("code", "encryption") if getattr(self, name) is None}
        return self.model_dump_json(by_alias=True, exclude=unused).encode()

    def check_supported(self) -> None:
        super().check_supported()
        if self.encryption and self.encryption.format != 1:
            raise Rejected(
                Code.UNSUPPORTED,
                f"the release is encrypted in format {self.encryption.format} and this modeldrop "
                "reads 1: upgrade it",
            )

    @model_validator(mode="after")
    def _names_each_variant_once(self) -> Self:
        # A device checks what a key may run by variant, and then refers to variants by name.
        if len({variant.name for variant in self.variants}) < len(self.variants):
            raise ValueError("two variants have the same name")
        return self

    def needs_native_code(self, variants: Collection[str]) -> bool:
        """Whether serving on these variants takes a key with `native_code`."""
        return self.runs_code or any(v.is_native_code for v in self.variants if v.name in variants)

    def files(self, variants: Iterable[Variant] | None = None) -> Iterator[File]:
        """What it takes to serve `variants`; by default, all of them."""
        for variant in self.variants if variants is None else variants:
            yield from variant.files.values()
        if self.labels:
            yield self.labels
        if self.code:
            yield self.code
        for sample in self.samples:
            yield sample.job
            if sample.reference:
                yield sample.reference
