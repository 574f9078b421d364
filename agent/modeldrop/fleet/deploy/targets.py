"""Finding the target that an operator probably meant."""

import contextlib
import difflib

from modeldrop.fleet.broker.view import View
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.topics import ALL, device_target


class UnknownTarget(Rejected):
    """No device has the target, and its name is close to one that exists."""


async def nearest_target(view: View, target: str) -> str | None:
    """A group and a device may be mistaken for each other, so both kinds are compared."""
    connection = view.connection
    if (everyone := connection.topics.status("+")) not in view.filters:
        with contextlib.suppress(Rejected):  # a login may be confined to one device
            await connection.listing([everyone])
            connection.session.unsubscribe([everyone])
    known = {each for device in view.devices.values() for each in device.targets}
    known = (known | set(map(device_target, connection.config.devices))) - {ALL, target}
    kind, _, name = target.partition("/")
    # Of two with one name, the later stays: that of the same kind.
    ordered = sorted(known, key=lambda each: (each.startswith(kind), each))
    by_name = {each.partition("/")[2].lower(): each for each in ordered}
    matches = difflib.get_close_matches(name.lower(), by_name, 1)
    return by_name[matches[0]] if matches else None
