"""The engine on an ideal server, against what can be worked out on paper."""

from dataclasses import replace

import numpy as np
import pytest

from workbench._base.errors import WorkbenchError
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Overheads
from workbench._lab.simulation.simulator import Simulator

FLAT = CostCurve({1: 2, 64: 2})  # any batch takes 2 ms


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_one_instance_without_batching_is_the_md1_queue(load):
    prediction = FLAT.simulate(rate=load * 500, max_batch_size=1, requests=60_000)
    assert prediction.queue_ms == pytest.approx(load * 2 / (2 * (1 - load)), rel=0.05)
    assert prediction.latency_ms["mean"] == pytest.approx(prediction.queue_ms + 2)
    assert not prediction.overloaded


@pytest.mark.parametrize("clients", [1, 7, 40])
@pytest.mark.parametrize("instances", [1, 3])
def test_closed_loops_follow_littles_law(clients, instances):
    prediction = CostCurve({1: 1, 16: 3}).simulate(
        clients, instance_count=instances, max_queue_delay_microseconds=300
    )
    inside = prediction.throughput * prediction.latency_ms["mean"] / 1000
    assert inside == pytest.approx(clients, rel=0.01)


def test_a_busy_batcher_makes_requests_wait_half_a_batch():
    prediction = FLAT.simulate(rate=5000, requests=30_000)
    assert prediction.mean_batch_size == pytest.approx(10, rel=0.02)
    assert prediction.latency_ms["mean"] == pytest.approx(3, rel=0.02)


def test_a_delay_gathers_one_request_and_those_that_arrive_during_it():
    quick = CostCurve({1: 0.001, 64: 0.001})
    prediction = quick.simulate(rate=1000, max_queue_delay_microseconds=4000, requests=30_000)
    assert prediction.mean_batch_size == pytest.approx(1 + 4, rel=0.03)
    assert prediction.queue_ms == pytest.approx((4 + 4 * 2) / 5, rel=0.03)


def test_a_lone_client_only_pays_the_delay():
    predictions = FLAT.simulate(1, max_queue_delay_microseconds=[0, 500, 3000])
    assert [each.latency_ms["p99"] for each in predictions] == pytest.approx([2, 2.5, 5])


def test_a_model_that_stood_idle_is_slower_up_to_a_point():
    ideal = Simulator.ideal(FLAT)
    cooling = replace(ideal, costs=replace(ideal.costs, cooling=600_000))
    predictions = cooling.simulate(1, max_queue_delay_microseconds=[0, 1500, 50_000])
    assert [each.compute_ms for each in predictions] == pytest.approx([2, 2.3, 2.6])
    # Two take turns, so each stands idle for a batch of the other's.
    took = cooling.simulate(1, instance_count=2).compute_ms
    assert took == pytest.approx(2 + 0.6 * (took / 6) ** 0.5)


@pytest.mark.parametrize(("slowdown", "throughput"), [(1, 2000), (2, 500)])
def test_instances_add_throughput_unless_they_take_turns(slowdown, throughput):
    curve = CostCurve({1: 2}, slowdown=slowdown)
    assert curve.simulate(8, instance_count=4).throughput == pytest.approx(throughput, rel=0.01)


def test_an_overload_is_served_at_capacity_and_named():
    prediction = FLAT.simulate(rate=2300, max_batch_size=4)
    assert prediction.throughput == pytest.approx(2000, rel=0.01)
    assert prediction.overloaded
    assert "more traffic than the server can take" in repr(prediction)
    assert not FLAT.simulate(rate=1850, max_batch_size=4).overloaded


def test_the_recording_holds_the_same_traffic_and_replays_under_another_config():
    first = FLAT.simulate(rate=2000, arrivals="bursty", requests=800)
    assert first.recording.simulated
    assert len(first.recording) == 800
    same = FLAT.simulate(arrivals=first.recording).recording
    assert np.array_equal(same._batches.rows, first.recording._batches.rows)
    capped = FLAT.simulate(arrivals=first.recording, max_batch_size=4)
    assert (capped.requests, max(capped.batch_sizes)) == (800, 4)


def test_a_prediction_that_ends_on_a_refusal_has_answered_all_that_it_computed():
    ideal = Simulator.ideal(FLAT)
    limit = "{ default_queue_policy { default_timeout_microseconds: 1000 } }"
    setups = replace(ideal.base_config, text=ideal.base_config.text.replace("{ }", limit))
    slow_to_finish = replace(ideal, base_config=setups, overheads=Overheads(finish=(500_000, 0)))
    prediction = slow_to_finish.simulate(16, max_batch_size=2, requests=415)
    columns = prediction.recording._requests
    assert (columns.replied > columns.queued).all()
    assert prediction.marks == ("overloaded",)


def test_a_typed_curve_is_labelled_and_cannot_be_measured():
    prediction = FLAT.simulate(4)
    for form in (repr(prediction), prediction._repr_html_(), repr(FLAT.simulate([1, 2]))):
        assert "Simulated from a typed-in cost" in form
    with pytest.raises(WorkbenchError, match="leave out cost"):
        prediction.measure()
    assert "above 64 is extrapolated" in repr(FLAT.simulate(300, max_batch_size=128))


def test_a_curve_interpolates_and_states_its_gain():
    curve = CostCurve({32: 5.1, 1: 2.0})
    assert [curve(1), curve(11), curve(64)] == pytest.approx([2, 3, 8.3])
    assert (curve.best_batch_size, curve.best_gain) == (32, pytest.approx(64 / 5.1))
    assert "at most 1.00x" in repr(CostCurve({1: 1, 8: 8}))


def test_lists_give_each_combination():
    predictions = FLAT.simulate([1, 8], preferred_batch_size=[[], [2, 4]], instance_count=2)
    assert [(p.traffic.concurrency, p.settings["preferred_batch_size"]) for p in predictions] == [
        (1, [64]),
        (1, [2, 4]),
        (8, [64]),
        (8, [2, 4]),
    ]
    assert FLAT.simulate(8, preferred_batch_size=[2, 4]).settings["preferred_batch_size"] == [2, 4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "say what the traffic is"),
        ({"concurrency": 2, "rate": 5}, "not both"),
        ({"concurrency": []}, "empty list"),
        ({"concurrency": range(1, 10**9)}, "more than 256 combinations"),
        ({"concurrency": 2, "delay": 5}, "no option 'delay'"),
        ({"concurrency": 2, "preferred_batch_size": [65]}, "max.batch.size"),
        ({"concurrency": 2, "max_queue_delay_microseconds": -1}, "whole number"),
        ({"concurrency": 2, "max_queue_delay_microseconds": 2**63}, "3,600,000,000"),
        ({"concurrency": 2, "instance_count": 10**6}, "256"),
        ({"concurrency": 2, "requests": 10**9}, "1,000,000"),
    ],
)
def test_bad_arguments_name_their_cause(options, cause):
    with pytest.raises(WorkbenchError, match=cause):
        FLAT.simulate(**options)


@pytest.mark.parametrize("ms", [{}, [1, 2], {0: 1}, {1.5: 1}, {1: 0}, {1: "2"}, {1: float("nan")}])
def test_bad_curves_are_refused(ms):
    with pytest.raises(WorkbenchError, match=r"batch size"):
        CostCurve(ms)
