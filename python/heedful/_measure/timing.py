"""Timing that repeats on a power-limited GPU, where a kernel's time depends on what ran just before it."""

import itertools
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from heedful._frameworks.base import Array
from heedful._measure.case import Case
from heedful._measure.device import COLD_BYTES, Call, Device


class Pace(NamedTuple):
    batch_seconds: float
    rest_seconds: float


PACE = Pace(4e-3, 25e-3)
TRAFFIC_PACE = Pace(2e-3, 10e-3)  # Traffic has many rows, and most of its calls take tens of microseconds.
WARM_UP_SECONDS = 0.2  # NumPy's threads go on spinning after the reference, and would take a core from the timings
MAX_COPIES = 256  # A batch of traffic has no more calls than this.
ADDED_ELEMENTS = 1024
HOST_CALLS = 100  # too few to fill a GPU's launch queue, which would make the host wait
HOST_ROUNDS = 21

Timer = Callable[[], float]
"""Returns the seconds per call of one batch."""


def cold_copies(case: Case) -> list[Case]:
    """Enough copies that a call which takes them in turn finds none in the cache."""
    count = min(-(-COLD_BYTES // case.workload.input_bytes()), MAX_COPIES)
    return [case, *(case.clone() for _ in range(count - 1))]


def behind_an_addition(device: Device, calls: Sequence[Call]) -> list[Call]:
    """On a GPU, the addition is a kernel that does not let the call start early."""
    operand = device.normal((ADDED_ELEMENTS,), "float32")

    def both(call: Call) -> Array:
        operator.add(operand, operand)
        return call()

    return [partial(both, call) for call in calls]


def make_timer(device: Device, calls: Sequence[Call], pace: Pace = PACE) -> Timer:
    """`calls` do the same work on different copies, and one of them has run before."""
    in_turn = itertools.cycle(calls)
    count = max(round(pace.batch_seconds / device.batch(in_turn, 1)()), 1)
    batch = device.batch(in_turn, count)
    warm_up = WARM_UP_SECONDS if device.kind == "cpu" else 0.0
    while warm_up > 0:
        warm_up -= batch()

    def timer() -> float:
        if device.kind == "cuda":  # a CPU would fall asleep, and run the next milliseconds at half its speed
            time.sleep(pace.rest_seconds)
        return batch() / count

    return timer


def median_seconds(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    """Runs the timers in A-B-B-A order."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            samples[name].append(timers[name]())
        order.reverse()
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def host_seconds(device: Device, call: Call) -> float:
    """How long a call keeps its thread busy."""
    samples = []
    for _ in range(HOST_ROUNDS):
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        samples.append((time.perf_counter() - start) / HOST_CALLS)
        device.wait()
    return statistics.median(samples)
