"""Each limit: a request at it is served, and one past it is refused with little memory."""

import gzip
import json
import tracemalloc

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc

import workbench as wb
from tests.cli.test_serve import parse
from tests.server.protocol.rig import call, sample, tensor
from tests.server.protocol.test_any_request import seeded
from workbench._api.serving import _LIMITS
from workbench._base.errors import RequestError
from workbench._triton.client.grpc import encode_request
from workbench._triton.protocol import limits
from workbench._triton.tensors import DTYPES

PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
INTEGERS = [name for name in DTYPES if "INT" in name]
PATH = "/v2/models/bytes/infer"
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with wb.serve(
        tmp_path_factory.mktemp("models"),
        http_max_input_size=300_000,
        grpc_max_input_size=20_000,
        max_header_size=2000,
        max_json_depth=6,
        max_tensor_size=1000,
        **PORTS,
    ) as server:
        for datatype in (*INTEGERS, "BYTES"):
            server.add(datatype, lambda x: x, example=sample(datatype))
        folder = server.add("bytes", lambda x: x, example=sample("UINT8"))
        folder.apply(folder.config_text.replace("[ 3 ]", "[ -1 ]"))
        yield server


@pytest.fixture
def stub(strict):
    with grpc.insecure_channel(strict.grpc_url) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def body(size=3, **fields):
    return json.dumps({"inputs": [tensor("x", [[1] * size], "UINT8") | fields]}).encode()


def nested(depth):
    return b'{"inputs": [{"name": "x", "datatype": "UINT8", "shape": [1, 1], "data": %s}]}' % (
        b"[" * (depth - 3) + b"1" + b"]" * (depth - 3)
    )


GZIP = {"Content-Encoding": "gzip"}
# What is just within the limit, what is past it, the headers of each, and the flag.
CASES = {
    "body": (body().ljust(300_000), body().ljust(300_001), {}, "--http-max-input-size"),
    "decompressed body": (
        gzip.compress(body().ljust(300_000)),
        gzip.compress(bytes(1 << 20)),
        GZIP,
        "--http-max-input-size",
    ),
    "nesting": (nested(6), nested(7), {}, "--max-json-depth"),
    "endless nesting": (nested(6), b"[" * 290_000, {}, "--max-json-depth"),
    "tensor": (body(1000), body(1001), {}, "--max-tensor-size"),
    "announced tensor": (body(1000), body(shape=[2**40, 2**40]), {}, "--max-tensor-size"),
    "raw tensor": (bytes(1000), bytes(1001), {LENGTH: "0"}, "--max-tensor-size"),
}


def refusal_and_peak(server, path, sent, headers):
    tracemalloc.start()
    try:
        reply = call(server.http_url, "POST", path, sent, headers)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status == 400
    return reply.json["error"], peak


@pytest.mark.parametrize("name", CASES)
def test_a_limit_over_http(strict, name):
    within, past, headers, flag = CASES[name]
    assert call(strict.http_url, "POST", PATH, within, headers).status == 200
    error, peak = refusal_and_peak(strict, PATH, past, headers)
    assert flag in error
    assert peak < 2_000_000


def test_a_compressed_body_is_not_unpacked_past_the_limit(strict):
    error, peak = refusal_and_peak(strict, PATH, gzip.compress(bytes(20 << 20), 1), GZIP)
    assert "decompressed body is over" in error
    assert peak < 2_000_000


def test_text_with_too_many_elements_is_not_read_to_its_end(strict):
    empties = bytes(280_000)
    x = {"name": "x", "datatype": "BYTES", "shape": [1, 3]}
    head = json.dumps({"inputs": [x | {"parameters": {"binary_data_size": len(empties)}}]})
    sent, headers = head.encode() + empties, {LENGTH: len(head)}
    assert (
        "its data has more" in refusal_and_peak(strict, "/v2/models/BYTES/infer", sent, headers)[0]
    )


@pytest.mark.parametrize("path", ["/v2/models/bytes/generate", "/v2/repository/index"])
def test_the_other_routes_limit_nesting_too(strict, path):
    assert "--max-json-depth" in call(strict.http_url, "POST", path, nested(7)).json["error"]


