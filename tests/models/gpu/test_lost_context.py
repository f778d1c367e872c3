"""After a fault in a kernel, CUDA fails every call of the process. Here the faults are made up."""

import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import requests

import workbench as wb
from tests.models.gpu.models import accelerated
from tests.server.runtime.models import row, scaling, write_onnx
from workbench._base import cuda_context
from workbench._models.backends import onnx, registry
from workbench._models.backends.out_of_process import BackendRunner, OutOfProcessInstance
from workbench._models.backends.pytorch import backend as pytorch
from workbench._models.backends.tensorrt import cuda as driver

ON_GPU = "instance_group { count: 1 gpus: 0 }"
LOOKUP = """g (int64[1] x) => (float[1] y) <float[2] table = {5, 7}> { y = Gather(table, x) }"""
fake_device = pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")


def readiness(server, *models):
    routes = ["health", *(f"models/{name}" for name in models)]
    return [requests.get(f"http://{server.http_url}/v2/{r}/ready", timeout=20).ok for r in routes]


@fake_device
def test_a_fault_in_one_engine_makes_every_gpu_model_unavailable(fake_gpu, server):
    both = ON_GPU + " instance_group { kind: KIND_CPU }"
    configs = {
        "a": accelerated(ON_GPU),
        "b": accelerated(ON_GPU),
        "c": accelerated(both),
        "cpu": "",
    }
    for name, config in configs.items():
        write_onnx(server.repository, name, scaling(2), config)
        server.load(name)
    fake_gpu.failures["cuEventSynchronize"] = "ILLEGAL_ADDRESS"
    for name in "ab":
        with pytest.raises(wb.WorkbenchError, match=r"ILLEGAL_ADDRESS\); restart the kernel"):
            server[name].infer(row(1))
        assert (server[name].state, server[name].reason) == ("UNAVAILABLE", cuda_context.why_lost())
    assert readiness(server, *configs) == [False, False, False, False, True]
    assert server["cpu"].infer(row(1))["y"].tolist() == [[2, 2]]


@fake_device
def test_a_frameworks_error_is_followed_by_a_question_to_the_driver(fake_gpu, server, monkeypatch):
    on_cpu = onnx._open
    monkeypatch.setattr(onnx, "_open", lambda file, options, gpu: on_cpu(file, options, None))
    monkeypatch.setattr(onnx.OnnxBackend, "gpus", lambda self: [0])
    write_onnx(server.repository, "m", LOOKUP, ON_GPU)
    model = server.load("m")
    for failures, state in [({}, "READY"), ({"cuMemGetInfo": "ASSERT"}, "UNAVAILABLE")]:
        fake_gpu.failures = failures
        with pytest.raises(wb.WorkbenchError, match="out of data bounds"):
            model.infer(np.int64([9]))
        assert model.state == state


@fake_device
def test_each_error_that_nvidia_calls_fatal_is_known():
    from cuda.bindings.driver import CUresult

    fatal = [e.name for e in CUresult if re.search(r"and\s+relaunched", e.__doc__ or "")]
    assert fatal
    assert {name.removeprefix("CUDA_ERROR_") for name in fatal} <= set(driver._FATAL)


@fake_device
def test_a_child_asks_the_driver_whatever_its_framework(fake_gpu):
    runner = BackendRunner("m")
    runner._gpu = 0
    assert not runner.has_lost_cuda()
    fake_gpu.failures["cuMemGetInfo"] = "ASSERT"
    assert runner.has_lost_cuda()


MODEL_PY = """
import os, sys
from unittest.mock import MagicMock
import numpy as np
import triton_python_backend_utils as pb

cuda = sys.modules["torch.cuda"] = MagicMock()

class TritonPythonModel:
    def execute(self, requests):
        x = pb.get_input_tensor_by_name(requests[0], "x").as_numpy().item()
        if x == 0:
            return [pb.InferenceResponse([pb.Tensor("y", np.int64([os.getpid()]))])]
        if x > 1:
            cuda.current_stream().synchronize.side_effect = RuntimeError("device-side assert")
        if x == 3:
            return [pb.InferenceResponse(error=pb.TritonError("bad index"))]
        raise RuntimeError("bad index")
"""


