"""`export`: a fleet's signed documents, and the releases that they name, into a bundle."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import Connection, connect
from modeldrop.fleet.broker.view import watch
from modeldrop.fleet.bundle.documents import Entry, in_publishing_order, listed
from modeldrop.fleet.bundle.file import BundleFull, BundleWriter, write_bundle
from modeldrop.fleet.bundle.holdings import Holdings, superseded, verifier_of
from modeldrop.fleet.bundle.releases import decode_release
from modeldrop.fleet.bundle.verifier import Verifier
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import Deployment, ReleaseRef
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.release import decode_index
from modeldrop.protocol.trust import FleetKeys, address_of
from modeldrop.transport.mirror import Mirror

_QUIET_S = 0.25


@dataclass
class Exported:
    documents: list[Entry] = field(default_factory=list)
    from_devices: list[str] = field(default_factory=list)
    """The addresses of the documents that the broker had lost, and a device handed back."""
    releases: int = 0
    missing: list[str] = field(default_factory=list)
    """What the fleet needs and the bundle lacks."""
    left_out: list[str] = field(default_factory=list)
    """What else the bundle lacks."""


async def export(
    config: Config, path: Path, notify: Notify, *, with_mirrors: bool, allow_missing: bool
) -> Exported:
    """An earlier file at `path` stays unless the new one is complete, or `allow_missing` is set."""
    async with connect(config) as connection:
        async with watch(connection, trust=True, settings=True, quiet_s=_QUIET_S) as view:
            if view.problem:
                raise Unavailable(Code.INCOMPLETE_LISTING, view.problem)
            holdings = Holdings.read(view)
        result = select(holdings, verifier_of(config, holdings))
        result.missing += [
            f"what {device.name} holds: its report cannot be read"
            for device in view.devices.values()
            if device.unreadable.keys() - {"health"}
        ]
        if not result.documents:
            raise Rejected(
                Code.NOT_FOUND,
                f"the broker shows no signed document under {config.prefix}/, so {path} was not "
                f"written{listed(result.missing + result.left_out)}",
            )
        with write_bundle(path) as writer:
            for entry in result.documents:
                writer.add_document(entry.envelope)
            await _copy_releases(connection, writer, result, notify, with_mirrors)
            if result.missing and not allow_missing:
                raise Rejected(
                    Code.NOT_FOUND,
                    f"{path} was not written, since it would lack the following. "
                    f"--allow-missing writes the rest{listed(result.missing)}",
                )
    return result


def select(holdings: Holdings, verifier: Verifier) -> Exported:
    """The newest document of each address. One from a device counts only if it is verified."""
    result, newest = Exported(), dict[str, Entry]()
    result.left_out += [f"what is on {topic}: {why}" for topic, why in holdings.unreadable.items()]
    for address, entry in holdings.broker.items():
        try:
            verifier.verifies(entry)
            newest[address] = entry
        except Rejected as error:
            result.left_out.append(f"{address}: {error}")
    unproved: dict[str, tuple[Entry, str]] = {}
    for address, held in holdings.held.items():
        for entry, device in sorted(held, key=lambda pair: pair[0].order_key):
            if address in newest and not _is_later(entry, newest[address]):
                continue
            if verifier.is_verified(entry):
                newest[address] = entry
                unproved.pop(address, None)
            elif not verifier.is_wrong(entry):
                unproved[address] = entry, device
    ended = superseded({address: entry for address, (entry, _) in unproved.items()} | newest)
    result.documents = in_publishing_order(e for a, e in newest.items() if a not in ended)
    result.from_devices = [
        entry.address for entry in result.documents if entry != holdings.broker.get(entry.address)
    ]
    for address, (entry, device) in unproved.items():
        if address not in ended:
            flag = "--trust" if isinstance(entry.document, Deployment) else "--admin"
            result.missing.append(
                f"{address}, which {device} hands back: to verify it, name the public key "
                f"{entry.key_ids[0][:16]} with {flag}"
            )
    for address, reports in holdings.reported.items():
        last = max(reports, key=lambda report: report.position)
        known = newest[address].document.position() if address in newest else -1
        if last.position > known and address not in unproved:
            result.missing.append(
                f"{address}: {last.device} reports one that the broker has lost, and has not "
                "handed it back"
            )
    versions = {e.document.version for e in newest.values() if isinstance(e.document, FleetKeys)}
    result.left_out += [
        f"{address_of(version)}: neither the broker nor a device has it"
        for version in range(1, max(versions, default=0))
        if version not in versions
    ]
    return result


def _is_later(entry: Entry, other: Entry) -> bool:
    """A version of the fleet's keys is never replaced."""
    return not isinstance(entry.document, FleetKeys) and entry.order_key > other.order_key


async def _copy_releases(
    connection: Connection,
    writer: BundleWriter,
    result: Exported,
    notify: Notify,
    with_mirrors: bool,
) -> None:
    deployments = [e.document for e in result.documents if isinstance(e.document, Deployment)]
    named = {(d.model, r.release, r.mirror): r for d in deployments for r in d.releases()}
    served = {(d.model, d.release, d.mirror) for d in deployments}
    for place, ref in named.items():
        model, what = place[0], f"the files of {place[0]} {ref.version}"
        if writer.has_blob(ref.release):
            continue
        if ref.mirror and not with_mirrors:
            result.left_out.append(f"{what}: they are on {ref.mirror} (--with-mirrors copies them)")
            continue
        try:
            progress = _progress(notify, model, ref)
            await copy_release(connection, writer, model, ref.release, ref.mirror, progress)
            result.releases += 1
        except ModeldropError as error:
            if error.code == Code.BROKER_UNREACHABLE or isinstance(error, BundleFull):
                raise
            if place in served:
                result.missing.append(f"{what}: {error}")
            else:
                result.left_out.append(f"{what}, an earlier release: {error}")


def _progress(notify: Notify, model: str, ref: ReleaseRef) -> Callable[[int, int], None]:
    text = f"copying {model} {ref.version}"
    return lambda done, total: notify(Notice("download", text, done=done, total=total))


async def copy_release(
    connection: Connection,
    writer: BundleWriter,
    model: str,
    digest: str,
    mirror: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """From the broker, or from `mirror`. The release's own blob is added once all others are."""
    source = Mirror(mirror, connection.config.mirror_ca_file) if mirror else None

    async def read(digests: Iterable[str]) -> dict[str, bytes]:
        if source:
            return {name: await source.read(name) for name in digests}
        async with connection.deadline():
            return await connection.blobs.read(model, digests)

    root = (await read([digest]))[digest]
    files = list(dict.fromkeys(decode_release(root).files()))
    done, total = 0, sum(file.size for file in files)
    for file in files:
        indexes = await read(file.index)
        pieces = decode_index(file, (indexes[name] for name in file.index))
        lacking = [piece for piece in pieces if not writer.has_blob(piece.sha256)]
        pull = (
            source.pull(file.sha256, lacking)
            if source
            else connection.blobs.pull(model, (piece.sha256 for piece in lacking))
        )
        ends = done + file.size
        async with contextlib.aclosing(pull) as blobs:
            while True:
                async with connection.deadline():
                    blob = await anext(blobs, None)
                if blob is None:
                    break
                writer.add_blob(blob[1])
                on_progress(done := done + len(blob[1]), total)
        for data in indexes.values():
            writer.add_blob(data)
        on_progress(done := ends, total)
    writer.add_blob(root)
