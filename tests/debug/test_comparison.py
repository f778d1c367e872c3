import numpy as np
import onnx
import onnx.parser
import pytest

import workbench as wb
from tests.server.runtime.models import scaling, write_onnx

ROWS = np.arange(20, dtype=np.float32).reshape(10, 2)
LAYERS = """g (float[N, 2] x) => (float[N, 2] y)
<float[2, 2] w1 = {1, 0, 0, 1}, float[2, 2] w2 = {%s, 0, 0, 1}, float[2] b = {1, 1}>
{ h = MatMul(x, w1)  r = Relu(h)  m = MatMul(r, w2)  y = Add(m, b) }"""
SQUARED = "g (float[N, 2] x) => (float[N, 2] y) { s = Mul(x, x)  y = Sqrt(s) }"
# Its casts come last, where FP16 converters leave them.
SQUARED_IN_FP16 = """g (float[N, 2] x) => (float[N, 2] y)
{ s = Mul(half, half)  root = Sqrt(s)  half = Cast<to = 10>(x)  y = Cast<to = 1>(root) }"""


@pytest.fixture
def save(tmp_path):
    def save(name, graph):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return save


def test_it_counts_errors_changes_and_accuracy_and_ranks_the_inputs():
    def spoilt(x):
        y = x.copy()
        y[3, 0] += 2  # changes the prediction
        y[5, 1] += 7
        y[8, 0] = np.nan
        return y

    result = wb.compare_answers(lambda x: x, spoilt, ROWS, labels=[1] * 10)
    assert result.errors.tolist() == [0, 0, 0, 2, 0, 7, 0, 0, np.inf, 0]
    assert (result.changed.tolist(), result.worst.tolist()) == ([3, 8], [8, 3, 5])
    assert result.accuracy == (1, 0.8)
    assert result.outputs["output_0"].nans == (0, 1)
    assert "Input 8 differs by inf; A: 1, B: NaN, label: 1" in repr(result)
    assert wb.compare_answers(spoilt, spoilt, ROWS).max_error == 0


def test_an_old_version_is_compared_without_being_served(server):
    write_onnx(server.repository, "m", scaling(2), "max_batch_size: 4")
    write_onnx(server.repository, "m", scaling(3), None, version=2)
    model = server.load("m")
    result = wb.compare_answers((model, 1), model, ROWS)
    assert (result.names, result.max_error, model.versions) == (("m v1", "m v2"), 19, [2])
    [statistics] = model.statistics()["model_stats"]
    assert [batch["batch_size"] for batch in statistics["batch_stats"]] == [2, 4]
    with pytest.raises(wb.WorkbenchError, match="version 7 is not found"):
        wb.compare_answers((model, 7), model, ROWS)


def test_a_remote_model_and_a_file_with_a_fixed_batch(server, save):
    write_onnx(server.repository, "m", scaling(2))
    server.load("m")
    fixed = save("fixed.onnx", scaling(2).replace("N", "3"))
    with wb.connect(server.http_url) as remote:
        result = wb.compare_answers(remote["m"], fixed, ROWS.astype(np.float64))
    assert (result.max_error, len(result.errors)) == (0, 10)
    assert "fixed.onnx got its input 'x' as FP32." in result.notes


def test_a_model_without_a_batch_axis_gets_one_row_at_a_time(save):
    single = save("single.onnx", scaling(3).replace("N, ", ""))
    assert wb.compare_answers(lambda x: 2 * x, single, ROWS).max_error == 19


def test_tensors_are_paired_by_size_and_channels_are_moved(save):
    graph = """g (float[N, 3, 8, 8] image, float[N, 1] k) => (float[N, 1] n, float[N, 3] mean)
    { mean = ReduceMean<axes = [2, 3], keepdims = 0>(image)  n = Neg(k) }"""
    pictures = np.random.default_rng(0).random((5, 8, 8, 3), np.float32)
    result = wb.compare_answers(
        lambda gain, pixels: {"colour": pixels.mean(axis=(1, 2)), "minus": -gain},
        save("first.onnx", graph),
        {"gain": ROWS[:5, :1], "pixels": pictures},
    )
    assert result.max_error < 1e-6
    assert "'image' from 'pixels', paired by size, with channels moved first" in repr(result)
    assert result.outputs["colour"].names == ("colour", "mean")