def test_a_python_model_restarts_after_a_fault_whether_it_raises_or_reports_it(server):
    (folder := server.repository / "m" / "1").mkdir(parents=True)
    (folder / "model.py").write_text(MODEL_PY)
    (folder.parent / "config.pbtxt").write_text(
        'backend: "python" input { name: "x" data_type: TYPE_INT64 dims: 1 } '
        'output { name: "y" data_type: TYPE_INT64 dims: 1 }'
    )
    model = server.load("m")
    for x, restarts in [(1, False), (2, True), (3, True)]:
        before = model.infer(np.int64([0]))["y"].item()
        with pytest.raises(wb.WorkbenchError, match="bad index"):
            model.infer(np.int64([x]))
        assert (model.infer(np.int64([0]))["y"].item() != before) == restarts


def pretend_cuda(torch, patch):
    """Tensors stay on the CPU. An index out of range fails every later wait, as on a GPU."""
    cuda, open_program = MagicMock(), pytorch.open_program

    def opened(file, device):
        program = open_program(file, device and "cpu")

        def call(inputs):
            if inputs[0].max() > 1:
                fault = RuntimeError("CUDA error: device-side assert triggered")
                cuda.Stream().synchronize.side_effect = fault
                raise fault
            if inputs[0].min() < 0:
                raise RuntimeError("CUDA out of memory")
            return program(inputs)

        return MagicMock(wraps=program, side_effect=call)

    def start(self, call, gpu, graphs):
        self._torch = SimpleNamespace(cuda=cuda, is_tensor=torch.is_tensor)
        self._call, self._device, self._captures = call, "cpu", False
        self.stream = cuda.Stream()

    patch(pytorch, "open_program", opened)
    patch(pytorch.StreamRunner, "__init__", start)


class PretendingBackend(pytorch.PyTorchBackend):
    @classmethod
    def gpus_in_child(cls):
        return [0]

    @classmethod
    def load_in_child(cls, source, placement):
        import torch

        pretend_cuda(torch, setattr)
        return super().load_in_child(source, placement)


@pytest.fixture
def torchscript(monkeypatch, request):
    import torch

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    monkeypatch.setattr(registry, "PyTorchBackend", PretendingBackend)
    pretend_cuda(torch, monkeypatch.setattr)
    server = request.getfixturevalue("server")

    def load(config):
        (folder := server.repository / "m" / "1").mkdir(parents=True)
        table = torch.nn.Embedding.from_pretrained(torch.tensor([[5.0], [7.0]]))
        torch.jit.script(table).save(folder / "model.pt")
        (folder.parent / "config.pbtxt").write_text(
            'input { name: "x" data_type: TYPE_INT64 dims: 1 } '
            f'output {{ name: "y" data_type: TYPE_FP32 dims: [1, 1] }} {ON_GPU} {config}'
        )
        return server, server.load("m")

    return load


@pytest.mark.extra("torch")
def test_a_bad_index_in_torchscript_ends_readiness_and_another_error_does_not(torchscript):
    server, model = torchscript("")
    for index, message, ready in [(-1, "out of memory", True), (9, "device-side assert", False)]:
        with pytest.raises(wb.WorkbenchError, match=message):
            model.infer(np.int64([index]))
        assert readiness(server, "m") == [ready, ready]
    assert "device-side assert" in model.reason


@pytest.mark.extra("torch")
def test_graphs_are_captured_in_a_child_which_restarts_after_a_fault(torchscript):
    server, model = torchscript("optimization { cuda { graphs: true } }")
    [worker] = server._core._runtime.route("m", None)._dispatcher.workers
    assert isinstance(worker.instance, OutOfProcessInstance)
    processes = []
    for index, message in [(-1, "out of memory"), (-1, "out of memory"), (9, "device-side assert")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            model.infer(np.int64([index]))
        assert model.infer(np.int64([1]))["y"].tolist() == [[7]]
        processes.append(worker.instance._child._serving)
    assert processes[0] is processes[1] is not processes[2]
    assert (readiness(server, "m"), cuda_context.why_lost()) == ([True, True], "")
