"""Making devices rank deployments as the fleet file ranks its entries. No I/O.

In the file a narrower target outranks a wider one. On a device, of two deployments that are not
pinned, the newer wins. So an entry is signed again whenever one that it must outrank is newer.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from modeldrop.protocol.topics import ALL, narrowness


class Memberships:
    """Which targets share a device."""

    def __init__(self, targets_by_device: Mapping[str, Collection[str]]) -> None:
        self._sharing: dict[str, set[str]] = {}
        for targets in targets_by_device.values():
            for target in targets:
                self._sharing.setdefault(target, set()).update(targets)

    def share(self, one: str, other: str) -> bool:
        """As far as devices have reported."""
        return ALL in (one, other) or other in self._sharing.get(one, ())

    def may_share(self, narrower: str, wider: str) -> bool:
        """A device that has not reported may be in any group."""
        is_unknown = narrower.startswith("devices/") and narrower not in self._sharing
        return is_unknown or self.share(narrower, wider)


class Position(NamedTuple):
    target: str
    pin: bool
    sequence: int | None
    """None if it is to be signed, which makes it newer than any that stands."""


def outranked(
    listed: Iterable[Position], unlisted: Iterable[Position], memberships: Memberships
) -> dict[str, str]:
    """The listed targets that must be signed again, each with a target that would outrank it.

    `listed` goes from the lowest rank to the highest. A claim that the file does not list is left
    to win on a narrower target, but not on one that is as wide or wider.
    """
    found: dict[str, str] = {}
    below = [other for other in unlisted if not other.target.startswith("devices/")]
    for own in listed:
        rivals = (
            other
            for other in below
            if memberships.share(own.target, other.target)
            or (other.sequence is None and memberships.may_share(own.target, other.target))
        )
        if rival := next((other for other in rivals if _is_wrongly_ahead(other, own)), None):
            found[own.target], own = rival.target, own._replace(sequence=None)
        if not own.target.startswith("devices/"):
            below.append(own)
    return found


def _is_wrongly_ahead(other: Position, own: Position) -> bool:
    wider_by = narrowness(own.target) - narrowness(other.target)
    if own.sequence is None or wider_by < 0 or other.pin != own.pin or (own.pin and wider_by):
        return False  # Their sequences do not decide between them, or `own` is the newest anyway.
    # Of two with one sequence the narrower wins, and between groups chance does.
    return other.sequence is None or other.sequence >= own.sequence + bool(wider_by)
