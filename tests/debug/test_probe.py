import io
import subprocess

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.server.runtime.models import scaling, write_onnx
from tests.server.runtime.test_ensembles import step, write_ensemble


@pytest.fixture
def echo(server):
    """`echo("float[N, 3]")` serves a model that gives back an input of that ONNX type."""

    def echo(tensor, config=""):
        write_onnx(
            server.repository, "echo", f"g ({tensor} x) => ({tensor} y) {{ y = Identity(x) }}"
        )
        (server.repository / "echo/config.pbtxt").write_text(config)
        return server.load("echo")

    return echo


def saved(value, **options):
    file = io.BytesIO()
    value.save(file, "PNG") if isinstance(value, Image.Image) else np.save(file, value, **options)
    return file.getvalue()


ORANGE = Image.new("RGB", (30, 20), (255, 51, 0))


@pytest.mark.parametrize(
    ("tensor", "options", "shape", "corner", "expected"),
    [
        ("float[N, 8, 10, 3]", {}, (1, 8, 10, 3), np.s_[0, 0, 0], [1, 0.2, 0]),
        (
            "float[N, 3, 8, 10]",
            {"pixels": "-1..1"},
            (1, 3, 8, 10),
            np.s_[0, :, 0, 0],
            [1, -0.6, -1],
        ),
        ("uint8[N, H, W, 3]", {}, (1, 20, 30, 3), np.s_[0, 0, 0], [255, 51, 0]),
        ("float[N, H, W, 1]", {"shape": [2, 9, 8, 1]}, (2, 9, 8, 1), np.s_[1, 0, 0], [106 / 255]),
    ],
)
def test_an_image_is_laid_out_for_the_input(echo, tensor, options, shape, corner, expected):
    probe = echo(tensor).probe(saved(ORANGE), **options)
    assert probe["y"].shape == shape
    assert probe["y"][corner] == pytest.approx(expected)
    assert probe._repr_html_().count("data:image/png") == 2


def test_typed_values_read_as_people_write_them(echo):
    model = echo("float[N, 2]")
    for text in (
        "1, 2, 3, -4",
        "[[1, 2], [3, -4]]",
        "[[1. 2.]\r\n [3. \N{MINUS SIGN}4.]]",
        "[1,2],[3,-4e0],",
    ):
        assert model.probe(text)["y"].tolist() == [[1, 2], [3, -4]]
    assert "1 NaN, 1 infinite" in model.probe("nan inf")._repr_html_()
    assert model.probe(saved(np.array([1.0, 2.0])))["y"].tolist() == [[1, 2]]


def test_files_and_text_reach_bytes_and_uint8_inputs(server, echo, tmp_path):
    (tmp_path / "a file").write_bytes(b"\xff\x00\x01")
    assert echo("uint8[N, L]").probe(tmp_path / "a file")["y"].tolist() == [[255, 0, 1]]
    model = server.add("text", lambda x: x, example=np.array([[b"a"]], object))
    assert model.probe(tmp_path / "a file").inputs["x"].tolist() == [[b"\xff\x00\x01"]]
    html = model.probe("<i>né</i>")._repr_html_()
    assert (html.count("&lt;i&gt;né"), html.count("<i>né")) == (2, 0)


def test_random_values_follow_the_seed_and_the_shape(echo):
    model = echo("int64[N, L]")
    assert model.probe()["y"].shape == (1, 16)
    first, again, other = (model.probe(shape=[2, 50], seed=seed)["y"] for seed in (1, 1, 2))
    assert first.shape == (2, 50)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_an_optional_input_is_left_out_unless_it_is_given(server):
    graph = "g (float[2] x, float[2] k) => (float[2] y) <float[2] k = {5, 5}> { y = Mul(x, k) }"
    write_onnx(server.repository, "m", graph)
    server.load("m")
    write_ensemble(server, [step("m", {"x": "x"}, {"y": "out"})], size=0)
    config = server.repository / "flow/config.pbtxt"
    config.write_text(config.read_text().replace('name: "x"', 'name: "x" optional: true'))
    flow = server.load("flow")
    assert flow.probe().inputs == {}
    assert flow.probe({"x": None}).inputs["x"].shape == (2,)


def test_scores_get_their_labels_and_the_curl_line_runs(server, echo):
    (server.repository / "echo").mkdir()
    (server.repository / "echo/labels.txt").write_bytes(b"cat\r\ndog\r\neel\r\n")
    output = 'name: "y" label_filename: "labels.txt" dims: 3 data_type: TYPE_FP32'
    config = f"max_batch_size: 2 output {{ {output} }}"
    probe = echo("float[N, 3]", config).probe([0.25, 0.75, 0])
    assert probe.top(count=2) == [(1, "dog", 0.75), (0, "cat", 0.25)]
    assert "75.0%" in probe._repr_html_()
    assert b"0.75" in subprocess.run(["sh", "-c", probe.curl], capture_output=True).stdout


