"""What a model sees of its requests, and what becomes of its answers and its mistakes."""

import json

import numpy as np
import pytest
import requests

from tests.models.python_backend.models import (
    NUMBERS,
    Call,
    ask,
    eventually,
    log_of,
    number,
    place,
    serve,
)
from workbench._base.errors import ModelError, statuses
from workbench._triton.tensors import DTYPES

ECHO = """
import json, os, sys
class TritonPythonModel:
    def initialize(self, args):
        self.args = args
    def execute(self, requests):
        return [self.answer(request) for request in requests]
    def answer(self, request):
        seen = dict(
            args=self.args, id=request.request_id(), parameters=request.parameters(),
            outputs=sorted(request.requested_output_names()), timeout=request.timeout(),
            folder=pb.get_model_dir(), cancelled=request.is_cancelled(),
            heavy=[m for m in ("grpc", "google.protobuf", "tritonclient") if m in sys.modules],
        )
        tensors = [pb.Tensor("SEEN", np.array([json.dumps(seen)], object))]
        for tensor in request.inputs():
            if tensor.name() == "BF16":
                tensors.append(pb.Tensor.from_dlpack("OUT_BF16", tensor.to_dlpack()))
                continue
            array = tensor.as_numpy()
            array[:] = array[::-1].copy()
            tensors.append(pb.Tensor("OUT_" + tensor.name(), array.T))
        return pb.InferenceResponse(tensors, parameters={"count": len(tensors), "ok": True})
"""


@pytest.fixture(scope="module")
def echo(server):
    config = 'backend: "python" output { name: "SEEN" data_type: TYPE_STRING dims: 1 }\n'
    for name in DTYPES:
        rest = f"data_type: TYPE_{name.replace('BYTES', 'STRING')} dims: [-1, -1]"
        config += f'input {{ name: "{name}" {rest} optional: true }}\n'
        config += f'output {{ name: "OUT_{name}" {rest} }}\n'
    return serve(server, "echo", ECHO, config)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (700, 300)])
def test_every_datatype_crosses_both_ways_and_arrives_writable(server, echo, shape):
    numbers = np.random.default_rng(0).integers(0, 100, shape)
    inputs = {name: numbers.astype(dtype) for name, dtype in DTYPES.items()}
    inputs["BYTES"] = np.array([b"\0\xff" * n for n in numbers[:3].flat], object).reshape(-1, 3)
    for array in inputs.values():
        array.flags.writeable = False
    outputs = ask(server, "echo", dict(inputs)).outputs
    np.testing.assert_array_equal(outputs["OUT_BF16"], inputs.pop("BF16"), strict=True)
    for name, array in inputs.items():
        np.testing.assert_array_equal(outputs[f"OUT_{name}"], array[::-1].T, strict=True)


def test_what_the_model_is_told(server, echo):
    parameters = {"tag": "é", "n": 3, "timeout": 9_000_000, "priority": 1}
    inputs = {"BOOL": np.ones((1, 1), bool)}
    response = ask(server, "echo", inputs, id="r1", parameters=parameters, outputs={"SEEN": {}})
    seen = json.loads(response.outputs["SEEN"][0])
    assert json.loads(seen["args"].pop("model_config")) == echo.config
    assert seen == {
        "args": {
            "model_name": "echo",
            "model_version": "1",
            "model_repository": str(server.repository / "echo"),
            "model_instance_name": "echo_0",
            "model_instance_kind": "CPU",
            "model_instance_device_id": "0",
        },
        "id": "r1",
        "parameters": '{"tag":"é","n":3}',
        "outputs": ["SEEN"],
        "timeout": 9_000_000,
        "folder": str(server.repository / "echo" / "1"),
        "cancelled": False,
        "heavy": [],
    }
    assert response.parameters == {"count": 2, "ok": True}


