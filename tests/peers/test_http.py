"""The same HTTP requests to Triton and to the workbench."""

import gzip
import json
import math
import zlib

import pytest

from tests.peers.repository import DATATYPES, MODELS
from tests.server.protocol.rig import A, pair_request, sample, tensor
from workbench._triton.tensors import to_raw

LENGTH = "Inference-Header-Content-Length"
ROWS = A.tolist()
PLAIN = json.dumps(pair_request()).encode()


def infer(body, model="pair", headers=None):
    return "POST", f"/v2/models/{model}/infer", body, headers


def with_a(model="pair", **changes):
    return infer({"inputs": [tensor("a", ROWS) | changes, tensor("b", ROWS)]}, model)


def echo(datatype, data, shape=None, **asked):
    outputs = [{"name": f"{datatype}_out", "parameters": asked}]
    return infer({"inputs": [tensor(datatype, data, datatype, shape)], "outputs": outputs}, "echo")


def binary(datatype, raw, size=None, length=None, binary_data=True):
    body = echo(datatype, [], [3], binary_data=binary_data)[2]
    del body["inputs"][0]["data"]
    body["inputs"][0]["parameters"] = {"binary_data_size": size or len(raw)}
    head = json.dumps(body).encode()
    return infer(head + raw, "echo", {LENGTH: length or len(head)})


def witness(model="witness", **fields):
    return infer({"inputs": [tensor("x", [[1, 2]])], **fields}, model)


def generate(model, body, route="generate"):
    return "POST", f"/v2/models/{model}/{route}", body


def json_sample(datatype):
    return [v.decode() if datatype == "BYTES" else v for v in sample(datatype).ravel().tolist()]


ANSWERED = {
    **{f"{name} config": ("GET", f"/v2/models/{name}/config") for name in MODELS},
    **{f"{name} metadata": ("GET", f"/v2/models/{name}") for name in MODELS},
    **{f"{t} as JSON": echo(t, json_sample(t)) for t in DATATYPES.split() if t != "FP16"},
    **{f"{t} as binary": binary(t, to_raw(sample(t))) for t in DATATYPES.split()},
    "live": ("GET", "/v2/health/live"),
    "ready": ("GET", "/v2/health/ready?x=1"),
    "version ready": ("GET", "/v2/models/witness/versions/1/ready"),
    "version metadata": ("GET", "/v2/models/witness/versions/1"),
    "index of the ready": ("POST", "/v2/repository/index", {"ready": True}),
    "unload of an unknown model": ("POST", "/v2/repository/models/absent/unload"),
    "log settings": ("GET", "/v2/logging"),
    "trace settings": ("GET", "/v2/trace/setting"),
    "a model's trace settings": ("POST", "/v2/models/pair/trace/setting", {"trace_rate": "7"}),
    "system regions": ("GET", "/v2/systemsharedmemory/status"),
    "CUDA regions": ("GET", "/v2/cudasharedmemory/status"),
    "plain": infer(pair_request()),
    "id and unknown key": infer(pair_request(id="é 7", unknown=1)),
    "empty outputs": infer(pair_request(outputs=[])),
    "one output": infer(pair_request(outputs=[{"name": "sum"}])),
    "outputs reversed": infer(pair_request(outputs=[{"name": "difference"}, {"name": "sum"}])),
    "all binary": infer(pair_request(parameters={"binary_data_output": True})),
    "one binary": infer(
        pair_request(
            parameters={"binary_data_output": True},
            outputs=[{"name": "sum", "parameters": {"binary_data": False}}, {"name": "difference"}],
        )
    ),
    "uneven nesting": with_a(data=[1, [2, [3]], 4]),
    "infinity": echo("FP64", [math.inf, -math.inf]),
    "integers for FP32": echo("FP32", [1, 2]),
    "no elements": echo("INT32", []),
    "gzip": infer(gzip.compress(PLAIN), headers={"Content-Encoding": "gzip"}),
    "deflate": infer(zlib.compress(PLAIN), headers={"Content-Encoding": "deflate"}),
    "compressed reply": infer(PLAIN, headers={"Accept-Encoding": "deflate, gzip"}),
    "classes": echo("FP32", [0.1, 0.7, 0.2], classification=2),
    "more classes than there are": echo("INT32", [3, 9], classification=5),
    "classes as binary": echo("FP64", [0.5, 1e9], classification=1, binary_data=True),
    "classes by row": infer(
        pair_request(outputs=[{"name": "sum", "parameters": {"classification": 1}}])
    ),
    "newest version": witness(),
    "older version": witness("witness/versions/1", id="7"),
    "parameters": witness(
        parameters={"s": "text", "n": -3, "b": True, "priority": 1, "timeout": 9}
    ),
    "ensemble": infer(pair_request(), "twice"),
    "one output of an ensemble": infer(pair_request(outputs=[{"name": "sum"}]), "twice"),
    "generate": generate("pair", {"id": "g", "a": [1, 2], "b": [3, 4]}),
    "generate with parameters": generate(
        "witness", {"x": [1, 2], "parameters": {"k": 1}, "s": "t"}
    ),
    "generate one": generate("count", {"n": 1}),
    "generate_stream": generate("count", {"n": 3}, "generate_stream"),
    "generate_stream of nothing": generate("count", {"n": 0}, "generate_stream"),
    "generate_stream, not decoupled": generate(
        "pair", {"a": [1, 2], "b": [3, 4]}, "generate_stream"
    ),
}

