"""The view of the fleet that commands share."""

import asyncio

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import watch


def test_view_still_follows_a_topic_that_it_has_read_by_name(fleet):
    async def follow():
        config = Config(broker=fleet.broker.url, devices=("a",), models=("m",))
        async with connect(config) as connection, watch(connection, settings=True) as view:
            await connection.retain("modeldrop/all/settings", b"new")
            async with asyncio.timeout(30):
                while view.settings != {"all": b"new"}:
                    await view.changed(1)

    fleet.wire.publish("modeldrop/all/settings", b"old", retain=True)
    asyncio.run(follow())
