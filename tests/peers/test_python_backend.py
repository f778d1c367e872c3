"""Each name of `triton_python_backend_utils` gives or raises the same on both servers."""

import base64
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.peers.repository import MODELS, store, tensors
from tests.peers.servers import both

PROBE = (
    tensors("input", "x", "INT32", [1], "optional: true")
    + tensors("output", "text", "BYTES", [1])
    + tensors("output", "y", "INT32", [2])
    + tensors("output", "folded", "INT32", [4], "reshape { shape: [2, 2] }")
)
X = [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]
# Left out, because they can crash Triton: from_dlpack of a NumPy array, and errors of metrics and
# of model control that only its server finds.
EXPRESSIONS = """
    pb.Tensor(b"t", x)
    pb.Tensor(name="t", array=x)
    pb.Tensor(1, x)
    pb.Tensor("", x)
    pb.Tensor("t", [1, 2])
    pb.Tensor("t", np.float32(1))
    pb.Tensor("t", np.array(1))
    pb.Tensor("t", np.array(["a"]))
    pb.Tensor("t", np.array([b"a"]))
    pb.Tensor("t", np.array(["a", 1], object))
    pb.Tensor("t", np.array([1j]))
    pb.Tensor("t", np.arange(4)[::2])
    t.name(), t.shape(), t.is_cpu(), t.as_numpy() is x
    t.triton_dtype()
    [[pb.Tensor("t", a[::2]), a.fill(5)] for a in [np.zeros(4)]]
    setattr(request, "mine", 1)
    setattr(t, "mine", 1)
    setattr(pb.InferenceResponse(), "mine", 1)
    __import__("copy").deepcopy(t)
    __import__("pickle").dumps(request)
    t.__dlpack_device__(), np.from_dlpack(t)
    pb.Tensor.from_dlpack("u", t.to_dlpack())
    pb.Tensor.from_dlpack("", x)
    pb.Tensor.from_dlpack(name="u", source=x)
    pb.Tensor.from_dlpack("u", [1])
    pb.Tensor("t", np.array([b"a"], object)).to_dlpack()
    pb.InferenceResponse(), pb.InferenceResponse((t,)), pb.InferenceResponse(output_tensors=[t])
    pb.InferenceResponse(t)
    pb.InferenceResponse([x])
    pb.InferenceResponse([None])
    pb.InferenceResponse(None)
    pb.InferenceResponse(each for each in [t])
    pb.InferenceResponse({"t": t}.values())
    pb.InferenceResponse([], "bad")
    pb.InferenceResponse([t], pb.TritonError("bad")).output_tensors()
    pb.InferenceResponse().error()
    pb.TritonError(b"bad").message()
    pb.TritonError(message="bad").code() == pb.TritonError.INTERNAL
    pb.TritonError(ValueError("bad"))
    pb.TritonError("bad", 3)
    int(pb.TritonError("bad", code=pb.TritonError.CANCELLED).code())
    pb.TritonModelException("bad").message()
    issubclass(pb.TritonModelException, Exception)
    pb.InferenceRequest(model_name="pair", inputs=[t])
    pb.InferenceRequest(model_name="pair", requested_output_names=[])
    pb.InferenceRequest(inputs=[t], requested_output_names=[])
    pb.InferenceRequest("id", 0, [t], [], "pair").request_id()
    pb.InferenceRequest("pair", [t], [])
    call().exec(), call(b"pair", requested_output_names=(b"sum",)).exec()
    call(requested_output_names="sum")
    call(requested_output_names={"sum"})
    call(requested_output_names=[1])
    call(requested_output_names=[""])
    call(requested_output_names=["sum", "sum"]).requested_output_names()
    call(requested_output_names=["absent"]).exec()
    call(inputs=[None])
    call(inputs=[]).exec()
    call(1)
    call("absent").exec()
    "request. Model 'absent' is not ready." in call("absent").exec().error().message()
    [name for name in dir(pb) if name[0].isupper()]
    "Model count is using the decoupled" in count(1).exec().error().message()
    call(model_version="1")
    call(model_version=1.0)
    call(model_version=np.int64(1)).exec(), call(model_version=2).exec()
    call(request_id=1)
    call(request_id=b"id").request_id()
    call(correlation_id="id").correlation_id(), call(correlation_id=4).correlation_id()
    call(correlation_id=b"id").correlation_id()
    call(correlation_id=np.uint64(4)).correlation_id()
    call(correlation_id=1.5)
    call(correlation_id=-1)
    call(correlation_id=None)
    call(flags=3).flags(), call(timeout=2**40).timeout()
    call(flags=-1)
    call(timeout=1.5)
    call(timeout=None)
    call(timeout=5).exec()
    any(call("queued", timeout=5).exec().has_error() for _ in range(20))
    call("queued", timeout=5_000_000).exec()
    call(parameters={"a": 1, "b": "text", "c": True}).parameters(), call().parameters()
    call(parameters={}).parameters()
    call(parameters='{"a": 1}').parameters()
    call(parameters={"a": [1]})
    call(parameters={"a": np.int64(1)})
    call(parameters={1: 1})
    call(trace=request.trace()).exec(), request.trace().get_context()
    call(trace=None)
    call(preferred_memory=pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 0)).exec()
    call(preferred_memory=None)
    pb.PreferredMemory(1)
    call().set_flags(1)
    call().set_flags(flags=1)
    call().set_release_flags(flags=1)
    call().exec(decoupled="yes")
    list(call().exec(decoupled=True))
    list(call("absent").exec(decoupled=True))
    [[list(each), list(each)] for each in [count(2).exec(decoupled=True)]]
    [[next(each), list(each), list(each)] for each in [count(2).exec(decoupled=True)]]
    list(count(0).exec(decoupled=True))
    call().async_exec()
    self.early, self.early_async
    [name for name in AT_IMPORT if name[0].isupper() or 'model' in name]
    in_child(lambda: call().exec())
    sorted(self.args), pb.get_model_dir().endswith("probe/1")
    request.is_cancelled(), request.timeout(), request.flags(), request.correlation_id()
    request.requested_output_names()
    pb.get_input_tensor_by_name(request, "x"), pb.get_input_tensor_by_name(request, b"x")
    pb.Logger.log("a"), pb.Logger.log(message=b"a", level=pb.Logger.WARNING)
    [getattr(pb.Logger, f"log_{level}")("a") for level in ("info", "warn", "error", "verbose")]
    pb.Logger.log_info(x)
    pb.Logger.log_error(ValueError("bad"))
    pb.Logger.log_info("a", "b")
    pb.Logger.log("a", 20)
    pb.MetricFamily("probes", "", "gauge")
    pb.MetricFamily("probes", None, pb.MetricFamily.GAUGE)
    [[m.set(2), m.increment(np.float32(1)), m.value()] for m in [self.gauge]]
    self.gauge.set("1")
    self.gauge.set(value=1)
    pb.is_model_ready("pair"), pb.is_model_ready(b"pair", "1"), pb.is_model_ready("absent")
    pb.is_model_ready("pair", 1)
    pb.load_model("pair", config={})
    pb.load_model("pair", config=None)
    pb.load_model(b"pair"), pb.unload_model("absent", unload_dependents=True)
    pb.unload_model(None)
    pb.triton_string_to_numpy("TYPE_FP32")(1).item(), pb.triton_to_numpy_type(13) is np.object_
    pb.numpy_to_triton_type(np.int8), pb.numpy_to_triton_type(np.bytes_)
    pb.deserialize_bytes_tensor(pb.serialize_byte_tensor(np.array([b"a", "b"], object)))
    c.Tensor is pb.Tensor, c.MetricKind.GAUGE == c.GAUGE == pb.MetricFamily.GAUGE
    c.MemoryType.TRITONSERVER_MEMORY_CPU == pb.TRITONSERVER_MEMORY_CPU
    isinstance(count(1).exec(decoupled=True), c.ResponseIterator)
    isinstance(self.gauge, c.Metric), isinstance(c.InferenceResponseSender, type)
"""
ANSWERS = """
    [pb.InferenceResponse([pb.Tensor("y", x)])]
    [pb.InferenceResponse([pb.Tensor("y", np.float64([0.5, 2]))])]
    [pb.InferenceResponse([pb.Tensor("y", np.int32([[1, 2, 3]]))])]
    [pb.InferenceResponse([pb.Tensor("y", np.array(7, np.int32))])]
    [pb.InferenceResponse([pb.Tensor("y", np.array(["a"], object))])]
    [pb.InferenceResponse([pb.Tensor("y", x), pb.Tensor("extra", x)])]
    [pb.InferenceResponse([pb.Tensor("folded", np.int32([[1, 2], [3, 4]]))])]
    [pb.InferenceResponse([pb.Tensor("folded", np.float32([[1, 2], [3, 4]]))])]
    [pb.InferenceResponse()]
    [[pb.InferenceResponse([pb.Tensor("y", a)]), a.fill("z")][0] for a in [np.array(["a"], object)]]
"""
# What `execute` does wrong, and the phrase by which clients know it.
MISTAKES = {
    "[]": "Number of InferenceResponse objects do not match the number of InferenceRequest objects",
    "pb.InferenceResponse()": "Expected a list in the execute return",
    "[1]": "Expected an 'InferenceResponse' object in the execute function return list",
    "1 / 0": "ZeroDivisionError: division by zero",
    "[request.set_release_flags(2) or pb.InferenceResponse()]": (
        "Expected a None object in the execute function return list for reschduled request"
    ),
    "request.get_response_sender().send(flags=1)": (
        "Non-decoupled model cannot send complete final before sending a response"
    ),
    "request.get_response_sender().send()": (
        "Inference Response object must be provided when the response flags is set to zero"
    ),
}


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


