"""The models that are measured, in a repository for each server."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

import workbench as wb
from tests.lab.simulation.models import dense_network

BATCHING = """
max_batch_size: 32
instance_group [ { kind: KIND_CPU count: 2 } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
"""
# The name and dims of each model's input, then of its output.
TENSORS = {
    "mnist": ("flatten_input", [28, 28, 1], "dense_1", [10]),
    "savedmodel": ("flatten_input", [28, 28, 1], "dense_1", [10]),
    "wide": ("x", [784], "y", [10]),
    "image": ("x", [3, 224, 224], "y", [3, 1, 1]),
}
# The same files are served by both servers. Each gives back its input: a type and dims.
ECHOES = {"small": ("FP32", [16]), "large": ("FP32", [75_000]), "strings": ("STRING", [64])}
_ECHO = """
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", array)]) for array in arrays]
"""
# As quick as a Python model can be: it stacks the batch and runs it once, on one thread.
_WRAPPER = """
import sys
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

sys.path.append({libraries!r})
import onnxruntime


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        file = str(Path(__file__).with_name("model.onnx"))
        self.session = onnxruntime.InferenceSession(file, options)

    def execute(self, requests):
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        (result,) = self.session.run(None, {{{given!r}: np.concatenate(arrays)}})
        responses, start = [], 0
        for array in arrays:
            rows = result[start : start + len(array)]
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor({answer!r}, rows)]))
            start += len(array)
        return responses
"""


def config(backend, *tensors):
    return f'backend: "{backend}"\n{_tensors(*tensors)}{BATCHING}'


def _tensors(given, given_dims, answer, answer_dims, kind="FP32"):
    return f"""input [ {{ name: "{given}" data_type: TYPE_{kind} dims: {given_dims} }} ]
output [ {{ name: "{answer}" data_type: TYPE_{kind} dims: {answer_dims} }} ]"""


def sample(name):
    """One request's tensor: a real digit where the model takes one."""
    shape = [1, *TENSORS[name][1]]
    if name == "image":
        return np.random.default_rng(0).random(shape, np.float32)
    return np.asarray(wb.mnist.load().test_images[:1], np.float32).reshape(shape)


def store(root):
    """Writes `root`/workbench and `root`/triton."""
    ours = root / "workbench"
    ours.mkdir()
    _store_tutorial_network(ours)
    dense_network(ours / "wide", [784, 2048, 2048, 10])
    store_averager(ours / "image", TENSORS["image"][1])
    for name, tensors in TENSORS.items():
        backend = "tensorflow" if name == "savedmodel" else "onnxruntime"
        (ours / name / "config.pbtxt").write_text(config(backend, *tensors))
    # Triton's Python has an older NumPy, so it borrows ONNX Runtime and nothing else.
    libraries = root / "libraries"
    libraries.mkdir()
    (libraries / "onnxruntime").symlink_to(Path(onnxruntime.__file__).parent)
    for name in ("mnist", "image"):
        folder = shutil.copytree(ours / name, root / "triton" / name)
        given, _, answer, _ = TENSORS[name]
        source = _WRAPPER.format(libraries=str(libraries), given=given, answer=answer)
        (folder / "1/model.py").write_text(source)
        (folder / "config.pbtxt").write_text(config("python", *TENSORS[name]))
    for repository in (ours, root / "triton"):
        store_python_models(repository)


def store_python_models(repository):
    """The echoes, two of them as sequence models, and an ensemble of three small ones."""
    head = {
        name: f"max_batch_size: 32\n{_tensors('x', dims, 'y', dims, kind)}\n"
        for name, (kind, dims) in ECHOES.items()
    }
    python = 'backend: "python" instance_group [ { kind: KIND_CPU } ]\n'
    configs = {name: f"{head[name]}{python}dynamic_batching {{}}" for name in ECHOES}
    configs |= {f"step{number}": configs["small"] for number in range(3)}
    oldest = "oldest { max_candidate_sequences: 64 }"
    for name, echo in (("sequence", "small"), ("large_sequence", "large")):
        configs[name] = f"{head[echo]}{python}sequence_batching {{ {oldest} }}"
    steps = ", ".join(
        f'{{ model_name: "step{number}" model_version: -1 '
        f'input_map {{ key: "x" value: "{given}" }} output_map {{ key: "y" value: "{answer}" }} }}'
        for number, (given, answer) in enumerate(["xa", "ab", "by"])
    )
    ensemble = f'{head["small"]}platform: "ensemble" ensemble_scheduling {{ step [ {steps} ] }}'
    for name, text in (*configs.items(), ("ensemble", ensemble)):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(text)
        if name in configs:
            (repository / name / "1/model.py").write_text(_ECHO)


def store_averager(folder, dims):
    """It does next to nothing, so the time goes on moving the image."""
    answer_dims = [dims[0], 1, 1]
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", *shape])]
        for name, shape in (("x", dims), ("y", answer_dims))
    ]
    graph = helper.make_graph([helper.make_node("GlobalAveragePool", ["x"], ["y"])], "mean", *ports)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / "1").mkdir(parents=True)
    onnx.save(model, folder / "1/model.onnx")
    (folder / "config.pbtxt").write_text(config("onnxruntime", "x", dims, "y", answer_dims))


def _store_tutorial_network(repository):
    network = wb.mnist.train(epochs=1).result()
    with wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
        server.add("mnist", network, format="onnx")
        server.add("savedmodel", network)
