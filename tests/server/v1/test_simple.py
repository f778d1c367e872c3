"""simple_tensorflow_serving's POST /, its pictures and its generated clients."""

import base64
import json
import os
import shutil
import subprocess
import sys
from io import BytesIO
from urllib.parse import quote

import numpy as np
import pytest
import urllib3
from PIL import Image

from tests.server.protocol import rig
from workbench._base.errors import RequestError
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.v1 import images
from workbench._triton.tensors import TensorSpec

PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)
GREY = np.asarray(Image.fromarray(PIXELS).convert("L"))


def picture(pixels=PIXELS, kind="PNG", **options):
    file = BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def send_form(http, *fields):
    body, content_type = urllib3.encode_multipart_formdata(fields)
    return http("POST", "/", body, {"Content-Type": content_type})


def test_json_goes_to_the_default_model_or_the_named_one(http):
    for version in ({}, {"model_version": 1}, {"model_version": "1"}, {"model_version": -1}):
        assert http("POST", "/", {"data": {"x": [1, 2]}, **version}).json == {"output": [-1, -2]}
    body = {"model_name": "pair", "data": {"a": [[11.0, 2.0]], "b": [[1, 1]]}}
    assert http("POST", "/", body).json == {"sum": [[12, 3]], "difference": [[10, 1]]}


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"x": [1]}, "needs 'data'"),
        ({"model_name": "absent"}, "'absent' is not found"),
        ({"model_version": 2}, "version 2 is not found"),
        ({"model_version": "new"}, "whole number"),
        (b"x=1", "failed to parse"),
    ],
)
def test_every_mistake_is_a_400(http, body, phrase):
    reply = http("POST", "/", body)
    assert (reply.status, phrase in reply.json["error"]) == (400, True), reply.body


@pytest.mark.parametrize("field", ["preprocess", "postprocess"])
def test_stored_code_is_refused_not_skipped(http, field):
    replies = [http("POST", "/", {"data": {"x": [1]}, field: on}) for on in (True, "true", 1)]
    replies.append(send_form(http, ("image", ("a.png", picture())), (field, "true")))
    for reply in replies:
        assert (reply.status, f"'{field}' is not supported" in reply.json["error"]) == (400, True)
    for off in (False, "false", None):
        assert http("POST", "/", {"data": {"x": [1]}, field: off}).json == {"output": [-1]}


def test_a_field_that_would_change_the_answer_is_not_dropped(http, common):
    file = ("x", ("a.png", picture()))
    common.add("seen", lambda x: x, example=PIXELS[None])
    for extra, phrase in [
        (("data", "{}"), "post JSON instead"),
        (("channel_layout", "BGR"), "must be one of 'L', 'RGB', 'RGBA'"),
        (("x", "1"), "send it as a file"),
    ]:
        assert phrase in send_form(http, file, ("model_name", "seen"), extra).json["error"]


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("RGB", 3), ("RGBA", 4)])
def test_channel_layout_chooses_where_the_shape_does_not(mode, channels):
    for last, expected in ((-1, channels), (3, 3)):
        spec = TensorSpec("x", "UINT8", (-1, -1, -1, last))
        tensors = images.decode([spec], {"x": [picture()]}, "", Limits(), mode)
        assert tensors["x"].shape == (1, 5, 6, expected)


def test_pictures_in_a_form(http, common):
    common.add("pixels", lambda photo: photo, example=np.zeros((1, 5, 6, 3), np.float32))
    name, file = ("model_name", "pixels"), ("a.png", picture())
    assert send_form(http, name, ("image", file)).json == {"output": [PIXELS.tolist()]}
    answer = send_form(http, name, ("images", file), ("images", ("b.bmp", picture(kind="BMP"))))
    assert answer.json == {"output": [PIXELS.tolist()] * 2}
    large = ("big.png", picture(np.zeros((101, 100), np.uint8)))
    for fields, phrase in [
        ([("image", large)], "--max-image-pixels"),
        ([("image", ("a.bmp", picture(kind="BMP")[:-40]))], "cut short"),
        ([("image", ("a.txt", b"words"))], "not an image"),
        ([("image", "a.png")], "holds no file"),
        ([("other", file)], "no input 'other'"),
    ]:
        reply = send_form(http, name, *fields)
        assert (reply.status, phrase in reply.json["error"]) == (400, True), reply.body


