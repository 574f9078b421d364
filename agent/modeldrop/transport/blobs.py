"""Retained blobs, pulled through a small window of exact subscriptions."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable

from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import Topics
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.session import Session

_MAX_WINDOW = 8
_FAST_S = 0.5


class Blobs:
    """Pass it the session's messages on blob topics."""

    def __init__(self, session: Session, topics: Topics, patience_s: float = 5.0) -> None:
        self._session, self._topics, self._patience_s = session, topics, patience_s
        self._inboxes: dict[str, asyncio.Queue[Message]] = {}
        # One pull at a time keeps us within the broker's limit on subscriptions.
        self._turn = asyncio.Lock()

    def arrived(self, message: Message) -> None:
        if inbox := self._inboxes.pop(message.topic, None):
            inbox.put_nowait(message)

    async def pull(self, model: str, digests: Iterable[str]) -> AsyncGenerator[tuple[str, bytes]]:
        """Yield each blob, checked against its name, in any order. Close it when done."""
        wanted, window = list(dict.fromkeys(digests)), 2
        loop = asyncio.get_running_loop()
        while wanted:
            batch, wanted = wanted[:window], wanted[window:]
            async with self._turn:
                began = loop.time()
                names = {self._topics.blob(model, digest): digest for digest in batch}
                inbox: asyncio.Queue[Message] = asyncio.Queue()
                self._inboxes = dict.fromkeys(names, inbox)
                # QoS 0: a clean session redelivers nothing, and subscribing again is the retry.
                self._session.subscribe(names, qos=0)
                try:
                    found = await self._gather(inbox, names)
                finally:
                    self._inboxes = {}
                    self._session.unsubscribe(names)
                # A cut loses what is in flight, so a slow link keeps little there.
                window = min(window * 2, _MAX_WINDOW) if loop.time() - began < _FAST_S else 4
            for digest in batch:
                if digest in found and digest_of(found[digest]) == digest:
                    yield digest, found[digest]
            for digest in batch:
                if digest not in found:
                    raise Unavailable(
                        Code.BLOB_MISSING,
                        f"the broker gives no blob {digest}: push again, or check the ACL",
                    )
                if digest_of(found[digest]) != digest:
                    raise Unavailable(
                        Code.BLOB_CORRUPT, f"blob {digest} is damaged on the broker: push again"
                    )

    async def read(self, model: str, digests: Iterable[str]) -> dict[str, bytes]:
        async with contextlib.aclosing(self.pull(model, digests)) as blobs:
            return {digest: data async for digest, data in blobs}

    async def _gather(
        self, inbox: asyncio.Queue[Message], names: dict[str, str]
    ) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        while len(found) < len(names):
            link = self._session.link
            heard = link.received_bytes if link else 0
            try:
                async with asyncio.timeout(self._patience_s):
                    message = await inbox.get()
            except TimeoutError:
                if self._session.link is None:
                    # A reconnection must not bring again the ones that we have.
                    self._session.unsubscribe(t for t, d in names.items() if d in found)
                await self._session.settled()
                # Missing means that a live link, which has answered us, brought next to nothing.
                if link and link is self._session.link and link.received_bytes - heard < 1024:
                    break
            else:
                found[names[message.topic]] = message.payload
        return found
