import signal

import pytest

from rigs import models
from rigs.broker import Mosquitto
from rigs.corpus import require_corpus
from rigs.fleet import Fleet


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the fault tests at their full size")


@pytest.fixture
def scale(request):
    """scale(quick, full) is the second under --full."""
    return lambda quick, full: full if request.config.getoption("full") else quick


@pytest.fixture
def tally():
    """Prints what a test counted, which scripts/faults shows."""
    return lambda **counts: print(", ".join(f"{name}: {n}" for name, n in counts.items()))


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
