"""Keeping `prune` off a model's blobs while a command is at work on them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from modeldrop.fleet.broker.connection import Connection, connect
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.protocol.deployment import Lease
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.signing import sign
from modeldrop.transport.mqtt import codec

LEASE_S = 600
"""A lease only lasts this long if the broker failed together with the command."""


@contextlib.asynccontextmanager
async def leased(
    connection: Connection, signer: Signer, model: str, release: str
) -> AsyncIterator[Callable[[], bool]]:
    """It yields a function that tells whether the lease has been interrupted.

    The lease has a connection of its own, whose will clears it if the command is killed.
    """
    topic, reconnected = connection.topics.pending(model, release), asyncio.Event()

    async def take() -> None:
        lease = Lease(model=model, release=release, expires=time.time() + LEASE_S)
        await holder.retain(topic, sign(lease, *signer.keys), codec.properties(expiry_s=LEASE_S))

    async def renew() -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reconnected.wait(), LEASE_S / 4)
            reconnected.clear()
            with contextlib.suppress(ModeldropError):
                await take()

    async with connect(connection.config, will_clears=topic) as holder:
        first_link, holder.session.on_connect = holder.session.link, reconnected.set
        await take()
        renewing = asyncio.create_task(renew())
        try:
            yield lambda: holder.session.link is not first_link
        finally:
            renewing.cancel()
            with contextlib.suppress(ModeldropError, TimeoutError):  # then it expires
                async with asyncio.timeout(5):
                    await holder.retain(topic, b"")
