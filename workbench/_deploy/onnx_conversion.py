"""A TensorFlow model as the ONNX model that replaces it, checked against the original."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.conversion import source_to_onnx
from workbench._models.backends.onnx import OnnxBackend
from workbench._models.backends.parameters import text_parameter
from workbench._models.loading.agreement import (
    HALF_PRECISION_TOLERANCE,
    allowed_difference,
    difference_between,
)
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.config.proto import copy_of
from workbench._triton.samples import sample_tensor
from workbench._triton.tensors import Array, Tensors, TensorSpec

_THREADS = {
    "TF_NUM_INTRA_THREADS": "intra_op_thread_count",
    "TF_NUM_INTER_THREADS": "inter_op_thread_count",
}
_TENSORRT_PARAMETERS = {"precision_mode", "max_workspace_size_bytes"}
_FREE_SIZES = (32, 224, 1)  # a model does not say what size of image it needs


def as_onnx(config: ModelConfig, notes: list[str]) -> ModelConfig:
    """The same tensors and batching. `notes` gains the settings that only TensorFlow reads."""
    config = copy_of(config)
    threads = {new: text_parameter(config, old) for old, new in _THREADS.items()}
    lost = sorted(set(config.parameters) - {*_THREADS, "TF_GRAPH_TAG", "TF_SIGNATURE_DEF"})
    config.ClearField("parameters")
    for key, value in threads.items():
        if value:
            config.parameters[key].string_value = value
    if config.optimization.HasField("graph"):
        config.optimization.ClearField("graph")
        lost.append("optimization.graph")
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    for block in list(accelerators):
        if block.name != "tensorrt":
            accelerators.remove(block)
            lost.append(f"the {block.name} accelerator")
            continue
        for key in sorted(set(block.parameters) - _TENSORRT_PARAMETERS):
            del block.parameters[key]
            lost.append(key)
    if lost:
        notes.append(f"Left out, as ONNX Runtime does not take them: {', '.join(lost)}.")
    config.ClearField("cc_model_filenames")
    config.backend, config.platform = OnnxBackend.name, OnnxBackend.platform
    config.default_model_filename = OnnxBackend.filename
    return config


def convert(source: ModelSource, backend: Backend, folder: Path) -> str:
    """Write the version into the model folder `folder`. Gives what the check found, in words."""
    if backend.keeps_state(source):
        raise LoadError(
            "it changes its own variables, which ONNX would freeze; call it from a model.py"
        )
    converted = replace(source, folder=folder, config=as_onnx(source.config, []), staged=None)
    try:
        content = source_to_onnx(source).SerializeToString()
    except WorkbenchError:
        raise
    except Exception as error:  # TensorFlow and tf2onnx raise every kind
        raise LoadError(f"it cannot be converted to ONNX: {error!s:.500}") from error
    converted.file.parent.mkdir(parents=True, exist_ok=True)
    converted.file.write_bytes(content)
    onnx = OnnxBackend()
    with (
        closing(backend.load(source, Placement("original"))) as original,
        closing(onnx.load(converted, Placement("converted"))) as copy,
    ):
        return _compare(source, backend.describe(source).inputs, original, copy)


def _compare(
    source: ModelSource, specs: tuple[TensorSpec, ...], original: Instance, copy: Instance
) -> str:
    contract, largest = Contract(source.config), 0.0
    for rows in sorted({1, min(5, contract.max_batch_size or 1)}):
        for free_size in _FREE_SIZES:
            inputs = _random_inputs(specs, contract, rows, free_size)
            try:
                expected = original.execute(inputs)
                break
            except WorkbenchError:
                continue
        else:
            return "NOT checked, as the original fails on random inputs; use wb.compare_answers"
        again, actual = original.execute(inputs), copy.execute(inputs)
        for name, wanted in expected.items():
            if _differs(wanted, again[name]):
                return f"NOT checked, as its output '{name}' is random"
            if _differs(wanted, actual[name]):
                raise LoadError(f"as ONNX its output '{name}' differs, for a batch of {rows}")
            largest = max(largest, difference_between(wanted, actual[name]))
    return f"its answers to random inputs differ by at most {largest:.1g}"


def _differs(expected: Array, actual: Array) -> bool:
    allowed = allowed_difference(expected)
    if expected.itemsize == 2:
        allowed = allowed_difference(expected, HALF_PRECISION_TOLERANCE)
    return difference_between(expected, actual) > allowed


def _random_inputs(
    specs: tuple[TensorSpec, ...], contract: Contract, rows: int, free_size: int
) -> Tensors:
    random, inputs = np.random.default_rng(rows), {}
    for spec in specs:
        port = contract.inputs.get(spec.name)  # a sequence's controls and states have none
        declared = port.model_shape if port and not port.ragged else spec.shape or ()
        shape = [size if size >= 0 else free_size for size in declared]
        if contract.max_batch_size and declared[:1] == (-1,):
            shape[0] = rows
        inputs[spec.name] = sample_tensor(random, spec.datatype, shape, words=(b"0", b"1"), limit=2)
    return inputs
