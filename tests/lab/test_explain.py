"""Each explanation fires on a trace that shows its case, and on no other."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from tests.lab.recordings import bursts, recorded
from workbench import read
from workbench._lab.recording import Batches, Recording, Requests


def faster_when_larger(rows):
    return linear(16 // rows)


def linear(rows):
    return 1000 * rows


_durations = cycle([2000, 5000, 5000])


def crowded(rows):
    """For `IN_PAIRS`: a batch alone, then two at once."""
    return next(_durations)


def tiny(rows):
    return 20 + rows


IN_PAIRS = [n * 10_000 + late for n in range(30) for late in ([0, 100] if n % 2 else [0])]
IN_TURN = [n * 100_000 + place * 450 for n in range(6) for place in range(8)]
MIXED = {"arrivals_us": bursts(1, 8), "delay_us": 10}

CASES = {
    "lone client": ({"clients": 1, "delay_us": 5000}, {"lone_client"}),
    "enough clients": ({"clients": 8, "delay_us": 5000}, set()),
    "too few clients": ({"clients": 3, "delay_us": 5000}, {"delay"}),
    "few clients, their size preferred": (
        {"clients": 3, "delay_us": 5000, "preferred": (3,)},
        set(),
    ),
    "unequal shapes": ({**MIXED, "widths": (3, 5)}, {"shapes"}),
    "unequal shapes that never meet": (
        {"arrivals_us": bursts(1), "widths": (3, 5)},
        {"lone_client"},
    ),
    "linear cost": ({**MIXED, "cost": linear}, {"linear_cost"}),
    "larger batches that happened to run faster": ({**MIXED, "cost": faster_when_larger}, set()),
    "flat cost": (MIXED, {"batching_pays"}),
    "linear cost, but one size to judge by": (
        {"arrivals_us": bursts(8), "delay_us": 10, "cost": linear},
        set(),
    ),
    "saturated": ({"clients": 32, "requests": 800, "delay_us": 500}, {"saturated"}),
    "contention": ({"arrivals_us": IN_PAIRS, "instances": 2, "cost": crowded}, {"contention"}),
    "no contention": ({"arrivals_us": IN_PAIRS, "instances": 2}, set()),
    "slow JSON": (
        {"arrivals_us": IN_TURN, "delay_us": 5000, "handling_us": 900, "encoding": "json"},
        {"encoding"},
    ),
    "quick JSON": ({"arrivals_us": bursts(8), "delay_us": 10, "encoding": "json"}, set()),
    "cheap model": ({**MIXED, "cost": tiny, "handling_us": 80}, {"cheap_model"}),
    "batching off": ({"arrivals_us": bursts(8), "enabled": False}, {"batching_off"}),
    "batching off, nobody waiting": ({"clients": 1, "enabled": False}, {"lone_client"}),
}


def insight(kind, case, **changes):
    found = recorded(**CASES[case][0] | changes).explain()
    return next(each for each in found if each.kind == kind)


@pytest.mark.parametrize("case", CASES)
def test_a_trace_gets_the_insights_that_it_shows_and_no_others(case):
    traffic, expected = CASES[case]
    kinds = [each.kind for each in recorded(**traffic).explain()]
    assert kinds[-1] == "breakdown"
    assert set(kinds[:-1]) == expected


def test_a_lone_client_is_told_what_the_delay_costs():
    found = insight("lone_client", "lone client")
    assert "the 5 ms delay" in found.text
    assert f"was {5000 / (40 + 5000 + 2050):.0%} of their time" in found.text
    assert "delay" not in insight("lone_client", "lone client", delay_us=0).text


@pytest.mark.parametrize("enabled", [False, True])
def test_a_model_with_no_batch_axis_is_not_simply_told_to_batch(enabled, tmp_path):
    recording = recorded(clients=8, enabled=enabled, max_batch_size=1)
    recording._periods = (replace(recording._periods[0], batched=False),)
    recording.save(tmp_path / "saved")
    found = {each.kind: each for each in read(tmp_path / "saved").explain()}
    assert found["batching_off"].advice.startswith("Only if each row's answer is independent")
    assert "max_batch_size" not in found["saturated"].advice


def test_too_few_clients_are_counted():
    found = insight("delay", "too few clients")
    assert "Never were more than 3 requests" in found.text
    assert "add 3 to preferred_batch_size" in found.advice


def test_unequal_shapes_name_only_the_input_that_differs():
    text = insight("shapes", "unequal shapes").text
    assert "input 'tokens' came in 2 shapes, [3] and [5]" in text
    assert "mask" not in text


def test_stacking_is_suggested_only_for_a_python_model():
    python = insight("linear_cost", "linear cost", backend="python")
    assert "1 ms for 1 row and 8 ms for 8" in python.text
    assert "np.concatenate" in python.advice
    assert "Python" not in repr(insight("linear_cost", "linear cost", backend="onnxruntime"))


def test_saturation_gives_littles_law_with_the_traces_numbers():
    found = insight("saturated", "saturated", requests=8000)
    # Eight rows every 2.4 ms, and 32 clients that are outside the server for 20 µs a turn.
    assert "31.9 requests in the server ÷ 3,333 a second = 9.57 ms" in found.text
    assert "Raise max_batch_size" in found.advice


def test_contention_compares_one_size_alone_and_in_company():
    text = insight("contention", "contention").text
    assert "took 2 ms when it ran alone and 5 ms beside another instance's, 2.5 times" in text


@pytest.mark.parametrize(
    ("encoding", "title", "advice"),
    [
        ("json", "JSON encoding dominates", "Send binary"),
        ("", "Decoding and replying dominate", "If the clients send JSON"),
        ("binary", "Decoding and replying dominate", "binary already"),
    ],
)
def test_json_is_blamed_only_when_it_is_known_to_be_json(encoding, title, advice):
    found = insight("encoding", "slow JSON", encoding=encoding)
    assert (found.title, advice in found.advice) == (title, True)
    assert "took 900 µs, against 300 µs" in found.text


def test_replies_that_wait_for_each_other_are_not_counted_as_work_twice():
    recording = recorded(arrivals_us=range(0, 20_000, 100), cost=tiny)
    recording._requests.replied[:] += 1_000_000
    # Each reply takes a millisecond to leave, but a request passes through every 100 µs.
    found = {each.kind: each for each in recording.explain()}
    assert "encoding" not in found
    assert "each request took 105 µs" in found["cheap_model"].text


def test_replies_that_wait_for_a_core_are_not_blamed_on_encoding():
    recording = recorded(arrivals_us=bursts(1, times=40), cost=tiny)
    recording._requests.replied[10:] += 2_000_000
    assert "encoding" not in [each.kind for each in recording.explain()]


def test_the_weightiest_insight_comes_first():
    found = recorded(clients=1, delay_us=5000, cost=tiny, handling_us=80).explain()
    assert [each.kind for each in found] == ["lone_client", "cheap_model", "breakdown"]


def joined(first, second, gap_ns, **period):
    """One recording after another; with `period`, under a new config."""
    shift = first._requests.replied.max() + gap_ns
    offsets = (shift, shift, shift, 0, 0, 0, len(first._batches.rows))
    requests = zip(first._requests, second._requests, offsets, strict=True)
    batches = zip(first._batches, second._batches, (0,) * 4 + (shift,) * 7, strict=True)
    later = [replace(second._periods[0], since=shift, **period)] if period else []
    return Recording(
        "demo",
        Requests(*(np.concatenate([a, b + offset]) for a, b, offset in requests)),
        Batches(*(np.concatenate([a, b + offset]) for a, b, offset in batches)),
        [*first._periods, *later],
        second._instances,
    )


def test_only_the_traffic_since_a_pause_or_a_change_is_explained():
    busy, lone = recorded(clients=32), recorded(clients=1, requests=30, delay_us=5000)
    for whole in (joined(busy, lone, 2 * 10**9), joined(busy, lone, 1000, summary="delay")):
        assert whole.explain()[0].kind == "lone_client"
        assert "the last 30 requests" in repr(whole.explain())


def test_costs_from_before_a_reload_are_not_mixed_with_those_after():
    ones = recorded(arrivals_us=bursts(1), cost=linear)
    eights = recorded(arrivals_us=bursts(8), delay_us=10, cost=linear)
    assert joined(ones, eights, 1000, reloaded=False).explain()[0].kind == "linear_cost"
    assert joined(ones, eights, 1000, reloaded=True).explain()[0].kind == "breakdown"


def test_no_traffic_and_one_request_claim_nothing():
    nothing = Recording("demo", Requests.of([]), Batches.of([]), [], [])
    assert not nothing.explain()
    assert "no request yet" in repr(nothing.explain())
    assert "no requests" in repr(nothing)
    assert [each.kind for each in recorded(arrivals_us=[0]).explain()] == ["breakdown"]


def test_names_stay_text_and_a_simulation_says_so():
    found = recorded(clients=1, model="<b>$x$", simulated=True).explain()
    assert "simulated requests to &lt;b&gt;$x$" in found._repr_html_()


@pytest.mark.parametrize("apart_us", [100, 300, 370])
def test_a_long_delay_is_found_whether_the_batches_fill_or_not(apart_us):
    arrivals = range(0, 2000 * apart_us, apart_us)
    settings = {"arrivals_us": arrivals, "max_batch_size": 128}
    first = recorded(**settings, delay_us=40_000).explain()[0]
    assert first.kind == "delay"
    assert ("to reach 128 rows" in first.text) == (apart_us < 370)
    assert "delay" not in [each.kind for each in recorded(**settings).explain()]


def test_split_batches_show_the_lengths_and_the_runs_that_were_lost():
    text = insight("shapes", "unequal shapes", arrivals_us=bursts(9), widths=range(4, 13)).text
    assert "in 9 shapes from [4] to [12], and the commonest, [4], in only 11%" in text
    # Each burst ran as nine batches. As it waited together, eight and one would have done.
    assert "ran 54 times on 1 row" in text
    assert "12 runs of 4.5, which is 42 fewer" in text


@pytest.mark.parametrize("backend", ["onnxruntime", "function", "tensorflow", "python"])
def test_ragged_batches_are_advised_only_where_the_model_takes_them(backend):
    advice = insight("shapes", "unequal shapes", backend=backend).advice
    assert ("allow_ragged_batch" in advice) == (backend == "python")
    assert ("server['demo'].pad()" in advice) == (backend != "python")
