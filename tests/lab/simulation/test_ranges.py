"""The range of a prediction, on typed curves with a known uncertainty."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from tests.lab.simulation.test_tuning import tune
from tests.lab.test_files import a_run
from workbench._api.change import diff_of
from workbench._cli import simulate
from workbench._lab.figures import figure
from workbench._lab.simulation import calibration
from workbench._lab.simulation.costs import CostCurve
from workbench._lab.simulation.engine import Overheads
from workbench._lab.simulation.measurement_cache import MEASURE_AGAIN
from workbench._lab.simulation.ranges import Uncertainty, scaled
from workbench._lab.simulation.simulator import Comparison, Simulator
from workbench._lab.traffic import Traffic
from workbench._lab.tuning.result import ConfigEditor
from workbench._lab.tuning.tuner import Tuner

TEN_MS = CostCurve({1: 10}, slowdown=2)
UNSURE = Uncertainty(compute=0.1)


def test_exact_costs_and_steady_traffic_leave_no_doubt():
    assert TEN_MS.simulate(1).ranges == {
        "throughput": pytest.approx((100, 100)),
        **{key: pytest.approx((10, 10)) for key in ("mean", "p50", "p99")},
    }


def test_a_range_follows_how_much_the_figure_depends_on_the_costs():
    simulator = replace(Simulator.ideal(CostCurve({1: 10, 2: 20})), uncertainty=UNSURE)
    alone = simulator.simulate(1)
    low, high = alone.ranges["mean"]
    assert low < 9 < 11 < high
    assert alone.ranges["throughput"] == pytest.approx((1000 / high, 1000 / low))

    waiting = simulator.simulate(1, max_queue_delay_microseconds=400_000)
    assert waiting.ranges["mean"] == pytest.approx((400 + low, 400 + high))
    nearly_full = simulator.simulate(rate=95, arrivals="even")
    assert nearly_full.ranges["mean"][0] == pytest.approx(low)
    assert nearly_full.ranges["mean"][1] > 100  # a slower model would be overloaded


def test_a_misfit_does_not_blur_a_figure_that_the_queue_delay_sets():
    unsure = Uncertainty(compute=0.3, overheads=0.3, mean=0.3)
    simulator = replace(Simulator.ideal(CostCurve({1: 1, 2: 2})), uncertainty=unsure)
    low, high = simulator.simulate(1, max_queue_delay_microseconds=100_000).ranges["mean"]
    assert 90 < low < 101 < high < 113


def test_a_range_holds_most_short_samples_of_random_traffic():
    one_ms = CostCurve({1: 1})
    predictions = [one_ms.simulate(rate=500, seed=seed) for seed in range(8)]
    samples = [one_ms.simulate(rate=500, requests=1100, seed=seed) for seed in range(8, 28)]
    for key in ("mean", "p99"):
        ranges = [each.ranges[key] for each in predictions]
        held = [low <= each.latency_ms[key] <= high for each in samples for low, high in ranges]
        assert 0.8 <= sum(held) / len(held) < 1


def as_probe(prediction, factor=1):
    """The prediction as if it had been measured, with its latencies times that factor."""
    latency = {key: ms * factor for key, ms in prediction.latency_ms.items()}
    sent = np.arange(prediction.requests) / prediction.throughput
    run = SimpleNamespace(
        latency_ms=latency,
        requests=prediction.requests,
        errors=0,
        send_times=sent,
        finish_times=sent + latency["mean"] / 1000,
        recording=prediction.recording,
    )
    return calibration.CalibrationRun(prediction._variant, prediction._outcome.workload, run)


def fitted_to(*factors):
    probes = [as_probe(TEN_MS.simulate(1, requests=100), factor) for factor in factors]
    return calibration.fit(Simulator.ideal(TEN_MS).costs, Overheads(), probes)


def test_probes_that_disagree_make_the_costs_less_certain():
    assert fitted_to(1, 1)[2].mean < 0.1 < 0.15 < fitted_to(0.8, 1.25)[2].mean


def test_one_disturbed_probe_hardly_moves_the_fit():
    assert fitted_to(1.1, 1.1, 1.1, 1.1, 3)[0].timing(1).at(1) == pytest.approx(11e6, rel=0.01)


@pytest.mark.parametrize(("rate", "fitted"), [(50, 3), (150, 2)])
def test_a_probe_with_a_backlog_is_left_out_of_the_fit(monkeypatch, rate, fitted):
    loads = {"lone": {"concurrency": 1}, "crowd": {"concurrency": 4}, "busy": {"rate": rate}}
    probes = {name: as_probe(TEN_MS.simulate(**load, requests=200)) for name, load in loads.items()}
    monkeypatch.setattr(calibration, "fit", lambda costs, rest, used: (costs, rest, len(used)))
    assert calibration.learn(Simulator.ideal(TEN_MS).costs, probes)[2] == fitted


def test_one_stalled_turn_does_not_take_over_the_jitter():
    measured = Overheads(work_jitter=[1.0] * 996 + [100.0])
    _, fitted = scaled(Simulator.ideal(TEN_MS).costs, measured, {"unevenness": 2})
    assert 0.99 < min(fitted.work_jitter) < max(fitted.work_jitter) <= 6


def test_a_stall_is_spread_over_the_time_of_all_the_probes():
    def run(stall):
        sent = 0.01 + np.arange(1001) / 10_000 + stall * (np.arange(1001) > 500)
        return SimpleNamespace(errors=0, send_times=sent, finish_times=sent + 0.0001)

    [length], gap = calibration._stalls([run(0), run(0.004)])
    assert (length, gap) == pytest.approx((4e6, 204e6), rel=0.02)
    assert not calibration._stalls([run(0)])[0]


def with_stalls(*lengths_ms, gap_ms):
    overheads = Overheads(stalls=[int(ms * 1e6) for ms in lengths_ms], stall_gap=gap_ms * 10**6)
    unsure = Uncertainty(compute=0.01, overheads=0.01)
    return replace(Simulator.ideal(CostCurve({1: 0.1})), overheads=overheads, uncertainty=unsure)


def test_even_a_short_simulation_loses_its_share_of_time_to_stalls():
    simulator = with_stalls(*[1] * 99, 101, gap_ms=40)  # 5% of the time, half of it in one stall
    assert simulator.simulate(1).latency_ms["mean"] == pytest.approx(0.105, rel=0.02)


def test_a_stall_holds_up_only_the_requests_that_meet_it():
    latency = with_stalls(1, gap_ms=200).simulate(rate=10).latency_ms
    assert latency["p95"] == pytest.approx(0.1)


def test_stalls_widen_the_range_of_the_figure_that_they_set():
    prediction = with_stalls(2, gap_ms=50).simulate(rate=2000, arrivals="even")
    low, high = prediction.ranges["p99"]
    assert 2 * low < prediction.latency_ms["p99"] < high / 2
    assert prediction.ranges["p50"] == pytest.approx((0.1, 0.1), rel=0.03)


def test_one_small_stall_in_the_calibration_does_not_narrow_the_range_of_the_p99():
    calm = replace(with_stalls(gap_ms=1000), uncertainty=Uncertainty(compute=0.1, overheads=0.1))
    stalled = replace(calm, overheads=with_stalls(0.2, gap_ms=1000).overheads)
    assert stalled.simulate(4).ranges["p99"] == pytest.approx(calm.simulate(4).ranges["p99"])


def pinning(ms, pinned):
    """Each request takes the event loop 0.1 ms, and the model that long."""
    overheads = Overheads(decode=50_000, reply=50_000, wake=1, handover=1, pinned=pinned)
    return replace(Simulator.ideal(CostCurve({1: ms}, slowdown=1)), overheads=overheads)


@pytest.mark.parametrize(
    ("ms", "pinned", "ms_a_request"), [(0.4, True, 0.5), (0.4, False, 0.4), (2, True, 2)]
)
def test_only_a_cheap_pinned_batch_holds_up_the_event_loop(ms, pinned, ms_a_request):
    assert pinning(ms, pinned).simulate(8).throughput == pytest.approx(1000 / ms_a_request, 0.01)


def test_a_costly_batch_that_is_about_to_end_does_not_count_as_a_cheap_one():
    pinned, free = (pinning(2, each).simulate(rate=400, instance_count=3) for each in (True, False))
    assert pinned.latency_ms == free.latency_ms


@pytest.mark.parametrize("pinned", [True, False])
def test_the_calibration_sees_from_the_traces_whether_batches_are_pinned(monkeypatch, pinned):
    simulator = pinning(0.4, pinned)
    probes = {"lone": as_probe(simulator.simulate(1)), "crowd": as_probe(simulator.simulate(8))}
    monkeypatch.setattr(calibration, "fit", lambda costs, overheads, _: (costs, overheads, None))
    assert calibration.learn(simulator.costs, probes)[1].pinned == pinned


def test_tables_show_the_ranges():
    simulator = replace(Simulator.ideal(TEN_MS), uncertainty=UNSURE)
    low, high = simulator.simulate(1).ranges["p99"]
    assert f"{low:.2f} to {high:.1f}" in repr(simulator.simulate(1))
    assert f"10.0 ({low:.2f} to {high:.1f})" in repr(simulator.simulate([1, 2]))


def test_a_table_says_what_its_brackets_are_and_keeps_each_on_one_line():
    predictions = replace(Simulator.ideal(TEN_MS), uncertainty=UNSURE).simulate([1, 2])
    low, high = predictions[0].ranges["p99"]
    assert "likely ranges in brackets" in repr(predictions)
    assert f"10.0 ({low:.2f}&nbsp;to&nbsp;{high:.1f})" in predictions._repr_html_()


def timing_out():
    """No request outlasts a delay of 5 ms."""
    ideal = Simulator.ideal(CostCurve({1: 4, 8: 5}))
    limits = "max_queue_delay_microseconds: 5000 "
    limits += "default_queue_policy { default_timeout_microseconds: 1000 }"
    text = ideal.base_config.text.replace("{ }", f"{{ {limits} }}")
    return replace(ideal, base_config=replace(ideal.base_config, text=text))


@pytest.mark.parametrize("simulator", [Simulator.ideal(TEN_MS), timing_out()])
@pytest.mark.parametrize("clients", [1, [1, 2]])
def test_an_exact_or_missing_figure_shows_no_range(simulator, clients):
    text = repr(simulator.simulate(clients))
    assert " to " not in text
    assert "range" not in text


@pytest.mark.parametrize("as_json", [False, True])
def test_the_command_warns_once_and_in_its_own_terms(as_json):
    warning = f"It was busy, so {MEASURE_AGAIN}."
    curve = CostCurve._of_model("busy", {1: 10}, 1, [warning])
    prediction = replace(Simulator.ideal(curve), warnings=[warning]).simulate(1)
    text = simulate._report(prediction, curve, as_json)
    assert text.count("It was busy") == text.count("so run this command again.") == 1


def test_refusals_are_not_explained_as_a_growing_queue():
    assert "queue timeout turns requests away" in timing_out().simulate(1).notices[-1]
    assert "how long it lasts" not in repr(timing_out().simulate(1))
    assert "how long it lasts" in TEN_MS.simulate(rate=200).notices[-1]


@pytest.mark.parametrize("rate", [0.01, 1])
def test_sparse_traffic_is_measured_over_enough_answers_to_bound_its_throughput(rate):
    low, high = TEN_MS.simulate(rate=rate).ranges["throughput"]
    assert rate / 2.5 < low < rate < high < rate * 2.5


def test_rounding_adds_no_digit_and_no_minus_sign():
    assert [figure(value) for value in (9.994, 9.996, 99.96)] == ["9.99", "10.0", "100"]
    prediction = TEN_MS.simulate(1)
    run = replace(a_run(), latency_ms=dict.fromkeys(prediction.latency_ms, 10.01))
    assert "+0%" in repr(Comparison(prediction, run))


def test_streams_have_ranges_for_their_own_figures():
    prediction = TEN_MS.simulate(rate=5, output_lengths=[2, 10])
    low, high = prediction.ranges["first_response"]
    assert low < prediction.first_response_ms["mean"] < high < math.inf
    low, high = prediction.ranges["responses_per_second"]
    assert low < prediction.responses_per_second < high


@pytest.mark.parametrize(("budget", "met"), [(11, False), (13, True)])
def test_the_tuner_meets_a_budget_with_the_high_end(budget, met):
    tuning = tune(TEN_MS, budget, {}, UNSURE, concurrency=1)
    point = tuning.current
    assert point.p99_ms == pytest.approx(10)
    assert 11 < point.p99_range_ms[1] < 13
    assert point.meets_budget == met
    assert f"to {point.p99_range_ms[1]:.1f})" in tuning.verdict
    assert ("because the high end of that range is over it" in tuning.verdict) == (not met)


def test_the_closest_config_is_the_one_with_the_lowest_high_end(monkeypatch):
    def ranges(outcome, _):
        return {"p99": (9, 12 if outcome.variant.instances == 2 else 20)}

    monkeypatch.setattr("workbench._lab.tuning.goal.ranges_of", ranges)
    verdict = tune(TEN_MS, 11, {}, concurrency=1).verdict
    assert "instances 2, gives 100 requests/s with a p99 of 10.0 ms (9.00 to 12.0)" in verdict


def test_a_winner_says_why_a_current_p99_within_the_budget_is_not_enough():
    current = {"max_queue_delay_microseconds": 2000}
    tuning = tune(CostCurve({1: 10, 2: 10}), 13, current, UNSURE, concurrency=1)
    assert tuning.winner
    assert tuning.current.p99_ms == pytest.approx(12)
    assert "misses the budget because the high end" in tuning.verdict


def test_the_tuner_does_not_measure_a_config_that_answers_nothing():
    measured = []

    def measure(variant, *_):
        measured.append(variant.settings["max_queue_delay_microseconds"])
        return replace(a_run(), errors=0, marks=(), latency_ms={"p99": 4})

    model = Mock(request_specs=[(1, (), 0, 0)], without_full_gc=nullcontext)
    model.open_private_server = lambda: nullcontext(SimpleNamespace(measure=measure))
    simulator = replace(timing_out(), model=model, from_given_cost=False)
    editor = ConfigEditor(diff_of, print, {}.get)
    tuning = Tuner(lambda *_: simulator, Traffic(1), 10, editor).result()
    assert max(measured) < 1000
    assert tuning.verdict.endswith("The current config gives only errors.")
