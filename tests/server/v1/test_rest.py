"""TensorFlow Serving's REST API, on models of other backends."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.server.protocol import rig
from workbench._triton.tensors import DTYPES


def ask(http, path, body):
    reply = http("POST", f"/v1/models/{path}", body)
    assert reply.status == 200, reply.body
    return reply.json


def test_rows_and_columns_with_one_input_and_output(http):
    rows, doubled = [[1, 2, 3], [4, 5, 6.5]], [[2, 4, 6], [8, 10, 13]]
    for instances in (rows, [{"x": row} for row in rows]):
        assert ask(http, "double:predict", {"instances": instances}) == {"predictions": doubled}
    for inputs in (rows, {"x": rows}):
        assert ask(http, "double/versions/1:predict", {"inputs": inputs}) == {"outputs": doubled}


def test_rows_and_columns_with_several(http):
    instances = [{"a": [1, 2], "b": [10, 20]}, {"b": [30, 40], "a": [3, 4]}]
    assert ask(http, "pair:predict", {"instances": instances})["predictions"] == [
        {"sum": [11, 22], "difference": [-9, -18]},
        {"sum": [33, 44], "difference": [-27, -36]},
    ]
    body = {"signature_name": "serving_default", "inputs": {"a": [[1, 2]], "b": [[3, 4]]}}
    assert ask(http, "pair:predict", body) == {
        "outputs": {"sum": [[4, 6]], "difference": [[-2, -2]]}
    }


def test_rows_of_single_numbers_keep_the_models_own_shape(http):
    assert ask(http, "default:predict", {"instances": [1, 2.5]}) == {"predictions": [-1, -2.5]}
    first, second = ask(http, "default:predict", b'{"inputs": [NaN, Infinity]}')["outputs"]
    assert math.isnan(first)
    assert second == -math.inf


def test_a_last_axis_of_one_may_be_left_out(http, common):
    common.add("column", lambda x: x / 2 + 2, example=np.zeros((1, 1), np.float32))
    assert ask(http, "column:predict", {"instances": [1, 2, 5]}) == {"predictions": [2.5, 3, 4.5]}
    assert ask(http, "column:predict", {"instances": [[1]]}) == {"predictions": [[2.5]]}


@pytest.mark.parametrize("datatype", DTYPES)
def test_each_type_comes_back_as_it_went(http, datatype):
    sample = rig.sample(datatype).tolist()
    rows = [[item.decode() for item in sample[0]]] if datatype == "BYTES" else sample
    assert ask(http, f"{datatype}:predict", {"instances": rows}) == {"predictions": rows}


def test_bytes_travel_as_b64(http, common):
    row = [{"b64": "/wA="}, {"b64": "aGk"}, {"b64": "_wA="}]
    assert ask(http, "BYTES:predict", {"instances": [row]})["predictions"] == [
        [{"b64": "/wA="}, "hi", {"b64": "/wA="}]
    ]
    common.add("files", lambda x: {"x_bytes": x}, example=np.array([b""], object))
    answer = ask(http, "files:predict", {"instances": [{"b64": "aGk="}, "hi"]})
    assert answer == {"predictions": [{"b64": "aGk="}] * 2}


def test_more_rows_than_a_batch_holds_are_cut_up_and_joined(http, common):
    rows = np.arange(3 * 41).reshape(41, 3)
    before = common["double"].statistics()["model_stats"][0]["execution_count"]
    answer = ask(http, "double:predict", {"instances": rows.tolist()})
    assert answer["predictions"] == (2 * rows).tolist()
    assert common["double"].statistics()["model_stats"][0]["execution_count"] - before == 11


def test_both_protocols_share_a_batch(http, common):
    model = common.add("sizes", lambda x: x * 0 + len(x), example=np.zeros((1, 1), np.int32))
    model.configure(max_batch_size=3, max_queue_delay_microseconds=60_000_000)
    with ThreadPoolExecutor() as pool:
        v2 = pool.submit(model.infer, [[0]])
        simple = pool.submit(http, "POST", "/", {"model_name": "sizes", "data": {"x": [[0]]}})
        assert ask(http, "sizes:predict", {"instances": [[0]]}) == {"predictions": [[3]]}
    assert v2.result()["output"].tolist() == simple.result().json["output"] == [[3]]


def test_one_version_answers_all_of_a_request_that_meets_a_swap(http, common):
    gate, example = rig.Gate(), np.zeros((1, 1), np.int32)
    common.add("swapped", gate, example=example).configure(max_batch_size=1)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, http, "swapped:predict", {"instances": [[1]] * 8})
        assert gate.entered.wait(60)
        common.add("swapped", lambda x: x + 1, example=example)
        gate.open.set()
        assert answer.result() == {"predictions": [[2]] * 8}


def test_the_rest_of_a_request_is_dropped_when_its_client_leaves(common):
    gate = rig.Gate()
    model = common.add("left", gate, example=np.zeros((1, 1), np.int32))
    model.configure(max_batch_size=1)
    with rig.Wire(common.http_url) as wire:
        wire.send(rig.post("/v1/models/left:predict", {"instances": [[1]] * 500}))
        assert gate.entered.wait(60)
        [exchange] = [c._current for c in list(common._core._listeners._connections) if c._current]
    rig.eventually(lambda: exchange.inference.cancelled)
    gate.open.set()
    rig.eventually(lambda: model.statistics()["model_stats"][0]["inference_stats"]["fail"]["count"])
    assert len(gate.seen) <= 2


def test_features_are_inputs_for_a_model_that_parses_no_examples(http):
    examples = {"examples": [{"x": 1}, {"x": 2.5}]}
    assert ask(http, "default:regress", examples) == {"results": [-1, -2.5]}
    shared = {"context": {"x": [1, 2, 3]}, "examples": [{}, {}]}
    scores = [["cat", 2], ["dog", 4], ["", 6]]
    assert ask(http, "double:classify", shared) == {"results": [scores, scores]}


def test_status_has_the_keys_of_both_servers(http, common):
    tensor = {"dtype": 1, "shape": [-1, 3]}
    fine = {"error_code": "OK", "error_message": ""}
    expected = {
        "model_version_status": [{"version": "1", "state": "AVAILABLE", "status": fine}],
        "model_name": "double",
        "model_base_path": str(common.repository / "double"),
        "model_version_list": ["1"],
        "model_signature": {
            "inputs": [{"name": "x", **tensor}],
            "outputs": [{"name": "y", **tensor}],
        },
        "platform": "onnxruntime",
    }
    assert http("GET", "/v1/models/double").json == expected
    assert http("GET", "/v1/models/double/versions/1").json == expected
    assert expected in http("GET", "/v1/models").json
    assert http("GET", "/health").body == b"healthy"


def test_status_says_why_a_version_did_not_load(http, common):
    (rig.store_doubler(common.repository, "broken") / "1/model.onnx").write_bytes(b"text")
    assert http("POST", "/v2/repository/models/broken/load").status == 400
    [row] = http("GET", "/v1/models/broken").json["model_version_status"]
    assert (row["state"], row["status"]["error_code"]) == ("END", "UNKNOWN")
    assert "model.onnx" in row["status"]["error_message"]


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("double:predict", {}, "either 'instances'"),
        ("double:predict", {"instances": [[1]], "inputs": [[1]]}, "either 'instances'"),
        ("double:predict", {"instances": []}, "at least one row"),
        ("double:predict", {"instances": [1, 2, 3]}, "one more list"),
        ("double:predict", {"instances": [[1, 2]]}, "shape [1,2], but the model takes [-1,3]"),
        ("double:predict", {"instances": [[1, 2, 3, 4], [5, 6]]}, "uneven"),
        ("double:predict", {"instances": [[1, 2, [3]]]}, "uneven"),
        ("double:predict", {"instances": [[1, 2, True]]}, "true or false"),
        ("double:predict", {"instances": [[1, 2, "3"]]}, 'holds "3"'),
        ("double:predict", {"instances": [[1, 2, 1e39]]}, "in its range"),
        ("double:predict", {"inputs": {"z": [[1, 2, 3]]}}, "no input 'z'; its inputs are 'x'"),
        ("double:predict", {"inputs": [[0] * 3] * 9000}, "--max-tensor-size"),
        ("double:predict", b'{"inputs": ' + b"[" * 200 + b"]" * 200 + b"}", "--max-json-depth"),
        ("double:predict", {"inputs": [[1, 2, 3]], "signature_name": "x"}, "'serving_default'"),
        ("pair:predict", {"instances": [[1, 2]]}, "names each"),
        ("pair:predict", {"inputs": {"a": [[1, 2]]}}, "also needs 'b'"),
        ("pair:predict", {"instances": [{"a": [1, 2], "b": [1, 2]}, {"a": [1, 2]}]}, "[1] has 'a'"),
        ("pair:predict", {"inputs": {"a": [[1, 2]], "b": [[1, 2]] * 2}}, "same batch size"),
        ("INT32:predict", {"inputs": [[1, 2, 1.5]]}, "whole numbers"),
        ("FP16:predict", {"inputs": [[1, 2, 70000]]}, "too large for FP16"),
        ("BYTES:predict", {"inputs": [["", "", {"b64": "a*"}]]}, "not base64"),
        ("double:regress", {"examples": [{"x": [1, 2, 3]}]}, "needs one number"),
        ("default:classify", {"examples": [{"x": 1}]}, "needs a list of scores"),
        ("default:regress", {"examples": [{"x": 1}], "context": {"x": 1}}, "keep one"),
        ("double:classify", {"examples": [{}] * 9000, "context": {"x": [1] * 3}}, "--max-tensor"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_request_is_explained(http, path, body, phrase):
    reply = http("POST", f"/v1/models/{path}", body)
    assert (reply.status, phrase in reply.json["error"]) == (400, True), reply.body


@pytest.mark.parametrize(
    ("method", "path", "status", "phrase"),
    [
        ("POST", "absent:predict", 404, "'absent' is not found"),
        ("POST", "double/versions/7:predict", 404, "version 7 is not found"),
        ("GET", "absent", 404, "'absent' is not found"),
        ("GET", "double/versions/7", 404, "no version 7"),
        ("GET", "double:predict", 405, "use POST"),
        ("POST", "double/predict", 404, ":predict"),
    ],
)
def test_a_wrong_path_is_explained(http, method, path, status, phrase):
    reply = http(method, f"/v1/models/{path}")
    assert (reply.status, phrase in reply.json["error"]) == (status, True), reply.body


@pytest.mark.parametrize("path", ["/", "/v1/models/default:predict"])
def test_the_guard_and_the_size_limit_hold_here_too(http, path):
    body = {"instances": [1], "data": {"x": [1]}}
    assert http("POST", path, body).status == 200
    assert http("POST", path, body, {"Origin": "http://page.test"}).status == 403
    assert http("POST", path, body, {"Host": "page.test"}).status == 403
    assert "--http-max-input-size" in http("POST", path, b" " * (2 << 20)).json["error"]