def test_the_servers_error_is_kept_as_it_is(echo):
    model, wrong = echo("float[N, 2]"), np.ones((1, 2))
    with pytest.raises(wb.WorkbenchError) as raised:
        model.infer(wrong)
    probe = model.probe(wrong)
    assert (str(probe.error), probe.outputs) == (str(raised.value), {})
    assert "FP64" in repr(probe) and "FP64" in probe.python


def test_bad_input_is_refused_with_its_cause(echo, tmp_path):
    model = echo("uint8[N, H, W, 3]")
    for arguments, message in [
        ({"inputs": "1, two"}, "'two' is not a number"),
        ({"inputs": "cat.png"}, "pathlib.Path"),
        ({"inputs": "[[1, 2]"}, "brackets"),
        ({"inputs": "300"}, "cannot hold 300"),
        ({"inputs": "1 2 3"}, "choose a shape"),
        ({"inputs": b"plain text"}, "not an image"),
        ({"inputs": saved(ORANGE)[:60]}, "cut short"),
        ({"inputs": saved(Image.new("1", (9000, 8000)))}, "more than 64,000,000 pixels"),
        ({"inputs": saved(np.array([{}]), allow_pickle=True)}, "cannot read this .npy"),
        ({"inputs": bytes(50_000_001)}, "limit of 50 MB"),
        ({"inputs": tmp_path / "absent"}, "No such file"),
        ({"inputs": ORANGE, "pixels": "0..1"}, "cannot hold 0.2"),
        ({"inputs": {"z": 1}}, "has no input 'z'"),
        ({"shape": [1, 9000, 9000, 3]}, "limit of 16,000,000 values"),
        ({"shape": [1, 8, 8]}, "does not fit"),
        ({"pixels": "0-1"}, "pixels must be one of"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            model.probe(**arguments)


@pytest.fixture
def flow(server):
    def picky(x):
        if x.max() > 100:
            raise ValueError("too <large>")
        return {"y": x + 1}

    server.add("picky", picky, example=np.zeros((1, 2), np.float32))
    write_onnx(server.repository, "double", scaling(2))
    write_onnx(
        server.repository,
        "add",
        "g (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Add(a, b) }",
    )
    steps = [
        step("double", {"x": "x"}, {"y": "doubled"}),
        step("picky", {"x": "doubled"}, {"y": "more"}),
        step("add", {"a": "more", "b": "x"}, {"y": "out"}),
    ]
    write_ensemble(server, steps)
    return server.load("flow")


def test_an_ensemble_gives_each_steps_tensors_and_time(flow):
    probe = flow.probe([1, 2])
    assert probe["out"].tolist() == [[4, 7]]
    double, picky, add = probe.steps
    assert (picky.inputs["doubled"].tolist(), picky.outputs["more"].tolist()) == (
        [[2, 4]],
        [[3, 5]],
    )
    assert double.start_ms + double.duration_ms <= picky.start_ms
    assert add.start_ms + add.duration_ms <= probe.latency_ms
    assert ">3, 5</text>" in probe._repr_html_()


def test_the_failing_step_is_marked(flow):
    probe = flow.probe([1, 60])
    assert [each.state for each in probe.steps] == ["done", "failed", "not run"]
    assert "too <large>" in str(probe.steps[1].error)
    html = probe._repr_html_()
    assert (html.count('"wbr-step wbr-failed"'), html.count("<large>")) == (1, 0)
    with pytest.raises(wb.WorkbenchError, match="step 'picky'"):
        probe["out"]
    refused = flow.probe(np.ones((1, 3), np.float32))
    assert {each.state for each in refused.steps} == {"not run"}
    assert "unexpected shape" in str(refused.error)


def test_an_embedding_is_not_shown_as_scores(echo):
    model = echo("float[N, 4]")
    shown = model.probe([0.5, -0.5, 0.5, 0.5])._repr_html_()
    assert "An embedding of 4 values, of norm 1" in shown
    assert "Highest values" not in shown
    assert "Highest values" in model.probe([0, 1, 0, 0])._repr_html_()


def test_a_model_that_fails_on_sample_words_is_sent_a_picture(server):
    def width(data):
        return np.array([Image.open(io.BytesIO(each)).width for each in data.flat])

    model = server.add("width", width, example=[saved(ORANGE)])
    probe = model.probe()
    assert set(probe["output"].flat) == {224}
    assert probe.notes == ["'data' holds a sample picture, as the model fails on words."]
    assert model.probe("my own words").error
