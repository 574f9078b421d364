"""Trying settings that need a restart, and telling the old broker where the device went."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection

from modeldrop.aio import wait_for
from modeldrop.config.settings import Config
from modeldrop.device.daemon import Daemon
from modeldrop.device.jobs.mqtt_source import client_id
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.topics import Topics
from modeldrop.transport.mqtt.connect import CONNECT_TIMEOUT_S, ClientOptions
from modeldrop.transport.mqtt.session import Session

log = logging.getLogger(__name__)

TRIAL_S = 60.0
_REFUSED_S = 3.0
"""A trial ends this soon after the broker has refused something, unless that passes."""
_ATTEMPTS, _PAUSE_S = 3, 0.5


async def check_brokers(daemon: Daemon, config: Config) -> None:
    """Raises if its brokers take no connection, which spares the device two restarts."""
    present = {each.endpoint for each in (daemon.updates, daemon.intake.own) if each.link}
    for updates in (True, False) if config.update_broker else (True,):
        if not present.intersection(config.brokers(updates=updates)):
            async with _visit(config, daemon.host.device, updates):
                pass


async def hear_own_probe(daemon: Daemon) -> None:
    """Raises unless our status, and a message on our jobs' topic, come back from the brokers."""
    ends, intake = time.monotonic() + TRIAL_S, daemon.intake
    why = f"{daemon.updates.endpoint} does not send our status back: check the ACL"
    error: ModeldropError = Unavailable(Code.BROKER_REFUSED, why)
    while not (intake.is_ready() and daemon.presence.heard_ourselves and daemon.updates.link):
        error = daemon.updates.error or intake.own.error or intake.probe_failure() or error
        if isinstance(error, Rejected):
            ends = min(ends, time.monotonic() + _REFUSED_S)
        if time.monotonic() > ends:
            raise error
        await asyncio.sleep(0.05)


async def load_again(daemon: Daemon, models: Collection[str]) -> None:
    """Raises if one of them fails to load. One that is only slow does not hold up the trial."""
    await wait_for(daemon.loaded, TRIAL_S)
    for name, model in daemon.snapshots().items():
        if name in models and (error := model.load_error):
            raise Rejected(error.code, f"{name} does not load with them: {error.detail}")


async def leave_notice(daemon: Daemon, before: Config) -> None:
    """`configure` waits on the old broker, where the device would otherwise only seem stopped."""
    config, now = daemon.host.config, daemon.updates.endpoint
    if now in before.brokers(updates=True) and config.prefix == before.prefix:
        return
    where = f"{now}" + (f" under {config.prefix}" if config.prefix != before.prefix else "")
    notice = daemon.presence.last_status("stopped", moved_to=where).encode()
    topic = Topics(before.prefix).status(daemon.host.device)
    try:
        async with _visit(before, daemon.host.device, updates=True) as session:
            await session.send(topic, notice, retain=True)
    except ModeldropError as error:
        log.warning("the old broker was not told of the move: %s", error)


@contextlib.asynccontextmanager
async def _visit(config: Config, device: str, updates: bool) -> AsyncIterator[Session]:
    """Under one of our own client ids, since a broker's policy may allow no other."""
    options = ClientOptions.of(
        config.brokers(updates=updates), client_id(config, device, "updates")
    )
    session = Session(config, options, lambda _: None, max_payload_bytes=0)
    for left in reversed(range(_ATTEMPTS)):
        try:
            await session.connect()
            break
        except Unavailable:
            if not left:
                raise
            await asyncio.sleep(_PAUSE_S)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            yield session
    except TimeoutError:
        raise Unavailable(Code.BROKER_UNREACHABLE, f"{session.endpoint} does not answer") from None
    finally:
        await session.close()
