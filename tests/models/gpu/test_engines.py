"""Served engines against the CPU. On the fake GPU these prove only the order of calls."""

from contextlib import ExitStack

import numpy as np
import pytest

import workbench as wb
from tests.models.gpu.models import FREE_AXIS, LENGTHS, accelerated, copy_mnist
from tests.server.runtime.models import row, scaling, submit, write_onnx
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.tensorrt import cuda

FOUR_AT_ONCE = """max_batch_size: 4 instance_group { count: 1 gpus: 0 }
dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }"""
IF_POSITIVE = """g (float[N, 2] x) => (float[N, 2] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    is_positive = Greater(total, zero)
    y = If(is_positive) <
        then_branch = a () => (float[N, 2] kept) { kept = Abs(x) },
        else_branch = b () => (float[N, 2] flipped) { flipped = Neg(x) }>
}"""


def load(server, graph, config):
    write_onnx(server.repository, "m", graph, config)
    return server.load("m")


@pytest.mark.parametrize(("precision", "tolerance"), [("FP32", 0.05), ("FP16", 0.2)])
def test_the_tutorials_model_answers_as_on_the_cpu(device, server, precision, tolerance):
    config = copy_mnist(server.repository) / "config.pbtxt"
    config.write_text(config.read_text().replace("FP16", precision))
    digits = wb.mnist.sample(32)
    model = server.load("mnist")

    served = model.config
    assert served["instance_group"][0]["kind"] == "KIND_GPU"
    assert precision in str(served["optimization"]["execution_accelerators"])
    assert f"The {precision} engine took" in model.notices[0]
    saved = import_tensorflow().saved_model.load(config.parent / "1" / "model.savedmodel")
    with import_tensorflow().device("/CPU:0"):
        expected = saved.signatures["serving_default"](flatten_input=digits)["dense_1"].numpy()
    for rows in (32, 1, 5):
        scores = model.infer(digits[:rows])["dense_1"]
        np.testing.assert_allclose(scores, expected[:rows], atol=tolerance)


@pytest.mark.parametrize("graphs", [False, True])
def test_each_request_of_a_batch_gets_its_own_rows(device, server, graphs):
    model = load(server, scaling(2), accelerated(FOUR_AT_ONCE, graphs))
    answers = [submit(server, "m", row(n)) for n in range(8)]
    # Read only after the second batch, which uses the buffers of the first.
    answers[-1].result(60)
    assert [each.result()["y"].tolist() for each in answers] == [[[2 * n] * 2] for n in range(8)]
    assert ("capturing 4 CUDA graphs" in model.notices[0]) == graphs


def test_a_profile_covers_every_batch_that_the_batcher_may_form(device, server):
    narrow = LENGTHS | {"trt_profile_min_shapes": "x:2x2"}
    model = load(server, FREE_AXIS, accelerated("max_batch_size: 16", **narrow))
    assert [model.infer(np.ones((n, 3), np.float32))["y"].sum() for n in (1, 16)] == [-3, -48]


def test_a_free_axis_takes_what_its_profile_allows(device, server):
    model = load(server, FREE_AXIS, accelerated(graphs=True, **LENGTHS))
    for shape in [(4, 8), (1, 2), (3, 5)]:
        x = np.random.default_rng(0).random(shape, np.float32)
        np.testing.assert_array_equal(model.infer(x)["y"], -x)
    with pytest.raises(wb.WorkbenchError, match=r"\[1,9\].* built for \[1,2\] to \[4,8\]"):
        model.infer(np.ones((1, 9), np.float32))
    assert "CUDA graphs are off" in model.notices[0]


def test_an_output_whose_shape_depends_on_the_data(device, server):
    graph = "g (float[4] x) => (int64[1, K] y) { y = NonZero(x) }"
    model = load(server, graph, accelerated("", graphs=True))
    assert model.infer(np.float32([0, 7, 0, 1]))["y"].tolist() == [[1, 3]]
    assert model.infer(np.float32([1, 1, 1, 0]))["y"].tolist() == [[0, 1, 2]]
    assert "shape depends on the data" in model.notices[0]


def test_a_model_that_may_not_be_captured_still_answers(device, server):
    model = load(server, IF_POSITIVE, accelerated(graphs=True))
    assert model.infer(np.float32([[3, -1]]))["y"].tolist() == [[3, 1]]
    assert model.infer(np.float32([[-3, 1]]))["y"].tolist() == [[3, -1]]


def test_the_second_load_comes_from_the_cache(device, server, engine_cache):
    assert "to build" in load(server, scaling(2), accelerated()).notices[0]
    server.unload("m")
    assert "came from the cache" in server.load("m").notices[0]
    assert load(server, scaling(3), accelerated()).infer(row(1))["y"].tolist() == [[3, 3]]
    assert len(list(engine_cache.iterdir())) == 2


def test_a_larger_batch_gets_a_new_engine(device, server):
    model = load(server, scaling(2), accelerated())
    model.configure(max_batch_size=16)
    assert model.infer(np.ones((16, 2), np.float32))["y"].sum() == 64


def test_an_allocation_that_fails_leaves_the_gpu_usable(device, server):
    model = load(server, scaling(2), accelerated())
    with pytest.raises(wb.WorkbenchError, match="GPU is out of memory"), cuda.on_gpu(0):
        cuda.allocate(1 << 42, ExitStack())
    assert model.infer(row(1))["y"].tolist() == [[2, 2]]


def test_a_keras_model_is_exported_as_a_plan(device, server):
    import_tensorflow()
    import keras

    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((6,), name="x"), keras.layers.Dense(3, name="y")])
    model = server.add("m", network, format="plan")
    x = np.random.default_rng(0).random((32, 6), np.float32)

    assert model.config["platform"] == "tensorrt_plan"
    [scores] = model.infer(x).values()
    np.testing.assert_allclose(scores, network(x), atol=0.01)

    text = model.config_text
    with pytest.raises(wb.WorkbenchError, match="the plan takes 32 rows"):
        model.configure(max_batch_size=33)
    with pytest.raises(wb.WorkbenchError, match="needs KIND_GPU"):
        model.apply(text + "instance_group { kind: KIND_CPU }")
    (server.repository / "m" / "config.pbtxt").unlink()
    assert server.load("m").config["max_batch_size"] == 32


def test_a_file_that_is_no_plan_is_refused(device, server):
    (server.repository / "m" / "1").mkdir(parents=True)
    (server.repository / "m" / "1" / "model.plan").write_bytes(b"not a plan" * 100)
    with pytest.raises(wb.WorkbenchError, match="the version and the kind of GPU that built it"):
        server.load("m")
