"""logs and restart, and the findings for doctor --remote"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from typer import Exit, Option

from modeldrop import aio
from modeldrop.cli.options import Broker, Signing, grouped
from modeldrop.cli.terminal import print_error, say
from modeldrop.fleet.manage.requests import RemoteDevice, open_device
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.management import DOCTOR, LOGS
from modeldrop.protocol.text import printable

T = TypeVar("T")
Timeout = Annotated[
    float, Option(min=0, metavar="SECONDS", help="Exit 3 if the device is silent for so long.")
]


@grouped
def logs(
    *,
    device: Annotated[list[str], Option(metavar="D", help="Whose log.")],
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    signing: Signing,
    timeout: Timeout = 30,
    broker: Broker,
) -> None:
    """Print the last lines of a device's log, as its admins."""

    async def show(remote: RemoteDevice) -> None:
        async for response in remote.follow_log() if follow else remote.ask(LOGS):
            for line in response.lines:
                print(printable(f"{remote.name}: {line}" if device[1:] else line), flush=True)

    _on_devices(device, broker, signing, timeout, show, together=follow)


@grouped
def restart(
    *,
    device: Annotated[list[str], Option(metavar="D", help="Several restart one after another.")],
    signing: Signing,
    no_wait: Annotated[bool, Option("--no-wait", help="Do not wait until it is back.")] = False,
    timeout: Timeout = 120,
    broker: Broker,
) -> None:
    """Have a device finish its jobs in hand and start its daemon again, as its admins."""

    async def run(remote: RemoteDevice) -> None:
        await remote.restart(wait=not no_wait)
        say(f"{remote.name}: {'restarting' if no_wait else 'restarted'}")

    _on_devices(device, broker, signing, timeout, run)


def remote_findings(device: str, broker: Broker, signing: Signing, timeout: float) -> list[str]:
    """One JSON object for each."""

    async def collect(remote: RemoteDevice) -> list[str]:
        return [line async for response in remote.ask(DOCTOR) for line in response.lines]

    return _on_devices([device], broker, signing, timeout, collect)[0]


def _on_devices(
    names: list[str],
    broker: Broker,
    signing: Signing,
    timeout_s: float,
    work: Callable[[RemoteDevice], Awaitable[T]],
    together: bool = False,
) -> list[T]:
    config = broker.settings()
    keys = signing.keys(config, required=True)

    async def one(name: str) -> T:
        async with open_device(config, name, keys, timeout_s) as remote:
            return await work(remote)

    async def each() -> list[T]:
        if together:
            return await asyncio.gather(*map(one, dict.fromkeys(names)))
        return [await one(name) for name in dict.fromkeys(names)]

    try:
        return aio.run(each())
    except Unavailable as error:
        if error.code != Code.TIMEOUT:
            raise
        print_error(f"error ({error.code}): {error}")
        raise Exit(3) from None
