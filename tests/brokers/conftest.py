from functools import partial

import pytest

from modeldrop import Client
from rigs import fleet as rig
from rigs.broker import Mosquitto, Wire
from rigs.limits import Limited
from rigs.other_brokers import Aedes, Nats, RabbitMq, Windowed

DEVICES = 'devices = ["a", "b"]\n'
BROKERS = {
    # Each has the settings that docs/brokers.md gives for it.
    "mosquitto": (Mosquitto, ""),
    "mosquitto-3.1.1": (Mosquitto, 'mqtt_version = "3.1.1"\n'),
    "window-32": (Windowed, ""),
    "nats": (Nats, 'mqtt_version = "3.1.1"\n'),
    "rabbitmq": (RabbitMq, DEVICES),
    "aedes": (Aedes, ""),
    "aws-limits": (Limited, f'models = ["m"]\n{DEVICES}max_publishes_per_s = 80\n'),
}


@pytest.fixture
def fleet_on(request, tmp_path, monkeypatch):
    """fleet_on(kind, settings) is a fleet on such a broker. Give `settings` to its daemons."""

    def start(kind, settings=""):
        broker = kind(tmp_path / "broker")
        request.addfinalizer(broker.stop)
        config = tmp_path / "operator.toml"
        config.write_text(settings)
        monkeypatch.setattr(rig, "Wire", partial(Wire, v5=kind not in (Nats, Aedes)))
        monkeypatch.setattr(rig, "Client", partial(Client, config=config))
        made = rig.Fleet(tmp_path, broker)
        made.settings, made.config = settings, config
        request.addfinalizer(made.close)
        return made

    return start


@pytest.fixture(params=BROKERS)
def fleet(request, fleet_on):
    """A fleet on each broker."""
    made = fleet_on(*BROKERS[request.param])
    yield made
    assert not getattr(made.broker, "breaches", None)
