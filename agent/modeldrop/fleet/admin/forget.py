"""Clearing what the broker retains about a retired device."""

import contextlib

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import Connection, connect
from modeldrop.fleet.broker.rights import require_rights
from modeldrop.fleet.broker.view import CUT_SHORT, watch
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.homeassistant import DiscoveryTopics
from modeldrop.protocol.topics import PROBE, device_target
from modeldrop.transport.features import EXACT_ONLY
from modeldrop.transport.mqtt.codec import Message


async def forget(config: Config, device: str) -> list[str]:
    """Return the topics that were cleared. If the broker refuses one, all stay as they were."""
    async with connect(config) as connection, contextlib.AsyncExitStack() as stack:
        async with watch(connection, device=device) as view:
            if (known := view.devices.get(device)) and known.state == "online":
                raise Rejected(
                    Code.CONFLICT, f"{device} is online, and would only report again: stop it first"
                )
        if view.exact_only and config.home_assistant and not config.update_broker:
            raise Rejected(
                Code.INCOMPLETE_LISTING,
                f"{EXACT_ONLY}, so entities cannot be found: delete the device in Home Assistant, "
                "and forget it without home_assistant in the config",
            )
        topics, target = connection.topics, device_target(device)
        models = sorted(view.known_models()) if view.exact_only or config.models else ["+"]
        about = [topics.health(device), topics.status(device)]
        # A login that may not read a topic is shown nothing there, so each kind is tried.
        await require_rights(
            connection, [*about, topics.model(device, PROBE), topics.desired(target, PROBE)]
        )
        reports = [*about, *(topics.model(device, model) for model in models)]
        signed = [topics.settings(target), *(topics.desired(target, model) for model in models)]
        # What an operator signed goes last, since the device cannot simply report it again.
        parts = [(connection, reports), (connection, signed)]
        if config.home_assistant:
            discovery = DiscoveryTopics(topics, config.home_assistant_prefix, device)
            for_jobs = await stack.enter_async_context(connect(config, for_jobs=True))
            parts.insert(0, (for_jobs, [discovery.config("+", "+"), discovery.state("+")]))
        if not (cleared := await _clear_all(parts)):
            raise Rejected(Code.NOT_FOUND, f"the broker knows no device named {device}")
        return cleared


async def _clear_all(parts: list[tuple[Connection, list[str]]]) -> list[str]:
    found = [await _retained(connection, filters) for connection, filters in parts]
    cleared: list[tuple[Connection, Message]] = []
    try:
        for (connection, _), messages in zip(parts, found, strict=True):
            for topic, message in sorted(messages.items()):
                await connection.retain(topic, b"")
                cleared.append((connection, message))
            # On MQTT 3.1.1 a broker acknowledges what its ACL makes it drop.
            if kept := await _retained(connection, list(messages)):
                raise Rejected(
                    Code.BROKER_REFUSED,
                    f"the broker still has {min(kept)}: this user must be able to write it",
                )
    except Rejected as error:
        try:
            for connection, message in cleared:
                await connection.retain(message.topic, message.payload)
        except ModeldropError as failure:
            why = f"{error}. What was cleared before that could not be put back: {failure}"
            raise Rejected(error.code, why) from None
        raise Rejected(error.code, f"nothing was changed: {error}") from None
    return sorted(message.topic for _, message in cleared)


async def _retained(connection: Connection, filters: list[str]) -> dict[str, Message]:
    found, session = dict[str, Message](), connection.session
    count = session.on_message

    def note(message: Message) -> None:
        count(message)
        if message.retain and message.payload:
            found[message.topic] = message

    session.on_message = note
    try:
        await connection.read_exact(one for one in filters if "+" not in one)
        if wildcards := [one for one in filters if "+" in one]:
            listing = await connection.listing(wildcards)
            session.unsubscribe(wildcards)
            if not listing.complete:
                raise Unavailable(Code.INCOMPLETE_LISTING, CUT_SHORT)
    finally:
        session.on_message = count
    return found
