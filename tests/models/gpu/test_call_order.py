"""The order of CUDA and TensorRT calls, on a fake device. No GPU has a part in these."""

import threading

import numpy as np
import onnx.parser
import pytest

import workbench as wb
from tests.models.gpu.fake_device import FakeContext, FakeEngine
from tests.models.gpu.models import accelerated
from tests.server.runtime.models import row, scaling, write_onnx
from workbench._models.backends.tensorrt import backend
from workbench._models.backends.tensorrt.settings import Range
from workbench._triton.messages import InferRequest

pytestmark = pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
ONE = "max_batch_size: 4 instance_group { count: 1 gpus: 0 }"


def load(server, config, name="m"):
    write_onnx(server.repository, name, scaling(2), config)
    return server.load(name)


def test_the_fake_has_only_what_tensorrt_has(rtx):
    for fake, real in ((FakeEngine, rtx.ICudaEngine), (FakeContext, rtx.IExecutionContext)):
        assert {name for name in vars(fake) if not name.startswith("_")} <= set(dir(real))


@pytest.mark.parametrize(
    ("graphs", "work"),
    [
        (False, ["cuMemcpyHtoDAsync", "execute_async_v3", "cuMemcpyDtoHAsync"]),
        (True, ["cuGraphLaunch"]),
    ],
)
def test_a_batch_allocates_nothing(fake_gpu, server, graphs, work):
    model = load(server, accelerated(ONE, graphs))
    fake_gpu.calls.clear()
    model.infer(np.ones((3, 2), np.float32))
    waiting = ["cuEventRecord", "cuEventSynchronize"]
    assert fake_gpu.calls == ["cuCtxPushCurrent", *work, *waiting, "cuCtxPopCurrent"]


@pytest.mark.parametrize(("gpus", "expected"), [("gpus: 1", [1, 1]), ("", [0, 0, 1, 1])])
def test_instances_share_an_engine_and_have_a_stream_each(fake_gpu, server, gpus, expected):
    load(server, accelerated(f"max_batch_size: 4 instance_group {{ count: 2 {gpus} }}"))
    assert sorted(stream.gpu for stream in fake_gpu.streams.values()) == expected
    engines = sorted(call for call in fake_gpu.calls if call.startswith("deserialize"))
    assert engines == [f"deserialize on {gpu}" for gpu in sorted(set(expected))]
    assert fake_gpu.calls.count("build") == 1


def test_requests_are_gathered_into_the_pinned_buffer(fake_gpu, server):
    load(server, accelerated(ONE))
    served = server._core._runtime.route("m", None)
    [worker] = served._dispatcher.workers
    requests = [InferRequest("m", None, row(n)) for n in range(3)]
    for request in requests:
        served.contract.accept(request)
    gathered = worker.instance.gather(requests)["x"]
    assert gathered[:, 0].tolist() == [0, 1, 2]
    assert fake_gpu.memory[gathered.ctypes.data][0] is None
    assert worker.instance._buffers["x"].holds(gathered)  # so it is not copied again


def test_a_cpu_group_runs_beside_the_engine(fake_gpu, server):
    model = load(server, accelerated(ONE + " instance_group { kind: KIND_CPU count: 1 }"))
    workers = server._core._runtime.route("m", None)._dispatcher.workers
    assert [type(w.instance).__name__ for w in workers] == ["TensorRTInstance", "OnnxInstance"]
    with pytest.raises(wb.WorkbenchError, match=r"there is no GPU 2; the GPUs are \[0, 1\]"):
        model.apply(accelerated("instance_group { gpus: 2 }"))


def test_running_out_of_memory_fails_one_load_and_frees_its_part(fake_gpu, server):
    model = load(server, accelerated(ONE))
    held, fake_gpu.free_bytes = fake_gpu.leaks(), 1000
    with pytest.raises(wb.WorkbenchError, match="out of memory; unload a model"):
        model.configure(max_batch_size=1000)
    assert fake_gpu.leaks() == held
    assert model.infer(row(1))["y"].tolist() == [[2, 2]]


def test_a_failed_call_fails_one_batch(fake_gpu, server):
    model = load(server, accelerated(ONE))
    fake_gpu.failures["cuMemcpyHtoDAsync"] = "OUT_OF_MEMORY"
    with pytest.raises(wb.WorkbenchError, match="the GPU is out of memory"):
        model.infer(row(1))
    assert model.infer(row(4))["y"].tolist() == [[8, 8]]


def test_a_group_chooses_among_a_plans_profiles(fake_gpu, server):
    graph = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {scaling(2)}')
    profiles = [{"x": Range((low, 2), (high, 2), (high, 2))} for low, high in [(1, 2), (3, 8)]]
    fake_gpu.plans[b"plan"] = graph, profiles
    (server.repository / "m" / "1").mkdir(parents=True)
    (server.repository / "m" / "1" / "model.plan").write_bytes(b"plan")
    model = server.load("m")
    assert model.config["max_batch_size"] == 2
    model.apply('instance_group { profile: ["0", "1"] }')
    assert [model.infer(np.ones((n, 2), np.float32))["y"].sum() for n in (1, 8)] == [4, 32]
    with pytest.raises(wb.WorkbenchError, match="no profile '2'; it has '0', '1'"):
        model.apply('instance_group { profile: "2" }')


def test_the_old_engine_serves_during_a_build_which_a_stop_ends(fake_gpu, server, monkeypatch):
    model = load(server, accelerated(ONE))
    building, build, failures = threading.Event(), backend.build_plan, []

    def until_stopped(graph, recipe, step):
        step.fraction = 0.4
        building.set()
        while not step.stopping:
            threading.Event().wait(0.01)
        return build(graph, recipe, step)

    def change():
        with pytest.raises(wb.WorkbenchError) as failure:
            model.apply(accelerated(ONE, precision_mode="FP16"))
        failures.append(str(failure.value))

    monkeypatch.setattr(backend, "build_plan", until_stopped)
    (thread := threading.Thread(target=change)).start()
    assert building.wait(60)
    assert model.notices[0] == "Building the FP16 TensorRT engine: 40%."
    assert model.infer(row(1))["y"].tolist() == [[2, 2]]
    server.stop()
    thread.join()
    assert failures == ["the TensorRT build was stopped"]
