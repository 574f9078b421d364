import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from modeldrop.config.keys import generate_key
from rigs import models
from rigs.broker import Mosquitto
from rigs.certificates import Authority
from rigs.corpus import require_corpus
from rigs.fleet import Fleet
from rigs.secured import Secured
from rigs.worker import RunningWorker, load_of


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        max_examples=10_000 if config.getoption("full") else 100,
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # xdist gives the first tests to one worker, and others steal only from the end of its queue.
    # So tests that come first share one browser.
    items.sort(key=lambda item: "browser" not in item.fixturenames)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the fault tests at their full size")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Compiled variants stay out of the user's cache. Downloads still go there."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        for name, folder in (("HF_HOME", "huggingface"), ("PIP_CACHE_DIR", "pip")):
            patch.setenv(name, os.environ.get(name, str(usual / folder)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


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
def broker(request, tmp_path):
    """An indirect parameter gives more lines for its config."""
    mosquitto = Mosquitto(tmp_path / "broker", getattr(request, "param", ""))
    yield mosquitto
    mosquitto.stop()


@pytest.fixture
def secured(tmp_path):
    with Secured(tmp_path / "secured") as made:
        yield made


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


@pytest.fixture
def system(tmp_path):
    """system({"sys/...": "text"}) is the root of a board that has just those files."""
    roots = (tmp_path / f"root{number}" for number in range(100))

    def make(files):
        root = next(roots)
        root.mkdir()
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    return make


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def public_key(tmp_path):
    generate_key(tmp_path / "signer")
    return tmp_path / "signer.pub"


@pytest.fixture
def start(tmp_path):
    """Starts a worker on a model, with a recipe, a list of labels, and limits as keywords."""
    workers = []

    def start(model, recipe=None, labels=None, **limits):
        path = tmp_path / f"labels-{len(workers)}.json"
        path.write_text(json.dumps(labels))
        workers.append(RunningWorker(load_of(model, recipe, labels and path, **limits)))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()
