"""FP16 graphs in ONNX's reference evaluator, which keeps each tensor in its declared type."""

import functools
import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx.parser
import onnx.reference
import pytest

from workbench._base.progress import Step
from workbench._models.adding.sources import export_keras
from workbench._models.backends.mixed_precision import to_mixed_precision
from workbench._models.backends.tensorrt.builder import build_plan
from workbench._models.backends.tensorrt.settings import BuildSettings
from workbench._models.repository import Repository

ARCHITECTURES = [
    *("residual_cnn", "mobile_cnn", "convnext", "unet", "detector_head", "vision_transformer"),
    *("text_encoder", "text_decoder", "lstm", "speech_gru", "temporal_cnn", "tabular"),
    *("recommender", "autoencoder"),
]


def parsed(body, weights="", inputs=""):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x {inputs}) => (float[N, 2] y)
        <float[2, 2] eye = {{1, 0, 0, 1}} {weights}> {{ {body} }}""")


def evaluate(model, x):
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, {"x": np.float32(x)})[0]


def mixed(model):
    onnx.checker.check_model(result := to_mixed_precision(model), full_check=True)
    return result


@pytest.mark.parametrize(
    "model",
    [
        parsed("y = MatMul(x, eye)"),
        parsed("y = MatMul(x, w)", inputs=", float[2, 2] w = {1, 0, 0, 1}"),
        parsed("w = Constant<value = float[2, 2] {1, 0, 0, 1}>() y = MatMul(x, w)"),
        parsed("y = Relu(h) h = MatMul(x, eye)"),
        parsed(
            """h = MatMul(x, eye) y = If(yes) <
            then_branch = a () => (float[N, 2] same) { same = MatMul(h, eye) },
            else_branch = b () => (float[N, 2] other) { other = Abs(x) }>""",
            ", bool yes = {1}",
        ),
    ],
)
def test_a_matrix_product_is_rounded_behind_fp32_tensors(model):
    y = evaluate(mixed(model), [[2049, 3]])
    assert (y.dtype, y.tolist()) == (np.float32, [[2048, 3]])


def test_a_run_of_layers_has_one_cast_at_each_end_and_no_fp32_weights():
    body = "h = MatMul(x, eye) b = Add(h, one) r = Relu(b) y = MatMul(r, eye)"
    graph = mixed(parsed(body, ", float one = {1}")).graph
    assert [n.op_type for n in graph.node] == ["Cast", "MatMul", "Add", "Relu", "MatMul", "Cast"]
    assert {tensor.data_type for tensor in graph.initializer} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(
    ("body", "weights", "x"),
    [
        ("h = MatMul(x, eye) y = Mul(h, h)", "", [300, 400]),
        ("h = MatMul(x, eye) y = LayerNormalization(h, k)", ", float[2] k = {1, 1}", [100, 900]),
        ("h = MatMul(x, eye) y = CumSum(h, one)", ", int64 one = {1}", [40_000, 40_000]),
        ("e = Exp(x) y = MatMul(e, eye)", "", [12, 1]),
        ("h = MatMul(x, eye) i = Cast<to = 7>(h) y = Cast<to = 1>(i)", "", [2049, 4099]),
        ("h = MatMul(x, eye) y = Sin(h)", "", [2049, 4099]),
        (
            "h = MatMul(x, eye) i = ArgMax<axis = 1, keepdims = 0>(h) y = Gather(eye, i)",
            "",
            [2048, 2049],
        ),
        ("y = MatMul(x, w)", ", float[2, 2] w = {1e5, 0, 0, 1}", [1, 1]),
        ("y = MatMul(x, w)", ", float[2, 2] w = {1e-9, 0, 0, 1e-9}", [1, 1]),
        ("h = MatMul(x, eye) y = Add(h, mask)", ", float[2] mask = {0, -1e9}", [1, 1]),
        ("s = Mul(x, k) h = Relu(s) y = MatMul(h, eye)", ", float k = {1e6}", [1, 1]),
    ],
)
def test_what_fp16_would_spoil_stays_in_fp32(body, weights, x):
    model = parsed(body, weights)
    np.testing.assert_allclose(evaluate(mixed(model), [x]), evaluate(model, [x]), rtol=1e-6)


@functools.cache
def exported(name):
    from tests.models.gpu.architectures import network

    model, x = network(name)
    with tempfile.TemporaryDirectory() as folder:
        export_keras(model, Repository(Path(folder)).model("m"), format="onnx")
        return onnx.load(Path(folder, "m/1/model.onnx")), x, np.asarray(model(x))


@pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_answers_as_in_keras_and_builds(rtx, name):
    graph, x, expected = exported(name)
    half = mixed(graph)
    np.testing.assert_allclose(evaluate(half, x), expected, atol=0.01 * np.abs(expected).max())
    has_half = onnx.TensorProto.FLOAT16 in {each.data_type for each in half.graph.initializer}
    assert has_half == (name != "tabular")  # whose inputs are known to be large
    assert builds(graph)


def builds(graph):
    outputs = tuple(output.name for output in graph.graph.output)
    settings = BuildSettings("FP16", 0, (1, 2, 2), {}, {}, outputs)
    return build_plan(deepcopy(graph), settings, Step(Path(), ""))


@pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
@pytest.mark.extra("huggingface", "transformers")
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_transformer_from_pytorch_answers_alike_and_builds(rtx, kind):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=1, use_cache=False)
    model = transformers.AutoModel.from_config(config).eval()
    ids, mask = torch.randint(5000, (2, 9)), torch.arange(9) < torch.tensor([[9], [5]])
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    graph = torch.onnx.export(model, kwargs=inputs, verbose=False).model_proto
    half, expected = mixed(graph), model(**inputs)[0].detach().numpy()
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    answer = onnx.reference.ReferenceEvaluator(half).run(None, arrays)[0]
    np.testing.assert_allclose(answer, expected, atol=0.01 * np.abs(expected).max())
    assert onnx.TensorProto.FLOAT16 in {each.data_type for each in half.graph.initializer}
    assert builds(graph)