def test_headers(strict, stub):
    for size, status, code in [(1000, 200, "OK"), (2100, 431, "RESOURCE_EXHAUSTED")]:
        note = {"note": "a" * size}
        assert call(strict.http_url, "GET", "/v2", None, note).status == status
        asked = stub.ServerLive.future(service_pb2.ServerLiveRequest(), metadata=[*note.items()])
        assert asked.code().name == code


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_limits_over_grpc(stub, compression):
    def send(size):
        message = encode_request("bytes", "", {"x": np.zeros((1, size), np.uint8)})
        return stub.ModelInfer.future(message, compression=compression)

    assert send(1000).code().name == "OK"
    assert "--max-tensor-size" in send(1001).details()
    assert send(20_001).code().name == "RESOURCE_EXHAUSTED"


def depth_of(value):
    parts = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, parts), default=0) if isinstance(parts, list) else 0


tricky = st.text('[]{}"\\é', max_size=4)
documents = st.recursive(
    tricky,
    lambda part: st.lists(part, max_size=2) | st.dictionaries(tricky, part, max_size=2),
    max_leaves=5,
)


@settings(seeded, max_examples=40)
@given(documents, st.integers(1, 9))
def test_nesting_is_counted_exactly_whatever_the_strings_hold(monkeypatch, document, piece):
    monkeypatch.setattr(limits, "_PIECE_BYTES", piece)
    text, depth = json.dumps([document]).encode(), depth_of([document])
    limits.Limits(max_json_depth=depth).check_json(text)
    with pytest.raises(RequestError, match="nested"):
        limits.Limits(max_json_depth=depth - 1).check_json(text)


@pytest.mark.parametrize("datatype", INTEGERS)
def test_an_integer_that_does_not_fit_is_refused_not_wrapped(strict, stub, datatype):
    ends, path = np.iinfo(DTYPES[datatype]), f"/v2/models/{datatype}"
    for value in (ends.min - 1, ends.max + 1):
        data = [[0, 0, value]]
        sent = {"infer": {"inputs": [tensor("x", data, datatype)]}, "generate": {"x": data}}
        for route, fields in sent.items():
            reply = call(strict.http_url, "POST", f"{path}/{route}", fields)
            assert f"from {ends.min} to {ends.max}" in reply.json["error"]
        with pytest.raises(RequestError):
            strict[datatype].infer(data)
        with wb.connect(strict.http_url) as remote, pytest.raises(RequestError):
            remote[datatype].infer(data)
    if ends.bits < 32:  # protobuf itself has no room for more
        contents = {"uint_contents" if ends.min == 0 else "int_contents": [0, 0, ends.max + 1]}
        x = {"name": "x", "datatype": datatype, "shape": [1, 3], "contents": contents}
        message = service_pb2.ModelInferRequest(model_name=datatype, inputs=[x])
        assert "does not fit" in stub.ModelInfer.future(message).details()


def test_each_limit_has_a_flag_and_an_argument(tmp_path):
    values = dict(zip(_LIMITS, [5000, 5001, 5002, 53, 5004, 5005, 5006, 57, 58], strict=True))
    flags = " ".join(f"--{name.replace('_', '-')}={value}" for name, value in values.items())
    _, runtime, network, _ = parse(f"--model-repository=m {flags}")
    with wb.serve(tmp_path, **PORTS, **values) as server:
        served = vars(server._core._runtime.options) | vars(
            server._core._listeners.operations.options
        )
    for fields in (vars(runtime) | vars(network), served):
        assert {name: fields[field] for name, (field, *_) in _LIMITS.items()} == values


@pytest.mark.parametrize(
    ("options", "kind", "phrase"),
    [
        ({"max_tensor_size": "1MB"}, RequestError, "whole number from 1"),
        ({"execution_timeout_secs": float("nan")}, RequestError, "number from 0 to 86400"),
        ({"max_queue_size": 1}, TypeError, "did you mean 'max_queued_size'"),
        ({"address": ""}, RequestError, "address must be"),
        ({"token": ""}, RequestError, "a token must be"),
        ({"token": "a\r\nX-Admin: 1"}, RequestError, "a token must be"),
        ({"tls_cert": "a.pem"}, RequestError, "both tls_cert and tls_key"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, kind, phrase):
    with pytest.raises(kind, match=phrase):
        wb.serve(tmp_path, **PORTS, **options)
