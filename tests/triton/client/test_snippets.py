import json
import subprocess
import sys
from urllib.parse import quote

import ml_dtypes
import numpy as np

from workbench._triton.client import Endpoint, as_curl, as_python

AWKWARD = 'it\'s "$(touch made)" `touch made` \\ {a,b} é\nEOF\n'


def run(program, text, folder):
    done = subprocess.run([program], input=text.encode(), capture_output=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_names_and_text_stay_text(plain, tmp_path):
    inputs = {AWKWARD: np.array([AWKWARD]), "flag": np.array([True])}
    run("bash", as_curl(plain.endpoint, AWKWARD, inputs, 2), tmp_path)
    path, request = plain.received[0]
    assert path == f"/v2/models/{quote(AWKWARD, safe='')}/versions/2/infer"
    assert [(i["name"], i["data"]) for i in request["inputs"]] == [
        (AWKWARD, [AWKWARD]),
        ("flag", [True]),
    ]
    plain.answer = lambda request: (200, {"outputs": []})
    run(sys.executable, as_python(plain.endpoint, AWKWARD, inputs, 2), tmp_path)
    assert plain.received[1][0] == path
    assert plain.received[1][1]["inputs"][0]["name"] == AWKWARD
    assert not list(tmp_path.iterdir())


def test_an_image_is_short_exact_and_one_row_to_a_line(plain, tmp_path):
    image = np.zeros((1, 28, 28, 1), np.float32)
    image[0, 3, 4:7, 0] = [0.1, 1, 77 / 255]
    command = as_curl(plain.endpoint, "mnist", {"x": image})
    assert "\n    0, 0, 0, 0, 0.1, 1, 0.3019608, 0, 0," in command
    assert command.count("\n    0") == 28
    sent = json.loads(run("bash", command, tmp_path))["outputs"][0]["data"]
    assert np.array_equal(np.float32(sent), image.ravel())


def test_a_tensor_longer_than_a_command_line_can_be_sent(plain, tmp_path):
    run("bash", as_curl(plain.endpoint, "m", {"x": np.arange(40_000)}), tmp_path)
    assert plain.received[0][1]["inputs"][0]["data"] == list(range(40_000))


def test_what_json_cannot_hold_reaches_a_real_model_unchanged(server, tmp_path):
    inputs = {
        "half": np.float16([[0.1, np.nan, -np.inf, -0.0]]),
        "brain": np.array([[0.1, 3e38]], ml_dtypes.bfloat16),
        "raw": np.array([[b"\xff\x00"]], object),
        "large": np.uint64([[2**64 - 1]]),
    }
    seen = []

    def record(half, brain, raw, large):
        seen.append([half.tobytes(), brain.tobytes(), raw.tolist(), large.tolist()])
        return {"answer": np.full((len(half), 1), 42, np.int32)}

    server.add("record", record, example=inputs)
    seen.clear()
    record(**inputs)
    http, grpc = Endpoint(server.http_url), Endpoint(None, server.grpc_url)
    assert b'"answer"' in run("bash", as_curl(http, "record", inputs), tmp_path)
    for endpoint in (http, grpc):
        program = as_python(endpoint, "record", inputs)
        assert run(sys.executable, program, tmp_path) == b"answer [[42]]\n"
    assert seen == [seen[0]] * 4
