"""The documents that a bundle may hold. Each one's topic follows from its own signed bytes."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from modeldrop.protocol.deployment import SERVE, Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import Envelope, peek_document
from modeldrop.protocol.text import printable
from modeldrop.protocol.topics import Topics, narrowness
from modeldrop.protocol.trust import FleetKeys

Retained = FleetKeys | Settings | Deployment
KINDS: tuple[type[Retained], ...] = (FleetKeys, Settings, Deployment)
"""In the order of publishing: a device needs the keys before what they sign."""
_MAX_LISTED = 20


@dataclass(frozen=True)
class Entry:
    """An envelope and what it says. Nobody has verified its signatures."""

    envelope: bytes
    document: Retained
    digest: str
    """Of the payload, so that it stays the same when a signature is added."""
    key_ids: tuple[str, ...]
    """As the signatures name them."""

    @classmethod
    def read(cls, envelope: bytes) -> Self:
        opened = Envelope.decode(envelope)
        kind = next((kind for kind in KINDS if kind.payload_type == opened.payload_type), None)
        if kind is None:
            raise Rejected(
                Code.UNSUPPORTED,
                f"{opened.payload_type[:80]!r} is not a deployment, settings or the fleet's keys",
            )
        key_ids = tuple(signature.keyid for signature in opened.signatures)
        return cls(envelope, peek_document(kind, envelope), digest_of(opened.payload), key_ids)

    @property
    def address(self) -> str:
        return self.document.address()

    @property
    def order_key(self) -> tuple[int, str]:
        """As devices order two documents with one address."""
        return self.document.position(), self.digest

    @property
    def summary(self) -> str:
        """A few words on what it says."""
        document = self.document
        if isinstance(document, FleetKeys):
            return f"{len(document.admins)} admin(s), {len(document.keys)} release key(s)"
        if isinstance(document, Settings):
            return f"{len(document.values)} setting(s)"
        what = f"version {document.version}" if document.action == SERVE else document.action
        return f"{what}, pinned" if document.pin else what

    def with_signatures_of(self, other: Self) -> Self:
        """`other` has the same payload. It is returned as it is if it has every signature."""
        own, theirs = Envelope.decode(self.envelope), Envelope.decode(other.envelope)
        more = [signature for signature in theirs.signatures if signature not in own.signatures]
        if set(own.signatures) <= set(theirs.signatures):
            return other
        if more:
            with contextlib.suppress(Rejected):  # too many signatures, or too many bytes
                merged = own.model_copy(update={"signatures": (*own.signatures, *more)})
                return self.read(merged.encode())
        return self

    def topic(self, topics: Topics) -> str:
        if isinstance(self.document, FleetKeys):
            return topics.trust(self.document.version)
        if isinstance(self.document, Settings):
            return topics.settings(self.document.target)
        return topics.desired(self.document.target, self.document.model)


def in_publishing_order(entries: Iterable[Entry]) -> list[Entry]:
    """Among deployments, what outranks goes first, so that no device begins on another release."""

    def rank(entry: Entry) -> tuple[int, int, int, int, str]:
        document, kind = entry.document, KINDS.index(type(entry.document))
        if isinstance(document, FleetKeys):
            return kind, document.version, 0, 0, ""
        narrow = narrowness(document.target)
        if isinstance(document, Settings):
            return kind, -narrow, 0, 0, entry.address
        pinned = narrow + 1 if document.pin else 0
        return kind, -pinned, -document.sequence, -narrow, entry.address

    return sorted(entries, key=rank)


def listed(lines: Sequence[str]) -> str:
    """For the end of a message: each on a line of its own, up to a limit."""
    more = [f"and {len(lines) - _MAX_LISTED} more"] if lines[_MAX_LISTED:] else []
    return "".join(f"\n{printable(line)}" for line in (*lines[:_MAX_LISTED], *more))
