"""Small models to be given mistakes."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from workbench._models.doctor import Depth, Report, standalone_examiner
from workbench._models.doctor.layout import targets_in

CONFIG = """\
# Kept: 輸入, вход
name: "m"
backend: "onnxruntime"  # kept too
max_batch_size: 8
input [
  {
    name: "pixels"
    data_type: TYPE_FP32  # kept beside a type
    dims: [ 3 ]  # kept beside dims
  }
]
output [
  {
    name: "scores"
    data_type: TYPE_FP32
    dims: [ 2 ]
  }
]
dynamic_batching {
  preferred_batch_size: [ 4 ]
}
"""
PYTHON = """\
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        pass

    def execute(self, requests):
        return [pb_utils.InferenceResponse([]) for _ in requests]
"""


def onnx_model(first="N", more_inputs=(), shape=(3,)):
    def tensor(name, *sizes):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [first, *sizes])

    graph = helper.make_graph(
        [helper.make_node("MatMul", ["pixels", "weights"], ["scores"])],
        "g",
        [tensor("pixels", *shape), *(tensor(name, 1) for name in more_inputs)],
        [tensor("scores", *shape[:-1], 2)],
        [numpy_helper.from_array(np.ones((3, 2), np.float32), "weights")],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def store(folder, files):
    """None makes a folder."""
    for name, content in files.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def diagnose(path, depth=Depth.IMPORT):
    return Report(standalone_examiner().examine, targets_in(path), lambda: depth)._run()


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def with_changes(text, *changes):
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    return text
