"""Learning whether a login may change some topics, before any of them is changed."""

from collections.abc import Iterable

from modeldrop.fleet.broker.connection import Connection
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import PROBE_PAYLOAD


async def require_rights(connection: Connection, topics: Iterable[str]) -> None:
    """Raise unless a probe that is sent on each topic comes back. Nothing is retained.

    Only that proves it: on MQTT 3.1.1 a broker acknowledges what its ACL makes it drop, and
    Mosquitto grants a subscription on which it delivers nothing.
    """
    async with connection.prober() as prober:
        for topic in topics:

            def came_back(topic: str = topic) -> bool:
                return (topic, False) in prober.received

            prober.received.clear()
            if not (
                await prober.subscribe(topic)
                and await prober.publish(topic, PROBE_PAYLOAD)
                and await prober.until(came_back, prober.timeout_s)
            ):
                raise Rejected(
                    Code.BROKER_REFUSED,
                    f"nothing was changed: this user must be able to read and write {topic}",
                )
            prober.unsubscribe(topic)
