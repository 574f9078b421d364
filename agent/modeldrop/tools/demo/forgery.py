"""What someone could try who may write to the broker, but does not hold the key."""

import asyncio
import json

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import watch
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.signing import sign
from modeldrop.protocol.status import Event


async def forge(config: Config, deployment: Deployment, key_id: str) -> Event:
    """Publish it under another key that claims to be `key_id`. Return the device's response."""
    envelope = json.loads(sign(deployment, Ed25519PrivateKey.generate()))
    envelope["signatures"][0]["keyid"] = key_id
    events: asyncio.Queue[Event] = asyncio.Queue()
    async with connect(config) as connection, watch(connection) as view, connection.deadline():
        view.on_event = events.put_nowait
        # Not retained, so that the genuine deployment is still there for `rollback`.
        topic = connection.topics.desired(deployment.target, deployment.model)
        await connection.session.send(topic, json.dumps(envelope).encode(), retain=False)
        while True:
            event = await events.get()
            if event.event == "refused" or event.sequence == deployment.sequence:
                return event
