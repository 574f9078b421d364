import pytest

from rigs import models
from rigs.broker import Mosquitto
from rigs.corpus import require_corpus
from rigs.fleet import Fleet


@pytest.fixture(scope="session")
def corpus():
    return require_corpus()


@pytest.fixture
def broker(tmp_path):
    mosquitto = Mosquitto(tmp_path / "broker")
    yield mosquitto
    mosquitto.stop()


@pytest.fixture
def fleet(tmp_path, broker):
    made = Fleet(tmp_path, broker)
    yield made
    made.close()


@pytest.fixture
def affine(tmp_path):
    """affine(3) is a model file that answers 3 * x."""
    return lambda scale, **options: models.affine(
        tmp_path / f"x{scale}.tflite", scale, 0, **options
    )
