"""Putting a release's blobs and its deployment on the broker, and reading them back."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from typing import TypeVar

from modeldrop.fleet.broker.connection import STEP_TIMEOUT_S, Connection
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.deploy.confirm import Repair
from modeldrop.fleet.deploy.context import DeployContext
from modeldrop.fleet.deploy.lease import leased
from modeldrop.fleet.deploy.options import DeploymentOptions
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.fleet.release.build import BuiltRelease
from modeldrop.fleet.release.mirror import fill_mirror
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.model_list import MAX_LISTED_MODELS, ModelList
from modeldrop.protocol.release import Release, decode_index
from modeldrop.protocol.signing import sign, verify

T = TypeVar("T")

_UPLOADS_AT_ONCE = 8
_DOTS = "; on RabbitMQ and NATS, use no '.' in a name"
_READ_BACK_S = STEP_TIMEOUT_S / 6


async def reachable(connection: Connection, model: str, release: str) -> set[str]:
    """Every blob of a release that is on the broker. Raises if its tree cannot be read."""
    described = Release.decode((await connection.blobs.read(model, [release]))[release])
    described.check_supported()
    files = list(described.files())
    indexes = await connection.blobs.read(model, (name for file in files for name in file.index))
    pieces = (p for file in files for p in decode_index(file, (indexes[n] for n in file.index)))
    return {release, *indexes, *(piece.sha256 for piece in pieces)}


async def already_there(connection: Connection, model: str, releases: Iterable[str]) -> set[str]:
    """What earlier releases put on the broker. MQTT cannot ask for a name without its payload."""
    known: set[str] = set()
    for release in releases:
        with contextlib.suppress(ModeldropError):
            async with connection.deadline():
                known |= await reachable(connection, model, release)
    return known


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """The first failure stops the rest."""
    waiting = iter(items)

    async def drain() -> None:
        for item in waiting:
            await act(item)

    workers = [asyncio.create_task(drain()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def upload(
    connection: Connection,
    model: str,
    built: BuiltRelease,
    digests: Collection[str],
    notify: Notify,
) -> int:
    sizes = {digest: built.chunks.blobs[digest].size for digest in digests}
    return await upload_blobs(connection, model, sizes, built.chunks.read, notify)


async def upload_blobs(
    connection: Connection,
    model: str,
    sizes: Mapping[str, int],
    read: Callable[[str], bytes],
    notify: Notify,
) -> int:
    """Send them in the order of `sizes`, and return how many bytes that was."""
    total, done = sum(sizes.values()), 0

    async def send(digest: str) -> None:
        nonlocal done
        await connection.retain(connection.topics.blob(model, digest), read(digest))
        done += sizes[digest]
        notify(Notice("upload", "uploading", done=done, total=total))

    await for_each(sizes, send, _UPLOADS_AT_ONCE)
    if not sizes:
        return 0
    # On MQTT 3.1.1 a broker acknowledges what its ACL or its size limit makes it drop.
    largest = max(sizes, key=sizes.__getitem__)
    try:
        async with connection.deadline():
            await connection.blobs.read(model, [largest])
    except Unavailable as error:
        if error.code != Code.BLOB_MISSING:
            raise
        raise Rejected(
            Code.BROKER_REFUSED,
            f"the broker did not keep a blob of {sizes[largest]} bytes: it must allow "
            "retained messages of that size, and let this user write and read "
            + connection.topics.blob("+", "+")
            + (_DOTS if "." in model else ""),
        ) from None
    return total


async def put_in_mirror(
    ctx: DeployContext, built: BuiltRelease, deploy_options: DeploymentOptions
) -> None:
    folder, url = deploy_options.mirror_dir, deploy_options.mirror
    assert folder
    await asyncio.to_thread(fill_mirror, built, folder)
    ctx.note(f"devices fetch it once the files in {folder} are at {url}/")


@contextlib.asynccontextmanager
async def release_uploaded(
    ctx: DeployContext,
    built: BuiltRelease,
    deploy_options: DeploymentOptions,
    *,
    sent_before: bool = False,
) -> AsyncIterator[Repair | None]:
    """Put the release on the broker under a lease, or in the mirror's folder."""
    connection, model = ctx.view.connection, ctx.model
    if deploy_options.mirror_dir:
        await put_in_mirror(ctx, built, deploy_options)
        yield None
        return
    blobs = built.chunks.blobs

    repaired = False

    async def repair() -> None:
        nonlocal repaired
        if repaired:  # for another of the command's targets
            return
        repaired = True
        ctx.note("a device misses a blob, so the whole release is uploaded")
        await upload(connection, model, built, list(blobs), ctx.notify)

    async with leased(connection, ctx.signer, model, built.digest) as was_interrupted:
        if not sent_before:
            earlier = [past.release for past in ctx.builder().releases() if not past.mirror]
            # Pushing a release again is how one repairs it, so then every blob is uploaded.
            seed_releases = [] if built.digest in earlier else earlier[:1]
            there = await already_there(connection, model, seed_releases)
            fresh = [digest for digest in blobs if digest not in there]
            await upload(connection, model, built, fresh, ctx.notify)
            # While the lease was away, `prune` may have cleared what no deployment reaches yet.
            if was_interrupted():
                await upload(connection, model, built, list(blobs), ctx.notify)
        yield repair


