import re
import subprocess
import urllib.error
import urllib.request

import pytest

from modeldrop import DeploymentError
from rigs.broker import Mosquitto
from rigs.fleet import COMMAND, clean_environment
from rigs.load import Load
from rigs.simulated import Simulated
from rigs.waiting import until


@pytest.fixture
def simulate(fleet):
    """simulate("a", "b", groups=["g"]) starts simulated devices, and waits until they are ready."""
    started = []

    def start(*names, **settings):
        before = {name: fleet.latest(f"devices/{name}/status").get("instance") for name in names}
        started.append(Simulated(fleet.broker.url, fleet.folder, fleet.key, names, **settings))
        until(
            lambda: all(
                fleet.latest(f"devices/{name}/status").get("instance") != before[name]
                and fleet.latest(f"devices/{name}/health").get("ready")
                for name in names
            ),
            what=started[-1].log,
        )
        return started[-1]

    yield start
    for devices in started:
        devices.stop()


@pytest.fixture
def background(fleet, tmp_path):
    """background("events") starts a command. Its `out()` and `err()` are what it has printed."""
    started = []

    def start(*arguments):
        out, err = (tmp_path / f"{name}{len(started)}" for name in ("out", "err"))
        environment = {"MODELDROP_BROKER": fleet.broker.url, "MODELDROP_KEY": str(fleet.key)}
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                env=clean_environment() | environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        process.out, process.err = out.read_text, err.read_text
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        assert "Traceback" not in process.err(), process.err()


@pytest.fixture
def dashboard(background):
    """The running command. `get(path)` is the status and the body of its answer."""
    process = background("dashboard", "--port", 0, "--allow-host", "fleet.test")
    process.url = until(lambda: re.search(r"http://\S+", process.out()), what=process.err)[0]

    def get(path="", **options):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(process.url + path, **options)) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    process.get = get
    return process


@pytest.fixture
def failure():
    """failure(call, ...) is the DeploymentError that the call raises."""

    def catch(call, *arguments, **options):
        with pytest.raises(DeploymentError) as caught:
            call(*arguments, **options)
        return caught.value

    return catch


@pytest.fixture
def busy(fleet):
    """A daemon, and a way to send it jobs on a second broker, which outlasts the fleet's."""
    jobs = Mosquitto(fleet.folder / "jobs-broker")
    try:
        daemon = fleet.daemon("busy", f'update_broker = "{fleet.broker.url}"', broker=jobs.url)
        yield daemon, lambda: Load(jobs.port, "busy", "m", window=1)
    finally:
        jobs.stop()
