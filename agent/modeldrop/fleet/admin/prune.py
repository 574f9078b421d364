"""Clearing the blobs that no deployment, lease or device refers to."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import OVERFLOWED, Connection, connect
from modeldrop.fleet.broker.view import ANY_TARGET, CUT_SHORT, View, watch
from modeldrop.fleet.deploy.publish import reachable
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import peek, peek_lease
from modeldrop.protocol.topics import Address, is_name
from modeldrop.transport.features import EXACT_ONLY
from modeldrop.transport.mqtt.codec import Message

_QUIET_S = 0.5
_BATCH = 32


@dataclass(frozen=True)
class Pruned:
    """What became of one model's blobs."""

    model: str
    kept: int
    cleared: int
    cleared_bytes: int
    skipped: str | None = None
    """Why they were left alone, if they were."""


async def prune(config: Config, *, dry_run: bool) -> list[Pruned]:
    async with connect(config) as connection, watch(connection, quiet_s=_QUIET_S) as view:
        pruner = _Pruner(connection, view)
        with connection.handling(pruner.on_message):
            return await pruner.run(dry_run)


class _Pruner:
    def __init__(self, connection: Connection, view: View) -> None:
        self._connection, self._view, self._topics = connection, view, connection.topics
        self._sizes: dict[str, dict[str, int]] = defaultdict(dict)
        self._leases: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._pushed_to: set[str] = set()
        self._listed_all = False
        self._link = connection.session.link
        self._overflows = 0

    def on_message(self, address: Address, message: Message) -> None:
        model, name = address.model, address.tail or ""
        if address.kind == "blobs" and message.payload and is_name(model) and len(name) == 64:
            self._sizes[model][name] = len(message.payload)
        elif address.kind == "pending":
            self._leases[model][name] = message.payload
        if address.kind in ("pending", "desired") and message.payload and not message.retain:
            self._pushed_to.add(model)

    async def run(self, dry_run: bool) -> list[Pruned]:
        connection, everything = self._connection, self._topics.blob("+", "+")
        if self._view.exact_only:
            raise Rejected(Code.INCOMPLETE_LISTING, f"{EXACT_ONLY}, so its blobs cannot be listed")
        if connection.config.devices or connection.config.models:
            raise Rejected(
                Code.INCOMPLETE_LISTING,
                "prune needs wildcard listings, and `devices` or `models` in the config says that "
                "this broker gives none",
            )
        self._view.require_complete()
        # A short listing of blobs is safe: it only leaves some for the next time.
        self._listed_all = (await connection.listing([everything], _QUIET_S)).complete
        connection.session.unsubscribe([everything])
        # A listing that overflowed may have cost us word of a push, so deployments are read again.
        self._overflows = connection.session.overflows
        deployments = (self._topics.desired(target, "+") for target in ANY_TARGET)
        pushes = await connection.listing([self._topics.pending("+", "+"), *deployments], _QUIET_S)
        if not pushes.complete:
            raise Unavailable(Code.INCOMPLETE_LISTING, CUT_SHORT)
        results = [await self._prune(model, dry_run) for model in sorted(self._sizes)]
        if not self._listed_all:
            results.append(Pruned("*", 0, 0, 0, "the broker listed only some blobs: prune again"))
        return results

    async def _prune(self, model: str, dry_run: bool) -> Pruned:
        sizes, cleared = dict(self._sizes[model]), list[str]()
        try:
            self._check_undisturbed(model)
            garbage = sorted(sizes.keys() - await self._kept(model))
            for start in range(0, len(garbage), _BATCH):
                batch = garbage[start : start + _BATCH]
                if not dry_run:
                    await self._clear(model, batch)
                cleared += batch
            skipped = None
        except ModeldropError as error:
            skipped = error.message
        freed = sum(sizes[digest] for digest in cleared)
        return Pruned(model, len(sizes) - len(cleared), len(cleared), freed, skipped)

    async def _kept(self, model: str) -> set[str]:
        if not self._view.desired.get(model) and not self._view.devices:
            raise Rejected(Code.INCOMPLETE_LISTING, "no deployment or device is in sight (ACL?)")
        wanted, earlier, current = set[str](), set[str](), set[str | None]()
        for target, envelope in self._view.desired.get(model, {}).items():
            try:
                deployment = peek(envelope)
                deployment.check_supported()
            except Rejected as error:
                raise Rejected(error.code, f"the deployment on {target}: {error}") from None
            wanted.update(past.release for past in deployment.releases() if not past.mirror)
            earlier.update(past.release for past in deployment.history)
            current.add(deployment.release)
        if self._listed_all:
            # A broker that lost its data has none of the releases in a history from before that.
            wanted -= earlier - current - self._sizes[model].keys()
        reported: set[str] = set()
        for device in self._view.devices.values():
            if f"models/{model}" in device.unreadable:
                raise Rejected(Code.MALFORMED, f"the report of {device.name} cannot be read")
            if report := device.models.get(model):
                serving, update = report.serving, report.update
                reported.update([serving.release] if serving else [])
                if update and update.release and update.phase == "fetching":
                    reported.add(update.release)
        for _, envelope in self._view.held(model):
            reported.update(past.release for past in peek(envelope).releases())
        kept: set[str] = set()
        # What a device serves may have come from a mirror, or be long gone from the broker.
        for release in wanted | (reported & self._sizes[model].keys()):
            async with self._connection.deadline():
                kept |= await reachable(self._connection, model, release)
        return kept

    async def _clear(self, model: str, batch: list[str]) -> None:
        """A push that began meanwhile may count on these, so they are put back if one did."""
        copies: dict[str, bytes] = {}

        def copy(address: Address, message: Message) -> None:
            if address.kind == "blobs" and digest_of(message.payload) == address.tail:
                copies[message.topic] = message.payload

        connection, topics = self._connection, [self._topics.blob(model, name) for name in batch]
        with connection.handling(copy):
            await connection.read_exact(topics)
        self._check_undisturbed(model)
        try:
            await asyncio.gather(*(connection.retain(topic, b"") for topic in topics))
            await connection.round_trip()
            self._check_undisturbed(model)
        except ModeldropError:
            await asyncio.gather(*(connection.retain(*blob) for blob in copies.items()))
            raise

    def _check_undisturbed(self, model: str) -> None:
        if self._connection.session.link is not self._link:
            raise Unavailable(Code.INCOMPLETE_LISTING, "the connection was lost: prune again")
        if self._connection.session.overflows != self._overflows:
            raise Unavailable(Code.INCOMPLETE_LISTING, OVERFLOWED)
        leases = filter(None, self._leases[model].values())
        if model in self._pushed_to or any(peek_lease(e).expires > time.time() for e in leases):
            raise Unavailable(Code.CONFLICT, "a push is running")
