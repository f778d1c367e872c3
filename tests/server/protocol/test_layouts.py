"""A remembered request must decode exactly as it would the first time."""

import itertools
import json
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from workbench._base.errors import RequestError
from workbench._triton.protocol import grpc_infer, http_infer
from workbench._triton.protocol.http_infer import Decoder
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.shared_memory import SharedMemory


def binary(name, datatype, shape, size):
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


PAIR = [binary("a", "INT16", [1, 2], 4), binary("b", "UINT8", [2, 2], 4)]
FIELDS = [
    {"inputs": PAIR},
    {"inputs": PAIR, "parameters": {"binary_data_output": True, "priority": 2}},
    {"inputs": PAIR, "outputs": [{"name": "y", "parameters": {"classification": 3}}]},
    {"inputs": PAIR, "id": "last"},
    {"inputs": [*PAIR, {"name": "c", "datatype": "INT8", "shape": [1], "data": [7]}]},
    {"inputs": PAIR, "parameters": {"p": float("nan")}},
    {"inputs": PAIR, "parameters": {"p": float("inf")}},
    {"inputs": PAIR, "parameters": {"p": None}},
    {"inputs": [binary("text", "BYTES", [1], 8)]},
]
OPENINGS = ["{", '{"id":"1",', '{"id":"last",', '{"id":"",', r'{"id":"\"é",', '{"id":"1",{']
requests = st.tuples(
    st.sampled_from(OPENINGS),
    st.sampled_from(FIELDS),
    st.sampled_from([b"\4\0\0\0text", b"\4\0\0\0more", bytes(8), bytes(7), bytes(9)]),
)


def outcome(decode, *arguments):
    try:
        decoded = decode(*arguments)
    except RequestError as error:
        return str(error)
    request = getattr(decoded, "request", decoded)
    inputs = {name: (array.dtype, repr(array.tolist())) for name, array in request.inputs.items()}
    rest = request.model, request.version, request.id, request.outputs, repr(request.parameters)
    return inputs, rest, getattr(decoded, "all_binary", None)


def message(opening, fields, tensors):
    text = (opening + json.dumps(fields)[1:]).encode()
    return "model", 3, text + tensors, len(text)


@pytest.fixture(scope="module")
def means():
    return SharedMemory(True), Limits()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(requests, min_size=10, max_size=30))
def test_any_series_of_requests_decodes_as_each_would_alone(means, series):
    decoder = Decoder(*means)
    for request in series:
        sent = message(*request)
        assert outcome(decoder.decode, *sent) == outcome(Decoder(*means).decode, *sent)


def test_an_id_in_utf_16_is_not_forgotten(means):
    decoder, text = Decoder(*means), json.dumps(FIELDS[3]).encode("utf-16")
    ids = [decoder.decode("model", 3, text + bytes(8), len(text)).request.id for _ in range(2)]
    assert ids == ["last", "last"]


def test_a_new_id_and_new_tensors_need_no_checking_of_the_rest(means, monkeypatch):
    decoder = Decoder(*means)
    first = decoder.decode(*message('{"id":"1",', FIELDS[1], bytes(8))).request
    first.parameters.clear()
    monkeypatch.delattr(http_infer, "_Layout")
    second = decoder.decode(*message('{"id":"22",', FIELDS[1], bytes(range(8)))).request
    assert (second.id, second.parameters) == ("22", {"priority": 2})
    np.testing.assert_array_equal(second.inputs["a"], [[0x100, 0x302]])
    np.testing.assert_array_equal(second.inputs["b"], [[4, 5], [6, 7]])


HEADS = [
    '"inputs":[{"name":"a","datatype":"INT8","shape":[2],"data":',
    '"inputs": [{"name": "a", "datatype": "FP32", "shape": [1, 2], "data": ',
    '"data":[5,6],"inputs":[{"name":"a","datatype":"INT8","shape":[2],"data":',
]
LISTS = ["[1,2]", "[3, 4]", "[1]", "[300,1]", "[NaN,1]", "[[1],[2]]", "[1,2],[2]]", '["]",1]', "[1"]
TAILS = ["}]}", '}],"id":"last"}', ',"data":[8,9]}]}', '}],"outputs":[{"name":"y"}]}']


