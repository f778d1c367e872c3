"""The rule that chooses the window of a run, against a queue on a virtual clock."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass

import pytest

from workbench._lab.load.settling import LoadTiming, SteadyStateDetector
from workbench._lab.traffic import Traffic


@dataclass
class Found:
    start: float
    end: float
    throughput: float
    mean: float  # of the requests that were answered in the window
    marks: list[str]


def measure(cost, timing=None, batch=1, **traffic):
    """`cost(now)` is the time of a batch. A closed loop's clients come in whole batches."""
    traffic = Traffic._of(**traffic)
    rule = SteadyStateDetector(traffic, timing or LoadTiming())
    clients = traffic.concurrency
    schedule = itertools.repeat(math.inf) if clients else traffic._schedule()
    waiting = [0.0] * clients if clients else [next(schedule)]
    free, answered = 0.0, []
    while rule.end is None:
        begins = max(free, waiting[0])
        free = begins + cost(begins)
        while rule.due <= free:
            rule.advance(rule.due, waiting[0])
        for _ in range(batch if rule.end is None else 0):
            due = heapq.heapreplace(waiting, free if clients else next(schedule))
            rule.answered(due, free, True)
            answered.append((due, free))
    latencies = [at - due for due, at in answered if at >= rule.start]
    mean = sum(latencies) / len(latencies)
    return Found(rule.start, rule.end, len(latencies) / rule.seconds, mean, list(rule.marks()))


def noisy_host(seed, cost=0.005):
    """Half speed for up to a second, one time in four, and a rare stall of 0.1 s."""
    chance, until, slowdown = random.Random(seed), 0.0, 1

    def time(now):
        nonlocal until, slowdown
        if now >= until:
            until, slowdown = now + chance.random(), 2 if chance.random() < 0.25 else 1
        return cost * slowdown * chance.lognormvariate(0, 0.2) + 0.1 * (chance.random() < 0.001)

    return time


@pytest.mark.parametrize("timing", [LoadTiming(), LoadTiming(seconds=2)])
@pytest.mark.parametrize("clients", [1, 64, 256])
def test_the_warm_up_lasts_until_the_queue_is_full(clients, timing):
    found = measure(lambda now: 0.1, timing, concurrency=clients)
    assert (found.mean, found.throughput) == pytest.approx((clients * 0.1, 10))
    assert (found.marks, found.end - found.start) == ([], pytest.approx(2, abs=0.26))


def test_a_quick_model_is_quick_to_measure():
    for traffic in ({"concurrency": 16}, {"rate": 100}, {"rate": 400, "arrivals": "bursty"}):
        found = measure(lambda now: 0.0005, **traffic)
        assert (found.end <= 4, found.marks) == (True, [])


def test_even_arrivals_that_never_queue_need_few_answers():
    assert measure(lambda now: 0.05, rate=10, arrivals="even").end < 4


def test_given_times_are_obeyed_to_the_letter():
    found = measure(lambda now: 0.1, LoadTiming(warmup=0.3, seconds=1.1), concurrency=64)
    assert (found.start, found.end) == pytest.approx((0.3, 1.4))
    found = measure(lambda now: 0.02 if now < 2 else 0.01, LoadTiming(warmup=1), concurrency=2)
    assert found.start == 1


def test_slow_batches_are_not_rounded_to_the_window():
    found = measure(lambda now: 0.7, LoadTiming(seconds=3), batch=32, concurrency=32)
    assert (found.throughput, found.marks) == (pytest.approx(32 / 0.7), [])


@pytest.mark.parametrize("traffic", [{"concurrency": 4}, {"rate": 40, "arrivals": "even"}])
def test_a_model_that_speeds_up_is_measured_after_it_has(traffic):
    found = measure(lambda now: 0.004 + max(0, 0.016 - 0.004 * now), **traffic)
    assert found.start > 4
    assert (found.mean, found.marks) == (pytest.approx(0.004 * traffic.get("concurrency", 1)), [])


def test_a_slow_first_answer_is_left_out_of_an_open_loop():
    found = measure(
        lambda now: 0.002 if now else 3, LoadTiming(seconds=2), rate=50, arrivals="even"
    )
    assert (found.mean, found.marks) == (pytest.approx(0.002, rel=0.5), [])


@pytest.mark.parametrize(
    ("cost", "clients"),
    [(lambda now: 0.002 * 1.1**now, 2), (lambda now: 0.1, 1024), (lambda now: 12, 1)],
    ids=["slows down", "long queue", "few answers"],
)
def test_what_does_not_settle_is_marked_at_the_limit(cost, clients):
    found = measure(cost, concurrency=clients)
    assert (found.end, found.marks) == (pytest.approx(30, abs=0.3), ["unsettled"])


def test_a_fixed_window_that_drifts_is_marked():
    found = measure(lambda now: 0.002 * (1 + now), LoadTiming(seconds=2), concurrency=2)
    assert found.marks == ["unsettled"]


@pytest.mark.parametrize("arrivals", ["even", "poisson", "bursty"])
@pytest.mark.parametrize("load", [1.5, 20])
def test_an_overload_is_marked_and_ends_early(arrivals, load):
    for seed in range(3):
        found = measure(lambda now: 0.01, rate=100 * load, arrivals=arrivals, seed=seed)
        assert (found.marks, found.end < 15) == (["overloaded"], True)


def test_a_slight_overload_is_marked_too():
    assert measure(lambda now: 0.01, rate=101, arrivals="even").marks


@pytest.mark.parametrize("traffic", [{"concurrency": 8}, {"rate": 50}])
def test_a_noisy_host_is_seldom_marked(traffic):
    found = [measure(noisy_host(seed), **traffic) for seed in range(20)]
    assert sum(bool(each.marks) for each in found) <= 1
    assert not any("overloaded" in each.marks for each in found)


def test_an_endless_load_takes_bounded_memory():
    rule = SteadyStateDetector(Traffic._of(concurrency=1), LoadTiming(seconds=math.inf))
    for now in range(1, 5000):
        rule.answered(now - 1, now, True)
        if now >= rule.due:
            rule.advance(now, now)
    assert (len(rule._slices) < 256, rule.marks()) == (True, {})