def decoded(shape, file, given="", datatype="FP32", name="x"):
    spec = TensorSpec(name, datatype, shape)
    return images.decode([spec], {"image": [file]}, given, Limits())[name]


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ((-1, -1, -1, 3), "", PIXELS[None]),
        (None, "", PIXELS[None]),
        ((-1, 3, 5, 6), "", PIXELS.transpose(2, 0, 1)[None]),
        ((-1, 5, 6, 1), "", GREY[None, ..., None]),
        ((-1, 5, 6), "", GREY[None]),
        ((5, 6, 3), "", PIXELS),
        ((-1, 30), "", GREY.reshape(1, 30)),
        (None, "5, 6,1,3", PIXELS.reshape(5, 6, 1, 3)),
    ],
)
def test_a_picture_takes_the_inputs_layout(shape, given, expected):
    np.testing.assert_array_equal(
        decoded(shape, picture(), given), np.float32(expected), strict=True
    )


def test_a_picture_is_turned_upright_and_scaled_to_a_fixed_size():
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone saves a photo that was taken upright
    np.testing.assert_array_equal(decoded(None, picture(exif=exif))[0], np.rot90(PIXELS, -1))
    deep = picture(np.full((40, 30), 200 * 257, np.uint16))
    np.testing.assert_array_equal(decoded((-1, 8, 9, 1), deep), np.full((1, 8, 9, 1), 200))
    with pytest.raises(RequestError, match="6 x 5 does not fill"):
        decoded((-1, 784), picture())


def test_a_string_input_gets_the_file(http, common):
    common.add("file", lambda image: image, example=np.array([b""], object))
    content = bytes(range(256)) + b"\r\n--\r\n"
    [answer] = send_form(http, ("model_name", "file"), ("image", ("a", content))).json["output"]
    assert base64.b64decode(answer["b64"]) == content
    assert decoded((-1,), b"\xff\xff", "", "BYTES", "images").tolist() == [b"__8="]


ODD_MODEL = 'it\'s "$(echo a)" `b` %s {c} 語😀'
ODD_INPUTS = ["x\nEOF\n'\"\\`$HOME\u2028", "__proto__"]
RUNNERS = {
    "python": ("client.py", [sys.executable]),
    "bash": ("client.sh", ["bash"]),
    "javascript": ("client.js", ["node"]),
    "golang": ("client.go", ["go", "run"]),
}


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """A server with a token, whose model has names that would break careless quoting."""
    from onnx import TensorProto, helper

    ends = [
        helper.make_tensor_value_info(n, TensorProto.BOOL, ["n", 2]) for n in (*ODD_INPUTS, "y")
    ]
    graph = helper.make_graph(
        [helper.make_node("Equal", ODD_INPUTS, ["y"])], "g", ends[:2], ends[2:]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    repository = tmp_path_factory.mktemp("models")
    folder = rig.store_doubler(repository, ODD_MODEL)
    (folder / "1/model.onnx").write_bytes(model.SerializeToString())
    with rig.start(repository, token="a-token-for-this-test") as server:
        yield server.http_url.replace("127.0.0.1", "localhost")


@pytest.mark.parametrize(
    "language", [*list(RUNNERS)[:3], pytest.param("golang", marks=pytest.mark.slow)]
)
def test_a_generated_client_prints_the_reply(closed, language, tmp_path):
    name, command = RUNNERS[language]
    if not shutil.which(needed := "curl" if language == "bash" else command[0]):
        pytest.skip(f"needs {needed}")
    path, token = (
        f"/v1/models/{quote(ODD_MODEL)}/gen_client?language={language}",
        "a-token-for-this-test",
    )
    assert rig.call(closed, "GET", path).status == 401
    program = rig.call(closed, "GET", path, None, {"Authorization": f"Bearer {token}"}).body
    assert f"http://{closed}/".encode() in program
    assert token.encode() not in program
    (tmp_path / name).write_bytes(program)
    environment = os.environ | {"WORKBENCH_TOKEN": token}
    printed = subprocess.check_output([*command, name], cwd=tmp_path, env=environment)
    assert json.loads(printed) == {"y": [[True, True]]}


def test_the_sample_request_is_one_that_the_model_answers(http):
    sample = http("GET", "/v1/models/pair/versions/1/gen_json").json
    zeros = [[0, 0]]
    assert sample == {"model_name": "pair", "model_version": 1, "data": {"a": zeros, "b": zeros}}
    assert http("POST", "/", sample).json == {"sum": zeros, "difference": zeros}


def test_a_client_calls_the_address_that_was_asked_for(http):
    path = "/v1/models/pair/gen_client"
    headers = {"Host": "[::1]:9443", "X-Forwarded-Proto": "https"}
    assert b" 'https://[::1]:9443/' " in http("GET", path, None, headers).body
    assert "Host header" in http("GET", path, None, {"Host": "a'b@localhost"}).json["error"]
    assert "bash, python, javascript, golang" in http("GET", f"{path}?language=c").json["error"]
