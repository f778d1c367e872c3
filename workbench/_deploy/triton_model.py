"""Exports one model in a form that Triton can load, or raises with the reason."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench._base.errors import LoadError
from workbench._base.frameworks import MissingExtraError
from workbench._deploy import onnx_conversion, python_requirements
from workbench._models.backends.base import Backend, ModelSource
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.pytorch.programs import Script, kind_of
from workbench._models.backends.registry import Backends
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import (
    choose_source,
    completed_config,
    read_label_file,
    versions_to_serve,
)
from workbench._models.repository import ModelFolder, disk, training_record
from workbench._triton.config import ModelConfig, schema, validate
from workbench._triton.config.batching import has_guessed_batching
from workbench._triton.config.findings import raise_errors
from workbench._triton.config.proto import copy_of

_GROUP = schema.ModelInstanceGroup
# The backends of Triton's image that the workbench has too, each with a note for the user.
_TRITON_BACKENDS = {
    "onnxruntime": "",
    "python": "",
    "openvino": "",
    "pytorch": "",
    "fil": "",
    "dali": "A pipeline needs a DALI in the image that is no older than the one that saved it.",
    "tensorrt": "A plan loads only with the TensorRT version and the GPU model that built it.",
}
_THREAD_PARAMETERS = {
    "onnxruntime": ("intra_op_thread_count", "inter_op_thread_count"),
    "openvino": ("INFERENCE_NUM_THREADS",),
    "pytorch": ("INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT"),
}
_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"


@dataclass
class ExportedModel:
    name: str
    config: ModelConfig
    versions: list[int]
    notes: list[str] = field(default_factory=list)
    imports: set[str] | None = None  # by its text; None unless it runs on the image's Python
    uses_working_directory: bool = False
    is_accelerated: bool = False  # and so it may compute in half precision, here or there
    sample_count: int = 0  # of those with an answer to compare


def gpus_wanted(config: ModelConfig) -> int:
    groups = [group for group in config.instance_group if group.kind == _GROUP.KIND_GPU]
    listed = [gpu + 1 for group in config.instance_group for gpu in group.gpus]
    return max([*listed, int(bool(groups) or config.backend == "tensorrt")])


def export_model(
    folder: ModelFolder, written: ModelConfig, backends: Backends, target: Path, gpu: bool | None
) -> ExportedModel:
    """Write the served versions' files into `target`. The config is left to the caller."""
    raise_errors(validate(written, folder.name))
    if written.backend == "function":
        raise LoadError("it is a function, which only the server that holds it can export")
    versions, _ = versions_to_serve(folder, written)
    chosen = [choose_source(folder, version, written, backends) for version in versions]
    exported = ExportedModel(folder.name, chosen[-1][0].config, versions)
    copy_folder(folder.path, target, lambda top: not top.isdecimal() and top != "config.pbtxt")
    configs = [_export_version(source, backend, target, exported) for source, backend in chosen]
    if all(config == configs[0] for config in configs):
        exported.config = configs[0]
    elif len({config.backend for config in configs}) > 1:
        raise LoadError("its versions are for different backends; serve one, by version_policy")
    # Otherwise the versions' tensors differ, and Triton completes the config for each.
    if exported.config.backend == "tensorflow":
        exported.config = onnx_conversion.as_onnx(exported.config, exported.notes)
    _write_labels(folder.path, target, exported.config)
    accelerators = written.optimization.execution_accelerators.gpu_execution_accelerator
    if accelerators and (backend := chosen[-1][1]):
        exported.is_accelerated = gpu is not False or bool(backend.gpus())
    if gpu is False:
        _move_to_cpu(exported)
    return exported


def _export_version(
    source: ModelSource, backend: Backend | None, target: Path, exported: ExportedModel
) -> ModelConfig:
    """Write one version. Returns its config, completed as the workbench serves it."""
    version = target / str(source.version)
    version.mkdir(parents=True)
    if backend is None:
        (version / ".keep").touch()  # git and object stores would drop an empty folder
        return source.config
    _check_backend(source, backend)
    try:
        source = replace(source, config=_completed(source, backend, exported))
    except MissingExtraError as error:
        if not source.file.exists():
            raise LoadError(f"{source.file} is missing") from None
        exported.notes.append(f"Copied unchecked: {error}")
    if backend.name == "tensorflow":
        outcome = onnx_conversion.convert(source, backend, target)
        exported.notes.append(f"Version {source.version} was converted to ONNX; {outcome}.")
        return source.config
    filename = source.config.default_model_filename
    _check_inside(f"{source.version}/{filename}", "default_model_filename")
    ours = "" if backend.name == "python" else training_record.FILE  # a model.py may read anything
    copy_folder(source.folder / str(source.version), version, lambda top: top != ours)
    exported.notes.append(_TRITON_BACKENDS[backend.name])
    if backend.name == "python":
        _prepare_python(replace(source, folder=target), exported)
    if backend.name == "onnxruntime":
        exported.notes.append(onnx_conversion.fit_runtime(source, target))
    return source.config


