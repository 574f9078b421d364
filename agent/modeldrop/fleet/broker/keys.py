"""Which keys an operator's machine trusts: those of its config, and those of the fleet."""

import contextlib

from modeldrop.config.admins import load_admins
from modeldrop.config.keys import load_trusted_keys
from modeldrop.fleet.broker.view import View
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.signing import TrustedKey, peek_document
from modeldrop.protocol.trust import Chain, FleetKeys


def fleet_chain(view: View) -> Chain | None:
    """The versions of the fleet's keys that follow from the config's `admin`; None without one.

    Make the view with `trust=True`. The versions that devices hand back count too, so a broker
    that has lost a revocation does not undo it.
    """
    config = view.connection.config
    if not config.admin:
        return None
    return Chain(load_admins(config)).walk(offered_versions(view))


def offered_versions(view: View) -> list[tuple[int, bytes]]:
    """The envelopes that the broker has and that devices hand back. None is verified."""
    offered = list(view.trust.items())
    managed = (device.status.managed for device in view.devices.values() if device.status)
    for envelope in sorted({text.encode() for each in managed if each for text in each.held}):
        with contextlib.suppress(Rejected):
            offered.append((peek_document(FleetKeys, envelope).version, envelope))
    return offered


def announced_keys(view: View) -> frozenset[str]:
    """The ids of the release keys in the broker's latest version, which is not verified."""
    with contextlib.suppress(Rejected):
        if view.trust:
            latest = peek_document(FleetKeys, view.trust[max(view.trust)])
            return frozenset(latest.release_keys({}, latest.revoked))
    return frozenset()


def release_keys(view: View) -> dict[str, TrustedKey]:
    """The config's `trust` and the fleet's release keys, less those that the fleet has revoked."""
    own, chain = load_trusted_keys(view.connection.config.trust), fleet_chain(view)
    return chain.release_keys(own) if chain else own