FAULTY = """
import sys
def y(value, dtype=np.int32, name="Y"):
    return pb.InferenceResponse([pb.Tensor(name, np.array(value, dtype))])  # built

class TritonPythonModel:
    def execute(self, requests):
        return eval(requests[0].request_id())  # run
    def each(self, requests):
        refusal = pb.InferenceResponse(error=pb.TritonError("odd", pb.TritonError.INVALID_ARG))
        values = [request.inputs()[0].as_numpy() for request in requests]
        return [refusal if x.item() % 2 else y(x * len(requests)) for x in values]
    def sent(self, requests):
        requests[0].get_response_sender().send(y([[5]]), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def faulty(server):
    """Runs the request's id as code. A batch goes when it has four rows."""
    batching = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 20000000 }"
    serve(server, "batched", FAULTY, NUMBERS + batching)
    serve(server, "faulty", FAULTY, NUMBERS + "max_batch_size: 4")
    return lambda code: ask(server, "faulty", [[0]], id=code)


@pytest.mark.parametrize(
    ("code", "words", "line"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero", "# run"),
        ("sys.exit(3)", "SystemExit: 3", "# run"),
        ("None", "returned None", "def execute"),
        ("[None]", "returned None", "def execute"),
        ("[]", "returned 0 responses for 1 requests", "def execute"),
        ("y([[1]])", "type InferenceResponse; return a list", "def execute"),
        ("[np.zeros(2)]", "type ndarray", "def execute"),
        ("pb.Logger.log_info(np.zeros(2))", "must be text, not ndarray", "# run"),
        ("pb.Tensor(name='Y', array=np.zeros(2))", "by position", "# run"),
        ("pb.InferenceRequest(model_name='m', inputs=[])", "requested_output_names=[]", "# run"),
        ("[y([[1]], name='Z')]", "named 'Z', but its config lists 'Y'", "# built"),
        ("[y([[1]], complex)]", "complex128, which Triton does not take", "# built"),
        ("[y([['a']], str)]", "make it with dtype=object", "# built"),
        ("[pb.Tensor('Y', [1])]", "must be a NumPy array, not list", "# run"),
        ("[pb.InferenceResponse(error='no')]", "must be a pb_utils.TritonError", "# run"),
        ("requests[0].get_response_sender() and None", "without ending it", None),
    ],
)
def test_a_mistake_is_a_500_that_names_it_and_the_model_lives_on(server, faulty, code, words, line):
    error = faulty(code).error
    assert isinstance(error, ModelError)
    assert "'faulty'" in str(error)
    assert words in str(error)
    if line:
        assert f"(at {place(server, 'faulty', line)})" in str(error)
    assert number(faulty("[y([[7]])]")) == 7


def test_an_extra_output_is_dropped_as_in_triton(faulty):
    both = "y([[7]]).output_tensors() + y([[1]], name='Z').output_tensors()"
    assert list(faulty(f"[pb.InferenceResponse({both})]").outputs) == ["Y"]


def test_the_traceback_is_kept_and_holds_only_the_models_frames(faulty):
    text = faulty("y('seven')").error.traceback
    assert "return eval(requests[0].request_id())" in text
    assert "in y\n" in text
    assert "runner.py" not in text


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("INTERNAL", (500, "INTERNAL")),
        ("INVALID_ARG", (400, "INVALID_ARGUMENT")),
        ("NOT_FOUND", (404, "NOT_FOUND")),
        ("UNAVAILABLE", (503, "UNAVAILABLE")),
        ("UNSUPPORTED", (501, "UNIMPLEMENTED")),
        ("UNKNOWN", (400, "UNKNOWN")),
        ("ALREADY_EXISTS", (400, "ALREADY_EXISTS")),
        ("CANCELLED", (400, "CANCELLED")),
    ],
)
def test_an_errors_code_picks_its_status(faulty, code, expected):
    error = faulty(
        f"[pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.{code}))]"
    ).error
    assert (str(error), statuses(error)) == ("no", expected)


