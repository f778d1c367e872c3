import base64
import json

import numpy as np
import pytest

from workbench._base.errors import RequestError
from workbench._lab.load.inputs import build_requests, contract_for_load
from workbench._triton.tensors import DTYPES


def model(max_batch_size=4, optional=(), **inputs):
    """Each input is (datatype, *dims)."""
    batch = [-1] if max_batch_size else []
    tensors = [{"name": n, "datatype": t, "shape": batch + d} for n, (t, *d) in inputs.items()]
    config = {
        "max_batch_size": max_batch_size,
        "input": [{"name": name, "optional": True} for name in optional],
    }
    return contract_for_load({"name": "m", "inputs": tensors}, config)


def values(requests, name="x"):
    return [request[name].tolist() for request in requests]


def b64(raw):
    return {"b64": base64.encodebytes(raw).decode()}


@pytest.fixture
def saved(tmp_path):
    def save(*samples, encoding="utf-8"):
        path = tmp_path / "data.json"
        text = json.dumps({"data": samples, "validation_data": []}, indent=1, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
        return path

    return save


@pytest.mark.parametrize("source", [None, "zero"])
@pytest.mark.parametrize("datatype", DTYPES)
def test_made_up_data_has_the_declared_type_and_shape(datatype, source):
    [request] = build_requests(model(x=(datatype, -1, 3)), source, {"x": [5, 3]}, 2)
    assert (request["x"].dtype, request["x"].shape) == (DTYPES[datatype], (2, 5, 3))
    assert (len(set(request["x"].flat)) == 1) == (source == "zero")


def test_optional_inputs_are_made_up_only_when_given_a_shape():
    declared = model(optional=["mask"], x=("FP32", 2), mask=("BOOL", -1))
    assert list(build_requests(declared, None)[0]) == ["x"]
    assert list(build_requests(declared, None, {"mask": [3]})[0]) == ["x", "mask"]


def test_arrays_are_sent_whole_or_cut_to_the_batch_size():
    declared, rows = model(x=("FP32", 1)), np.array([[1], [2], [3]])
    assert values(build_requests(declared, rows)) == [[[1], [2], [3]]]
    assert values(build_requests(declared, rows, None, 2)) == [[[1], [2]], [[3], [1]]]
    assert values(build_requests(declared, [{"x": [7]}, {"x": [[8]]}])) == [[[7]], [[8]]]
    assert build_requests(declared, rows)[0]["x"].dtype == np.float32


def test_a_model_without_batching_gets_no_batch_axis():
    assert values(build_requests(model(0, x=("INT8", -1)), "zero", {"x": [2]}, 1)) == [[0, 0]]
    with pytest.raises(RequestError, match="takes no batches"):
        build_requests(model(0, x=("INT8", 2)), None, None, 2)


@pytest.mark.parametrize(
    ("inputs", "shapes", "batch_size", "message"),
    [
        (None, None, None, r"variable shape \[-1,2\].*--shape x:16,2"),
        (None, {"y": [1]}, None, r"no input 'y'; its inputs are \['x'\]"),
        (None, {"x": [3, 3]}, None, r"\[3,3\] does not fit"),
        (None, {"x": [-1, 2]}, None, "each size of input 'x'"),
        (None, {"x": [10**9, 2]}, None, "256 MiB"),
        (None, {"x": [1, 2]}, 5, "max_batch_size of 'm', 4"),
        (None, {"x": [1, 2]}, 0, "batch_size must be"),
        ([{"x": np.zeros((5, 1, 2))}], None, None, "max_batch_size of 'm', 4"),
        (np.zeros((0, 1, 2)), None, None, "at least 1"),
        (np.zeros(2), None, None, "does not fit"),
        ([[0, 300]], None, None, "UINT8, which cannot hold 300"),
        ([[0, 0.5]], None, None, r"cannot hold 0\.5"),
        ([["a", "b"]], None, None, "its data is text"),
        ({}, None, None, "also needs data"),
        ("randon", None, None, "also takes 'random' or 'zero'"),
    ],
)
def test_unusable_inputs_are_refused(inputs, shapes, batch_size, message):
    with pytest.raises(RequestError, match=message):
        build_requests(model(x=("UINT8", -1, 2)), inputs, shapes, batch_size)


@pytest.mark.parametrize(
    "written",
    [
        [1, 2, 3, 4],
        [1.0, 2.0, 3.0, 4.0],
        [[1, 2], [3, 4]],
        [[[1, 2], [3, 4]]],
        {"content": [1, 2, 3, 4]},
        {"content": [1, 2, 3, 4], "shape": [2, 2]},
        {"content": [1, 2, 3, 4], "shape": [1, 2, 2]},
        b64(np.int32([1, 2, 3, 4]).tobytes()),
        {"content": b64(np.int32([1, 2, 3, 4]).tobytes()), "shape": [2, 2]},
    ],
)
def test_every_way_of_writing_a_tensor_gives_the_same_request(saved, written):
    requests = build_requests(model(x=("INT32", -1, 2)), saved({"x": written}))
    assert values(requests) == [[[[1, 2], [3, 4]]]]
    assert requests[0]["x"].dtype == np.int32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_survives_the_ways_a_file_is_saved(saved, encoding):
    path = saved({"x": ["é"]}, {"x": "plain"}, encoding=encoding)
    assert values(build_requests(model(x=("BYTES", 1)), path)) == [[["é".encode()]], [[b"plain"]]]


def test_base64_bytes_may_have_their_length_or_not(saved):
    jpeg = b"\xff\xd8\xff\xe0" + bytes(80)
    path = saved({"x": b64(jpeg)}, {"x": b64(b"\x54\0\0\0" + jpeg)}, {"x": [b64(jpeg)]})
    assert values(build_requests(model(x=("BYTES", 1)), path)) == [[[jpeg]]] * 3


def test_streams_and_files_are_joined_and_batched_in_order(saved):
    path = saved([{"x": [1]}, {"x": [2]}], [{"x": [3]}])
    requests = build_requests(model(x=("FP32", 1)), [path, path], None, 2)
    assert values(requests) == [[[1], [2]], [[3], [1]], [[2], [3]]]


def test_input_data_may_be_utf_16(tmp_path):
    (tmp_path / "data.json").write_bytes('{"data": [{"x": ["é"]}]}'.encode("utf-16"))
    requests = build_requests(model(x=("BYTES", 1)), tmp_path / "data.json")
    assert values(requests) == [[["é".encode()]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_has_a_file_for_each_input(tmp_path, encoding):
    (tmp_path / "x").write_bytes(np.float32([1, 2]).tobytes())
    (tmp_path / "words").write_bytes("one\r\ntwo\r\n".encode(encoding))
    requests = build_requests(model(x=("FP32", 2), words=("BYTES", 2)), tmp_path)
    assert (values(requests), values(requests, "words")) == ([[[1, 2]]], [[[b"one", b"two"]]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "data.json:1: not valid JSON"),
        (b'{"data": [\n{"x": [1, 2],}]}', "data.json:2: not valid JSON"),
        (b'{"data": [{"x": ["\xe9"]}]}', "UTF-8"),
        (b'[{"x": [1, 2]}]', 'no "data" list'),
        (b'{"data": []}', "an object for each sample"),
        (b'{"data": [{"x": [1, 2]}, {"X": [1, 2]}]}', "sample 2: .* no input 'X'"),
        (b'{"data": [{"x": [1, 2, 3]}]}', "a multiple of 2 values, but has 3"),
        (b'{"data": [{"x": [1, null]}]}', "has no value at"),
        (b'{"data": [{"x": [1, 1e99]}]}', "cannot hold 1e"),
        (b'{"data": [{"x": {"shape": [1, 2]}}]}', '"content" or "b64"'),
        (b'{"data": [{"x": {"b64": "?"}}]}', "not valid base64"),
        (b'{"data": [{"x": {"b64": "AAAA"}}]}', "not a whole number of FP32"),
        (b'{"data": [{"x": [1, 2]}, {"x": [1, 2, 3, 4]}]}', "cannot share a request"),
    ],
)
def test_a_bad_file_is_told_apart(tmp_path, text, message):
    (tmp_path / "data.json").write_bytes(text)
    with pytest.raises(RequestError, match=message):
        build_requests(model(x=("FP32", -1, 2)), tmp_path / "data.json", None, 2)
