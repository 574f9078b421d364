"""Which of the devices' deployments count as lost by the broker."""

import pytest

from modeldrop import Device
from modeldrop.fleet.broker.differences import find_differences
from modeldrop.protocol.deployment import Claim, Deployment, RolloutPlan
from modeldrop.protocol.status import ModelStatus, Status


def claim(target, sequence, **fields):
    what = {"release": "a" * 64, "version": f"v{sequence}"}
    deployment = Deployment(target=target, model="m", sequence=sequence, **what, **fields)
    return Claim(deployment, "ours", str(sequence), b"")


STEP = claim("devices/d", 5, rollout=RolloutPlan(target="all", waves=("1", "100%"), wave=1))


@pytest.mark.parametrize("hands_back", [True, False])
@pytest.mark.parametrize(
    ("on_broker", "on_device", "lost"),
    [
        ([claim("all", 5)], claim("all", 5), False),
        ([claim("all", 6)], claim("all", 5), False),
        ([claim("all", 4)], claim("all", 5), True),
        ([], claim("all", 5), True),
        ([claim("all", 9)], claim("devices/d", 5, pin=True), True),
        ([claim("all", 5)], STEP, False),
        ([claim("all", 4)], STEP, True),
        ([], claim("groups/left", 5), False),
    ],
)
def test_only_what_is_newer_and_still_stands_is_a_difference(
    on_broker, on_device, lost, hands_back
):
    d = on_device.deployment
    update = d.model_dump(include={"target", "sequence", "version", "pin"}) | {"phase": "active"}
    report = ModelStatus(update=update, seen={d.target: d.sequence})
    device = Device("d", Status(state="online"), models={"m": report})
    shown = {each.deployment.target: each for each in on_broker}
    found = find_differences("m", [device], shown, [on_device] * hands_back)
    expected = (d.target, d.version, d.pin, ("d",), on_device if hands_back else None)
    assert [(f.target, f.version, f.pin, f.devices, f.claim) for f in found] == [expected] * lost
