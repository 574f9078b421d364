"""status"""

from collections.abc import Iterator

from modeldrop.cli.options import Broker, Json, grouped
from modeldrop.cli.terminal import emit_json, say, table
from modeldrop.fleet.view import Device


@grouped
def status(*, broker: Broker, json: Json = False) -> None:
    """Show the devices and what they serve."""
    with broker.client() as client:
        devices = list(client.status().values())
    if json:
        emit_json([device.to_json() for device in devices])
    elif devices:
        headers = ["device", "state", "model", "version", "runtime", "threads", "update"]
        table(headers, [row for device in devices for row in _rows(device)])
    else:
        say("The broker knows no device.")


def _rows(device: Device) -> Iterator[list[object]]:
    for name, report in sorted(device.models.items()):
        serving, update = report.serving, report.update
        plan = [serving.version, serving.runtime, serving.threads] if serving else ["", "", ""]
        words = [update.phase, update.code, update.detail] if update else []
        yield [device.name, device.state, name, *plan, ": ".join(filter(None, words))]
    if not device.models:
        yield [device.name, device.state, "", "", "", "", ""]
