"""The live server: real threads around the policy."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.server.runtime.models import ROW, Gate, row, scaling, submit, with_batching, write_onnx
from workbench._base.errors import CancelledError, ModelError, UnavailableError

NEVER_US = 600_000_000


def test_requests_that_wait_for_an_instance_run_together(server):
    gate = Gate(server)
    first = submit(server, "gate", row(0))
    gate.wait_until_entered()
    later = [submit(server, "gate", row(value)) for value in (1, 2, 3)]
    gate.opened.set()
    assert [each.result(20)["output"][0, 0] for each in (first, *later)] == [0, 1, 2, 3]
    assert gate.batches == [[0], [1, 2, 3]]
    (statistics,) = gate.model.statistics()["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == (4, 2)
    assert [each["batch_size"] for each in statistics["batch_stats"]] == [1, 3]


def test_instances_run_at_the_same_time(server):
    gate = Gate(server)
    gate.model.configure(instance_count=3, max_queue_delay_microseconds=0)
    futures = [submit(server, "gate", row(value)) for value in range(3)]
    for _ in futures:
        gate.wait_until_entered()
    gate.opened.set()
    assert [future.result(20)["output"][0, 0] for future in futures] == [0, 1, 2]


@settings(
    derandomize=True,
    max_examples=25,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    sizes=st.lists(st.integers(1, 8), min_size=1, max_size=40),
    delay=st.sampled_from([0, 100, 3000]),
    preferred=st.lists(st.integers(1, 8), max_size=2, unique=True),
    instances=st.integers(1, 3),
)
def test_every_row_goes_back_to_its_sender(server, sizes, delay, preferred, instances):
    seen = []
    model = server.add("echo", lambda x: seen.append(len(x)) or x + 1, example=ROW)
    model.configure(
        max_batch_size=8,
        max_queue_delay_microseconds=delay,
        preferred_batch_size=preferred,
        instance_count=instances,
    )
    sent = [np.arange(2 * n, dtype=np.float32).reshape(n, 2) + 100 * i for i, n in enumerate(sizes)]
    with ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda x: submit(server, "echo", {"x": x}), sent))
    for x, future in zip(sent, futures, strict=True):
        np.testing.assert_array_equal(future.result(20)["output"], x + 1)
    assert sum(seen[1:]) == sum(sizes)
    assert max(seen) <= 8


def test_a_timeout_is_answered_while_every_instance_is_busy(server):
    gate = Gate(server)
    policy = "default_queue_policy { default_timeout_microseconds: 20000 }"
    with_batching(gate.model, f"dynamic_batching {{ {policy} }}")
    running = submit(server, "gate", row(0))
    gate.wait_until_entered()
    with pytest.raises(UnavailableError, match="Request timeout expired"):
        submit(server, "gate", row(1)).result(20)
    gate.opened.set()
    assert running.result(20)
    assert gate.model.statistics()["model_stats"][0]["inference_stats"]["fail"]["count"] == 1


def test_the_priority_parameter_reaches_the_queue(server):
    gate = Gate(server)
    with_batching(gate.model, "dynamic_batching { priority_levels: 2 default_priority_level: 2 }")
    futures = [submit(server, "gate", row(0))]
    gate.wait_until_entered()
    futures.append(submit(server, "gate", row(1)))
    futures.append(submit(server, "gate", row(2), parameters={"priority": 1}))
    gate.opened.set()
    assert all(future.result(20) for future in futures)
    assert gate.batches == [[0], [2, 1]]


def test_a_cancelled_request_does_not_run(server):
    gate = Gate(server)
    submit(server, "gate", row(0))
    gate.wait_until_entered()
    left, stayed = submit(server, "gate", row(1)), submit(server, "gate", row(2))
    left.request.cancelled = True
    gate.opened.set()
    assert stayed.result(20)["output"][0, 0] == 2
    assert isinstance(left.exception(20), CancelledError)
    assert gate.batches == [[0], [2]]


@pytest.mark.parametrize(("preserve", "expected"), [("true", [1, 2]), ("false", [2, 1])])
def test_preserve_ordering_holds_back_a_quicker_instance(server, preserve, expected):
    go_on, answered = threading.Event(), []

    def slow_for_one(x):
        if x[0, 0] == 1:
            assert go_on.wait(20)
        return x

    model = server.add("uneven", slow_for_one, example=ROW)
    model.configure(instance_count=2)
    with_batching(model, f"dynamic_batching {{ preserve_ordering: {preserve} }}")
    futures = [submit(server, "uneven", row(value)) for value in (1, 2)]
    for future in futures:
        future.add_done_callback(lambda done: answered.append(done.result()["output"][0, 0]))
    futures.append(submit(server, "uneven", row(3)))  # runs once 2 has been sent or held back
    while model.statistics()["model_stats"][0]["execution_count"] < 2:
        pass
    go_on.set()
    server.unload("uneven")
    assert answered == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError.*test_batching.py"),
        (lambda x: sys.exit(3), "SystemExit"),
        (lambda x: None, "returned None"),
        (lambda x: x.astype(np.float64), "as FP64, but its config says FP32"),
        (lambda x: np.tile(x, (2, 1)), r"shape \[2,2\], but its config calls for \[1,2\]"),
        (lambda x: {"other": x}, "did not return its output 'output'"),
    ],
)
def test_a_models_mistake_fails_its_batch_and_no_more(server, fault, message):
    model = server.add("shaky", lambda x: fault(x) if x[0, 0] else x, example=ROW)
    model.configure(max_batch_size=32)
    with pytest.raises(ModelError, match=message):
        model.infer([[1, 1]])
    assert model.infer([[0, 5]])["output"].tolist() == [[0, 5]]


def test_12_ragged_requests_share_a_batch_with_their_offsets(server):
    graph = """g (float[T] x, int32[N] ends) => (float[T] y, int32[N, 1] end) <int64[1] one = {1}>
        { y = Neg(x)  end = Unsqueeze(ends, one) }"""
    config = f"""max_batch_size: 3
        input {{ name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }}
        output {{ name: "y" data_type: TYPE_FP32 dims: [-1] }}
        output {{ name: "end" data_type: TYPE_INT32 dims: [1] }}
        batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends"
                       data_type: TYPE_INT32 source_input: "x" }}
        batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }}
        dynamic_batching {{ max_queue_delay_microseconds: {NEVER_US} }}"""
    write_onnx(server.repository, "ragged", graph, config)
    server.load("ragged")
    sent = [np.arange(width, dtype=np.float32)[None] + 1 for width in (2, 3, 1)]
    answers = [f.result(20) for f in [submit(server, "ragged", {"x": x}) for x in sent]]
    assert [answer["y"].tolist() for answer in answers] == [(-x).tolist() for x in sent]
    assert [answer["end"].item() for answer in answers] == [2, 5, 6]


def test_requests_with_different_optional_inputs_do_not_share_a_batch(server):
    model = server.add("shift", lambda x, by=0: x + by, example={"x": ROW, "by": ROW})
    model.apply(model.config_text.replace('name: "by"', 'name: "by" optional: true'))
    model.configure(max_queue_delay_microseconds=NEVER_US, max_batch_size=2)
    plain = submit(server, "shift", row(1))
    shifted = [submit(server, "shift", row(1) | {"by": ROW + by}) for by in (10, 20)]
    assert [f.result(20)["output"][0, 0] for f in (plain, *shifted)] == [1, 11, 21]


def test_reshape_is_between_the_client_and_the_model(server):
    config = """max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: [1, 2] reshape { shape: [2] } }
        output { name: "y" data_type: TYPE_FP32 dims: [2, 1] reshape { shape: [2] } }"""
    write_onnx(server.repository, "reshaped", scaling(2), config)
    model = server.load("reshaped")
    assert model.metadata()["inputs"][0]["shape"] == [-1, 1, 2]
    assert model.infer([[[1, 2]], [[3, 4]]])["y"].tolist() == [[[2], [4]], [[6], [8]]]


def test_the_cache_answers_equal_inputs_until_the_model_changes(server):
    calls = []
    model = server.add("cached", lambda x: calls.append(1) or x * 2, example=ROW)
    model.apply(model.config_text + "response_cache { enable: true }")
    answers = [model.infer([[value, 0]])["output"][0, 0] for value in (1, 1, 2, 1)]
    assert (answers, len(calls) - 1) == ([2, 2, 4, 2], 2)
    (statistics,) = model.statistics()["model_stats"]
    counts = {name: each["count"] for name, each in statistics["inference_stats"].items()}
    assert (counts["success"], counts["cache_hit"], counts["cache_miss"]) == (4, 2, 2)
    assert statistics["inference_count"] == 2
    assert server.add("cached", lambda x: x * 3, example=ROW).infer([[1, 0]])["output"][0, 0] == 3


def test_delays_too_short_to_sleep_for_never_strand_a_request(server):
    model = server.add("echo", lambda x: x, example=ROW)
    for delay in range(1, 120, 3):
        model.configure(max_queue_delay_microseconds=delay)
        for value in range(100):
            assert submit(server, "echo", row(value)).result(20)["output"][0, 0] == value


def test_a_function_may_reuse_its_output_buffer(server):
    buffer = np.zeros((32, 2), np.float32)
    server.add("thrifty", lambda x: np.multiply(x, 2, out=buffer[: len(x)]), example=ROW)
    first, second = (submit(server, "thrifty", row(value)).result(20) for value in (1, 2))
    assert (first["output"][0, 0], second["output"][0, 0]) == (2, 4)
