"""`import`: a bundle onto a broker. Everything is checked before anything is published."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import STEP_TIMEOUT_S, Connection, connect
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.bundle.changes import Action, Change, Trusting, decide
from modeldrop.fleet.bundle.confirm import Confirmation, Reaction
from modeldrop.fleet.bundle.documents import KINDS, Entry, listed
from modeldrop.fleet.bundle.file import Bundle, open_bundle
from modeldrop.fleet.bundle.holdings import Holdings, retained, verifier_of
from modeldrop.fleet.bundle.releases import Releases, WholeRelease
from modeldrop.fleet.bundle.verifier import Verifier
from modeldrop.fleet.deploy import publish
from modeldrop.fleet.deploy.confirm import Waiting
from modeldrop.fleet.deploy.lease import leased
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.management import Settings
from modeldrop.protocol.topics import Address
from modeldrop.protocol.trust import FleetKeys, address_of
from modeldrop.transport.mqtt.codec import Message

_AT_ONCE = 32
_READ_BACK_S = STEP_TIMEOUT_S / 6


@dataclass(frozen=True)
class ImportOptions:
    dry_run: bool = False
    skip_invalid: bool = False
    allow_missing: bool = False
    ignore_devices: bool = False
    mirror_dir: Path | None = None


@dataclass(frozen=True)
class Imported:
    """`state` is as that of a push's outcome, or `planned`."""

    state: str
    changes: Sequence[Change]
    uploaded_bytes: int = 0
    devices: Sequence[Reaction] = ()


async def import_bundle(
    config: Config, path: Path, options: ImportOptions, waiting: Waiting, notify: Notify
) -> Imported:
    with open_bundle(path) as bundle:
        releases = Releases(bundle)
        for deployment in _deployments(bundle.entries):
            for ref in deployment.releases():
                releases.find(ref.release)
        targets = {
            entry.document.target
            for entry in bundle.entries
            if isinstance(entry.document, Deployment | Settings)
        }
        async with (
            connect(config) as connection,
            watch(connection, trust=True, settings=True, targets=sorted(targets)) as view,
        ):
            return await _Import(view, bundle, releases, options, notify).run(waiting)


def _deployments(entries: Iterable[Entry]) -> list[Deployment]:
    return [entry.document for entry in entries if isinstance(entry.document, Deployment)]


def _having(changes: Iterable[Change], *actions: Action) -> list[Entry]:
    return [change.entry for change in changes if change.action in actions]


