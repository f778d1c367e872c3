"""Where streaming requests ran, from recordings on a virtual clock with iterations of 10 ms."""

import json
from itertools import pairwise

import numpy as np
import pytest

import workbench as wb
from tests.lab.test_stream_explanation import MS, recorded
from workbench._lab.places import places_of, stays_of


def stays(recording):
    request, _, place, _, started, ended = stays_of(recording)
    return np.transpose([request, place, started // MS, ended // MS]).tolist()


def test_a_static_place_is_left_at_the_last_response_and_is_taken_by_the_next_batch():
    recording = recorded([3, 1, 1], 2, continuous=False)
    assert stays(recording) == [[0, 0, 0, 30], [1, 1, 0, 10], [2, 0, 30, 40]]


def test_a_continuous_place_is_taken_at_the_next_iteration():
    recording = recorded([3, 1, 1], 2, continuous=True)
    assert stays(recording) == [[0, 0, 0, 30], [1, 1, 0, 10], [2, 1, 10, 20]]


def test_a_request_that_sits_out_an_iteration_has_two_stays():
    recording = recorded([2, 1], 1, continuous=True)
    recording._streams.turns.request[:] = [0, 1, 0]
    assert stays(recording) == [[0, 0, 0, 10], [0, 0, 20, 30], [1, 0, 10, 20]]


@pytest.mark.parametrize("batching", ["static", "continuous"])
def test_simulated_requests_never_share_a_place(batching):
    settings = {"batching": batching, "instance_count": 2, "max_batch_size": 4, "requests": 100}
    recording = wb.CostCurve({1: 10}).simulate(12, output_lengths=[2, 9], **settings).recording
    assert places_of(recording._periods[0]) == 4
    _, instance, place, _, started, ended = stays_of(recording)
    ordered = sorted(zip(4 * instance + place, started, ended, strict=True))
    assert {each[0] for each in ordered} == set(range(8))
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(ordered))


def test_a_request_of_several_rows_takes_as_many_places():
    recording = recorded([2, 2], 4, continuous=False)
    recording._requests.rows[0] = 3
    found = stays_of(recording)
    assert (found.place.tolist(), found.rows.tolist()) == ([0, 3], [3, 1])


def test_a_request_cancelled_before_any_response_stays_until_its_batch_ends():
    recording = recorded([3, 1], 2, continuous=False)
    turns, spans, responses = recording._streams
    spans.ended[1] = 0
    others = responses._make(column[responses.request == 0] for column in responses)
    recording._streams = recording._streams._make([turns, spans, others])
    assert stays(recording)[1] == [1, 1, 0, 30]


@pytest.mark.parametrize(("continuous", "joins_ms"), [(False, 30), (True, 10)])
def test_perfetto_gets_each_request_once_with_its_responses_and_its_place(
    continuous, joins_ms, tmp_path
):
    recorded([3, 1, 1], 2, continuous=continuous).to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def named(name):
        return [event for event in events if event["name"] == name]

    assert [event["dur"] / 1000 for event in named("compute")] == [30, 10, 10]
    assert [event["dur"] / 1000 for event in named("queue")] == [0, 0, joins_ms]
    longest = [e["ts"] / 1000 for e in named("response") if e["tid"] == named("compute")[0]["tid"]]
    assert (longest, len(named("response"))) == ([10, 20, 30], 5)
    tracks = {event["tid"]: event["args"]["name"] for event in named("thread_name")}
    [last] = named("request 2")
    assert (tracks[last["tid"]], last["ts"] / 1000) == (f"m_0 place {continuous:d}", joins_ms)
    slices = [e for e in events if e["ph"] == "X" and e["name"] != "model"]
    for one, other in pairwise(sorted(slices, key=lambda e: (e["tid"], e["ts"], e["dur"]))):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]
