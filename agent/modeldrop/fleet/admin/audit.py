"""What happens in a fleet, as it happens: one record for each line of an audit log."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import ANY_TARGET, MAX_REPORT_BYTES
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import TrustedKeys, peek, verify
from modeldrop.protocol.status import Event
from modeldrop.protocol.topics import MODEL_LIST, Address, Topics
from modeldrop.transport.mqtt.codec import Message

Record = dict[str, Any]

_MAX_WAITING = 100_000
_SHOWN = {"action", "sequence", "issued_at", "version", "release", "pin", "annotations", "rollout"}


async def records(
    config: Config, session: str | None, on_listening: Callable[[], None]
) -> AsyncGenerator[Record]:
    """With a `session`, the broker keeps what happens between two runs under that name."""
    keys, topics = load_trusted_keys(config.trust), Topics(config.prefix)
    waiting, changed = deque[Record](), asyncio.Event()

    def add(record: Record) -> None:
        if len(waiting) >= _MAX_WAITING:
            waiting.pop()
            record = _gap("the reader fell behind, and records were dropped")
        waiting.append({"received": round(time.time(), 3), **record})
        changed.set()

    def on_message(address: Address, message: Message) -> None:
        if address.tail is None and address.kind == "events":
            add(_event(address, message.payload))
        elif address.model == MODEL_LIST:
            return
        elif address.kind == "desired" and message.payload and not message.retain:
            add(_deployment(address, message.payload, keys))

    async with connect(config, session=session, handler=on_message) as connection:

        def reconnected() -> None:
            if not (connection.session.link and connection.session.link.resumed):
                add(_gap("the connection was lost, and whatever happened meanwhile is missing"))

        connection.session.on_connect = reconnected
        deployments = (topics.desired(t, "+") for t in ANY_TARGET)
        await connection.subscribe([topics.events("+"), *deployments])
        on_listening()
        while True:
            await changed.wait()
            changed.clear()
            while waiting:
                yield waiting.popleft()


def _gap(detail: str) -> Record:
    return {"event": "gap", "detail": detail}


def _event(address: Address, payload: bytes) -> Record:
    # Take the device's name from the topic, which the ACL guards, not the payload.
    source = {"device": address.device}
    try:
        event = Event.decode(payload[:MAX_REPORT_BYTES])
    except Rejected as error:
        return {"event": "unreadable", **source, "detail": error.message}
    if event.event in ("deployment", "gap"):
        return {"event": "unreadable", **source, "detail": f"{event.event} is no device's event"}
    return event.model_dump(mode="json") | source


def _deployment(address: Address, envelope: bytes, keys: TrustedKeys) -> Record:
    about = {"target": address.target, "model": address.model, "envelope": digest_of(envelope)}
    try:
        deployment = peek(envelope)
    except Rejected as error:
        return {"event": "unreadable", **about, "detail": error.message}
    key_id = None
    with contextlib.suppress(Rejected):
        key_id = verify(envelope, target=address.target, model=address.model, keys=keys).key_id
    fields = deployment.model_dump(mode="json", include=_SHOWN)
    return {"event": "deployment", **about, **fields, "key_id": key_id}
