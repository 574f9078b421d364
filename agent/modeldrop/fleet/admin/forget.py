"""Clearing what the broker retains about a retired device."""

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import Connection, connect
from modeldrop.fleet.broker.view import CUT_SHORT, watch
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.homeassistant import DiscoveryTopics
from modeldrop.protocol.topics import device_target
from modeldrop.transport.features import EXACT_ONLY
from modeldrop.transport.mqtt.codec import Message


async def forget(config: Config, device: str) -> list[str]:
    """Return the topics that were cleared."""
    async with connect(config) as connection:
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
        topics = connection.topics
        models = sorted(view.known_models()) if view.exact_only or config.models else ["+"]
        cleared = await _clear(
            connection,
            [
                *(topics.status(device), topics.health(device)),
                *(topics.model(device, model) for model in models),
                *(topics.desired(device_target(device), model) for model in models),
            ],
        )
    if config.home_assistant:
        discovery = DiscoveryTopics(topics, config.home_assistant_prefix, device)
        async with connect(config, for_jobs=True) as connection:
            cleared += await _clear(connection, [discovery.config("+", "+"), discovery.state("+")])
    if not cleared:
        raise Rejected(Code.NOT_FOUND, f"the broker knows no device named {device}")
    return cleared


async def _clear(connection: Connection, filters: list[str]) -> list[str]:
    found = await _retained(connection, filters)
    for topic in found:
        await connection.retain(topic, b"")
    # On MQTT 3.1.1 a broker acknowledges what its ACL makes it drop.
    if kept := await _retained(connection, filters):
        raise Rejected(
            Code.BROKER_REFUSED,
            f"the broker still has {kept[0]}: this user must be able to write it",
        )
    return found


async def _retained(connection: Connection, filters: list[str]) -> list[str]:
    found, session = set[str](), connection.session
    count = session.on_message

    def note(message: Message) -> None:
        count(message)
        if message.retain and message.payload:
            found.add(message.topic)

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
    return sorted(found)