# Each with its status from Triton and from the workbench. Every intended difference is here.
REFUSED = {
    "unknown model": (infer(PLAIN, "absent"), 404, 404),
    "unknown version": (infer(PLAIN, "pair/versions/2"), 404, 404),
    "version not a number": (infer(PLAIN, "pair/versions/latest"), 404, 404),
    "unknown model ready": (("GET", "/v2/models/absent/ready"), 400, 400),
    "unknown model config": (("GET", "/v2/models/absent/config"), 404, 404),
    "unknown model statistics": (("GET", "/v2/models/absent/stats"), 400, 400),
    "trailing slash": (("GET", "/v2/models/pair/"), 404, 404),
    "wrong method": (("GET", "/v2/repository/index"), 405, 405),
    "unknown input": (with_a(name="c"), 400, 400),
    "unknown output": (infer(pair_request(outputs=[{"name": "c"}])), 400, 400),
    "missing input": (infer({"inputs": [tensor("a", ROWS)]}), 400, 400),
    "repeated input": (with_a(name="b"), 400, 400),
    "wrong datatype": (with_a(datatype="INT64"), 400, 400),
    "wrong shape": (with_a(shape=[1, 4]), 400, 400),
    "batch too large": (infer({"inputs": [tensor(n, ROWS * 3) for n in "ab"]}), 400, 400),
    "batch 0": (infer({"inputs": [tensor(n, [], shape=[0, 2]) for n in "ab"]}), 400, 400),
    "FP16 in as JSON": (echo("FP16", [1.0]), 400, 400),
    "FP16 out as JSON": (binary("FP16", bytes(6), binary_data=False), 400, 400),
    "binary part short": (binary("INT32", bytes(8), size=12), 400, 400),
    "binary part long": (binary("INT32", bytes(16), size=12), 400, 400),
    "header length past the body": (binary("INT32", bytes(12), length=9999), 400, 400),
    "BYTES element cut off": (binary("BYTES", b"\x09\0\0\0abc"), 400, 400),
    "empty body": (infer(b""), 400, 400),
    "corrupt gzip": (infer(PLAIN, headers={"Content-Encoding": "gzip"}), 400, 400),
    "brotli": (infer(PLAIN, headers={"Content-Encoding": "br"}), 501, 501),
    "list parameter": (infer(pair_request(parameters={"p": [1]})), 400, 400),
    "reserved parameter": (infer(pair_request(parameters={"triton_x": 1})), 400, 400),
    "the model refuses": (with_a(data=[-1, 0, 0, 0]), 400, 400),
    "the model raises": (with_a(data=[-2, 0, 0, 0]), 500, 500),
    "a step refuses": (with_a("twice", data=[-1, 0, 0, 0]), 400, 400),
    "infer on a decoupled model": (infer({"inputs": [tensor("n", [1])]}, "count"), 501, 501),
    "generate lacks an input": (generate("pair", {"a": [1, 2]}), 400, 400),
    "no sequence id": (infer({"inputs": [tensor("x", [[1]])]}, "direct"), 400, 400),
    "no sequence start": (
        infer({"inputs": [tensor("x", [[1]])], "parameters": {"sequence_id": 99}}, "direct"),
        400,
        400,
    ),
    # A client's mistake is a 400.
    "broken JSON": (infer(b'{"inputs": ['), 500, 400),
    "no inputs": (infer({}), 500, 400),
    "numeric id": (infer(pair_request(id=7)), 500, 400),
    "negative size": (with_a(shape=[-1, 2]), 500, 400),
    "too few elements": (with_a(data=[1]), 500, 400),
    "text for FP32": (echo("FP32", ["1"]), 500, 400),
    "fraction for INT32": (echo("INT32", [1.0]), 500, 400),
    "number for BOOL": (echo("BOOL", [1]), 500, 400),
    "negative for UINT8": (echo("UINT8", [-1]), 500, 400),
    "header length too small": (binary("INT32", bytes(12), length=20), 500, 400),
    "generate gets two responses": (generate("count", {"n": 2}), 200, 400),
    "load of an unknown model": (("POST", "/v2/repository/models/absent/load"), 500, 400),
    "load of a broken config": (("POST", "/v2/repository/models/broken/load"), 500, 400),
    # A model's failure is a 500.
    "generate_stream fails": (generate("count", {"n": -1}, "generate_stream"), 400, 500),
    # Nothing is changed in silence, and a reply is always UTF-8.
    "300 for UINT8": (echo("UINT8", [300]), 200, 400),
    "BYTES that are not text": (
        binary("BYTES", b"\x01\0\0\0\xff" * 3, binary_data=False),
        200,
        400,
    ),
    # Web pages may not call.
    "foreign origin": (infer(PLAIN, headers={"Origin": "https://page.example"}), 200, 403),
}