def _completed(source: ModelSource, backend: Backend, exported: ExportedModel) -> ModelConfig:
    if backend.name == "tensorrt" and not backend.gpus():  # only a GPU can read a plan
        raise MissingExtraError("there is no GPU here to read the plan")
    guessed = has_guessed_batching(ModelFolder(source.folder).read_config() or "")
    autofill = RuntimeOptions().autofill(backend.name)
    config, warnings = completed_config(source, backend, autofill, guessed)
    exported.notes += [f"Version {source.version}: {each.message}." for each in warnings]
    return copy_of(config)


def _check_backend(source: ModelSource, backend: Backend) -> None:
    if backend.name not in (*_TRITON_BACKENDS, "tensorflow"):
        raise LoadError(
            f"Triton's image has no {backend.name} backend; convert the model to ONNX, call it "
            "from a model.py, or serve it with wb.serve_on_ray"
        )
    if backend.name == "python":
        _packed_environment(source)
        if source.config.sequence_batching.state:
            raise LoadError(
                "Triton's Python backend never updates the `state` of sequence_batching; keep "
                "the state in a model.py's own dict, by request.correlation_id()"
            )
    if backend.name == "pytorch" and kind_of(source.file) is not Script:
        raise LoadError(
            "Triton reads a .pt2 only if AOTInductor compiled it in Triton's own image; "
            "save the model as TorchScript or as ONNX"
        )


def _packed_environment(source: ModelSource) -> str:
    """The archive that EXECUTION_ENV_PATH names, from the model's folder; "" if there is none."""
    if not (environment := text_parameter(source.config, "EXECUTION_ENV_PATH")):
        return ""
    inside = environment.removeprefix(_MODEL_DIRECTORY)
    if inside == environment or not (source.folder / inside).is_file():
        raise LoadError(
            f"its EXECUTION_ENV_PATH, {environment}, will not be in the image; pack it with "
            f"conda-pack into the model's folder, and write {_MODEL_DIRECTORY}NAME.tar.gz"
        )
    _check_inside(inside, "EXECUTION_ENV_PATH")
    return inside


def _prepare_python(copy: ModelSource, exported: ExportedModel) -> None:
    if archive := _packed_environment(copy):
        exported.notes.append(
            f"If the Python in {archive} is not the image's own version, Triton also needs a "
            "triton_python_backend_stub built for it, in the model's folder."
        )
        return
    imports = python_requirements.imported_packages(copy.file.parent, [copy.file])
    exported.imports = imports | (exported.imports or set())
    python_requirements.add_numpy_bridge(copy.file.parent)


def limit_threads(exported: ExportedModel, cpus: int) -> None:
    """A runtime would start a thread for each core of the node, whatever the container's limit."""
    config = exported.config
    groups = config.instance_group
    usual = 2 if config.backend == "onnxruntime" and not gpus_wanted(config) else 1
    share = max(1, cpus // (sum(group.count or usual for group in groups) or usual))
    for key in _THREAD_PARAMETERS.get(config.backend, ()):
        written = text_parameter(config, key)
        if not (written.isdecimal() and 0 < int(written) <= cpus):
            config.parameters[key].string_value = str(share)
            if written:
                exported.notes.append(f"Its {key} is {share}, not {written}, to fit {cpus} cores.")


def _move_to_cpu(exported: ExportedModel) -> None:
    config = exported.config
    if config.backend == "tensorrt":
        raise LoadError("a TensorRT plan needs a GPU; export for one")
    accelerators = config.optimization.execution_accelerators
    if gpus_wanted(config) or accelerators.gpu_execution_accelerator:
        exported.notes.append("Its instances are on the CPU, with no GPU accelerator.")
    for group in config.instance_group:
        if group.kind == _GROUP.KIND_GPU or group.gpus:
            group.kind = _GROUP.KIND_CPU
            group.ClearField("gpus")
    if accelerators.gpu_execution_accelerator:
        accelerators.ClearField("gpu_execution_accelerator")
    if not accelerators.ListFields():
        config.optimization.ClearField("execution_accelerators")
    if not config.optimization.ListFields():
        config.ClearField("optimization")


def _write_labels(source: Path, target: Path, config: ModelConfig) -> None:
    """Triton would keep a byte order mark or a carriage return as part of a label."""
    for index, output in enumerate(config.output):
        if name := output.label_filename:
            labels = read_label_file(source, name, index)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes("".join(f"{each}\n" for each in labels).encode())


def _check_inside(relative: str, setting: str) -> None:
    path = Path(os.path.normpath(relative))
    if path.is_absolute() or ".." in path.parts:
        raise LoadError(f"its {setting} leads out of the model's folder; move that file into it")


def copy_folder(source: Path, target: Path, wanted: Callable[[str], bool]) -> None:
    """Links are followed, since what they lead to will not be in the image."""
    for file, _ in disk.walk(source, wanted):
        copy_file(file, target / file.relative_to(source))


def copy_file(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, copy)
    copy.chmod(0o755 if file.stat().st_mode & 0o100 else 0o644)
