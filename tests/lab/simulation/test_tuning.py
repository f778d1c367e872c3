"""The tuner's choices, on typed curves and an ideal server."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.lab.test_files import a_run
from workbench._api.change import diff_of
from workbench._base.errors import WorkbenchError
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.traffic import Traffic
from workbench._lab.tuning.goal import Goal
from workbench._lab.tuning.replicas import count_replicas
from workbench._lab.tuning.result import ConfigEditor
from workbench._lab.tuning.tuner import Tuner
from workbench._triton.config import batching_of, parse

GPU = CostCurve({1: 4, 16: 5}, slowdown=2)


def tune(curve, p99_ms, current, uncertainty=None, **traffic):
    ideal = Simulator.ideal(curve)
    setups = replace(ideal.base_config, text=ideal.base_config.changed(current).text)
    editor = ConfigEditor(diff_of, lambda edits: batching_of(parse(edits["typed"][0])), {}.get)
    simulator = replace(ideal, base_config=setups, uncertainty=uncertainty or ideal.uncertainty)
    return Tuner(lambda *_: simulator, Traffic._of(**traffic), p99_ms, editor).result()


def test_it_finds_the_batch_that_holds_every_client():
    tuning = tune(GPU, 20, {"max_batch_size": 2}, concurrency=16)
    assert not tuning.current.meets_budget
    assert tuning.winner.throughput == pytest.approx(16 / 5e-3, rel=0.02)
    assert tuning.winner.settings["instance_count"] == 1
    assert "max_batch_size: 16" in tuning.diff
    assert tuning.apply()["max_batch_size"] == 16
    assert tuning.verdict.startswith("Simulated: max batch 16")

    assert tuning.replicas is None
    assert tuning.frontier
    for point in tuning.frontier:
        assert not any(
            other.p99_ms < point.p99_ms and other.throughput > point.throughput * 1.01
            for other in tuning.points
        )


def test_at_a_fixed_rate_it_drops_a_needless_delay():
    tuning = tune(GPU, 30, {"max_queue_delay_microseconds": 15_000}, rate=100)
    assert tuning.current.meets_budget
    assert tuning.replicas == 1
    assert tuning.winner.p99_ms < 9 < 19 < tuning.current.p99_ms
    assert tuning.winner.settings["max_queue_delay_microseconds"] < 1000


@pytest.mark.parametrize(
    ("p99_ms", "verdict"),
    [(3, "no config meets the budget of 3 ms"), (50, "nothing beats the current config")],
)
def test_it_says_when_there_is_nothing_to_apply(p99_ms, verdict):
    tuning = tune(CostCurve({1: 4, 4: 5}), p99_ms, {}, concurrency=1)
    assert (tuning.winner, tuning.diff) == (None, "")
    assert verdict in repr(tuning)
    with pytest.raises(WorkbenchError, match=verdict):
        tuning.apply()


@pytest.mark.parametrize(
    ("p99_ms", "advice"),
    [(3, "a lone client has a p99 of about 4.00 ms"), (5, "Send less traffic")],
)
def test_it_advises_less_traffic_only_if_that_could_help(p99_ms, advice):
    assert advice in tune(CostCurve({1: 4}, slowdown=2), p99_ms, {}, concurrency=8).verdict


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"errors": 1}, "some requests fail"),
        ({"marks": ("shared",)}, "these figures are marked"),
        ({"errors": 1, "latency_ms": {"p99": 11}}, ""),
    ],
)
def test_it_says_why_a_p99_within_the_budget_does_not_count(changes, why):
    sound = replace(a_run(), errors=0, latency_ms={"p99": 1}, marks=())
    assert Goal(10, closed_loop=True).objection(replace(sound, **changes)) == why


def test_an_overload_never_meets_a_budget():
    tuning = tune(CostCurve({1: 1}, slowdown=2), 100_000, {}, rate=1500)
    assert not any(point.meets_budget for point in tuning.points)
    assert "no config meets" in tuning.verdict


@pytest.mark.parametrize(("rate", "marks"), [(1010, ("overloaded",)), (800, ())])
def test_a_rate_just_past_capacity_is_an_overload(rate, marks):
    predicted = CostCurve({1: 1}).simulate(rate=rate, requests=1500)
    assert (predicted.marks, predicted.overloaded) == (marks, bool(marks))
    assert Goal(100_000, closed_loop=False).met(predicted) == (not marks)


def test_a_slow_closed_loop_is_predicted_past_its_ramp_up():
    assert CostCurve({1: 100}).simulate(64, requests=100).latency_ms["mean"] == pytest.approx(6400)


@pytest.mark.parametrize("mark", ["unsettled", "overloaded", "shared", "not checked"])
def test_a_marked_run_meets_no_budget(mark):
    sound = replace(a_run(), errors=0, latency_ms={"p99": 1}, marks=())
    assert Goal(10, closed_loop=True).met(sound)
    assert not Goal(10, closed_loop=True).met(replace(sound, marks=(mark,)))


def test_it_counts_the_replicas_that_a_rate_needs():
    # Evenly spaced requests of 1 ms each never queue below 1,000 a second.
    one_ms = CostCurve({1: 1}, slowdown=2)
    tuning = tune(one_ms, 2, {}, rate=4500, arrivals="even")
    assert tuning.replicas == 5
    assert "5 replicas of the current config" in tuning.verdict

    ideal = Simulator.ideal(one_ms)
    setups, random = [ideal.base_config.changed({})], Traffic._of(rate=4500)
    assert count_replicas(ideal, setups, random, Goal(2, False))[0] > 10  # they need idle time
    assert count_replicas(ideal, setups, random, Goal(0.5, False)) == (
        None,
        "Simulated, even 1,024 replicas would miss it.",
    )


@pytest.mark.parametrize(
    ("p99_ms", "seconds", "counted", "replicas"),
    [(0.5, 600, 0, None), (2, 0, 1, 5), (2, 600, 4, 5)],
)
def test_replicas_are_counted_only_while_that_can_help_and_there_is_time(
    monkeypatch, p99_ms, seconds, counted, replicas
):
    fewest = Mock(return_value=5)
    monkeypatch.setattr("workbench._lab.tuning.replicas._fewest", fewest)
    monkeypatch.setattr("workbench._lab.tuning.tuner._TOTAL_SECONDS", seconds)
    tuning = tune(CostCurve({1: 1}, slowdown=2), p99_ms, {}, rate=4500, arrivals="even")
    assert (fewest.call_count, tuning.replicas) == (counted, replicas)