class _Import:
    """One run of the command."""

    _holdings: Holdings
    _verifier: Verifier

    def __init__(
        self, view: View, bundle: Bundle, releases: Releases, options: ImportOptions, notify: Notify
    ) -> None:
        self._view, self._connection, self._topics = view, view.connection, view.connection.topics
        self._bundle, self._releases = bundle, releases
        self._options, self._notify = options, notify

    async def run(self, waiting: Waiting) -> Imported:
        changes = await self._decide()
        carried = self._carried_releases(changes)
        if self._options.dry_run:
            await self._check_absent_releases(changes)
            self._give_notes(changes)
            return Imported("planned", changes)
        async with contextlib.AsyncExitStack() as leases:
            # Before the broker's blobs are looked at, so that none is pruned after it was counted.
            new = {d.model: d.release for d in _deployments(_having(changes, Action.PUBLISH))}
            new |= {model: whole[0].digest for model, whole in carried.items()}
            connection, nobody = self._connection, Signer.of((), {})
            interrupted = {
                model: await leases.enter_async_context(leased(connection, nobody, model, release))
                for model, release in new.items()
                if release
            }
            await self._check_absent_releases(changes)
            self._give_notes(changes)
            await asyncio.to_thread(self._fill_mirror, changes)
            uploaded = sum([await self._upload(model, whole) for model, whole in carried.items()])
            for model, whole in carried.items():
                if interrupted[model]():  # then `prune` may have cleared some
                    uploaded += await self._upload(model, whole)
            changes = await self._decide()  # an upload can take long
            standing = _having(changes, Action.PUBLISH, Action.UNCHANGED)
            confirmation = Confirmation(self._view, standing, self._notify)
            await self._publish(_having(changes, Action.PUBLISH), standing)
        state, devices = await confirmation.wait(waiting)
        return Imported(state, changes, uploaded, devices)

    async def _decide(self) -> list[Change]:
        view, config, entries = self._view, self._connection.config, self._bundle.entries
        await view.catch_up()
        if view.exact_only or view.problem or config.devices or config.models:
            models = {deployment.model for deployment in _deployments(entries)}
            reports = (self._topics.model(name, model) for name in view.devices for model in models)
            await self._connection.read_exact([*(e.topic(self._topics) for e in entries), *reports])
        self._holdings = holdings = Holdings.read(view)
        trusted: dict[str, set[str]] = {}
        if self._options.ignore_devices:
            holdings = replace(holdings, held={}, reported={})
        elif not view.problem:
            for device in view.devices.values():
                if device.status:
                    for target in device.targets:
                        trusted.setdefault(target, set()).update(device.status.keys)
        self._verifier = verifier_of(config, holdings, entries)
        changes = decide(entries, holdings, self._verifier, Trusting(bool(config.trust), trusted))
        invalid = [change for change in changes if change.action == Action.INVALID]
        if invalid and not self._options.skip_invalid:
            hint = " (--skip-invalid publishes the others)" if len(invalid) < len(changes) else ""
            raise Rejected(
                invalid[0].code or Code.MALFORMED,
                f"no document of {self._bundle.path} was published{hint}"
                + listed([f"{change.entry.address}: {change.why}" for change in invalid]),
            )
        return changes

    def _carried_releases(self, changes: Sequence[Change]) -> dict[str, list[WholeRelease]]:
        """By model, those that a deployment will name on the broker. Others would be garbage."""
        after = self._holdings.broker | {e.address: e for e in _having(changes, Action.PUBLISH)}
        found: dict[str, dict[str, WholeRelease]] = {}
        for deployment in _deployments(after.values()):
            for ref in deployment.releases():
                if not ref.mirror and (whole := self._releases.find(ref.release)):
                    found.setdefault(deployment.model, {})[ref.release] = whole
        return {model: list(by_digest.values()) for model, by_digest in found.items()}

    async def _check_absent_releases(self, changes: Sequence[Change]) -> None:
        """A release that the bundle lacks, as that of a rollback may, must be on the broker."""
        absent = {
            (d.model, d.release): d.version
            for d in _deployments(_having(changes, Action.PUBLISH))
            if d.release and d.releases() and not d.mirror and not self._releases.find(d.release)
        }
        missing = []
        for (model, release), version in absent.items():
            try:
                async with self._connection.deadline():
                    blobs = await publish.reachable(self._connection, model, release)
                await _pull(self._connection, model, blobs)
            except Unavailable as error:
                if error.code not in (Code.BLOB_MISSING, Code.BLOB_CORRUPT):
                    raise
                missing.append(f"{model} {version}")
        if missing and not self._options.allow_missing:
            raise Rejected(
                Code.BLOB_MISSING,
                f"nothing was published, since neither {self._bundle.path} nor the broker has all "
                "files of these releases. --allow-missing publishes their deployments for the "
                f"devices that have the files{listed(missing)}",
            )
        for release in missing:
            self._note(f"the files of {release} are missing: only devices that have them serve it")

    def _give_notes(self, changes: Sequence[Change]) -> None:
        if self._view.problem:
            self._note(f"devices may hold newer documents: {self._view.problem}")
        new = [change for change in changes if change.action == Action.PUBLISH]
        if unverified := sum(not change.verified for change in new):
            self._note(
                f"only devices will verify {unverified} document(s). To verify them here, name "
                "the public keys with --trust and --admin"
            )
        if behind := [change for change in changes if change.is_only_on_devices]:
            self._note(
                f"the broker stays behind its devices, which have newer versions of {len(behind)} "
                "document(s), so a new device will not get those. Import a later backup, `apply` "
                "or push again. If a device's report is false, add --ignore-devices"
            )
        known = self._holdings.broker.keys() | {change.entry.address for change in new}
        for keys in (change.entry.document for change in new):
            earlier = keys.version - 1 if isinstance(keys, FleetKeys) else 0
            if earlier and (before := address_of(earlier)) not in known:
                self._note(f"{before} is missing, so a device that lacks it takes no later one")
        mirrors = {d.mirror for d in _deployments(change.entry for change in new) if d.releases()}
        for url in sorted(filter(None, mirrors)):
            folder = self._options.mirror_dir
            self._note(
                f"devices fetch from {url}/ once the files in {folder} are there"
                if folder
                else f"devices fetch from {url}/, not from the broker. --mirror-dir writes the "
                "bundle's files for it"
            )

    def _fill_mirror(self, changes: Sequence[Change]) -> None:
        if not (folder := self._options.mirror_dir):
            return
        deployments = _deployments(_having(changes, Action.PUBLISH, Action.UNCHANGED))
        named = {r.release: (d.model, r) for d in deployments for r in d.releases() if r.mirror}
        for model, ref in named.values():
            if whole := self._releases.find(ref.release):
                self._releases.fill_mirror(whole, folder)
            else:
                self._note(f"the bundle lacks the files of {model} {ref.version}, for {ref.mirror}")

    async def _upload(self, model: str, carried: Sequence[WholeRelease]) -> int:
        """Send the blobs that the broker lacks, and return their size."""
        connection, sizes = self._connection, self._bundle.sizes
        earlier = {
            d.release
            for d in _deployments(self._holdings.broker.values())
            if d.model == model
            and d.release
            and not d.mirror
            and not self._releases.find(d.release)
        }
        # MQTT cannot ask for a name without its payload, so a release's own blob stands for all.
        roots = await _present(connection, model, {*earlier, *(whole.digest for whole in carried)})
        there: set[str] = set()
        # Importing a release again is how one repairs it, so then each blob is read.
        if not any(whole.digest in roots for whole in carried):
            there = await publish.already_there(connection, model, sorted(earlier & roots)[:1])
        fresh: dict[str, None] = {}
        for whole in carried:
            unknown = [name for name in whole.blobs if name not in there and name not in fresh]
            if whole.digest in roots:
                with contextlib.suppress(Unavailable):
                    await _pull(connection, model, unknown)
                    there.update(unknown)
                    continue
            fresh |= dict.fromkeys(unknown)
        return await publish.upload_blobs(
            connection, model, {n: sizes[n] for n in fresh}, self._bundle.read_blob, self._notify
        )

    async def _publish(self, entries: Sequence[Entry], standing: Sequence[Entry]) -> None:
        if self._view.uses_model_list:
            for model in sorted({deployment.model for deployment in _deployments(standing)}):
                await publish.add_to_model_list(self._view, model)
        # What only gains signatures goes ahead of the keys, which may revoke its earlier signer.
        shown = {entry.digest for entry in self._holdings.broker.values()}
        stages = [[entry for entry in entries if entry.digest in shown]]
        stages += [
            [
                entry
                for entry in entries
                if type(entry.document) is kind and entry.digest not in shown
            ]
            for kind in KINDS
        ]
        for stage in stages:
            await self._retain({entry.topic(self._topics): entry for entry in stage})

    async def _retain(self, wanted: dict[str, Entry]) -> None:
        """Until the broker shows each. A newer one that was published meanwhile takes its place."""
        connection, ends, sent = self._connection, 0.0, dict[str, bytes | None]()

        def keep_newer(topic: str, envelope: bytes) -> None:
            with contextlib.suppress(Rejected):
                if (own := wanted.get(topic)) and own.envelope != envelope:
                    other = Entry.read(envelope)
                    newer = other.address == own.address and other.order_key > own.order_key
                    if newer and not self._verifier.is_wrong(other):
                        wanted[topic] = other

        def on_message(address: Address, message: Message) -> None:
            keep_newer(message.topic, message.payload)

        async def send(topic: str) -> None:
            await connection.retain(topic, wanted[topic].envelope)

        with connection.handling(on_message):
            while True:
                shown = dict(retained(self._view))
                for topic, envelope in shown.items():
                    keep_newer(topic, envelope)
                differing = [t for t, entry in wanted.items() if shown.get(t) != entry.envelope]
                if not differing:
                    return
                if ends and time.monotonic() > ends:
                    raise Rejected(
                        Code.BROKER_REFUSED,
                        f"the broker did not keep {wanted[differing[0]].address}: check the ACL of "
                        f"{differing[0]}, and import again to publish the rest",
                    )
                # Again only where somebody else has written since.
                due = {t: shown.get(t) for t in differing if sent.get(t, b"") != shown.get(t)}
                sent |= due
                await publish.for_each(due, send, _AT_ONCE)
                ends = ends or time.monotonic() + _READ_BACK_S
                await connection.round_trip()
                # No subscription of the view may cover a topic, where wildcards are not allowed.
                shown = dict(retained(self._view))
                await connection.read_exact(
                    t for t in differing if shown.get(t) != wanted[t].envelope
                )

    def _note(self, text: str) -> None:
        self._notify(Notice("note", text))


async def _present(connection: Connection, model: str, digests: Iterable[str]) -> set[str]:
    """Quicker than a pull at telling that a blob is absent. A slow broker may be misjudged."""
    found = set()

    def on_message(address: Address, message: Message) -> None:
        if address.kind == "blobs" and address.tail and message.payload:
            found.add(address.tail)

    with connection.handling(on_message):
        await connection.read_exact(connection.topics.blob(model, name) for name in digests)
    return found


async def _pull(connection: Connection, model: str, digests: Iterable[str]) -> None:
    """Raises unless the broker has each of them, undamaged."""
    async with contextlib.aclosing(connection.blobs.pull(model, digests)) as blobs:
        while True:
            async with connection.deadline():
                if await anext(blobs, None) is None:
                    return
