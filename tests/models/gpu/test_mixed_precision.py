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
PRODUCT, YES, IDS = "y = MatMul(s, eye)", ", bool yes = {1}", [2049, 4099]


def parsed(body, weights="", inputs="", opset=17, functions=""):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : {opset}, "local" : 1]>
        g (float[N, 2] x {inputs}) => (float[N, 2] y)
        <float[2, 2] eye = {{1, 0, 0, 1}} {weights}> {{ {body} }} {functions}""")


def branch(body):
    return f"""If(yes) <then_branch = a () => (float[N, 2] t) {{ {body} }},
        else_branch = b () => (float[N, 2] other) {{ other = Abs(x) }}>"""


def evaluate(model, x):
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, {"x": np.float32(x)})[0]


def mixed(model):
    onnx.checker.check_model(result := to_mixed_precision(model), full_check=True)
    return result


@pytest.mark.parametrize(
    "model",
    [
        parsed("h = Gemm(x, eye, b) y = Clip<min = 0.0>(h)", ", float[2] b = {0, 0}", opset=7),
        parsed("h = MatMul(x, eye) t = Transpose(eye) y = MatMul(h, t)", opset=9),
        parsed("p = Mul(x, x) r = Sqrt(p) y = MatMul(r, eye)"),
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
        ("k = Constant<value_float = 1e6>() s = Mul(x, k) y = MatMul(s, eye)", "", [1, 1]),
        (f"n = Shape(x) s = ConstantOfShape<value = float[1] {{1e6}}>(n) {PRODUCT}", "", [1, 1]),
        (f"k = Cast<to = 1>(n) s = Mul(x, k) {PRODUCT}", ", int64 n = {1000000}", [1, 1]),
        ("t = Transpose(w) y = MatMul(x, t)", ", float[2, 2] w = {1e-9, 0, 0, 1e-9}", [1, 1]),
        (f"s = Mul(x, k) {PRODUCT}", ", float k = {1e-9}", [1, 1]),
        (f"s = Div(x, k) {PRODUCT}", ", float k = {1e-6}", [1, 1]),
        (f"s = Mul(x, x) {PRODUCT}", "", [300, 1e-4]),
        (f"s = Pow(x, k) {PRODUCT}", ", float k = {2}", [300, 1e-4]),
        (f"e = Exp(x) s = Div(e, k) {PRODUCT}", ", float k = {2}", [13, 1]),
        (f"e = Exp(x) s = Clip(e, k) {PRODUCT}", ", float k = {2}", [13, 1]),
        (f"s = {branch('t = Exp(x)')} {PRODUCT}", YES, [12, 1]),
        (
            f"s = {branch('k = Constant<value = float {1e6}>() t = Mul(x, k)')} {PRODUCT}",
            YES,
            [1, 1],
        ),
        (f"h = MatMul(x, eye) y = {branch('i = Cast<to = 7>(h) t = Cast<to = 1>(i)')}", YES, IDS),
        (
            """h = MatMul(x, eye) y = Loop(once, yes, h) <body = b (int64 n, bool go, float[N, 2] v)
            => (bool on, float[N, 2] t) { on = Identity(go) t = Floor(v) }>""",
            f"{YES}, int64 once = {{1}}",
            IDS,
        ),
        (
            "h = MatMul(x, eye) d = Cast<to = 11>(h) i = Cast<to = 7>(d) y = Cast<to = 1>(i)",
            "",
            IDS,
        ),
        ("h = MatMul(x, eye) y = Tan(h)", "", IDS),
    ],
)
def test_what_fp16_would_spoil_stays_in_fp32(body, weights, x):
    model = parsed(body, weights)
    np.testing.assert_allclose(evaluate(mixed(model), [x]), evaluate(model, [x]), rtol=1e-6)


def test_an_index_inside_a_function_stays_exact():
    functions = '<domain: "local", opset_import: ["" : 17]> f (a) => (b) { b = Floor(a) }'
    model = parsed("h = MatMul(x, eye) y = local.f(h)", functions=functions)
    assert evaluate(mixed(model), [IDS]).tolist() == [IDS]


def test_a_quantised_layer_is_left_alone():
    body = f"q = QuantizeLinear(x, k) s = DequantizeLinear(q, k) {PRODUCT}"
    model = parsed(body, ", float k = {1}")
    assert mixed(model).graph.node == model.graph.node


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
