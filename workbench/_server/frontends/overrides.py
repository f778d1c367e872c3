"""What a config sent with a load call may change, unless model uploads are allowed.

Numbers and switches only change how a model is run. Text can name a file or a program, so it must
be of a harmless kind, or be something that the model's owner has already written. The lists are of
what is harmless, so that a field or parameter that comes later is refused until it is added here.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from workbench._base.errors import RequestError, WorkbenchError
from workbench._models.backends.tensorflow.savedmodel import is_frozen
from workbench._models.loading.planning import choose_source
from workbench._models.repository import ModelFolder, select_versions
from workbench._server.runtime.runtime import Runtime
from workbench._triton.config import ModelConfig, parse, validate
from workbench._triton.config.findings import raise_errors
from workbench._triton.config.proto import is_map, is_repeated

HOW_TO_ALLOW = "start the server with --allow-model-upload (allow_model_upload=True in Python)"
_TENSOR_NAMES = """
    input.name output.name batch_input.target_name batch_input.source_input
    batch_output.target_name batch_output.source_input sequence_batching.control_input.name
    sequence_batching.state.input_name sequence_batching.state.output_name"""
# These three choose the model's file, which is compared once it is known.
_FILE_CHOICE = "platform backend default_model_filename"
_ACCELERATORS = "optimization.execution_accelerators"
# An ensemble's steps can name only models that the caller could load and call anyway.
_HARMLESS_FIELDS = f"""
    {_TENSOR_NAMES} {_FILE_CHOICE} name metric_tags model_warmup.name
    sequence_batching.state.initial_state.name model_metrics.metric_control.metric_identifier.family
    instance_group.name instance_group.profile instance_group.host_policy
    instance_group.rate_limiter.resources.name ensemble_scheduling.step.model_name
    ensemble_scheduling.step.input_map ensemble_scheduling.step.output_map
    {_ACCELERATORS}.cpu_execution_accelerator.name {_ACCELERATORS}.gpu_execution_accelerator.name"""
# Those of the runtimes and of their accelerators that hold a number, a switch or a shape.
_HARMLESS_PARAMETERS = """
    intra_op_thread_count inter_op_thread_count execution_mode TF_NUM_INTRA_THREADS
    TF_NUM_INTER_THREADS INFERENCE_NUM_THREADS HINT_BF16 RESHAPE_IO_LAYERS num_threads
    DISABLE_OPTIMIZED_EXECUTION INFERENCE_MODE INTRA_OP_THREAD_COUNT is_classifier output_class
    predict_proba threshold cpu_threads use_mkldnn precision precision_mode
    max_workspace_size_bytes trt_profile_min_shapes trt_profile_opt_shapes trt_profile_max_shapes"""

_Text = tuple[str, str, str]  # the field's path with no indices, its key in a map, and its value


def check_override(runtime: Runtime, name: str, override: ModelConfig) -> None:
    """Raises if loading with `override` could run or read anything that the stored model cannot."""
    folder = runtime.folder(name)
    try:
        _compare(runtime, folder, override)
    except WorkbenchError:
        raise_errors(validate(override, name))  # allowing uploads would not mend these
        raise


def _compare(runtime: Runtime, folder: ModelFolder, override: ModelConfig) -> None:
    stored = ModelConfig()
    with suppress(WorkbenchError):  # an override may stand in for a broken file
        stored = parse(folder.read_config() or "")
    served = [version.config for version in runtime.entry(folder.name).served.values()]
    known = {text for config in (stored, *served) for text in _texts(config)}
    new = sorted(set(_texts(override)) - known)
    fields, parameters = set(_HARMLESS_FIELDS.split()), set(_HARMLESS_PARAMETERS.split())
    for version in select_versions(override, folder.versions()):
        source, backend = choose_source(folder, version, override, runtime.backends)
        if backend is None:
            continue
        if (backend.name, source.file) != _stored_model(runtime, folder, version, stored):
            _refuse(f"give {source.config.default_model_filename} to the {backend.name} backend")
        if backend.parameters is None:  # the model's own code gets them, and may take any as a path
            parameters = set()
        if backend.name == "tensorflow" and is_frozen(source):
            # With no signature, a name can fetch any weight, or run a node that touches files.
            fields -= set(_TENSOR_NAMES.split())
            if (stored.input and not override.input) or (stored.output and not override.output):
                _refuse("leave out the inputs or outputs of a frozen graph")
    for field, key, _ in new:
        if field not in fields and not ("parameters" in field.split(".") and key in parameters):
            _refuse(f"set the parameter {key}" if key and "parameters" in field else f"set {field}")


def _stored_model(
    runtime: Runtime, folder: ModelFolder, version: int, stored: ModelConfig
) -> tuple[str, Path] | None:
    with suppress(WorkbenchError):
        source, backend = choose_source(folder, version, stored, runtime.backends)
        return (backend.name, source.file) if backend else None
    return None


def _texts(block: Any, prefix: str = "", key: str = "") -> Iterator[_Text]:
    for field, value in block.ListFields():
        path = prefix + field.name
        if is_map(field):
            items = [(str(each), item) for each, item in value.items()]
        else:
            items = [(key, item) for item in (value if is_repeated(field) else [value])]
        for item_key, item in items:
            if path == "parameters":  # an empty value counts too
                yield path, item_key, item.string_value
            elif isinstance(item, str):
                yield path, item_key, item
            elif hasattr(item, "ListFields"):
                yield from _texts(item, f"{path}.", item_key)


def _refuse(change: str) -> NoReturn:
    raise RequestError(
        f"a config sent with a load call may not {change}, since that could run code or read a "
        f"file that the stored config does not; write it in config.pbtxt, or {HOW_TO_ALLOW}"
    )
