"""`sign`: checking a bundle, and adding signatures to its documents. It uses no network."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from modeldrop.fleet.bundle.documents import Entry, in_publishing_order
from modeldrop.fleet.bundle.file import Bundle, write_bundle
from modeldrop.fleet.bundle.releases import Releases
from modeldrop.fleet.bundle.review import Line, check_fully_read, describe
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import Release
from modeldrop.protocol.signing import (
    Envelope,
    PublicKey,
    SigningKey,
    TrustedKey,
    add_signatures,
    decode_public_key,
    key_id,
    verify_document,
)
from modeldrop.protocol.trust import FleetKeys


@dataclass(frozen=True)
class Reviewed:
    entry: Entry
    lines: Sequence[Line]
    signers: Mapping[str, bool]
    """Whether the signature was verified, by key id."""
    lacks_files: bool


def review(bundle: Bundle, known: Iterable[PublicKey]) -> list[Reviewed]:
    """Raises if a document cannot be shown in full, or a signature of a known key is wrong."""
    keys = {key_id(key): key for key in (*known, *_listed_keys(bundle.entries))}
    releases, reviewed = Releases(bundle), []
    for entry in in_publishing_order(bundle.entries):
        try:
            entry.document.check_supported()
            check_fully_read(Envelope.decode(entry.envelope).payload, entry.document)
            served = entry.document.releases()[:1] if isinstance(entry.document, Deployment) else ()
            release = _release(bundle, releases, served[0].release) if served else None
            signers = {name: _verifies(entry, name, keys) for name in entry.key_ids}
        except Rejected as error:
            raise Rejected(error.code, f"{entry.address} cannot be signed: {error}") from None
        reviewed.append(
            Reviewed(entry, describe(entry, release), signers, bool(served) and not release)
        )
    if not reviewed:
        raise Rejected(Code.NOT_FOUND, f"{bundle.path} holds no document to sign")
    return reviewed


def add_to_bundle(bundle: Bundle, keys: Sequence[SigningKey], path: Path) -> None:
    """Signs the documents as they were read for the review, whatever became of the file since.

    It closes the bundle.
    """
    envelopes = [add_signatures(entry.envelope, *keys) for entry in bundle.entries]
    with write_bundle(path) as writer:
        for envelope in envelopes:
            writer.add_document(envelope)
        for digest in bundle.sizes:
            writer.add_blob(bundle.read_blob(digest))
        if path.resolve() == bundle.path.resolve() and bundle.was_replaced():
            raise Rejected(
                Code.CONFLICT, f"{path} was replaced meanwhile, and is left as it is: sign it again"
            )
        bundle.close()  # Windows replaces no file that is open


def _release(bundle: Bundle, releases: Releases, digest: str) -> Release | None:
    if whole := releases.find(digest):
        check_fully_read(bundle.read_blob(digest), whole.release)
        return whole.release
    return None


def _listed_keys(entries: Iterable[Entry]) -> Iterator[PublicKey]:
    """An id is the digest of its key, so it does no harm that anybody may have listed these."""
    for document in (entry.document for entry in entries):
        if isinstance(document, FleetKeys):
            yield from map(decode_public_key, (*document.admins, *(k.key for k in document.keys)))


def _verifies(entry: Entry, name: str, keys: Mapping[str, PublicKey]) -> bool:
    if name in keys:
        only = {name: TrustedKey(keys[name])}
        verify_document(type(entry.document), entry.envelope, address=entry.address, keys=only)
    return name in keys
