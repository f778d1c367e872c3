"""A large JSON body is read in pieces, with the values and errors that it would have whole."""

import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tests.server.protocol import rig
from workbench._base.errors import RequestError
from workbench._base.tensorflow import import_tensorflow
from workbench._server.frontends.http_connection import LoopBridge
from workbench._triton.config import parse
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest
from workbench._triton.protocol import (
    generate,
    grpc_infer,
    http_infer,
    json_pieces,
    json_values,
    limits,
)
from workbench._triton.protocol.shared_memory import SharedMemory
from workbench._triton.protocol.v1 import examples, predict, values
from workbench._triton.tensors import TensorSpec, from_raw, to_raw

LIMITS, SHARED = limits.Limits(), SharedMemory(False)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@contextmanager
def pieces_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "is_long", lambda text: True)
        patch.setattr(http_infer, "LARGE_BYTES", 0)
        patch.setattr(json_pieces, "_PIECE_BYTES", size)
        patch.setattr(json_pieces, "_SHORT_BYTES", 12)
        patch.setattr(limits, "_PIECE_BYTES", size + 1)
        yield


def loads(text):
    return json_values.loads(text, LIMITS, tensors=True)


def whole(value):
    if isinstance(value, dict):
        return {name: whole(member) for name, member in value.items()}
    return list(map(whole, value)) if isinstance(value, json_pieces.LISTS) else value


tricky = st.text('[]{},:"\\é ', max_size=3)
documents = st.recursive(
    tricky | st.integers(-9, 9) | st.sampled_from([0.5, None, True, float("inf")]),
    lambda part: st.lists(part, max_size=5) | st.dictionaries(tricky, part, max_size=3),
    max_leaves=20,
)


@seeded
@given(documents, st.sampled_from([None, 1]), st.integers(40, 60))
def test_any_document_has_the_same_values(document, indent, size):
    text = json.dumps({"a": [document] * 3}, indent=indent, ensure_ascii=False).encode()
    with pieces_of(size):
        assert whole(loads(text)) == json.loads(text)


def test_damage_is_refused_wherever_it_is():
    text = r'{"a": [[1, 2], [3, "],\"é"], {"b": [5, 6, 7, 8], "c": {}}, [ ]], "z": [1]}'.encode()
    for at in range(len(text)):
        for new in (b"", b",", b"]", b"[", b"}", b'"'):
            damaged = text[:at] + new + text[at + 1 :]
            try:
                expected = json.loads(damaged)
            except ValueError:
                with pieces_of(16), pytest.raises(RequestError, match="failed to parse"):
                    loads(damaged)
            else:
                with pieces_of(16):
                    assert whole(loads(damaged)) == expected


