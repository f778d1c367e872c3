"""Converts TensorFlow models, and ONNX files that are too new, to the ONNX that Triton loads."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.conversion import source_to_onnx
from workbench._models.backends.onnx import OnnxBackend, model_file
from workbench._models.backends.parameters import text_parameter
from workbench._models.loading.agreement import (
    DisagreementError,
    accepted_inputs,
    batch_sizes,
    check_agreement,
)
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.config.proto import copy_of
from workbench._triton.tensors import TensorSpec

# ONNX Runtime 1.28, which Triton has had since 26.08, loads nothing newer than these.
_IR_VERSION, _OPSETS, _LAST_TYPE = 13, {"": 26, "ai.onnx": 26, "ai.onnx.ml": 5}, 26
_THREADS = {
    "TF_NUM_INTRA_THREADS": "intra_op_thread_count",
    "TF_NUM_INTER_THREADS": "inter_op_thread_count",
}
_TENSORRT_PARAMETERS = {"precision_mode", "max_workspace_size_bytes"}


def as_onnx(config: ModelConfig, notes: list[str]) -> ModelConfig:
    """The config for the ONNX model. Settings that only TensorFlow reads are named in `notes`."""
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
    """Write the version into the model folder `folder`. Returns what the check found, in words."""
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
    return _check(source, backend, converted)


def fit_runtime(source: ModelSource, folder: Path) -> str:
    """Convert the copy in `folder` if Triton's runtime is too old for it. Says what was done."""
    import onnx
    import onnx.version_converter

    converted = replace(source, folder=folder, staged=None)
    file = model_file(converted.file)
    model = onnx.load(file, "protobuf", load_external_data=False)
    opsets = [*model.opset_import, *(e for part in model.functions for e in part.opset_import)]
    too_new = {f"opset {e.version}" for e in opsets if e.version > _OPSETS.get(e.domain, e.version)}
    if not too_new and model.ir_version <= _IR_VERSION:
        return ""
    found = " and ".join([f"IR version {model.ir_version}", *sorted(too_new)])
    limit = f"IR version {_IR_VERSION} and opset {_OPSETS['']}"
    try:
        if too_new:
            model = onnx.version_converter.convert_version(model, _OPSETS[""])
        if any(e.version > _OPSETS.get(e.domain, e.version) for e in model.opset_import):
            raise LoadError("only the default operator set can be converted")
        if newer := [each for each in model.graph.initializer if each.data_type > _LAST_TYPE]:
            raise LoadError(f"'{newer[0].name}' has a newer data type")
        model.ir_version = min(model.ir_version, _IR_VERSION)
        file.write_bytes(model.SerializeToString())
        outcome = _check(source, OnnxBackend(), converted)
    except Exception as error:  # the converter raises every kind
        raise LoadError(
            f"its file has {found}, but Triton's image loads at most {limit}, and it cannot be "
            f"converted ({error!s:.300}); save it again with an older opset"
        ) from None
    return f"Version {source.version} had {found}, and was converted to at most {limit}; {outcome}."


def _check(source: ModelSource, backend: Backend, converted: ModelSource) -> str:
    with (
        closing(backend.load(source, Placement("original"))) as original,
        closing(OnnxBackend().load(converted, Placement("converted"))) as copy,
    ):
        return _compare(source, backend.describe(source).inputs, original, copy)


def _compare(
    source: ModelSource, specs: tuple[TensorSpec, ...], original: Instance, copy: Instance
) -> str:
    contract, narrowed = Contract(source.config), []
    for spec in specs:
        listed = contract.inputs.get(spec.name)  # a sequence's controls and states are not
        narrowed.append(listed.model_spec if listed and not listed.ragged else spec)
    sizes: Sequence[int | None] = [None]
    if contract.batched:
        sizes = batch_sizes(contract.max_batch_size)
    try:
        batches = [accepted_inputs(original.execute, narrowed, rows) for rows in sizes]
    except WorkbenchError:
        return "NOT checked, as the original fails on random inputs; use wb.compare_answers"
    try:
        agreement = check_agreement(original.execute, copy.execute, batches)
    except DisagreementError as error:
        raise LoadError(f"as ONNX its output {error}") from None
    if agreement.unchecked:
        return f"NOT checked, as its output '{min(agreement.unchecked)}' is random or NaN"
    return f"its answers to random inputs differ by at most {agreement.max_difference:.1g}"
