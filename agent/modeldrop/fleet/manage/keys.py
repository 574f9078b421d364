"""The next version of the fleet's keys."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from modeldrop.fleet.deploy.draft import issued_now
from modeldrop.fleet.manage.authority import NAME_THE_ADMINS, Authority
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import first_problem
from modeldrop.protocol.signing import PublicKey, encode_public_key, key_id
from modeldrop.protocol.trust import FleetKeys, ReleaseKey


@dataclass(frozen=True)
class KeyChange:
    """Keys that go are named by id, since their files may be lost."""

    add: tuple[ReleaseKey, ...] = ()
    revoke: tuple[str, ...] = ()
    add_admins: tuple[PublicKey, ...] = ()
    remove_admins: tuple[str, ...] = ()
    threshold: int | None = None


def check_chain_is_whole(authority: Authority, ignore_devices: bool) -> None:
    """A version that was built on an older one would undo revocations, or split the fleet."""
    chain = authority.chain
    if chain.passed and not (chain.versions or authority.is_configured):
        why = f"the keys given signed no version of the fleet's keys: {NAME_THE_ADMINS}"
        raise Rejected(Code.UNTRUSTED_KEY, why)
    if chain.anchor.since > 1 and not chain.versions:
        why = f"the config's admins signed no version {chain.anchor.since} of the fleet's keys here"
        raise Rejected(Code.NOT_FOUND, f"{why}: correct trust_version, or `import` a backup")
    digests = {signed.document.version: signed.digest for signed in chain.versions}
    for name, report in () if ignore_devices else authority.reports.items():
        if report.trust > chain.version:
            raise Rejected(
                Code.CONFLICT,
                f"{name} says that it has version {report.trust} of the fleet's keys, and only "
                f"{chain.version} can be verified here. `import` a backup, or wait until it is "
                f"online, or {NAME_THE_ADMINS}. If it is wrong, give --ignore-devices",
            )
        if digests.get(report.trust, report.trust_digest) != report.trust_digest:
            raise Rejected(
                Code.CONFLICT,
                f"{name} has another version {report.trust} of the fleet's keys than the broker. "
                "Check what `modeldrop trust` shows, and give --ignore-devices to build on that",
            )


def next_version(authority: Authority, change: KeyChange, ignore_devices: bool) -> FleetKeys | None:
    """None if the latest version has the change already."""
    chain, latest = authority.chain, authority.chain.latest
    admins = dict(chain.admins.keys) | {key_id(key): key for key in change.add_admins}
    threshold, reported = chain.admins.threshold, set[str]()
    if latest is None and not ignore_devices:
        reported = {name for report in authority.reports.values() for name in report.admins}
        threshold = max([threshold, *(r.admin_threshold for r in authority.reports.values())])
    if dropped := reported - admins.keys() - set(change.remove_admins):
        raise Rejected(
            Code.CONFLICT,
            f"the first version would drop admin {', '.join(sorted(dropped))} of the boards' "
            f"config: {NAME_THE_ADMINS}, or drop it with --remove-admin",
        )
    past = {name for signed in chain.versions for name in signed.document.admin_keys().keys}
    for name in change.remove_admins:
        if admins.pop(name, None) is None and name not in {*reported, *past, *chain.anchor.keys}:
            raise Rejected(Code.NOT_FOUND, f"{name} is no admin; they are: {', '.join(admins)}")
    revoked = dict.fromkeys((*(latest.revoked if latest else ()), *change.revoke))
    if still := admins.keys() & set(change.revoke):
        why = f"{min(still)} is an admin, and --revoke only stops it signing releases"
        raise Rejected(Code.BAD_INPUT, f"{why}: give --remove-admin too")
    keys = {_id(entry): entry for entry in (*(latest.keys if latest else ()), *change.add)}
    if again := revoked.keys() & {*map(_id, change.add), *map(key_id, change.add_admins)}:
        raise Rejected(Code.CONFLICT, f"key {min(again)} is revoked for good: make a new one")
    try:
        new = FleetKeys(
            version=chain.version + 1,
            issued_at=issued_now(),
            admins=tuple(map(encode_public_key, admins.values())),
            threshold=change.threshold or threshold,
            keys=tuple(entry for name, entry in keys.items() if name not in revoked),
            revoked=tuple(revoked),
        )
    except ValidationError as error:
        raise Rejected(Code.BAD_INPUT, first_problem(error)) from None
    dated = {"version", "issued_at"}
    same = latest and new.model_dump(exclude=dated) == latest.model_dump(exclude=dated)
    return None if same else new


def describe(keys: FleetKeys) -> Iterator[tuple[str, str, str]]:
    """The role, id and rights of each key."""
    admins = keys.admin_keys().keys
    yield from (("admin", name, f"{keys.threshold} of {len(admins)} must sign") for name in admins)
    for entry in keys.keys:
        rights = [f"models {', '.join(entry.models)}"]
        rights += [] if entry.native_code else ["no native code"]
        rights += [f"{entry.signatures} keys must sign"] if entry.signatures > 1 else []
        yield "release", _id(entry), "; ".join(rights)
    yield from (("revoked", name, "") for name in keys.revoked)


def _id(entry: ReleaseKey) -> str:
    return key_id(entry.trusted().public)
