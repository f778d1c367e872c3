"""What needs a GPU but no TensorRT: the CUDA layer, the frameworks' placement, and NVML."""

from contextlib import ExitStack

import numpy as np
import pytest

import workbench as wb
from tests.models.gpu.models import copy_mnist
from tests.server.runtime.models import row, scaling, write_onnx
from workbench._base import gpus
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.onnx import OnnxBackend
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend
from workbench._models.backends.tensorrt import cuda
from workbench._triton.config import set_field

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(gpus.why_no_driver()), reason=gpus.why_no_driver()),
]


def last_gpu(backend):
    if not backend.gpus():
        pytest.skip(f"{backend.name} sees no GPU; `workbench env` says what to install")
    return backend.gpus()[-1]


def test_a_graph_replays_copies_through_pinned_buffers():
    pytest.importorskip("cuda.bindings")
    with cuda.on_gpu(cuda.count_gpus() - 1), ExitStack() as owner:
        stream = cuda.Stream(owner)
        first, second = (cuda.Buffer(np.dtype("int32"), 1000, owner) for _ in range(2))

        def round_trip():
            first.upload((1000,), stream)
            stream.enqueue("cuMemcpyDtoDAsync", second.device, first.device, first.size)
            second.download((1000,), stream)

        for start, run in enumerate([round_trip, *[stream.capture(round_trip)] * 2]):
            first.view((1000,))[:] = np.arange(1000) + start
            run()
            stream.wait()
            assert second.view((1000,)).tolist() == list(range(start, start + 1000))


def test_tensorflow_runs_on_the_chosen_gpu_as_on_the_cpu(server):
    gpu = last_gpu(SavedModelBackend())
    copy_mnist(server.repository)
    model, digits = server["mnist"], wb.mnist.sample(32)
    plain = set_field(set_field(model.config_text, "optimization", None), "instance_group", None)
    model.apply(plain + "instance_group { kind: KIND_CPU }", overwrite=True)
    expected = model.infer(digits)["dense_1"]
    memory = import_tensorflow().config.experimental.get_memory_info
    before = memory(f"GPU:{gpu}")["current"]

    model.apply(plain + f"instance_group {{ kind: KIND_GPU gpus: {gpu} }}")
    np.testing.assert_allclose(model.infer(digits)["dense_1"], expected, atol=0.05)
    assert memory(f"GPU:{gpu}")["current"] > before
    assert any(each.memory_used < 0.8 * each.memory_total for each in gpus.readings())


def test_onnx_runtime_runs_on_the_chosen_gpu(server):
    gpu = last_gpu(OnnxBackend())
    write_onnx(server.repository, "m", scaling(2), f"instance_group {{ gpus: {gpu} }}")
    assert server.load("m").infer(row(3))["y"].tolist() == [[6, 6]]
    [worker] = server._core._runtime.route("m", None)._dispatcher.workers
    options = worker.instance._session.get_provider_options()
    assert options["CUDAExecutionProvider"]["device_id"] == str(gpu)
