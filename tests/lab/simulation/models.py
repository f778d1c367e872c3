"""Model folders for the simulator's tests and benchmarks."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_TENSORS = """
input [ {{ name: "x" data_type: TYPE_FP32 dims: [ {inputs} ] }} ]
output [ {{ name: "y" data_type: TYPE_FP32 dims: [ {outputs} ] }} ]
dynamic_batching {{ }}
instance_group [ {{ count: 1 }} ]
"""
_SLEEPER = """
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(({batch_ms} + {request_ms} * len(requests)) / 1000)
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor("y", pb_utils.get_input_tensor_by_name(request, "x").as_numpy())]
            )
            for request in requests
        ]
"""


def _store(folder, backend, inputs, outputs):
    (folder / "1").mkdir(parents=True)
    tensors = _TENSORS.format(inputs=inputs, outputs=outputs)
    (folder / "config.pbtxt").write_text(f'backend: "{backend}"\nmax_batch_size: 32{tensors}')
    return folder / "1"


def dense_network(folder, widths):
    """Fully connected layers with random weights, as ONNX."""
    chance, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for index, shape in enumerate(itertools.pairwise(widths)):
        matrix = chance.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(matrix, f"w{index}"))
        weights.append(numpy_helper.from_array(np.zeros(shape[1], np.float32), f"b{index}"))
        if index:
            nodes.append(helper.make_node("Relu", [last], [last := f"r{index}"]))
        result = "y" if index == len(widths) - 2 else f"h{index}"
        nodes.append(helper.make_node("Gemm", [last, f"w{index}", f"b{index}"], [last := result]))
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])]
        for name, width in (("x", widths[0]), ("y", widths[-1]))
    ]
    graph = helper.make_graph(nodes, folder.name, *ports, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, _store(folder, "onnxruntime", widths[0], widths[-1]) / "model.onnx")


def sleeper(folder, batch_ms, request_ms):
    """A Python model that waits, as it would for a GPU."""
    source = _SLEEPER.format(batch_ms=batch_ms, request_ms=request_ms)
    (_store(folder, "python", 16, 16) / "model.py").write_text(source)
