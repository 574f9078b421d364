"""A `forget` that the broker refuses changes nothing."""

import pytest

from modeldrop import Client, Rejected
from rigs.corpus import ROOT
from rigs.operating import retained

# `partial` may write everything but one model's deployment, which no probe shows beforehand.
MORE_USERS = """
user partial
topic read modeldrop/#
topic write modeldrop/devices/old/status
topic write modeldrop/devices/old/health
topic write modeldrop/devices/old/models/+
topic write modeldrop/devices/old/desired/_probe
"""


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_only_a_login_with_every_right_forgets_anything(fleet, tmp_path, version):
    shipped = (ROOT / "configs/mosquitto/broker.acl").read_text()
    (tmp_path / "acl").write_text(f"topic readwrite #\n{shipped}{MORE_USERS}")
    fleet.broker.extra = f"acl_file {tmp_path / 'acl'}"
    fleet.broker.stop()
    fleet.broker.start()
    fleet.rejoin()
    for topic, payload in [
        ("status", {"state": "offline"}),
        ("health", {"time": 1, "interval_s": 30, "ready": True}),
        ("models/m", {"seen": {}}),
        ("desired/m", b"a pin"),
        ("settings", b"its settings"),
    ]:
        fleet.wire.publish(f"modeldrop/devices/old/{topic}", payload, retain=True)
    before = retained(fleet, "devices/#")

    for user in ("operator", "old", "partial"):
        with (
            Client(fleet.broker.url, username=user, mqtt_version=version) as client,
            pytest.raises(Rejected, match="nothing was changed") as caught,
        ):
            client.forget("old")
        assert caught.value.code == "broker_refused"
        assert retained(fleet, "devices/#") == before, user
    with Client(fleet.broker.url, username="cleaner", mqtt_version=version) as client:
        assert len(client.forget("old")) == len(before)
    assert not retained(fleet, "devices/#")
