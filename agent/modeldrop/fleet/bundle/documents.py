"""The documents that a bundle may hold. Each one's topic follows from its own signed bytes."""

from dataclasses import dataclass
from typing import Self

from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import Envelope, peek_document
from modeldrop.protocol.topics import Topics
from modeldrop.protocol.trust import FleetKeys

Retained = FleetKeys | Settings | Deployment
KINDS: tuple[type[Retained], ...] = (FleetKeys, Settings, Deployment)
"""In the order of publishing: a device needs the keys before what they sign."""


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

    def topic(self, topics: Topics) -> str:
        if isinstance(self.document, FleetKeys):
            return topics.trust(self.document.version)
        if isinstance(self.document, Settings):
            return topics.settings(self.document.target)
        return topics.desired(self.document.target, self.document.model)
