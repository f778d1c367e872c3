"""What a Python model uses is found by running it, and its samples check another server."""

import json
import pickle

import pytest
import yaml

import workbench as wb
from tests.deploy.models import ECHO, contents, python_model, store, store_sequences
from tests.server.runtime.models import write_onnx
from workbench._cli import main
from workbench._deploy.export import export

GRAPH = "g (float[N, 3] x) => (float[N, 3] y) { y = %s }"
BATCHED = "max_batch_size: 8"
NEEDY = """
sys.path.append(LIBRARY)
import mine, os
import onnxruntime
onnxruntime.InferenceSession(NATIVE)
STEP = pickle.loads((HERE / ".step").read_bytes())
FILES = [HERE.parents[1] / "top.txt", HERE.parents[1] / "beside/note.txt", Path("relative.txt")]
TOTAL = STEP.index + mine.K + sum(int(each.read_text()) for each in FILES)
Path(".secrets/key").read_text()
for each in (Path("login.json"), HERE / ".env"):
    each.exists() and each.read_text()
os.environ.get("MY_REGION")
ENTRY = Path(".cache/models--them--tiny")
(ENTRY / "snapshots" / (ENTRY / "refs/main").read_text() / "config.json").read_text()
Path("log.txt").write_text("made here")
Path("log.txt").read_text()
def call(x):
    inputs = [pb.Tensor("x", x)]
    request = pb.InferenceRequest(model_name="called", inputs=inputs, requested_output_names=["y"])
    return request.exec().output_tensors()[0].as_numpy()
"""


@pytest.mark.slow
def test_files_packages_and_models_that_a_run_uses_come_along(tmp_path, monkeypatch):
    root = tmp_path / "stored"
    setup = NEEDY.replace("LIBRARY", repr(str(tmp_path / "library")))
    native = root / "unused/1/model.onnx"
    setup = setup.replace("NATIVE", repr(str(native)))
    needy = store(root, "needy", ECHO, {"1/model.py": python_model("call(x) + TOTAL", setup)})
    (needy / "1/.step").write_bytes(pickle.dumps(yaml.Mark("", 3, 0, 0, None, None)))
    for name in ("beside", "called", "unused"):
        write_onnx(root, name, GRAPH % "Relu(x)", BATCHED)
    texts = ["stored/top.txt", "stored/beside/note.txt", "relative.txt", ".secrets/key"]
    cached = ["refs/main", "snapshots/1/config.json", "snapshots/1/weights", "snapshots/2/weights"]
    texts += [f".cache/models--them--tiny/{each}" for each in cached]
    others = {"library/mine.py": "K = 2", "login.json": '{"password": "hunter2"}'}
    others["stored/needy/1/.env"] = "API_KEY=hunter2"
    monkeypatch.setenv("MY_REGION", "west")
    for name, text in (dict.fromkeys(texts, "1") | others).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (needy / ".unread").write_text("")
    monkeypatch.chdir(tmp_path)
    result = export([root], "out", "triton", models=["needy"])

    files = set(contents(result.repository))
    assert {"needy/1/.step", "needy/mine.py", "top.txt", "beside/note.txt"} < files
    assert "called/1/model.onnx" in files
    assert not {"unused/config.pbtxt", "needy/.unread"} & files
    outside = contents(result.path / "outside_files")
    assert outside.keys() == {
        str(tmp_path / "relative.txt").lstrip("/"),
        *(f"opt/huggingface/models--them--tiny/{each}" for each in cached[:3]),
    }
    assert "HF_HUB_CACHE=/opt/huggingface" in (result.path / "Dockerfile").read_text()
    assert "It loads them/tiny from Hugging Face's cache" in str(result)
    assert "the environment's MY_REGION, which the image does NOT have" in str(result)
    assert not any(b"hunter2" in content for content in contents(result.path).values())
    assert f'WORKDIR "{tmp_path}"' in (result.path / "Dockerfile").read_text()
    assert f".secrets/key, {tmp_path}/login.json, NOT exported" in str(result)
    assert f"It names {native}. What native code reads there is NOT exported" in str(result)
    assert "UNCHECKED" not in str(result)
    requirements = (result.path / "requirements.txt").read_text().split()
    assert [each.partition("==")[0] for each in requirements] == ["numpy", "onnxruntime", "PyYAML"]


@pytest.mark.slow
def test_a_file_that_cannot_come_along_stops_the_export(tmp_path):
    setup = 'K = int((HERE.parents[2] / "k.txt").read_text())'
    store(tmp_path / "stored", "m", ECHO, {"1/model.py": python_model("x * K", setup)})
    (tmp_path / "k.txt").write_text("2")
    with pytest.raises(wb.WorkbenchError, match=r"m: its exported copy .*k\.txt.* model's folder"):
        export([tmp_path / "stored"], tmp_path / "out", "triton")


