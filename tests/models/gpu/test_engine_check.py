"""An engine is compared with its framework, and gives way if it is wrong. The device is fake."""

from unittest.mock import Mock

import numpy as np
import pytest

import workbench as wb
from tests.models.gpu.models import accelerated, copy_mnist
from tests.server.runtime.models import row, submit, write_onnx
from workbench._base.errors import ModelError
from workbench._models.backends.onnx import OnnxInstance
from workbench._models.backends.tensorrt import backend

pytestmark = pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
ONE = "max_batch_size: 4 instance_group { count: 1 gpus: 0 } dynamic_batching { }"
FP16 = accelerated(ONE, precision_mode="FP16")
WARM_UP = """model_warmup { name: "real" batch_size: 1 inputs { key: "x" value {
    data_type: TYPE_FP32 dims: 2 input_data_file: "x" } } }"""
UNSUPPORTED = "g (float[N, 2, 2] x) => (float[N] y) { [odd] y = Det(x) }"


def summing(weight):
    return f"""g (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {{{weight}, {weight}}}>
        {{ y = MatMul(x, w) }}"""


def load(server, graph, config=FP16):
    write_onnx(server.repository, "m", graph, config)
    return server.load("m")


def runner(model):
    blocks = model.config["optimization"].get("execution_accelerators")
    if not blocks:
        return model.config["instance_group"][0]["kind"]
    return blocks["gpu_execution_accelerator"][0]["parameters"]["precision_mode"]


def test_a_sound_engine_serves_and_says_how_it_was_checked(fake_gpu, server):
    model = load(server, summing(3))
    assert runner(model) == "FP16"
    assert "On sample inputs, the engine answers as onnxruntime does, to within" in model.notices[1]


def test_an_fp16_engine_that_overflows_gives_way_to_fp32(fake_gpu, server, log):
    model = load(server, summing(65_000))
    assert runner(model) == "FP32"
    assert model.infer(row(1))["y"].tolist() == [[130_000]]
    why = "FP32 engine runs the model. TensorRT at FP16 failed: the engine disagrees with onnxrun"
    assert why in model.notices[-1]
    assert why in log.text
    assert "FP16" in model.config_text

    fake_gpu.calls.clear()
    model.configure(max_queue_delay_microseconds=7)
    assert (fake_gpu.calls, runner(model)) == ([], "FP32")
    assert why in model.notices[-1]
    assert runner(load(server, summing(3))) == "FP16"


def test_a_recorded_request_shows_what_samples_do_not(fake_gpu, server):
    model = load(server, summing(3), ONE.replace("gpus: 0", ""))
    model.infer(row(40_000))
    model.apply(FP16)
    assert runner(model) == "FP32"
    assert "on recorded and sample inputs" in model.notices[-1]


def test_so_does_a_warm_up_sample(fake_gpu, server):
    (server.repository / "m" / "warmup").mkdir(parents=True)
    np.float32([40_000, 1]).tofile(server.repository / "m" / "warmup" / "x")
    assert runner(load(server, summing(3), FP16 + WARM_UP)) == "FP32"


def test_an_unsupported_operator_leaves_the_model_to_its_framework(fake_gpu, server):
    model = load(server, UNSUPPORTED, accelerated(graphs=True, precision_mode="FP16"))
    assert (runner(model), model.config["optimization"].get("cuda")) == ("KIND_CPU", None)
    assert model.infer(np.float32([[[2, 0], [0, 3]]]))["y"].ravel().tolist() == [6]
    assert "onnxruntime backend runs the model on the CPU" in model.notices[-1]
    assert model.notices[-1].count("node 'odd' (Det)") == 2


def test_the_tutorials_model_loads_on_a_gpu_that_tensorrt_refuses(fake_gpu, server, monkeypatch):
    def refuse(*_):
        raise RuntimeError("this GPU is too old")

    monkeypatch.setattr(backend, "build_plan", refuse)
    copy_mnist(server.repository)
    model = server.load("mnist")
    assert model.infer(wb.mnist.sample(3))["dense_1"].argmax(1).tolist() == [0, 1, 2]
    assert "tensorflow backend runs the model on the CPU" in model.notices[-1]
    assert "too old" in model.notices[-1]


@pytest.mark.parametrize(
    ("graph", "message"), [(summing(65_000), "disagrees with onnxruntime"), (UNSUPPORTED, "Det")]
)
def test_strict_devices_fail_instead(fake_gpu, tmp_path, graph, message):
    write_onnx(tmp_path / "models", "m", graph, FP16)
    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with wb.serve(tmp_path / "models", **ports, strict_devices=True) as server:
        assert server["m"].state == "UNAVAILABLE"
        assert message in server["m"].reason


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("below = Neg(x) y = Sqrt(below)", "gives random numbers or NaN in 'y'"),
        (
            "no = Less(x, zero) at = NonZero(no) t = Transpose(at) y = Cast<to = 1>(t)",
            "gives nothing in 'y'",
        ),
        ("y = Abs(x)", "fails"),
    ],
)
def test_an_engine_that_cannot_be_compared_does_not_serve(fake_gpu, server, monkeypatch, body, why):
    if why == "fails":
        monkeypatch.setattr(OnnxInstance, "execute", Mock(side_effect=ModelError("refused")))
    graph = f"""g (float[N, 2] x) => (float[K, M] y, float[N, 2] sound)
        <float zero = {{0}}> {{ sound = Relu(x) {body} }}"""
    model = load(server, graph)
    assert (runner(model), fake_gpu.calls.count("build")) == ("KIND_CPU", 1)
    assert f"cannot be checked, since onnxruntime {why}" in model.notices[-1]
    model.configure(max_queue_delay_microseconds=7)
    assert (runner(model), fake_gpu.calls.count("build")) == ("KIND_CPU", 1)


@pytest.mark.parametrize(("weight", "precision"), [(2050, "FP16"), (2049, "FP32")])
def test_a_masked_score_does_not_widen_the_tolerance(fake_gpu, server, weight, precision):
    graph = f"""g (float[N, 2] x) => (float[N, 2] y) <float[2] mask = {{0, -1e9}},
        float[2, 2] w = {{{weight}, 0, -2048, 0}}, float low = {{1}}>
        {{ ones = Max(x, low) h = MatMul(ones, w) y = Add(h, mask) }}"""
    assert runner(load(server, graph)) == precision


def test_an_overflow_is_logged_with_its_request(fake_gpu, server, log):
    full = FP16.replace("{ }", "{ preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }")
    model = load(server, summing(3), full)
    for _ in range(12):
        sent = [submit(server, "m", row(n), id=f"r{n}") for n in (1, 40_000)]
        assert [each.result(60)["y"].item() for each in sent] == [6, np.inf]
    said = "NaN or infinity in 'y' for request 'r40000', with 'x' [1,2] from 40000 to 40000"
    assert (log.text.count(said), log.text.count("'r1'")) == (10, 0)
    assert said in " ".join(model.notices)