@pytest.fixture(scope="module")
def pair(peers, tmp_path_factory):
    repository = tmp_path_factory.mktemp("python") / "models"
    store(repository, "probe", "probe", PROBE)
    for name in ("pair", "count"):
        store(repository, name, *MODELS[name])
    queue_policy = "default_timeout_microseconds: 9000000 allow_timeout_override: true"
    queued = f"dynamic_batching {{ default_queue_policy {{ {queue_policy} }} }}"
    store(repository, "queued", "pair", MODELS["pair"][1].replace("dynamic_batching {}", queued))
    flags = ["--model-control-mode=explicit", "--load-model=*", "--disable-auto-complete-config"]
    flags += [f"--{protocol}-header-forward-pattern=MY-.*" for protocol in ("http", "grpc")]
    with both(peers, repository, *flags, ours=["--allow-model-upload=true"]) as servers:
        yield servers


def probe(server, headers=(), **parameters):
    body = {"inputs": X, "parameters": parameters}
    return server.call("POST", "/v2/models/probe/infer", body, dict(headers))


def evaluate(server, code, headers=()):
    return probe(server, headers, code=code).outputs["text"][0]


@pytest.mark.parametrize("code", lines(EXPRESSIONS))
def test_an_expression_has_the_same_outcome(pair, code):
    triton, ours = (evaluate(server, code) for server in pair)
    assert ours == triton