def test_a_mistake_has_its_place_in_the_whole_text():
    text = '{"é": 1,\n "a": [1, 2, 3, 4, 5, 6, 7, 8,\n 9, 10, 11, oops, 12]}'.encode()
    with pytest.raises(RequestError, match="line 3 column 13") as at_once:
        loads(text)
    with pieces_of(16), pytest.raises(RequestError) as in_pieces:
        loads(text)
    assert str(in_pieces.value) == str(at_once.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_honoured_at_any_size(encoding):
    document = {"é": list(range(20))}
    text = json.dumps(document, ensure_ascii=False).encode(encoding)
    with pieces_of(16):
        assert whole(loads(text)) == document
    assert loads(text) == document


def body(document):
    return json.dumps(document, separators=(",", ":")).encode()


def specs(datatype):
    return [TensorSpec("x", datatype, None)]


def infer(datatype, shape, data):
    text = body({"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}]})
    return lambda: http_infer.Decoder(SHARED, LIMITS).decode("m", None, text, None).request.inputs


def generating(datatype, shape, data):
    kind = datatype.replace("BYTES", "STRING")
    contract = Contract(parse(f'input {{ name: "x" data_type: TYPE_{kind} dims: [-1, 1] }}'))
    text = body({"x": data})
    return lambda: generate.decode(contract, None, text, LIMITS).inputs


def instances(datatype, shape, data):
    text = body({"instances": data})
    return lambda: predict.decode(specs(datatype), loads(text), LIMITS)


def named_instances(datatype, shape, data):
    return instances(datatype, shape, [{"x": row} for row in data])


def simple(datatype, shape, data):
    text = body({"data": {"x": data}})
    return lambda: values.read_inputs(specs(datatype), loads(text)["data"], LIMITS)


def classify(datatype, shape, data):
    text = body({"examples": [{"x": row} for row in data], "context": {"k": 1}})
    both = [*specs(datatype), TensorSpec("k", "INT8", None)]
    return lambda: examples.as_inputs(both, *examples.read(loads(text)), LIMITS)


def outcome(read):
    try:
        return {name: (a.dtype, a.shape, to_raw(a)) for name, a in read().items()}
    except RequestError as error:
        return str(error)


ROUTES = [infer, generating, instances, named_instances, simple, classify]
ELEMENTS = {
    "FP32": [0.1, 7, float("nan"), -1e30],
    "UINT64": [0, 2**64 - 1],
    "BOOL": [True, False],
    "BYTES": ["", "a\0", '"],é'],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("datatype", ELEMENTS)
def test_each_route_gives_the_same_tensors_and_errors(route, datatype):
    random = np.random.default_rng(0)
    for shape in ([40], [20, 2], [1, 30], [2, 12, 2], [20, 0]):
        array = random.choice(np.array(ELEMENTS[datatype], object), shape)
        sent = [array.tolist()]
        for misfit in (None, 1e300, [], ELEMENTS[datatype]) if array.size else ():
            spoiled = array.copy()
            spoiled[tuple(size - 1 for size in shape)] = misfit
            sent.append(spoiled.tolist())
        for data in sent:
            read = route(datatype, shape, data)
            expected = outcome(read)
            assert data is not sent[0] or not isinstance(expected, str)
            with pieces_of(30):
                assert outcome(read) == expected


def peak_of(read):
    tracemalloc.start()
    try:
        return elements_read(read), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def elements_read(read):
    try:
        return read()["x"].size
    except RequestError:
        return None


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("datatype", "item", "valid"),
    [("FP32", [0.5], True), ("FP64", 0, True), ("BYTES", "ab", True), ("FP32", [[], {}], False)],
)
def test_memory_stays_under_eight_times_the_body(route, datatype, item, valid):
    size = 2_000_000
    row = {"x": item} if route in (named_instances, classify) else item
    count = size // (len(body(row)) + 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "_MANY_VALUES", 1000)
        elements, peak = peak_of(route(datatype, [count], [item] * count))
    assert elements == (count if valid else None)
    assert peak < 6 * size  # the server also holds the body, and for a moment a copy of it


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (b"{%b}" % b",".join(b'"%d":0' % n for n in range(260_000)), "too many named values"),
        (b'{"x":[%b]}' % b",".join(b'"%x"' % n for n in range(510_000)), "different short strings"),
    ],
    ids=["names", "strings"],
)
def test_what_cannot_be_kept_small_is_refused(text, phrase):
    with pytest.raises(RequestError, match=phrase):
        loads(text)


def test_repeated_strings_share_their_memory():
    words = [b"ab", b"cd\0"] * 500
    message = service_pb2.ModelInferRequest()
    message.inputs.add(name="x", datatype="BYTES", shape=[1000]).contents.bytes_contents[:] = words
    typed = grpc_infer.Decoder(SHARED, LIMITS).decode(message.SerializeToString()).inputs["x"]
    for array in (typed, from_raw("x", "BYTES", [1000], to_raw(typed))):
        assert array.tolist() == words
        assert len(set(map(id, array))) == 2


def test_long_typed_contents_keep_their_values_and_range():
    message, numbers = service_pb2.ModelInferRequest(), np.arange(70_000) % 256
    contents = message.inputs.add(name="x", datatype="UINT8", shape=[2, 35_000]).contents
    contents.uint_contents.extend(numbers.tolist())
    decoded = grpc_infer.Decoder(SHARED, LIMITS).decode(message.SerializeToString()).inputs["x"]
    np.testing.assert_array_equal(decoded, numbers.reshape(2, -1))
    contents.uint_contents[-1] = 256
    with pytest.raises(RequestError, match="does not fit UINT8"):
        grpc_infer.Decoder(SHARED, LIMITS).decode(message.SerializeToString())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with rig.start(tmp_path_factory.mktemp("models")) as server:
        example = np.zeros((1, 300_000), np.float32)
        server.add("total", lambda x: x.sum(axis=1, keepdims=True), example=example)
        yield server


ROW = [0.5] * 300_000
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, len(ROW)], "data": ROW}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v2/models/total/infer", {"inputs": [TENSOR]}),
        ("/v2/models/total/generate", {"x": ROW}),
        ("/v1/models/total:predict", {"instances": [ROW]}),
        ("/v1/models/total:regress", {"examples": [{"x": ROW}]}),
        ("/", {"model_name": "total", "data": {"x": [ROW]}}),
    ],
)
def test_others_are_served_while_a_large_body_is_read(server, monkeypatch, path, fields):
    reading, release, parse_long = threading.Event(), threading.Event(), json_pieces.parse_long

    def held(text):
        reading.set()
        assert release.wait(30)
        return parse_long(text)

    monkeypatch.setattr(json_pieces, "parse_long", held)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(rig.call, server.http_url, "POST", path, fields)
        assert reading.wait(30)
        assert server["pair"].infer({"a": [[1, 2]], "b": [[3, 4]]})["sum"].tolist() == [[4, 6]]
        release.set()
        assert b"150000.0" in large.result().body


