"""Every job that the broker took is answered, whatever dies."""

import collections
import platform
import random
import signal
import threading

import psutil
import pytest

from rigs import models
from rigs.broker import Mosquitto
from rigs.fleet import Fleet
from rigs.link import PoorLink
from rigs.load import Load, affine_job, tensor_job


@pytest.fixture
def broker(tmp_path):
    """With persistence on, as the promise needs."""
    folder = tmp_path / "broker"
    mosquitto = Mosquitto(folder, f"persistence true\npersistence_location {folder}/")
    yield mosquitto
    mosquitto.stop()


def test_every_job_is_answered_whatever_dies(fleet, affine, scale, tally):
    jobs, rounds = scale(3000, 100_000), scale(1, 10)
    with PoorLink(fleet.broker.port) as link:
        pi = fleet.daemon("pi", "limits.job_timeout_s = 2", broker=link.url)
        fleet.push(affine(2))

        def hit_worker(how):
            worker = pi.until(pi.workers)[0]
            worker.send_signal(how)
            # The load may have run out, and only a job shows that a worker is frozen.
            pi.ask("m")
            pi.until(lambda: not worker.is_running())

        faults = {
            "worker kills": lambda: hit_worker(signal.SIGKILL),
            "frozen workers": lambda: hit_worker(signal.SIGSTOP),
            "daemon kills": lambda: (pi.kill(), pi.start(ready=False)),
            "daemon restarts": lambda: (pi.stop(), pi.start(ready=False)),
            "broker restarts": lambda: (fleet.broker.stop(), fleet.broker.start(), fleet.rejoin()),
            "cut links": link.cut,
        }
        plan = random.Random(1).sample([*faults] * rounds, len(faults) * rounds)
        with Load(fleet.broker.port, "pi", "m", window=50, limit=jobs) as load:
            for fault in plan:
                load.progress(jobs // (2 * len(plan)))
                faults[fault]()
    codes = collections.Counter(answer["code"] for answer in load.errors())
    # The job that a frozen worker holds runs out of time. No other fault may cost one.
    assert set(codes) <= {"timeout"} and codes["timeout"] <= rounds, load.errors()
    for number, answer in load.answers.items():
        assert "error" in answer or answer["outputs"][0]["data"][0] == 2 * (number % 1000)
    tally(answered=len(load.answers), twice=load.repeats, **codes, **collections.Counter(plan))


def test_swaps_under_load_lose_nothing_and_leak_nothing(fleet, affine, scale, tally):
    pi, swaps = fleet.daemon(), scale(6, 100)
    process, usage = psutil.Process(pi.process.pid), []
    fleet.push(affine(1), version="1")
    with Load(fleet.broker.port, "pi", "m", window=4) as load:
        for version in range(2, swaps + 2):
            fleet.push(affine(version), version=str(version))
            load.progress()
            pi.until(lambda: len(pi.workers()) == 1)
            usage.append((process.num_fds(), process.memory_full_info().uss >> 10))
    assert not load.errors() and not load.repeats
    versions = [int(load.answers[number]["model_version"]) for number in range(load.sent)]
    assert versions == sorted(versions) and set(versions) >= set(range(2, swaps + 2))
    for number, version in enumerate(versions):
        given = affine_job(number)["inputs"][0]["data"]
        assert load.answers[number]["outputs"][0]["data"] == [version * x for x in given]
    # A file may be open for a moment at any one reading.
    assert min(files for files, _ in usage[-3:]) == min(files for files, _ in usage[:3])
    tally(swaps=swaps, jobs=load.sent, files_and_kib_early=usage[swaps // 10], at_end=usage[-1])


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_slow_model_delays_no_other(fleet, affine, version):
    pi = fleet.daemon("pi", f'mqtt_version = "{version}"\nlimits.job_timeout_s = 200')
    fleet.push(affine(2))
    fleet.push(models.slow(fleet.folder / "slow.tflite"), name="slow")
    fleet.wire.subscribe("modeldrop/devices/pi/results/slow/#")
    for _ in range(30):
        fleet.wire.publish("modeldrop/devices/pi/infer/slow", tensor_job("n", "INT32", [2**31 - 1]))
    with Load(fleet.broker.port, "pi", "m", limit=200) as load:
        pass
    assert not load.errors() and not fleet.wire.on("modeldrop/devices/pi/results/slow/#")
    assert pi.is_ready()


def test_flood_is_answered_overloaded_and_harms_no_other_model(fleet, affine, scale, tally):
    pi = fleet.daemon("pi", "health_interval_s = 1\nlimits.max_queue_jobs = 50")
    fleet.push(affine(2))
    fleet.push(models.slow(fleet.folder / "slow.tflite"), name="slow")
    heavy, process = tensor_job("n", "INT32", [100_000]), psutil.Process(pi.process.pid)
    before = process.memory_full_info().uss
    flood = Load(fleet.broker.port, "pi", "slow", lambda _: heavy, 300, scale(3000, 100_000))
    with flood, Load(fleet.broker.port, "pi", "m", window=1) as other:
        uptime = pi.health()["uptime_s"]
        other.progress()
        pi.until(lambda: pi.health()["uptime_s"] > uptime)
        assert pi.health()["models"]["slow"]["queue"] <= 50
    refused = collections.Counter(answer["code"] for answer in flood.errors())
    served = flood.sent - refused["overloaded"]
    assert set(refused) == {"overloaded"} and 50 <= served < flood.sent / 10
    assert not other.errors() and pi.ask("slow", heavy)["outputs"][0]["data"] == [100_000]
    grown_kib = (process.memory_full_info().uss - before) >> 10
    tally(served=served, **refused, other_model_served=other.sent, grown_kib=grown_kib)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this division")
def test_job_that_always_crashes_the_worker_costs_only_itself(fleet):
    pi = fleet.daemon()
    model = models.dividing(fleet.folder / "m")
    fleet.push(model, version="1")
    # The previous version crashes on it too, so it is no reason to roll back.
    fleet.push(model, version="2", probation=3600)

    def job(number):
        return tensor_job("n", "INT32", [-1 if number in (5, 6, 30) else 2])

    with Load(fleet.broker.port, "pi", "m", job, limit=50) as load:
        pass
    failed = {number: answer["code"] for number, answer in load.answers.items() if "code" in answer}
    assert failed == dict.fromkeys((5, 6, 30), "worker_crashed") and not load.repeats
    assert pi.ask("m", job(0))["model_version"] == "2"


def test_burst_is_served_whole_with_the_defaults(fleet, affine):
    fleet.daemon()
    fleet.push(affine(2))
    with Load(fleet.broker.port, "pi", "m", window=3000, limit=3000) as load:
        pass
    assert not load.errors() and not load.repeats


def test_stop_finishes_the_jobs_in_hand_and_the_broker_keeps_the_rest(fleet):
    pi = fleet.daemon()
    fleet.push(models.slow(fleet.folder / "slow.tflite"))
    job = tensor_job("n", "INT32", [20_000])
    with Load(fleet.broker.port, "pi", "m", lambda _: job, window=20) as load:
        load.progress()
        assert pi.stop() == 0
        pi.start()
        load.progress()
    assert not load.errors() and not load.repeats


def test_broker_that_lost_everything_removes_no_model_and_is_told_again(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v2")
    fleet.broker.stop()
    (fleet.broker.folder / "mosquitto.db").unlink()
    fleet.said.clear()
    fleet.broker.start()
    fleet.rejoin()
    pi.until(lambda: pi.serving("m") == "v2" and pi.status() and pi.health().get("ready"))
    assert pi.status()["state"] == "online" and pi.ask("m")["model_version"] == "v2"


def test_link_that_goes_silent_is_given_up_and_its_job_answered(fleet, affine):
    with PoorLink(fleet.broker.port) as link:
        pi = fleet.daemon("pi", "keepalive_s = 1", broker=link.url)
        fleet.push(affine(2))
        link.open.clear()
        answers = []
        asking = threading.Thread(target=lambda: answers.append(pi.ask("m")))
        asking.start()
        pi.until(lambda: "pi-jobs: disconnected: it was silent" in pi.log())
        link.cut()
        link.open.set()
        asking.join()
        assert answers[0]["outputs"][0]["data"] == [2, 4, 6, 8]
        pi.until(lambda: pi.status()["state"] == "online" and pi.health()["ready"])


def test_answers_that_the_broker_hangs_up_on_cost_only_themselves(tmp_path):
    # On 3.1.1 the limit is not announced, so the device learns of it only by being hung up on.
    broker = Mosquitto(tmp_path / "broker", "max_packet_size 30000")
    fleet = Fleet(tmp_path, broker)
    try:
        pi = fleet.daemon("pi", 'mqtt_version = "3.1.1"')
        fleet.push(models.identity(tmp_path / "m", [-1]))
        # Each 1 comes back as 1.0.
        poison = b"[" + b"1," * 10_000 + b"1]"
        with Load(broker.port, "pi", "m", lambda n: b"[5]" if n % 5 else poison, 50, 50) as load:
            pass
        assert {n for n, answer in load.answers.items() if "code" in answer} == {*range(0, 50, 5)}
        assert pi.ask("m", b"[5]")["outputs"][0]["data"] == [5]
    finally:
        fleet.close()
        broker.stop()
