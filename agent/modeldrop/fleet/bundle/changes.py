"""Deciding which of a bundle's documents to publish. No I/O."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from modeldrop.fleet.bundle.documents import Entry, in_publishing_order
from modeldrop.fleet.bundle.holdings import Holdings, superseded
from modeldrop.fleet.bundle.verifier import Verifier
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.trust import FleetKeys


class Action(StrEnum):
    """The values are public."""

    PUBLISH = "publish"
    UNCHANGED = "unchanged"
    """The broker has it."""
    OUTDATED = "outdated"
    """The broker or a device has a newer one."""
    INVALID = "invalid"


@dataclass(frozen=True)
class Change:
    entry: Entry
    """With the signatures that the broker's copy has, too."""
    action: Action
    why: str = ""
    code: str | None = None
    verified: bool = False
    is_only_on_devices: bool = False
    """The newer one that makes it outdated is not on the broker."""


@dataclass(frozen=True)
class Trusting:
    """What decides about a deployment whose key the verifier does not know."""

    required: bool
    """The operator has named the keys to accept."""
    by_target: Mapping[str, Collection[str]]
    """The ids of the keys that each target's devices say they trust."""


def decide(
    entries: Iterable[Entry], holdings: Holdings, verifier: Verifier, trusting: Trusting
) -> list[Change]:
    """One change for each document, in the order of publishing."""
    carried: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        same = carried.get((entry.address, entry.digest))
        carried[entry.address, entry.digest] = entry.with_signatures_of(same) if same else entry
    # What is provably wrong is obeyed by no device, so it keeps nothing out.
    standing = {a: entry for a, entry in holdings.broker.items() if not verifier.is_wrong(entry)}
    changes, chosen = [], dict[str, Entry]()
    for entry in sorted(carried.values(), key=lambda entry: entry.order_key, reverse=True):
        if entry.address in chosen:
            changes.append(_outranked(entry, chosen[entry.address], "the bundle"))
            continue
        changes.append(_change(entry, standing.get(entry.address), holdings, verifier, trusting))
        if changes[-1].action in (Action.PUBLISH, Action.UNCHANGED):
            chosen[entry.address] = entry
    handed = sorted(holdings.handed_back(), key=lambda entry: entry.order_key)
    ended = superseded(
        {e.address: e for e in handed if verifier.is_verified(e)} | standing | chosen
    )
    changes = [
        replace(change, action=Action.OUTDATED, why="its rollout has ended")
        if change.action == Action.PUBLISH and change.entry.address in ended
        else change
        for change in changes
    ]
    by_entry = {change.entry.envelope: change for change in changes}
    return [by_entry[entry.envelope] for entry in in_publishing_order(c.entry for c in changes)]


def _change(
    entry: Entry, standing: Entry | None, holdings: Holdings, verifier: Verifier, trusting: Trusting
) -> Change:
    if not entry.key_ids:
        return Change(entry, Action.INVALID, "nobody has signed it (see `sign`)", Code.UNSIGNED)
    if standing and _excludes(standing, entry):
        return _outranked(entry, standing, "the broker")
    if (shown := holdings.broker.get(entry.address)) and shown.digest == entry.digest:
        entry = entry.with_signatures_of(shown)
        if entry == standing:
            return Change(entry, Action.UNCHANGED, verified=verifier.is_verified(entry))
    for held, device in holdings.held.get(entry.address, ()):
        if _excludes(held, entry) and not verifier.is_wrong(held):
            return replace(_outranked(entry, held, device), is_only_on_devices=True)
    for report in holdings.reported.get(entry.address, ()):
        if report.position > entry.document.position():
            why = f"{report.device} reports a newer one"
            return Change(entry, Action.OUTDATED, why, is_only_on_devices=True)
        if report.digest not in (None, entry.digest):
            return _forked(entry, report.device)
    try:
        verified = verifier.verifies(entry)
        if not verified and isinstance(entry.document, Deployment):
            _check_unknown_key(entry, entry.document, trusting)
    except Rejected as error:
        return Change(entry, Action.INVALID, error.message, error.code)
    return Change(entry, Action.PUBLISH, verified=verified)


def _excludes(other: Entry, entry: Entry) -> bool:
    """A version of the fleet's keys is never replaced: boards that took it would be cut off."""
    if isinstance(entry.document, FleetKeys):
        return other.digest != entry.digest
    return other.order_key > entry.order_key


def _outranked(entry: Entry, other: Entry, holder: str) -> Change:
    if isinstance(entry.document, FleetKeys):
        return _forked(entry, holder)
    return Change(entry, Action.OUTDATED, f"{holder} has a newer one ({other.summary})")


def _forked(entry: Entry, holder: str) -> Change:
    why = f"{holder} has other keys under this version: make the change again with `trust`"
    return Change(entry, Action.INVALID, why, Code.CONFLICT)


def _check_unknown_key(entry: Entry, deployment: Deployment, trusting: Trusting) -> None:
    signers = ", ".join(name[:16] for name in entry.key_ids)
    if trusting.required:
        raise Rejected(
            Code.UNTRUSTED_KEY,
            f"the keys named with --trust or `trust` do not verify it: it is signed by {signers}",
        )
    trusted = trusting.by_target.get(deployment.target)
    # A signer other than modeldrop may leave the key's id out.
    if trusted is not None and all(name and name not in trusted for name in entry.key_ids):
        raise Rejected(Code.UNTRUSTED_KEY, f"no device of {deployment.target} trusts {signers}")