@pytest.mark.parametrize("head", HEADS)
def test_requests_that_are_all_json_decode_as_each_would_alone(means, head):
    decoder = Decoder(*means)
    for tail, opening, numbers in itertools.product(TAILS, OPENINGS, LISTS):
        sent = "model", 3, (opening + head + numbers + tail).encode(), None
        assert outcome(decoder.decode, *sent) == outcome(Decoder(*means).decode, *sent)


def test_new_numbers_need_no_checking_of_the_rest(means, monkeypatch):
    decoder = Decoder(*means)
    decoder.decode("model", 3, f"{{{HEADS[1]}[1, 2]{TAILS[0]}".encode(), None)
    monkeypatch.delattr(http_infer, "_Layout")
    decoded = decoder.decode("model", 3, f"{{{HEADS[1]}[0.5, 7]{TAILS[0]}".encode(), None)
    assert decoded.request.inputs["a"].tolist() == [[0.5, 7]]


def serialised(**fields):
    return service_pb2.ModelInferRequest(**fields).SerializeToString()


def tensor(name, datatype, **contents):
    return {"name": name, "datatype": datatype, "shape": [2], "contents": contents or None}


OPENERS = [
    serialised(model_name="m", inputs=[tensor("a", "INT16")]),
    serialised(model_name="m", inputs=[tensor("a", "BYTES")], outputs=[{"name": "y"}]),
    serialised(model_name="m", inputs=[tensor("a", "INT8", int_contents=[1, 2])]),
]
# Serialised fields can be joined in any order. The last five are unknown or broken.
MORE = [
    *(serialised(raw_input_contents=[raw]) for raw in (b"abcd", bytes(8), b"\xc8" + bytes(207))),
    *(serialised(id=text) for text in ("1", "é" * 10_000)),
    serialised(model_version="2", parameters={"p": {"int64_param": 1}}),
    serialised(inputs=[tensor("b", "INT16")]),
    *(b"\x78\x01", b"\x1a\x01\xff", b"\x3a\x09abcd", b"\x3a" + b"\x80" * 5 + b"\0", b"\x3a"),
]


def test_a_grpc_request_decodes_as_protobuf_alone_would_read_it(means):
    decoder, accepted = grpc_infer.Decoder(*means), 0
    for fields in itertools.product(OPENERS, [b"", *MORE], [b"", *MORE]):
        for wire in (b"".join(fields), b"".join(fields[::-1])):
            with patch.object(grpc_infer, "_MOST_FIELDS", 0):
                expected = outcome(grpc_infer.Decoder(*means).decode, wire)
            assert outcome(decoder.decode, wire) == expected
            accepted += not isinstance(expected, str)
    assert accepted > 50


def test_a_new_grpc_id_and_new_tensors_need_no_parsing(means, monkeypatch):
    decoder = grpc_infer.Decoder(*means)
    decoder.decode(OPENERS[0] + serialised(id="1", raw_input_contents=[bytes(4)]))
    monkeypatch.delattr(grpc_infer, "parse")
    request = decoder.decode(OPENERS[0] + serialised(id="2", raw_input_contents=[b"\1\0\2\0"]))
    assert (request.id, request.inputs["a"].tolist()) == ("2", [1, 2])


@pytest.mark.parametrize(
    ("datatype", "encoding", "expected"),
    [
        ("INT8", "utf-8", True),
        ("BYTES", "utf-8", False),
        ("BYTES", "utf-16", False),
        (r"\u0042YTES", "utf-8", False),
    ],
)
def test_strings_are_never_taken_for_a_plain_copy(datatype, encoding, expected):
    text = json.dumps({"inputs": [binary("a", "TYPE", [5], 5)]}).replace("TYPE", datatype)
    head = text.encode(encoding)
    assert http_infer.is_only_copied(head + b"BYTES", len(head)) == expected
    assert not http_infer.is_only_copied(head, None)


def test_nor_are_a_grpc_requests_strings_or_long_typed_contents():
    raw = serialised(raw_input_contents=[b"BYTES"])
    typed = serialised(inputs=[tensor("a", "INT8", int_contents=[1] * 5000)])
    wires = (OPENERS[0] + raw, OPENERS[1] + raw, typed)
    assert list(map(grpc_infer.is_only_copied, wires)) == [True, False, False]