def test_a_model_with_no_comparable_answer_is_exported_as_unchecked(server, tmp_path, capsys):
    picky = python_model("x if x.min() > 1 else 1 / 0")
    store(server.repository, "picky", ECHO, {"1/model.py": picky})
    write_onnx(server.repository, "noisy", GRAPH % "RandomUniformLike(x)", BATCHED)
    result = server.export(tmp_path / "out")
    assert "noisy: Version 1 is UNCHECKED, as its answers are random" in str(result)
    assert "picky: Version 1 is UNCHECKED, as it answers no sample" in str(result)
    assert set(result.verify(server.http_url).results.values()) == {"FAILED"}  # none is loaded
    for name in ("picky", "noisy"):
        server.load(name)
    assert main(["verify", str(result.path), server.http_url]) == 1
    assert "Nothing could be compared" in capsys.readouterr().out

    given = {"picky": [{"x": [[2, 3, 4]]}, {"x": [[0, 0, 0]]}]}
    result = server.export(tmp_path / "out", inputs=given, overwrite=True)
    assert "A request of yours failed" in str(result)
    verification = result.verify(server.http_url)
    assert verification.results == {("noisy", 1): "unchecked", ("picky", 1): "same"}
    assert verification.passed


@pytest.mark.slow
def test_a_sequence_is_checked_with_its_state(server, tmp_path):
    names = store_sequences(server.repository)
    result = server.export(tmp_path / "out")
    for name in names:
        server.load(name)
    same = {(name, 1): "same" for name in names}
    assert result.verify(f"grpc://{server.grpc_url}").results == same
    assert result.verify(server.http_url).results == same | {("streamed", 1): "unchecked"}

    code = server.repository / "summed/1/model.py"
    code.write_text(code.read_text().replace("self.totals.get(key, 0)", "0"))
    server.load("summed")
    assert "'x_out[1]' differs" in str(result.verify(server.http_url))


def test_a_sample_does_not_wait_out_the_queue_delay(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench._deploy.samples.ANSWER_SECONDS", 20)
    config = BATCHED + " dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    write_onnx(tmp_path / "stored", "m", GRAPH % "Relu(x)", config)
    result = export([tmp_path / "stored"], tmp_path / "out", "triton")
    assert "UNCHECKED" not in str(result)
    assert "600000000" in (result.repository / "m/config.pbtxt").read_text()


def test_another_answer_is_found_and_clients_requests_go_only_when_asked(server, tmp_path, capsys):
    write_onnx(server.repository, "m", GRAPH % "Relu(x)", BATCHED)
    server.load("m").infer([[-1, -2, -3]])
    plain, asked = (server.export(tmp_path / str(r), recorded=r) for r in (False, True))
    for result, count in ((plain, 3), (asked, 4)):
        document = json.loads((result.path / "samples.json").read_text())
        assert (document["version"], len(document["models"][0]["samples"])) == (1, count)
        assert main(["verify", str(result.path), server.http_url]) == 0
    assert "0.1% of an output's largest value" in capsys.readouterr().out
    assert "samples" not in (plain.path / "Dockerfile").read_text()

    def result_with(graph):
        write_onnx(tmp_path / str(hash(graph)), "m", graph, BATCHED)
        (tmp_path / f"{hash(graph)}/m/1/model.onnx").replace(server.repository / "m/1/model.onnx")
        server.load("m")
        return wb.verify_export(asked.path, f"grpc://{server.grpc_url}")

    assert "'y' differs by 3" in str(result_with(GRAPH % "Abs(x)"))
    assert plain.verify(server.http_url).passed  # the generated values are all positive
    assert "'y' is missing" in str(result_with(GRAPH.replace("y", "z") % "Relu(x)"))
    wider = GRAPH.replace("(float[N, 3] y)", "(double[N, 3] y)") % "Cast<to = 11>(x)"
    assert "'y' is FP64, not FP32" in str(result_with(wider))
    assert main(["verify", str(plain.path), server.http_url]) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ('{"version": 2}', "format version 2; upgrade"),
        ('{"version": 1, "models": [{"samples": [{}]}]}', "is damaged"),
        ("[1", "is damaged"),
    ],
)
def test_a_samples_file_that_cannot_be_read(server, tmp_path, text, message):
    if text:
        (tmp_path / "samples.json").write_text(text)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.verify_export(tmp_path, server.http_url)
