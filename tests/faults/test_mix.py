"""Large jobs, streams and pushes at once, over a poor link to a broker with a small window."""

import collections
import contextlib
import random
import signal
import time

import numpy as np
import pytest

from rigs import memory, models
from rigs.broker import SHIPPED_QUEUE, STOCK_QUEUE, Wire
from rigs.link import PoorLink
from rigs.load import Load, npy, tensor_job
from rigs.memory import MIB
from rigs.waiting import until


def formula(idle, buffered, job, result, connections, workers):
    """The daemon's worst case, as docs/faults.md states it."""
    return idle + buffered + connections * job + workers * max(job, result) + 2 * result + 12 * MIB


@contextlib.contextmanager
def frozen(workers):
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for worker in workers:
            worker.send_signal(signal.SIGCONT)


def test_mix_leaves_no_job_unanswered_and_the_daemon_within_its_formula(
    fleet, affine, scale, tally
):
    jobs, rounds, budget = scale(1500, 100_000), scale(1, 10), scale(16, 64) * MIB
    limits = f"max_job_bytes = {2 * MIB}\nmax_result_bytes = {2 * MIB}\n"
    config = f"[limits]\n{limits}max_buffered_bytes = {budget}"
    chance, port, large = random.Random(13), fleet.broker.port, npy(np.zeros(1_900_000, "u1"))
    wide = models.fixed(fleet.folder / "wide", [1, 1_900_000], {"y": [[0.25, 0.75]]})
    codes, versions = collections.Counter(), iter(range(2, 100))
    with PoorLink(port, delay_s=0.002, window=32) as link:
        pi = fleet.daemon("pi", config, "--stream", "cameras/+=watched", broker=link.url)
        for name in ("wide", "watched"):
            fleet.push(wide, name=name)
        fleet.push(models.identity(fleet.folder / "same", [-1]), name="same")
        steady = pi.workers()
        fleet.push(affine(1), version="1")
        idle, cameras = memory.resident(pi.process.pid), Wire(port)
        cameras.subscribe("modeldrop/devices/pi/results/watched/+", qos=0)

        @contextlib.contextmanager
        def burst(model, payload, count):
            with Load(port, "pi", model, lambda _: payload, count, count) as load:
                yield load
            codes.update(answer.get("code", "large_served") for answer in load.answers.values())

        def frames():
            for _ in range(budget // len(large)):
                cameras.publish(f"cameras/{chance.randrange(100)}", large, qos=0)

        def overload():
            with contextlib.ExitStack() as answered, frozen(steady):
                frames()
                answered.enter_context(burst("wide", large, budget // len(large))).progress(1)
                frames()

        def large_results_to_a_broker_that_stops_reading():
            with burst("same", npy(np.full(300_000, 0.25, "f4")), budget // MIB):
                link.reading.clear()
                time.sleep(chance.uniform(0.2, scale(0.4, 2)))
                link.reading.set()

        def cut_during_large_jobs():
            with burst("wide", large, 6) as load:
                load.progress(1)
                link.cut()

        def long_delay():
            link.delay_s = 0.3
            time.sleep(scale(0.3, 3))
            link.delay_s = 0.002

        def push():
            version = next(versions)
            fleet.push(affine(version, padding_bytes=MIB, seed=version), version=str(version))

        def stall():
            link.stall(chance.uniform(0.1, scale(0.3, 3)))

        events = [overload, large_results_to_a_broker_that_stops_reading, cut_during_large_jobs]
        events += [long_delay, push, stall, link.cut]
        plan = chance.sample(events * rounds, len(events) * rounds)
        with Load(port, "pi", "m", window=200, limit=jobs) as load:
            for event in plan:
                load.progress(jobs // (2 * len(plan)))
                event()
        until(lambda: cameras.messages)
        cameras.close()
        peak = memory.peak(pi.process.pid)
    for number, answer in load.answers.items():
        codes[answer.get("code", "small_served")] += 1
        if "code" not in answer:
            assert answer["outputs"][0]["data"][0] == int(answer["model_version"]) * (number % 1000)
    stated = formula(idle, budget, 2 * MIB, 2 * MIB, connections=2, workers=4)
    sizes = {"idle_mib": idle // MIB, "peak_mib": peak // MIB, "formula_mib": stated // MIB}
    tally(**codes, frames_served=len(cameras.messages), twice=load.repeats, **sizes)
    # An answer that is in flight at two cuts is replaced by an error.
    assert set(codes) <= {"small_served", "large_served", "overloaded", "broker_unreachable"}
    assert codes["overloaded"] and codes["large_served"] and codes["small_served"] > 0.9 * jobs
    assert idle + budget / 2 < peak <= 1.2 * stated


def test_jobs_are_freed_while_their_answers_cross_a_slow_link(fleet, scale, tally):
    job = npy(np.zeros(150_000, "u1"))
    with PoorLink(fleet.broker.port, delay_s=0.001) as link:
        pi = fleet.daemon("pi", broker=link.url)
        fleet.push(models.fixed(fleet.folder / "m", [1, 150_000], {"y": [[0.25, 0.75]]}))
        idle, count = memory.resident(pi.process.pid), scale(600, 3000)
        link.reading.clear()
        with Load(fleet.broker.port, "pi", "m", lambda _: job, count, count) as load:
            until(lambda: link.down_bytes > count * len(job))
            link.reading.set()
        grown = memory.peak(pi.process.pid) - idle
    assert {answer["code"] for answer in load.errors()} <= {"overloaded"}
    # The model's queue holds 32 MiB, of the 86 MiB or more that were sent.
    assert grown < 48 * MIB
    tally(jobs=count, overloaded=len(load.errors()), grown_mib=grown // MIB)


# The broker must hold what is sent while the device finds out that the window is full. So the
# sender stays within the stock queue of 1,000, and sends all at once only to the shipped one.
@pytest.mark.parametrize(
    ("broker", "ahead"),
    [(STOCK_QUEUE, 900), (SHIPPED_QUEUE, 1500)],
    ids=["stock", "shipped"],
    indirect=["broker"],
)
@pytest.mark.parametrize(("version", "window"), [("5", 32), ("3.1.1", 20)])
def test_burst_beside_a_slow_job_is_all_answered_behind_a_window(
    fleet, affine, version, window, ahead
):
    with PoorLink(fleet.broker.port, window=window) as link:
        config = f'mqtt_version = "{version}"\nlimits.job_timeout_s = 200'
        pi = fleet.daemon("pi", config, broker=link.url)
        fleet.push(affine(2))
        fleet.push(models.slow(fleet.folder / "slow.tflite"), name="slow")
        hang = tensor_job("n", "INT32", [2**31 - 1])
        # Mosquitto 2.0.11 overruns its window in this burst, and keeps to it in the next.
        with Load(fleet.broker.port, "pi", "m", window=500, limit=500):
            pass
        fleet.wire.publish("modeldrop/devices/pi/infer/slow", hang)
        with Load(fleet.broker.port, "pi", "m", window=ahead, limit=1500) as load:
            pass
        assert not load.errors() and not load.repeats and pi.is_ready()


def test_backlog_for_one_model_does_not_overflow_the_brokers_queue(fleet):
    pi = fleet.daemon("pi", 'mqtt_version = "3.1.1"\nhealth_interval_s = 0.2')
    fleet.push(models.slow(fleet.folder / "slow.tflite"))
    job = tensor_job("n", "INT32", [10_000])
    for _ in range(2000):
        fleet.wire.publish("modeldrop/devices/pi/infer/m", job)
    pi.until(lambda: (m := pi.health()["models"].get("m")) and m["jobs"] + m["queue"] >= 1990, 20)
    assert "dropped" not in fleet.broker.log()


@pytest.mark.parametrize(("window", "held"), [(32, 20), (None, 300)])
def test_jobs_that_fit_the_window_survive_a_kill(fleet, affine, window, held):
    with PoorLink(fleet.broker.port, window=window) as link:
        pi = fleet.daemon("pi", "health_interval_s = 0.5", broker=link.url)
        fleet.push(affine(2))
        pi.workers()[0].send_signal(signal.SIGSTOP)
        with Load(fleet.broker.port, "pi", "m", window=held, limit=held) as load:
            pi.until(lambda: pi.health()["models"].get("m", {}).get("queue") == held - 2)
            uptime_s = pi.health()["uptime_s"]
            pi.until(lambda: pi.health()["uptime_s"] > uptime_s)
            (worker,) = pi.workers()
            pi.kill()
            worker.kill()
            pi.start(ready=False)
        assert not load.errors()