@pytest.mark.parametrize("path", ["/v2/logging", "/v2/repository/models/pair/load"])
def test_other_calls_refuse_many_values_unparsed(server, monkeypatch, path):
    monkeypatch.delattr(json_pieces, "parse")
    reply = rig.call(server.http_url, "POST", path, {"parameters": ROW})
    assert (reply.status, "far more values" in reply.json["error"]) == (400, True)


def test_too_many_batches_in_one_request_are_refused(server):
    server.add("each", lambda x: x, example=[0.5]).configure(max_batch_size=2)
    reply = rig.call(server.http_url, "POST", "/v1/models/each:predict", {"instances": ROW})
    assert "300,000 rows, which is over 50,000 batches of 2" in reply.json["error"]


@pytest.mark.parametrize("shape", [(9, 2), (2, 9), (2, 3, 9)])
def test_a_reply_written_in_pieces_is_the_same(monkeypatch, shape):
    numbers = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    numbers.flat[-1] = np.nan
    outputs = {"y": numbers, "words": np.full(shape, b"null", object)}
    rows = {name: array.reshape(len(array), -1) for name, array in outputs.items()}

    def replies():
        written = [
            values.write_all(outputs),
            predict.encode_rows(outputs),
            predict.encode_rows({"y": numbers}),
            examples.encode_regression(numbers.size, {"y": numbers}),
            examples.encode_classes(len(numbers), {}, {"y": rows["y"], "classes": rows["words"]}),
            {name: json_values.write_tensor(name, array) for name, array in outputs.items()},
        ]
        return list(map(json_values.dumps, written))

    expected = replies()
    for module in (json_values, values):
        monkeypatch.setattr(module, "PIECE_ELEMENTS", 4)
    assert replies() == expected


def test_a_long_feature_makes_the_same_tf_example(monkeypatch):
    text = body({"examples": [{"n": list(range(40)), "x": [1] * 30 + [0.5]}, {"s": ["ab"] * 20}]})

    def read():
        return examples.as_serialized(specs("BYTES")[0], *examples.read(loads(text)), LIMITS)

    messages = import_tensorflow().train.Example.FromString
    expected = list(map(messages, read()["x"]))
    with pieces_of(30):
        assert list(map(messages, read()["x"])) == expected
    monkeypatch.setattr(examples, "_MOST_VALUES", 70)
    assert "an example may hold 70 values" in outcome(read)


def test_a_client_that_leaves_during_decoding_cancels_its_request():
    exchange, request = SimpleNamespace(), InferRequest("m", None, {})
    loop = SimpleNamespace(call_soon_threadsafe=lambda callback: callback())

    def decode():
        exchange.inference.cancelled = True  # as the connection does when it is lost
        return request

    with ThreadPoolExecutor(1) as pool:
        LoopBridge(loop, pool).run(exchange, decode, partial(setattr, exchange, "inference"))
    assert request.cancelled
