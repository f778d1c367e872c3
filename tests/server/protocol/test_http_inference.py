"""The HTTP infer and generate bodies, written by hand."""

import gzip
import json
import math
import zlib

import numpy as np
import pytest

from tests.server.protocol.rig import INFER, A, B, call, pair_request, sample, tensor
from workbench._triton.tensors import DTYPES

LENGTH = "Inference-Header-Content-Length"
ROWS = A.tolist()


def with_a(**changes):
    return {"inputs": [tensor("a", ROWS) | changes, tensor("b", ROWS)]}


def echo(http, datatype, data, **fields):
    body = {"inputs": [tensor("x", data, datatype, [1, 3])], **fields}
    return http("POST", f"/v2/models/{datatype}/infer", body)


def binary(raw, size=None, datatype="INT32", length=None):
    parameters = {"binary_data_size": len(raw) if size is None else size}
    described = {"name": "x", "datatype": datatype, "shape": [1, 3], "parameters": parameters}
    head = json.dumps({"inputs": [described]}).encode()
    headers = {} if length == "" else {LENGTH: length or str(len(head))}
    return "POST", f"/v2/models/{datatype}/infer", head + raw, headers


def test_the_shape_of_a_reply(http):
    reply = http("POST", INFER, pair_request(id="7", outputs=[], unknown=1))
    described = {"datatype": "INT32", "shape": [2, 2]}
    assert reply.json == {
        "id": "7",
        "model_name": "pair",
        "model_version": "1",
        "outputs": [
            {"name": "sum", **described, "data": [11, 22, 33, 44]},
            {"name": "difference", **described, "data": [-9, -18, -27, -36]},
        ],
    }


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"FP16", "BF16"}))
def test_every_json_type_comes_back_unchanged(http, datatype):
    values = [v.decode() if datatype == "BYTES" else v for v in sample(datatype).ravel().tolist()]
    assert echo(http, datatype, values).outputs == {"output": values}


def test_uneven_nesting_is_flattened(http):
    assert echo(http, "INT32", [1, [[2], 3], []]).outputs == {"output": [1, 2, 3]}


def test_nan_and_infinity_pass_both_ways(http):
    reply = echo(http, "FP32", [math.nan, math.inf, -math.inf])
    assert b"[NaN,Infinity,-Infinity]" in reply.body


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_a_windows_editor(http, encoding):
    body = json.dumps(pair_request(), indent=1).replace("\n", "\r\n").encode(encoding)
    assert http("POST", INFER, body).outputs["sum"] == [11, 22, 33, 44]


