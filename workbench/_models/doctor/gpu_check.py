"""Runs a tiny model along each path to the GPU, and compares its answers with the CPU's."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.base import Instance, NoHost
from workbench._models.backends.registry import Backends
from workbench._models.loading.agreement import batch_sizes, check_agreement
from workbench._models.loading.instances import build_instances
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import plan_model
from workbench._models.repository import Repository
from workbench._triton.config import parse
from workbench._triton.samples import sample_tensor

# One convolution and one matrix product, so that cuDNN and cuBLAS both have to load.
_random = np.random.default_rng(0)
_FILTERS = sample_tensor(_random, "FP32", (8, 3, 3, 3), span=(-1, 1))
_WEIGHTS = sample_tensor(_random, "FP32", (8 * 6 * 6, 4), span=(-1, 1))
_CONFIG = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [3, 8, 8] }
output { name: "y" data_type: TYPE_FP32 dims: 4 }
"""
_GRAPHS = "cuda { graphs: true }"


def _write_onnx(folder: Path) -> None:
    import onnx.parser

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        tiny (float[N, 3, 8, 8] x) => (float[N, 4] y) {
            maps = Conv(x, filters)
            flat = Flatten(maps)
            y = MatMul(flat, weights)
        }""")
    for name, array in {"filters": _FILTERS, "weights": _WEIGHTS}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, folder / "model.onnx")


def _write_savedmodel(folder: Path) -> None:
    tf = import_tensorflow()

    def tiny(x: object) -> dict[str, object]:
        pictures, filters = tf.transpose(x, (0, 2, 3, 1)), _FILTERS.transpose(2, 3, 1, 0)
        maps = tf.nn.conv2d(pictures, filters, 1, "VALID")
        return {"y": tf.reshape(maps, (-1, len(_WEIGHTS))) @ _WEIGHTS}

    function = tf.function(tiny, [tf.TensorSpec((None, 3, 8, 8), "float32", "x")], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder / "model.savedmodel"), function)


def _write_torchscript(folder: Path) -> None:
    import torch

    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(*_WEIGHTS.shape)
    torch.jit.trace(torch.nn.Sequential(*layers), torch.zeros(1, 3, 8, 8)).save(folder / "model.pt")


def _tensorrt(precision: str) -> str:
    block = f'name: "tensorrt" parameters {{ key: "precision_mode" value: "{precision}" }}'
    return f"execution_accelerators {{ gpu_execution_accelerator {{ {block} }} }}"


class GpuPath(NamedTuple):
    runtime: str
    write: Callable[[Path], None]
    optimization: str = ""


PATHS = {
    "TensorRT, FP32": GpuPath("TensorRT", _write_onnx, _tensorrt("FP32")),
    "TensorRT, FP16": GpuPath("TensorRT", _write_onnx, _tensorrt("FP16")),
    "TensorRT, CUDA graphs": GpuPath("TensorRT", _write_onnx, f"{_tensorrt('FP32')} {_GRAPHS}"),
    "TensorRT, from a SavedModel": GpuPath("TensorRT", _write_savedmodel, _tensorrt("FP16")),
    "TensorFlow": GpuPath("TensorFlow", _write_savedmodel),
    "ONNX Runtime": GpuPath("ONNX Runtime", _write_onnx),
    "PyTorch": GpuPath("PyTorch", _write_torchscript),
    "PyTorch, CUDA graphs": GpuPath("PyTorch", _write_torchscript, _GRAPHS),
}


def check_path(title: str, group: str = "kind: KIND_GPU") -> str:
    """Say how closely every GPU's answers match the CPU's, or raise with what went wrong."""
    path, backends = PATHS[title], Backends(NoHost())
    with tempfile.TemporaryDirectory() as root, ExitStack() as loaded:
        folder = Repository(Path(root)).model("tiny")
        (folder.path / "1").mkdir(parents=True)
        path.write(folder.path / "1")

        def load(group: str, optimization: str = "") -> list[Instance]:
            text = (
                f"{_CONFIG} instance_group {{ count: 1 {group} }} optimization {{{optimization}}}"
            )
            [plan] = plan_model(folder, parse(text), backends, RuntimeOptions(strict_devices=True))
            built = build_instances(plan, plan.placements)
            return [loaded.enter_context(closing(each.instance)) for each in built]

        [cpu], random = load("kind: KIND_CPU"), np.random.default_rng(1)
        # Each size comes twice, so that a CUDA graph is replayed on new values.
        batches = [{"x": sample_tensor(random, "FP32", (n, 3, 8, 8))} for n in batch_sizes() * 2]
        instances = load(group, path.optimization)
        agreements = [
            check_agreement(cpu.execute, each.execute, batches, half_precision=True)
            for each in instances
        ]
        # A model whose capture fails still answers, without graphs.
        for each in instances:
            if _GRAPHS in path.optimization and not each.count_cuda_graphs():
                raise LoadError(" ".join(["No CUDA graph was captured.", *each.notes]))
    return max(agreements, key=lambda each: each.max_difference).closeness
