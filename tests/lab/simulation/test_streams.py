"""Static against continuous batching: on paper, in the stepper, and for real."""

import pytest

import workbench as wb
from tests.lab.simulation.models import asking_for, streamer

FLAT = wb.CostCurve({1: 2, 4: 2})  # any iteration takes 2 ms, and there are four places


def test_continuous_batching_fills_the_places_that_static_batching_leaves_idle():
    options = {"output_lengths": [2, 2, 2, 34], "batching": ["static", "continuous"]}
    static, continuous = predictions = FLAT.simulate(12, **options)
    assert continuous.responses_per_second == pytest.approx(4 / 0.002, rel=0.01)
    # A static batch lasts 34 iterations unless all four are short, and gives 40 responses.
    iterations = 34 - 32 * 0.75**4
    assert static.responses_per_second == pytest.approx(40 / iterations / 0.002, rel=0.04)
    assert static.first_response_ms["mean"] > 2 * continuous.first_response_ms["mean"]
    for each in predictions:
        assert each.between_responses_ms["p99"] == pytest.approx(2)
        assert each.throughput * each.latency_ms["mean"] / 1000 == pytest.approx(12, rel=0.02)
    assert "Short answers wait behind long ones" in repr(static.recording.explain())
    assert "Responses/s" in repr(predictions)


@pytest.mark.parametrize("batching", ["static", "continuous"])
def test_a_lone_client_gets_a_response_for_each_iteration(batching):
    prediction = FLAT.simulate(1, output_lengths=5, batching=batching)
    assert (prediction.first_response_ms["p99"], prediction.latency_ms["p99"]) == (2, 10)
    batches = prediction.recording.batches
    took = {"static": 10, "continuous": 2}[batching]
    assert set(batches["ended_ms"] - batches["started_ms"]) == {took}


def test_a_model_with_one_response_has_no_stream_figures():
    prediction = FLAT.simulate(1)
    assert (prediction.responses_per_second, prediction.first_response_ms) == (None, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batching": "static"}, "needs output_lengths"),
        ({"batching": "dynamic", "output_lengths": 3}, "'static' or 'continuous'"),
        ({"output_lengths": []}, "empty"),
        ({"output_lengths": [3, 0]}, "an output length"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        FLAT.simulate(1, **options)


def played(batching):
    stepper = FLAT.stepper(batching=batching, max_batch_size=2, max_queue_delay_microseconds=500)
    return stepper.send(output_length=6).send(2, output_length=2).wait(50)


def test_the_stepper_shows_a_short_answer_waiting_behind_a_long_one():
    static, continuous = played("static"), played("continuous")
    assert static.first_response_ms == {1: 2, 2: 2, 3: 14}
    assert static.latencies_ms == {1: 12, 2: 4, 3: 16}
    assert "can take the place of request 2 until" in dict(static.log)[4]
    assert continuous.first_response_ms == {1: 2, 2: 4, 3: 8}
    assert continuous.latencies_ms == {1: 12, 2: 6, 3: 10}
    assert "Request 3 took a free place" in dict(continuous.log)[6]
    assert [len(each.recording.batches["rows"]) for each in (static, continuous)] == [2, 6]
    assert list(static.recording.responses["at_ms"]) == [2, 4, 6, 8, 10, 12, 2, 4, 14, 16]
    with pytest.raises(wb.WorkbenchError, match="batching='static'"):
        FLAT.stepper().send(output_length=2)


@pytest.mark.slow
@pytest.mark.parametrize("served", ["static", "continuous"])
def test_a_real_model_gives_its_iterations_and_output_lengths(server, served):
    streamer(server.repository / "talk", 3, 0, continuous=served == "continuous", places=2)
    model, inputs = server.load("talk"), asking_for([2, 10])
    assert model.cost_curve(inputs=inputs)(1) > 3
    prediction = model.simulate(4, inputs=inputs)
    assert prediction.settings["batching"] == served
    assert prediction.responses / prediction.requests == pytest.approx(6, rel=0.01)
    assert {"responses_per_second", "first_response"} < prediction.measure(1).result().error.keys()

    other = {"static": "continuous", "continuous": "static"}[served]
    with pytest.raises(wb.WorkbenchError, match=f"does not do {other} batching"):
        model.simulate(4, inputs=inputs, batching=other).measure()
    assert len(model.stepper(inputs=inputs).send(output_length=3).wait(9000).log) == 5
    with pytest.raises(wb.WorkbenchError, match="streams"):
        model.tune(p99_ms=100, concurrency=4, inputs=inputs)
