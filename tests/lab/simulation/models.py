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


def ensemble(folder, **steps):
    """Each step is a model from `sleeper` or `joiner`, with those that it reads; "x" is the input.

    The last one gives the output.
    """
    (folder / "1").mkdir(parents=True)
    tensors = _TENSORS.format(inputs=16, outputs=16).partition("dynamic_batching")[0]
    text = f'platform: "ensemble" max_batch_size: 1 {tensors} ensemble_scheduling {{\n'
    for name, reads in steps.items():
        text += f'step {{ model_name: "{name}" model_version: -1\n'
        for key, tensor in zip(("x", "other"), reads.split(), strict=False):
            text += f'  input_map {{ key: "{key}" value: "{tensor}" }}\n'
        output = "y" if name == list(steps)[-1] else name
        text += f'  output_map {{ key: "y" value: "{output}" }} }}\n'
    (folder / "config.pbtxt").write_text(text + "}")


def spinner(folder, batch_ms, request_ms):
    """A Python model that keeps one core busy for that long."""
    sleeper(folder, batch_ms, request_ms)
    source = folder / "1/model.py"
    spin = (
        "def spin(s):\n    end = time.thread_time() + s\n    while time.thread_time() < end: pass\n"
    )
    source.write_text(source.read_text().replace("time.sleep", "spin") + spin)


def joiner(folder, batch_ms, request_ms):
    """A sleeper with a second input."""
    sleeper(folder, batch_ms, request_ms)
    with (folder / "config.pbtxt").open("a") as config:
        config.write('input { name: "other" data_type: TYPE_FP32 dims: 16 }')


_STREAMER = """
import time

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    left = {{}}

    def execute(self, requests):
        keys = [each.correlation_id() or id(each) for each in requests]
        while True:
            new = [(key, each) for key, each in zip(keys, requests) if key not in self.left]
            for key, request in new:
                self.left[key] = pb_utils.get_input_tensor_by_name(request, "x").as_numpy().item()
            time.sleep(({batch_ms} + {request_ms} * (len(requests) + 2 * len(new))) / 1000)
            for key, request in zip(keys, requests):
                if self.left[key]:
                    self.left[key] -= 1
                    response = pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[0]]))])
                    request.get_response_sender().send(response, 0 if self.left[key] else FINAL)
                if self.left[key] and {continuous}:
                    request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            if {continuous} or not any(self.left[key] for key in keys):
                break
        for key in keys:
            if not self.left[key]:
                del self.left[key]
"""


def streamer(folder, batch_ms, request_ms, continuous, places=8):
    """It sends as many responses as its input says. A request's first iteration costs more."""
    source = _STREAMER.format(batch_ms=batch_ms, request_ms=request_ms, continuous=continuous)
    (_store(folder, "python", 1, 1) / "model.py").write_text(source)
    text = (folder / "config.pbtxt").read_text().replace("size: 32", f"size: {places}")
    if continuous:
        text = text.replace(
            "dynamic_batching { }", "sequence_batching { iterative_sequence: true }"
        )
    (folder / "config.pbtxt").write_text(text + "model_transaction_policy { decoupled: true }")


def asking_for(lengths):
    return [{"x": np.float32([[length]])} for length in lengths]
