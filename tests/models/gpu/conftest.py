import copy
import logging
import sys
from types import SimpleNamespace

import pytest

from tests.models.gpu.fake_device import FakeDriver, FakeEngine
from workbench._base import cuda_context, gpus
from workbench._models.adding.importers import keras
from workbench._models.backends.mixed_precision import to_mixed_precision
from workbench._models.backends.onnx import OnnxBackend
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend
from workbench._models.backends.tensorrt import backend, builder, cuda, library

_CACHED = (cuda.count_gpus, cuda._primary_context)


@pytest.fixture(autouse=True)
def engine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "inference-workbench" / "engines"


@pytest.fixture(autouse=True)
def sound_context(monkeypatch):
    monkeypatch.setattr(cuda_context, "_why_lost", "")


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("workbench"), "handlers", [caplog.handler])
    return caplog


@pytest.fixture
def no_gpu(monkeypatch):
    """Changes nothing on a machine that has none."""
    if not gpus.why_no_driver():
        monkeypatch.setattr(library, "why_unusable", lambda: "this machine has no NVIDIA GPU")
        for each in (OnnxBackend, SavedModelBackend):
            monkeypatch.setattr(each, "gpus", lambda self: ())


@pytest.fixture
def rtx(monkeypatch):
    """TensorRT-RTX in TensorRT's place. It builds real engines with no GPU, but cannot run them."""
    import tensorrt_rtx_bindings

    if not gpus.why_no_driver():
        pytest.skip("this machine has a GPU, so the tests marked gpu use that instead")
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_rtx_bindings)
    return tensorrt_rtx_bindings


@pytest.fixture
def fake_gpu(rtx, monkeypatch):
    """Two fake GPUs. Builds are real, and `plans` tells the fake runtime what each one computes."""
    from cuda.bindings import driver as bindings

    driver = FakeDriver(bindings)
    driver.plans = {}

    def build_plan(model, recipe, step):
        graph = to_mixed_precision(model) if recipe.precision == "FP16" else copy.deepcopy(model)
        can_build = all(node.op_type != "NonZero" for node in model.graph.node)  # unlike TensorRT
        built = builder.build_plan(model, recipe, step) if can_build else b"not built"
        shapes = {
            tensor.name: tuple(dim.dim_value or -1 for dim in tensor.type.tensor_type.shape.dim)
            for tensor in graph.graph.input
        }
        driver.plans[built] = graph, [{n: recipe.range_of(n, s) for n, s in shapes.items()}]
        driver.calls.append("build")
        return built

    def deserialize(stored):
        driver.calls.append(f"deserialize on {driver.gpu}")
        return FakeEngine(rtx, driver, *driver.plans[stored]) if stored in driver.plans else None

    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(
        rtx, "Runtime", lambda _: SimpleNamespace(deserialize_cuda_engine=deserialize)
    )
    for module in (backend, keras):
        monkeypatch.setattr(module, "build_plan", build_plan)
    yield driver
    for function in _CACHED:
        function.cache_clear()
    assert cuda_context.why_lost() or driver.leaks() == []


@pytest.fixture
def real_gpu():
    if why := library.why_unusable():
        pytest.skip(why)


@pytest.fixture(
    params=[
        pytest.param("real_gpu", marks=pytest.mark.gpu),
        pytest.param("fake_gpu", marks=pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")),
    ]
)
def device(request):
    """Ask for it before `server`, so that the server stops first."""
    return request.getfixturevalue(request.param)
