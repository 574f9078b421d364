"""Signing documents again, so that they outlast the keys that signed them.

The payload stays as it is. So devices install nothing anew, and a board that trusts only the old
key still takes a deployment.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.manage.authority import Authority
from modeldrop.fleet.manage.settings import settings_entries
from modeldrop.protocol.deployment import newest_by_target
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.signing import (
    PublicKey,
    SigningKey,
    TrustedKey,
    add_signatures,
    envelope_of,
    key_id,
)
from modeldrop.protocol.trust import Admins

MAX_SEQUENCE = 2**45
"""Milliseconds of over a thousand years. A higher one would use up the new key's sequences."""


class Resigned(NamedTuple):
    entry: Entry
    """With its new signatures."""
    is_vouched_for: bool
    """Whether a key that stays signed it. Otherwise it may be a thief's."""


def deployments_of(
    view: View, old: Mapping[str, PublicKey], new: Sequence[SigningKey]
) -> Iterator[Resigned]:
    """Those that the `old` keys signed, and that still lack a signature of the `new` ones."""
    ids = {key_id(key.public_key()) for key in new}
    keys = {name: TrustedKey(key) for name, key in old.items()}
    keys |= {key_id(key.public_key()): TrustedKey(key.public_key()) for key in new}
    reported = {model for device in view.devices.values() for model in device.models}
    for model in sorted(view.desired.keys() | reported):
        shown = {seen.deployment.target: seen.deployment for seen in view.unverified(model)}
        for target, claim in sorted(newest_by_target(view.claims(model, keys)).items()):
            is_replaced = target in shown and shown[target].sequence > claim.deployment.sequence
            signers = set(claim.signers)
            if signers & old.keys() and not (ids <= signers or is_replaced):
                yield Resigned(Entry.read(add_signatures(envelope_of(claim), *new)), False)


def settings_for(view: View, authority: Authority, admins: Admins) -> Iterator[Resigned]:
    """Those that `admins` would not have signed. A board that wakes after the change needs them."""
    newest = {e.address: e for e in settings_entries(view) if authority.verifies(e)}
    for address, entry in sorted(newest.items()):
        with contextlib.suppress(Rejected):
            admins.verify(Settings, entry.envelope, address)
            continue
        signed = authority.chain.admins.verify(Settings, entry.envelope, address)
        kept = () if authority.keys else signed.signatures
        bare = envelope_of(dataclasses.replace(signed, signatures=kept))
        is_vouched_for = bool(admins.keys.keys() & set(signed.signers))
        yield Resigned(Entry.read(add_signatures(bare, *authority.keys)), is_vouched_for)
