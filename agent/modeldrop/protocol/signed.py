"""Signed documents of any kind, and the rule that makes a replayed one harmless."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from modeldrop.protocol.schema import Versioned


class Document(Versioned):
    """What an operator signs. A signature covers the kind, so no kind can pass for another."""

    payload_type: ClassVar[str]

    def address(self) -> str:
        """What it is meant for, in words. It is believed only on the topic of that address."""
        raise NotImplementedError

    def position(self) -> int:
        """Of two documents with one address, the one with the higher position is newer."""
        raise NotImplementedError


D = TypeVar("D", bound=Document)


@dataclass(frozen=True)
class Signed(Generic[D]):
    """A document whose signature was verified. Only `signing` and the stored state make one."""

    document: D
    key_id: str
    digest: str
    payload: bytes
    """The signed bytes, which may hold fields that only a later modeldrop reads."""
    signatures: tuple[dict[str, str], ...] = ()
    """As they stood in the envelope."""
    cosigners: tuple[str, ...] = ()
    """The ids of the other trusted keys that signed it."""

    @property
    def signers(self) -> tuple[str, ...]:
        return self.key_id, *self.cosigners

    def for_each_signer(self) -> list[Self]:
        """Once under each key, so that it outlasts the revocation of any one of them."""
        return [
            replace(self, key_id=name, cosigners=tuple(sorted(set(self.signers) - {name})))
            for name in self.signers
        ]

    @property
    def order_key(self) -> tuple[int, str]:
        return self.document.position(), self.digest


S = TypeVar("S", bound=Signed[Any])


def admit(known: Collection[S], new: S) -> tuple[S, ...] | None:
    """`known` with `new` as the newest of its address and key, or None if it is not newer.

    Each key has a record of its own, so that a stolen key cannot use up another's numbers.
    """
    slot = (new.document.address(), new.key_id)
    others = tuple(old for old in known if (old.document.address(), old.key_id) != slot)
    if any(old.order_key >= new.order_key for old in known if old not in others):
        return None
    return (*others, new)
