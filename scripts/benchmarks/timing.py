"""The loops that time every contender. Standard library only: rivals import this."""

import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_WARM_UP_CALLS, _LEAST_CALLS = 2, 5


class Pace(NamedTuple):
    median_ms: float
    per_s: float


def time_calls(
    call: Callable[[], object],
    seconds: float,
    warm_up_calls: int = _WARM_UP_CALLS,
    least_calls: int = _LEAST_CALLS,
) -> Pace:
    """One call after another."""
    for _ in range(warm_up_calls):
        call()
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds or len(times) <= least_calls:
        call()
        times.append(time.perf_counter())
    spans = [end - start for start, end in itertools.pairwise(times)]
    return Pace(1000 * statistics.median(spans), len(spans) / sum(spans))


def time_on_request(call: Callable[[], object], **counts: int) -> None:
    """The child's side of a `Probe`: each line of input is a number of seconds."""
    for line in sys.stdin:
        print(json.dumps(time_calls(call, float(line), **counts)), flush=True)


def interleave(contenders: Mapping[K, Callable[[], V]], rounds: int) -> dict[K, list[V]]:
    """Each round measures every contender once, in a new order, so that drift favours nobody."""
    samples: dict[K, list[V]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in random.Random(number).sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return samples
