"""`trust`: preparing a change of the fleet's keys, and publishing it once it is confirmed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.bundle.holdings import Holdings
from modeldrop.fleet.deploy.confirm import Waiting
from modeldrop.fleet.manage import resign
from modeldrop.fleet.manage.authority import Authority, too_few
from modeldrop.fleet.manage.keys import KeyChange, check_chain_is_whole, next_version
from modeldrop.fleet.manage.publish import Published, publish_and_wait
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.signing import PublicKey, SigningKey, key_id
from modeldrop.protocol.topics import ALL
from modeldrop.protocol.trust import FleetKeys


@dataclass(frozen=True)
class TrustRequest:
    keys: Sequence[SigningKey]
    change: KeyChange
    public: Mapping[str, PublicKey]
    """Of the keys to revoke, those that were given as files."""
    resign_with: Sequence[SigningKey] = ()
    ignore_devices: bool = False
    publishes: bool = True
    ahead: bool = False


@dataclass(frozen=True)
class Prepared:
    keys: FleetKeys
    versions: tuple[Entry, ...]
    """The whole chain, so that a broker which has lost some of it gets it back."""
    resigned: tuple[resign.Resigned, ...]
    shown: Mapping[str, Entry]
    """What the broker had, by address."""


async def prepare(config: Config, request: TrustRequest, notify: Notify) -> Prepared:
    """Publishes nothing."""
    async with connect(config) as connection, watch(connection, trust=True, settings=True) as view:
        authority, change = Authority.read(view, request.keys), request.change
        if view.problem:
            notify(Notice("note", view.problem))
        if request.resign_with:
            view.require_complete()
        if request.publishes:
            authority.check_enough(view.addressed(ALL), request.ahead)
        check_chain_is_whole(authority, request.ignore_devices)
        new, chain = next_version(authority, change, request.ignore_devices), authority.chain
        versions = [Entry.read(envelope) for envelope in chain.envelopes().values()]
        keys = new or chain.latest
        assert keys
        admins = keys.admin_keys()
        if new:
            if request.publishes and len(authority.ids & admins.keys.keys()) < admins.threshold:
                raise too_few(authority.ids, list(admins.keys), admins.threshold, "new admins")
            versions.append(Entry.read(authority.sign(new, admins.keys)))
        old = _revoked_keys(view, authority, request, notify)
        _check_new_keys(view, request, keys)
        resigned = list(resign.settings_for(view, authority, admins))
        if request.resign_with:
            resigned += resign.deployments_of(view, old, request.resign_with)
        for entry in [r.entry for r in resigned if r.entry.order_key[0] > resign.MAX_SEQUENCE]:
            why = f"{entry.address} is not signed again, since its sequence is far in the future"
            notify(Notice("note", why))
        kept = tuple(r for r in resigned if r.entry.order_key[0] <= resign.MAX_SEQUENCE)
        return Prepared(keys, tuple(versions), kept, Holdings.read(view).broker)


async def publish(
    config: Config, prepared: Prepared, resigned: Sequence[Entry], waiting: Waiting
) -> Published:
    """What is signed again goes first, so that no device is ever without it."""
    async with connect(config) as connection, watch(connection, trust=True, settings=True) as view:
        shown = Holdings.read(view).broker
        for entry in (*resigned, *prepared.versions):
            if shown.get(entry.address) != prepared.shown.get(entry.address):
                why = f"{entry.address} has changed meanwhile, so nothing was published: try again"
                raise Rejected(Code.CONFLICT, why)
        *earlier, last = prepared.versions
        lost = [e for e in earlier if e.address not in shown or shown[e.address].digest != e.digest]
        return await publish_and_wait(view, [last], waiting, first=[*resigned, *lost])


def _revoked_keys(
    view: View, authority: Authority, request: TrustRequest, notify: Notify
) -> dict[str, PublicKey]:
    """A mistyped id would seem to revoke a key, and leave it trusted."""
    entries = (entry for signed in authority.chain.versions for entry in signed.document.keys)
    public = {key_id(key): key for key in (entry.trusted().public for entry in entries)}
    known = {name for device in view.addressed(ALL) if device.status for name in device.status.keys}
    known |= {*public, *authority.chain.revoked, *request.change.remove_admins}
    public |= request.public
    for name in request.change.revoke:
        if name not in known and name not in public:
            raise Rejected(Code.NOT_FOUND, f"no device trusts a key {name}: give its KEY.pub")
        if name not in known:
            notify(Notice("note", f"no device trusts key {name} at present"))
        if request.resign_with and name not in public:
            why = f"to find what key {name} deployed, give its KEY.pub in place of its id"
            raise Rejected(Code.BAD_INPUT, why)
    return {name: public[name] for name in request.change.revoke if name in public}


def _check_new_keys(view: View, request: TrustRequest, keys: FleetKeys) -> None:
    trusted = {key_id(entry.trusted().public) for entry in keys.keys}
    trusted.update(n for device in view.addressed(ALL) if device.status for n in device.status.keys)
    for name in (key_id(key.public_key()) for key in request.resign_with):
        if name in keys.revoked or name not in trusted:
            raise Rejected(
                Code.UNTRUSTED_KEY,
                f"no device would trust key {name} of --resign-with: give --add with its KEY.pub",
            )
