"""From timings to plans."""

import time

from hypothesis import given
from hypothesis import strategies as st

from modeldrop.pool.activity import Activity
from modeldrop.pool.allocation import Demand, Plan, allocate
from modeldrop.protocol.status import Timing


def demand(milliseconds, **options):
    """`milliseconds` are by threads and workers."""
    timings = tuple(
        Timing(
            variant="v", runtime="r", threads=t, workers=w, latency_ms=ms, jobs_per_s=w * 1e3 / ms
        )
        for (t, w), ms in milliseconds.items()
    )
    return Demand(("v",), timings, **options)


def test_objective_decides_and_a_tie_goes_to_fewer_threads():
    timings = {(1, 1): 10, (2, 1): 6, (4, 1): 5.9, (1, 4): 11}
    assert demand(timings).best(4)[0] == Plan("v", 2, 1)
    assert demand(timings, objective="throughput").best(4)[0] == Plan("v", 1, 4)
    assert demand(timings).best(1)[0] == demand({}).best(4)[0] == Plan("v", 1, 1)
    assert demand(timings, threads=3).best(2)[0] == Plan("v", 3, 1)


def test_spare_cpu_goes_to_the_model_that_gains_most():
    demands = {"a": demand({(1, 1): 10, (2, 1): 8}), "b": demand({(1, 1): 2, (2, 1): 1.1})}
    assert [[p.threads for p in allocate(demands, n).values()] for n in (1, 3, 4)] == [
        [1, 1],
        [1, 2],
        [2, 2],
    ]


shapes = st.tuples(st.integers(1, 4), st.integers(1, 4))
demands = st.builds(
    demand,
    st.dictionaries(shapes, st.floats(0.01, 100)),
    objective=st.sampled_from(["latency", "throughput"]),
)


@given(st.dictionaries(st.sampled_from("abcd"), demands), st.integers(1, 8))
def test_models_never_take_more_than_the_budget_or_one_cpu_each(wanted, cpus):
    plans = allocate(wanted, cpus)
    assert set(plans) == set(wanted)
    assert sum(plan.cpus for plan in plans.values()) <= max(cpus, len(wanted))


def test_timing_that_overlaps_a_live_job_is_not_believed():
    activity = Activity()
    with activity.recording():
        before = time.perf_counter()
        activity.begin()
        during = time.perf_counter()
        activity.end()
        after = time.perf_counter()
        clean = [(before - 2, before - 1), (after + 1, after + 2)]
        assert activity.undisturbed([*clean, (before - 1, during), (during, after + 1)]) == clean
        activity.begin()
        assert activity.undisturbed(clean) == clean[:1]


def test_model_that_is_held_to_its_share_may_borrow_the_counts_that_gain():
    timings = {(1, 1): 10, (2, 1): 6, (3, 1): 5.5, (4, 1): 4}
    others = {name: demand({}) for name in "bcd"}

    def plan(**options):
        return allocate({"a": demand(timings, **options)} | others, 4)["a"]

    assert plan(spare_copies=2) == Plan("v", 1, 1, (4, 2))
    assert plan(spare_copies=1).wider == (4,)
    assert plan().wider == plan(spare_copies=2, threads=1).wider == ()
    assert allocate({"a": demand(timings, spare_copies=2)}, 4)["a"] == Plan("v", 4)