async def add_to_model_list(view: View, model: str) -> None:
    """Tell late devices which deployments to ask for.

    Every name that the list was seen to have is kept, so concurrent pushes lose none.
    """
    topic, ends = view.connection.topics.model_list(), time.monotonic() + _READ_BACK_S
    deployed = {name for name, by_target in view.desired.items() if by_target}
    while not (names := {model, *deployed, *view.ever_listed}) <= view.listed_models:
        if len(names) > MAX_LISTED_MODELS:
            raise Rejected(
                Code.TOO_LARGE,
                f"{topic} lists {MAX_LISTED_MODELS} models at most: clear it and push those in "
                "use again, or name `models` in the config of devices and operators",
            )
        if time.monotonic() > ends:
            raise _not_kept("the list of models", topic)
        await view.connection.retain(topic, ModelList(models=tuple(sorted(names))).encode())
        await view.connection.round_trip()
        if not names <= view.listed_models:
            await asyncio.sleep(0.2)


def _not_kept(what: str, topic: str) -> Rejected:
    hint = _DOTS if "." in topic else ""
    return Rejected(
        Code.BROKER_REFUSED, f"the broker did not keep {what}: check the ACL of {topic}{hint}"
    )


async def publish(view: View, signer: Signer, deployment: Deployment) -> bytes:
    """Sign and retain a deployment, wait until the broker shows it, and return its envelope."""
    target, model, envelope = deployment.target, deployment.model, sign(deployment, *signer.keys)
    own = verify(envelope, target=target, model=model, keys=signer.trusted)
    topic = view.connection.topics.desired(target, model)
    view.keep_refusals(model)
    if view.uses_model_list:
        await add_to_model_list(view, model)
    ends, overwritten = 0.0, envelope
    while (shown := view.desired.get(model, {}).get(target, b"")) != envelope:
        with contextlib.suppress(Rejected):
            other = verify(shown, target=target, model=model, keys=signer.trusted)
            if other.order_key > own.order_key:
                break
        if shown != overwritten:
            # Publish again if a concurrent, older push overwrote ours: late devices would get it.
            overwritten = shown
            await view.connection.retain(topic, envelope)
            ends = ends or time.monotonic() + _READ_BACK_S
            continue
        if time.monotonic() > ends:
            raise _not_kept("the deployment", topic)
        await view.changed(0.1)
    else:
        return envelope
    raise Rejected(
        Code.CONFLICT,
        f"another push (version {other.deployment.version}) to {target} outranks this one",
    )