MISTAKES = {
    "unknown input": (with_a(name="c"), "its inputs are 'a', 'b'"),
    "unknown output": (pair_request(outputs=[{"name": "x"}]), "are 'sum', 'difference'"),
    "missing input": ({"inputs": [tensor("a", ROWS)]}, "missing required input(s) ['b']"),
    "repeated input": (with_a(name="b"), "'b' already exists in request"),
    "no data": ({"inputs": [{"name": "a", "datatype": "INT32", "shape": [1, 2]}]}, "'data'"),
    "wrong datatype": (with_a(datatype="INT64"), "expects 'INT32'"),
    "unknown datatype": (with_a(datatype="int32"), "use one of BOOL, UINT8"),
    "wrong shape": (with_a(shape=[1, 4]), "Expected [-1,2], got [1,4]"),
    "no batch axis": (with_a(shape=[2], data=[1, 2]), "batch axis first: [1,2]"),
    "batch too large": ({"inputs": [tensor(n, ROWS * 20) for n in "ab"]}, "must be <= 32"),
    "batch 0": ({"inputs": [tensor(n, [], shape=[0, 2]) for n in "ab"]}, "at least one row"),
    "negative size": (with_a(shape=[-1, 2]), "real sizes"),
    "too many axes": (with_a(shape=[2**62] * 500), "real sizes"),
    "shape far past its data": (with_a(shape=[2**20, 2]), "its data has 4"),
    "too few elements": (with_a(data=[1]), "holds 4 elements, but its data has 1"),
    "broken JSON": (b'{"inputs": [', "failed to parse the request JSON"),
    "half a character": (pair_request(id="\ud800"), "failed to parse the request JSON"),
    "not an object": (b"[]", "must be an object"),
    "empty body": (b"", "has no body"),
    "no inputs": ({"instances": ROWS}, "needs 'inputs'"),
    "numeric id": (pair_request(id=7), "'id' must be a string"),
    "list parameter": (pair_request(parameters={"p": [1]}), "string, number or boolean"),
    "reserved parameter": (pair_request(parameters={"triton_x": 1}), "reserved"),
    "text priority": (pair_request(parameters={"priority": "1"}), "whole number"),
    "text flag": (pair_request(parameters={"binary_data_output": "false"}), "true or false"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_a_400_that_says_what_is_valid(http, name):
    body, phrase = MISTAKES[name]
    reply = http("POST", INFER, body)
    assert reply.status == 400
    assert phrase in reply.json["error"]


@pytest.mark.parametrize(
    ("datatype", "data", "phrase"),
    [
        ("FP32", [1, 2, "3"], 'holds "3"'),
        ("FP32", [1, None, 3], "holds null"),
        ("FP32", [1, 2, 1e39], "in its range"),
        ("FP32", [True, False, True], "holds true"),
        ("INT32", [[1, 2], [1.0]], "holds 1.0"),
        ("INT32", [1, 2, 2**32 + 5], "to 2147483647"),
        ("UINT8", [1, 2, 300], "from 0 to 255"),
        ("UINT8", [1, 2, -1], "from 0 to 255"),
        ("BOOL", [True, 1, False], "true or false"),
        ("BYTES", ["a", "b", 3], "takes strings"),
        ("FP16", [1, 2, 3], "use the binary data format"),
    ],
)
def test_an_element_of_the_wrong_kind_is_named(http, datatype, data, phrase):
    reply = echo(http, datatype, data)
    assert reply.status == 400
    assert phrase in reply.json["error"]


@pytest.mark.parametrize(
    ("request_", "phrase"),
    [
        (binary(bytes(8)), "takes 12 bytes, got 8"),
        (binary(bytes(8), size=12), "but 8 bytes follow"),
        (binary(bytes(16), size=12), "4 bytes are left"),
        (binary(bytes(12), length="9999"), "but the body has"),
        (binary(bytes(12), length="20"), "failed to parse"),
        (binary(bytes(12), length="many"), "must be the JSON's length"),
        (binary(bytes(12), length=""), LENGTH),
        (binary(b"\x09\0\0\0abc", datatype="BYTES"), "cut off"),
        (binary(bytes(6), datatype="FP16"), "ask for binary_data"),
        (binary(b"\x01\0\0\0\xff" * 3, datatype="BYTES"), "ask for binary_data"),
    ],
)
def test_a_fault_in_the_binary_part_is_named(http, request_, phrase):
    reply = http(*request_)
    assert reply.status == 400
    assert phrase in reply.json["error"]


def test_binary_data_output_makes_every_output_binary(http):
    reply = http("POST", INFER, pair_request(parameters={"binary_data_output": True}))
    assert reply.body[int(reply.headers[LENGTH]) :] == (A + B).tobytes() + (A - B).tobytes()


def test_a_raw_body_is_the_only_input(http):
    raw = sample("FP32").tobytes()
    reply = http("POST", "/v2/models/FP32/infer", raw, {LENGTH: "0"})
    assert reply.body[int(reply.headers[LENGTH]) :] == raw
    assert "one input" in http("POST", INFER, raw, {LENGTH: "0"}).json["error"]


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        ("deflate, gzip", "deflate"),
        ("br, gzip", "gzip"),
        ("gzip;q=0.2, deflate; q=0.5", "deflate"),
        ("gzip;q=0", None),
        ("identity, gzip", None),
    ],
)
def test_the_reply_is_compressed_as_the_client_prefers(http, accepted, chosen):
    reply = http("POST", INFER, pair_request(), {"Accept-Encoding": accepted})
    assert reply.headers["Content-Encoding"] == chosen
    unpack = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[chosen]
    assert json.loads(unpack(reply.body))["model_name"] == "pair"


@pytest.mark.parametrize(
    ("encoding", "body", "status", "phrase"),
    [
        ("gzip", b"plain", 400, "not valid gzip"),
        ("gzip", gzip.compress(b"{}", mtime=0)[:-4], 400, "cut off"),
        ("deflate", zlib.compress(bytes(2 << 20)), 400, "--http-max-input-size"),
        ("br", b"{}", 501, "use gzip or deflate"),
    ],
    ids=["corrupt", "cut off", "too large", "unknown"],
)
def test_a_body_that_cannot_be_decompressed(http, encoding, body, status, phrase):
    reply = http("POST", INFER, body, {"Content-Encoding": encoding})
    assert reply.status == status
    assert phrase in reply.json["error"]


def test_a_models_failure_is_a_500(fresh):
    fresh.add("inverse", lambda x: [[1 / x.item()]], example=np.ones((1, 1), np.int32))
    reply = call(
        fresh.http_url, "POST", "/v2/models/inverse/infer", {"inputs": [tensor("x", [[0]])]}
    )
    assert reply.status == 500
    assert "ZeroDivisionError" in reply.json["error"]


def test_generate_takes_and_gives_flat_json(http):
    body = {"id": "g", "a": [1, 2], "parameters": {"b": [3, 4], "temperature": 0.5}}
    expected = {"id": "g", "model_name": "pair", "model_version": "1"}
    expected |= {"sum": [4, 6], "difference": [-2, -2]}
    assert http("POST", "/v2/models/pair/generate", body).json == expected
    streamed = http("POST", "/v2/models/pair/generate_stream", body)
    assert streamed.headers["Content-Type"].startswith("text/event-stream")
    assert streamed.body.endswith(b"\n\n")
    assert json.loads(streamed.body.removeprefix(b"data: ")) == expected


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"a": [1, 2]}, "missing required input(s) ['b']"),
        ({"a": [1, 2, 3]}, "do not fill [-1,2]"),
        ({"a": [1, 2], "c": [1, 2]}, "its inputs are 'a', 'b'"),
    ],
)
def test_a_mistake_in_generate_is_a_400(http, route, body, phrase):
    reply = http("POST", f"/v2/models/pair/{route}", body)
    assert reply.status == 400
    assert phrase in reply.json["error"]
