from functools import partial

import pytest

from modeldrop import Client
from rigs import fleet as rig
from rigs.broker import Mosquitto, Wire
from rigs.limits import Limited
from rigs.other_brokers import Nats

LISTS = 'models = ["m"]\ndevices = ["a", "b"]\n'
BROKERS = {
    # Each has the settings that docs/fleets.md gives for it.
    "mosquitto": (Mosquitto, ""),
    "mosquitto-3.1.1": (Mosquitto, 'mqtt_version = "3.1.1"\n'),
    "nats": (Nats, 'mqtt_version = "3.1.1"\n'),
    "aws-limits": (Limited, f"{LISTS}max_publishes_per_s = 80\n"),
}


@pytest.fixture(params=BROKERS)
def fleet(request, tmp_path, monkeypatch):
    """A fleet on each broker. Give `fleet.settings` to its daemons."""
    kind, settings = BROKERS[request.param]
    broker = kind(tmp_path / "broker")
    request.addfinalizer(broker.stop)
    config = tmp_path / "operator.toml"
    config.write_text(settings)
    monkeypatch.setattr(rig, "Wire", partial(Wire, v5=kind is not Nats))
    monkeypatch.setattr(rig, "Client", partial(Client, config=config))
    made = rig.Fleet(tmp_path, broker)
    made.settings, made.config = settings, config
    yield made
    made.close()
    assert not getattr(broker, "breaches", None)
