"""Real engines, built by TensorRT-RTX through the product's builder. None of them is run."""

import onnx.parser
import pytest

import workbench as wb
from tests.models.gpu.models import FREE_AXIS, LENGTHS, MNIST
from tests.server.runtime.models import scaling, write_onnx
from workbench._base.progress import Step
from workbench._models.backends.base import ModelSource
from workbench._models.backends.conversion import source_to_onnx
from workbench._models.backends.tensorrt import backend, cache
from workbench._models.backends.tensorrt.builder import build_plan
from workbench._models.backends.tensorrt.settings import BuildSettings
from workbench._triton.config import parse

pytestmark = pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
SMALL = """backend: "onnxruntime" default_model_filename: "model.onnx" max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: -1 } output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""


def build(graph, step=None, **settings):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    return build_plan(model, BuildSettings.of(parse(SMALL), settings), step or Step(MNIST, ""))


def test_the_tutorials_model_builds_in_both_precisions(rtx):
    config = parse((MNIST / "config.pbtxt").read_text())
    config.backend, config.default_model_filename = "tensorflow", "model.savedmodel"
    sizes = {}
    for precision in ("FP32", "FP16"):
        graph, step = source_to_onnx(ModelSource(MNIST, 1, config)), Step(MNIST, "")
        weights = sum(len(tensor.raw_data) for tensor in graph.graph.initializer)
        settings = {"precision_mode": precision, "max_workspace_size_bytes": "1073741824"}
        sizes[precision] = len(build_plan(graph, BuildSettings.of(config, settings), step))
        assert step.fraction > 0.5
    # A plan holds the weights, so only one that is really FP16 can be smaller than they are.
    assert weights / 2 < sizes["FP16"] < weights < sizes["FP32"]


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        ("g (float[N, 2] x) => (float[N, 2] y) { [odd] y = Det(x) }", {}, r"node 'odd' \(Det\)"),
        (FREE_AXIS, {}, 'any size.*trt_profile_min_shapes.*"x:4xN"'),
        (FREE_AXIS, {k: v.replace("x:", "z:") for k, v in LENGTHS.items()}, "'z', but the inputs"),
        (scaling(2), LENGTHS, "cannot build the engine: .*[Dd]imension"),
    ],
)
def test_what_cannot_be_built_is_named(rtx, graph, settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        build(graph, **settings)


def test_a_build_stops_when_it_is_told_to(rtx):
    class StopsOnceStarted(Step):
        stopping = property(lambda self: self.fraction > 0, lambda self, value: None)

    step = StopsOnceStarted(MNIST, "")
    with pytest.raises(wb.WorkbenchError, match="was stopped"):
        build(scaling(2), step)
    assert step.fraction < 1


def test_a_damaged_plan_in_the_cache_is_built_again(rtx, tmp_path, engine_cache):
    write_onnx(tmp_path, "m", scaling(2))
    source = ModelSource(tmp_path / "m", 1, parse(SMALL))
    recipe = BuildSettings.of(source.config, {})
    key = cache.key_of(source, recipe)
    built, how = backend.cached_plan(source, recipe, key)
    assert "to build" in how
    assert backend.cached_plan(source, recipe, key) == (
        built,
        "The FP32 engine came from the cache",
    )
    [file] = engine_cache.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert "to build" in backend.cached_plan(source, recipe, key)[1]
