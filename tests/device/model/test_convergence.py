"""A device that leaves a pin follows the rest of its fleet again."""

import pytest

from modeldrop import DeploymentError, Rejected


def test_device_that_was_pinned_before_a_change_of_interface_catches_up(fleet, affine):
    pi, only_pi = fleet.daemon(), {"key": fleet.key, "to": "devices/pi"}
    fleet.push(affine(2), version="v1")
    fleet.push(affine(3, size=5), version="v2", allow_interface_change=True)
    fleet.client.rollback("m", pin=True, **only_pi)
    assert pi.serving("m") == "v1"
    fleet.client.withdraw("m", **only_pi)
    assert pi.serving("m") == "v2"
    fleet.push(affine(4, size=5), version="v3")
    with pytest.raises(Rejected, match="allow-interface-change"):
        fleet.push(affine(5, size=6), version="v4")


def test_withdrawal_fails_if_the_device_rejects_what_it_uncovers(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1", to="devices/pi", pin=True)
    fleet.push(affine(3), version="v2", max_memory_mib=1, wait=None)
    with pytest.raises(DeploymentError) as raised:
        fleet.client.withdraw("m", key=fleet.key, to="devices/pi")
    assert raised.value.code == "over_budget" and pi.serving("m") == "v1"


def test_device_returns_to_its_own_claim_when_a_wider_pin_goes(fleet, affine):
    pi = fleet.daemon("pi", 'groups = ["g"]')
    fleet.push(affine(3, size=5), version="v2", to="devices/pi")
    fleet.push(affine(2), version="v1", to="groups/g", pin=True, allow_interface_change=True)
    fleet.client.withdraw("m", key=fleet.key, to="groups/g")
    assert pi.serving("m") == "v2"