@pytest.mark.parametrize("code", lines(ANSWERS))
def test_outputs_are_passed_on_as_they_are(pair, code):
    triton, ours = (probe(server, answer=code) for server in pair)
    assert (ours.status, json.loads(ours.body)) == (triton.status, json.loads(triton.body))


@pytest.mark.parametrize("code", MISTAKES)
def test_a_mistake_is_named_with_the_same_phrase(pair, code):
    for server in pair:
        reply = probe(server, answer=code)
        assert reply.status == 500
        assert MISTAKES[code] in json.loads(reply.body)["error"]


@pytest.mark.parametrize(
    "call",
    [
        "set_max_batch_size(1)",
        "set_dynamic_batching()",
        "add_input({'name': 'a', 'data_type': 'TYPE_INT32', 'dims': [3]})",
        "add_input({'name': 'a', 'dims': [2]})",
        "add_output({'name': 'a', 'data_type': 'TYPE_INT32', 'dims': [2], 'optional': True})",
        "set_model_transaction_policy({'coupled': True})",
    ],
)
def test_a_config_conflict_starts_with_the_same_words(pair, call):
    a = {"name": "a", "data_type": "TYPE_INT32", "dims": [2]}
    config = {"name": "m", "max_batch_size": 4, "input": [a], "output": [], "sequence_batching": {}}
    code = f"[pb.InferenceResponse(pb.ModelConfig({json.dumps(config)!r}).{call})]"
    triton, ours = (json.loads(probe(server, answer=code).body)["error"] for server in pair)
    assert triton.partition("ValueError: ")[2].partition("\n")[0].rstrip(".") in ours
    assert "ValueError: " in triton