def test_an_error_response_fails_one_request_and_an_exception_all(server, faulty):
    def batch(code):
        return [call.next() for call in [Call(server, "batched", [[x]], id=code) for x in range(4)]]

    responses = batch("self.each(requests)")
    assert [str(r.error) if r.error else number(r) for r in responses] == [0, "odd", 8, "odd"]
    assert all("ZeroDivisionError" in str(response.error) for response in batch("1 / 0"))


def test_a_plain_model_may_answer_through_its_sender(faulty):
    assert number(faulty("self.sent(requests)")) == 5


def test_prints_and_logs_are_kept_within_a_bound_and_never_shown(server, faulty, capfd):
    faulty("[print(n) for n in range(900)], print('x' * 9000, 'é', file=sys.stderr)")
    eventually(lambda: any(line.endswith("x é") for line in log_of(server, "faulty")))
    faulty("pb.Logger.log_warn('careful') or [y([[1]])]")
    lines = server._core._runtime.backends.python.log("faulty").lines()
    assert lines[-1][1:] == (30, "faulty_0", "careful")
    assert len(lines) == 500
    assert max(len(line.text) for line in lines) == 4000
    assert capfd.readouterr() == ("", "")


METERED = """
class TritonPythonModel:
    def initialize(self, args):
        def metric(name, kind, **more):
            return pb.MetricFamily(name, "About it", kind).Metric(labels={"m": 'a"b'}, **more)
        self.count = metric("seen", pb.MetricFamily.COUNTER)
        self.last = metric("last", pb.MetricFamily.GAUGE)
        self.sizes = metric("sizes", pb.MetricFamily.HISTOGRAM, buckets=[1, 2.5])
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()[0]
        self.count.increment(1)
        total = np.array([self.count.value()], np.int32)
        self.last.set(x)
        self.sizes.observe(x)
        return [pb.InferenceResponse([pb.Tensor("Y", total)])]
"""


def test_custom_metrics_are_shared_by_instances_and_go_with_the_model(server):
    def page():
        return requests.get(f"http://{server.metrics_url}/metrics", timeout=10).text.splitlines()

    serve(server, "metered", METERED, NUMBERS + "instance_group { count: 2 }")
    assert [number(ask(server, "metered", x)) for x in (1, 9, 2)] == [1, 2, 3]
    assert {
        "# TYPE seen counter",
        r'seen{m="a\"b"} 3.0',
        r'last{m="a\"b"} 2.0',
        r'sizes_bucket{le="1",m="a\"b"} 1.0',
        r'sizes_bucket{le="2.5",m="a\"b"} 2.0',
        r'sizes_bucket{le="+Inf",m="a\"b"} 3.0',
        r'sizes_sum{m="a\"b"} 12.0',
    } <= set(page())
    server.unload("metered")
    assert not [line for line in page() if line.startswith(("seen", "last", "sizes"))]


SUMMING = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]
    def answer(self, request):
        x, so_far = [pb.get_input_tensor_by_name(request, n).as_numpy() for n in ("X", "IN")]
        tensors = [pb.Tensor("Y", x + so_far), pb.Tensor("OUT", x + so_far)]
        told = {"flags": request.flags(), "id": request.correlation_id()}
        return pb.InferenceResponse(tensors, parameters=told)
"""
STATE = """max_batch_size: 2 sequence_batching {
  max_sequence_idle_microseconds: 60000000
  state { input_name: "IN" output_name: "OUT" data_type: TYPE_INT32 dims: 1 }
}"""


def test_sequences_keep_their_own_implicit_state(server):
    def step(sequence, x, **flags):
        response = ask(server, "summing", [[x]], parameters={"sequence_id": sequence, **flags})
        assert list(response.outputs) == ["Y"]
        assert response.parameters["id"] == sequence
        return number(response), response.parameters["flags"]

    serve(server, "summing", SUMMING, NUMBERS + STATE)
    assert step(7, 1, sequence_start=True) == (1, 1)
    assert step("b", 10, sequence_start=True) == (10, 1)
    assert step("b", 20) == (30, 0)
    assert step(7, 2, sequence_end=True) == (3, 2)
    assert step("b", 5, sequence_end=True) == (35, 2)
