"""The device times its own plans, remembers them, and can be overruled."""

import os

import pytest

from rigs.load import Load
from rigs.waiting import until

CPUS = len(os.sched_getaffinity(0))


def serving(pi):
    return pi.model("m")["serving"]


def plans(pi):
    return {(timing["threads"], timing["workers"]) for timing in serving(pi)["tuning"]["timings"]}


@pytest.mark.skipif(CPUS < 2, reason="there is nothing to choose on one CPU")
@pytest.mark.parametrize(
    ("objective", "timed"),
    [("latency", {(1, 1), (2, 1)}), ("throughput", {(1, 1), (2, 1), (1, 2)})],
)
def test_timings_behind_the_choice_are_published(fleet, affine, objective, timed):
    pi = fleet.daemon("pi", f'tuning_s = 60\ncpus = 2\nobjective = "{objective}"')
    fleet.push(affine(2))
    pi.until(lambda: serving(pi) and plans(pi) == timed)
    assert serving(pi)["tuning"]["objective"] == objective
    pi.until(lambda: len(pi.workers()) == serving(pi)["workers"])
    assert (serving(pi)["threads"], serving(pi)["workers"]) in timed


def test_configured_plan_is_kept_and_not_timed(fleet, affine):
    pi = fleet.daemon("pi", "tuning_s = 10\n[model.m]\nthreads = 2\nworkers = 3")
    fleet.push(affine(2))
    pi.until(lambda: serving(pi))
    assert (serving(pi)["threads"], serving(pi)["workers"], len(pi.workers())) == (2, 3, 3)
    assert serving(pi)["tuning"]["basis"] == "configured" and not plans(pi)


def test_swap_under_traffic_starts_from_a_safe_plan_and_is_timed_later(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2))
    with Load(fleet.broker.port, "pi", "m", window=16) as load:
        pi.stop()
        pi.configure("tuning_s = 60")
        pi.start()
        load.progress()
        fleet.push(affine(3), version="v3")
        pi.until(lambda: pi.serving("m") == "v3")
        assert (serving(pi)["tuning"]["basis"], serving(pi)["threads"]) == ("provisional", 1)
        assert not plans(pi)
    until(lambda: plans(pi), 180)


def test_timings_are_remembered_for_these_cpus_alone(fleet, affine):
    # Timings that other programs disturbed are not stored, and other tests are other programs.
    first = ["nice", "-n", "-20"] if os.geteuid() == 0 else []
    pi = fleet.daemon("pi", "tuning_s = 60\ncpus = 1", wrapper=first)
    fleet.push(affine(2))
    pi.until(lambda: serving(pi) and serving(pi)["tuning"]["basis"] == "measured", 200)
    before = serving(pi)["tuning"]
    pi.stop()
    fleet.said.pop("modeldrop/devices/pi/models/m")
    pi.start()
    assert pi.until(lambda: pi.model("m").get("serving"))["tuning"] == before
    if CPUS > 1:
        pi.stop()
        pi.configure("tuning_s = 60\ncpus = 2")
        pi.start()
        pi.until(lambda: serving(pi) and (2, 1) in plans(pi), 200)