def test_missing_inputs_are_named_with_the_same_phrase(pair):
    a = {"name": "a", "datatype": "INT32", "shape": [1, 2], "data": [1, 2]}
    triton, ours = (
        json.loads(server.call("POST", "/v2/models/pair/infer", {"inputs": [a]}).body)["error"]
        for server in pair
    )
    assert triton.partition("] ")[2] == ours


@pytest.mark.parametrize(
    "body",
    [
        '{"x": 1, "code": "1", "x": 2}',
        '{"x": 1, "code": "1", "code": "2"}',
        '{"x": 1, "code": "1", "parameters": {"code": "2"}}',
        '{"x": 1, "code": "1", "parameters": {"x": 2}}',
    ],
)
def test_generate_treats_a_repeated_key_alike(pair, body):
    triton, ours = (s.call("POST", "/v2/models/probe/generate", body.encode()) for s in pair)
    assert ours.status == triton.status, triton.body


def test_an_uploaded_file_may_start_with_a_slash(pair, tmp_path):
    store(tmp_path, "m", *MODELS["pair"])
    a = {"name": "a", "data_type": "TYPE_INT32", "dims": [1]}
    parameters = {
        "config": json.dumps({"backend": "python", "input": [a], "output": [a]}),
        "file:/1/model.py": base64.b64encode((tmp_path / "m/1/model.py").read_bytes()).decode(),
    }
    for server in pair:
        reply = server.call("POST", "/v2/repository/models/up/load", {"parameters": parameters})
        assert reply.status == 200, reply.body


def test_matching_headers_become_parameters(pair):
    code = "sorted((k, v) for k, v in json.loads(request.parameters()).items() if k != 'code')"
    headers = {"my-key": "a b", "x-my-key": "2", "other": "3"}
    x = grpc.InferInput("x", [1], "INT32").set_data_from_numpy(np.int32([1]))
    seen = set()
    for server in pair:
        seen.add(evaluate(server, code, headers))
        with grpc.InferenceServerClient(server.grpc) as client:
            result = client.infer("probe", [x], parameters={"code": code}, headers=headers)
            seen.add(result.as_numpy("text").item().decode())
    assert seen == {"[['my-key', 'a b'], ['x-my-key', '2']]"}


def test_triton_grpc_error_ends_a_stream_with_the_status(pair):
    x = grpc.InferInput("x", [1], "INT32").set_data_from_numpy(np.int32([1]))
    answer = "[pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.UNSUPPORTED))]"
    statuses = []
    for server in pair:
        errors = queue.SimpleQueue()
        with grpc.InferenceServerClient(server.grpc) as client:
            client.start_stream(
                lambda result, error, put=errors.put: put(error),
                headers={"triton_grpc_error": "true"},
            )
            client.async_stream_infer("probe", [x], parameters={"answer": answer})
            statuses.append(errors.get(timeout=30).status())
            client.stop_stream(cancel_requests=True)
    assert statuses[0] == statuses[1] is not None