def understood(reply):
    """All of a reply that a client goes by."""
    body, encoding = reply.body, reply.headers["Content-Encoding"]
    if encoding:
        body = zlib.decompress(body)
    length = int(reply.headers.get(LENGTH, len(body)))
    events = [event.removeprefix(b"data: ") for event in body[:length].split(b"\n\n")]
    documents = [json.loads(event) for event in events if event]
    for document in documents:
        if "ensemble_scheduling" in document:  # a field that is newer than this Triton
            document["ensemble_scheduling"].pop("max_inflight_requests", None)
        if "model_name" in document and document["model_name"] == "twice":  # in no set order
            document["outputs"].sort(key=lambda output: output["name"])
    return {
        "status": reply.status,
        "type": reply.headers["Content-Type"] if body else None,
        "encoding": encoding,
        "json": documents,
        "binary": body[length:],
    }


@pytest.mark.parametrize("name", ANSWERED)
def test_the_replies_are_equal(servers, name):
    theirs, ours = (understood(server.call(*ANSWERED[name])) for server in servers)
    assert ours == theirs
    assert ours["status"] == 200


@pytest.mark.parametrize("name", REFUSED)
def test_the_status_of_a_refusal(servers, name):
    request, *statuses = REFUSED[name]
    replies = [server.call(*request) for server in servers]
    for server in servers:  # a model that failed to load keeps the workbench from being ready
        server.call("POST", "/v2/repository/models/broken/unload")
    assert [reply.status for reply in replies] == statuses, [reply.body for reply in replies]


@pytest.mark.parametrize(
    "name",
    [
        "unknown input",
        "unknown output",
        "repeated input",
        "wrong datatype",
        "batch too large",
        "FP16 in as JSON",
        "FP16 out as JSON",
        "binary part long",
        "header length past the body",
        "brotli",
        "no sequence id",
        "no sequence start",
    ],
)
def test_a_refusal_starts_with_tritons_words(servers, name):
    theirs, ours = (server.call(*REFUSED[name][0]).json["error"] for server in servers)
    assert ours.startswith(theirs.removeprefix("[request id: <id_unknown>] "))