def test_the_node_with_a_changed_weight_is_named(save):
    good = save("good.onnx", LAYERS % 1)
    node = wb.compare_answers(good, save("bad.onnx", LAYERS % 1.5), ROWS).node
    assert (node.kind, node.op_type, node.output, node.row) == ("divergence", "MatMul", "m", 9)
    assert "its weight 'w2' differs by 0.5" in node.cause
    assert wb.compare_answers(good, good, ROWS).node is None


def test_an_fp16_overflow_that_the_cpu_runtime_hides_is_found(server, save):
    write_onnx(server.repository, "half", SQUARED_IN_FP16)
    half, full = server.load("half"), save("full.onnx", SQUARED)
    assert wb.compare_answers(full, half, ROWS / 7).node is None
    data = np.ones((100, 2), np.float32)
    data[61] = 300  # its square is past 65504
    for other in (full, np.abs):
        result = wb.compare_answers(other, half, data)
        node = result.node
        assert (node.kind, node.side, node.output, node.row) == ("overflow", "half v1", "s", 61)
        assert result.max_error == 0
        assert "can hide that overflow" in result.notes[-1]


def test_a_live_keras_model_against_what_is_served(server):
    from workbench._base.tensorflow import import_tensorflow

    keras = import_tensorflow().keras
    live = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    live.set_weights([2 * np.eye(2)])
    write_onnx(server.repository, "m", scaling(2))
    served = server.load("m")
    assert wb.compare_answers(live, served, ROWS).max_error == 0
    live.set_weights([np.diag([2.0, 1.0])])
    assert wb.compare_answers(live, served, ROWS).changed.tolist() == list(range(1, 10))


def test_pictures_are_shown_and_names_stay_text():
    def logits(x):
        return {"<b>": x.reshape(len(x), -1)[:, 400:410]}

    def softmax(x):
        powers = np.exp(logits(x)["<b>"])
        return powers / powers.sum(axis=1, keepdims=True)

    html = wb.compare_answers(logits, softmax, wb.mnist.sample(20))._repr_html_()
    assert html.count("data:image/png") == 8
    assert "&lt;b&gt; / output_0" in html
    assert "Only softmax gives probabilities" in html


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": ROWS[:0]}, "at least one input"),
        ({"data": np.ones((4, 3))}, r"has the shape \[-1,2\], and the data is \[4,3\]"),
        ({"data": {"a": ROWS, "b": ROWS}}, "nothing in the data is clearly 'x'"),
        ({"labels": [1, 2]}, "10 inputs and the labels have the shape"),
        ({"second": "absent.onnx"}, "no ONNX file at absent.onnx"),
        ({"second": 3}, "cannot compare this int"),
        ({"second": lambda x: x[:, :1]}, "no output to compare"),
        ({"second": lambda x: x.sum()}, "needs a row for each"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_the_cause(save, changes, message):
    arguments = {"first": save("m.onnx", scaling(2)), "second": np.abs, "data": ROWS}
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compare_answers(**arguments | changes)


def test_embeddings_are_compared_by_their_angle_and_have_no_prediction():
    rows = np.float32([[1, 0], [3, 4], [0, 0]])
    turned = wb.compare_answers(
        lambda x: {"embedding": x}, lambda x: {"embedding": 2 * x[:, ::-1]}, rows
    )
    np.testing.assert_allclose(turned.cosine, [0, 24 / 25, 1])
    assert turned.changed is None
    assert "Lowest cosine similarity: 0.000000" in repr(turned)
    scores = wb.compare_answers(lambda x: x, lambda x: -x, rows)
    assert scores.cosine is None
    np.testing.assert_allclose(scores.outputs["output_0"].cosine, [-1, -1, 1])
