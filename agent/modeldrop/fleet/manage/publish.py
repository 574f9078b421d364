"""Publishing the fleet's keys or settings, and waiting for the devices."""

from collections.abc import Sequence
from dataclasses import dataclass

from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.confirm import Confirmation
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.deploy.confirm import DeviceOutcome, DeviceState, Waiting, in_states
from modeldrop.fleet.progress import ignore


@dataclass(frozen=True)
class Published:
    """`state` is `done`, `published` (nobody was waited for), `failed` or `unconfirmed`."""

    state: str
    devices: tuple[DeviceOutcome, ...] = ()


async def publish_and_wait(
    view: View, awaited: Sequence[Entry], waiting: Waiting, first: Sequence[Entry] = ()
) -> Published:
    confirmation = Confirmation(view, awaited, ignore)
    for entry in (*first, *awaited):
        await view.connection.retain(entry.topic(view.connection.topics), entry.envelope)
    state, reactions = await confirmation.wait(waiting)
    # A device that several documents reach is shown with the worst of its outcomes.
    by_trouble = sorted((r.outcome for r in reactions), key=lambda o: o.state != DeviceState.DONE)
    devices = tuple(o for _, o in sorted({o.device: o for o in by_trouble}.items()))
    return Published("failed" if in_states(devices, DeviceState.OUTRANKED) else state, devices)
