"""Puts an object from the notebook where the server can load it."""

import os
import sys
import warnings
from collections.abc import Container, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from workbench._base.errors import LoadError
from workbench._base.files import as_path
from workbench._base.frameworks import require
from workbench._base.jobs import Job
from workbench._models.adding import export_keras
from workbench._models.adding.importers.base import Arrival
from workbench._models.adding.importers.files import OnnxGraph, StoredModel
from workbench._models.adding.importers.publishing import publish
from workbench._models.adding.importers.pytorch import TorchModule, TorchProgram
from workbench._models.adding.importers.tabular import SklearnModel, XgboostModel
from workbench._models.adding.keras_files import is_keras_file, open_keras
from workbench._models.backends.base import ModelSource, NoHost
from workbench._models.backends.function import ArrayFunction, FunctionBackend
from workbench._models.backends.pytorch.programs import Script, kind_of
from workbench._models.backends.registry import Backends
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import unbatched_note
from workbench._models.loading.row_check import check_rows
from workbench._models.loading.row_comparison import Rows, RowVerdict
from workbench._models.repository import ModelFolder
from workbench._triton.config import ModelConfig, complete, config_for, parse
from workbench._triton.config.batching import has_guessed_batching, without_batching
from workbench._triton.tensors import Signature, Tensors, as_array, as_bytes_tensor

Format = Literal["savedmodel", "onnx", "plan"]

_NO_EXAMPLE = "example= is for functions and PyTorch modules; this model knows its own inputs"


def opened(model: object, example: object) -> object:
    """What `add` was given, with a training run finished and a file opened if it has to be."""
    if isinstance(model, Job):
        model = model.result()
    return _at_path(as_path(model), example) if isinstance(model, str | os.PathLike) else model


def check_options(model: object, file_format: Format | None, example: object) -> None:
    is_keras = _is(model, "keras", "Model")
    if file_format is not None and not is_keras:
        raise LoadError("format= is for Keras models; any other is served in its own format")
    knows_inputs = is_keras or isinstance(model, Path) or _arrival(model)
    if example is not None and knows_inputs:
        raise LoadError(_NO_EXAMPLE)
    if not (knows_inputs or callable(model)):
        raise LoadError(
            "add() takes a Keras, PyTorch, scikit-learn, XGBoost or ONNX model, the path of a "
            f"model file, or a function, not {type(model).__name__}"
        )


def is_function(model: object) -> bool:
    is_network = _is(model, "keras", "Model") or _is(model, "torch.nn", "Module")
    return callable(model) and not (is_network or _arrival(model))


def store_live(
    model: object,
    folder: ModelFolder,
    options: RuntimeOptions,
    file_format: Format | None,
    example: object,
) -> list[str]:
    """Save a framework's model as the next version. Gives a few sentences on what was done."""
    if _is(model, "keras", "Model"):
        return _store_keras(model, folder, file_format)
    arrival = _arrival(model) or TorchModule(model, example)
    return publish(arrival, folder, Backends(NoHost()), options)


def store_file(
    path: Path, folder: ModelFolder, backends: Backends, options: RuntimeOptions
) -> list[str]:
    return publish(StoredModel(path, backends.files()), folder, backends, options)


def _is(model: object, module: str, kind: str) -> bool:
    """If a framework was never imported, this is none of its models."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], kind))


def _at_path(path: Path, example: object) -> object:
    """The path, or else the model in it, if that must be exported or run before it can serve."""
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        raise LoadError(f"there is no file or folder {str(path.absolute())!r:.300}")
    if path.suffix.lower() in (".pt", ".pth") and example is not None:
        require("torch")
        if kind_of(path) is Script:
            import torch

            with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
                return torch.jit.load(path, map_location="cpu")
    return open_keras(path) if is_keras_file(path) else path


def _arrival(model: object) -> Arrival | None:
    if _is(model, "onnx", "ModelProto"):
        return OnnxGraph(model)
    if _is(model, "torch.export", "ExportedProgram"):
        return TorchProgram(model)
    if _is(model, "xgboost", "Booster") or _is(model, "xgboost", "XGBModel"):
        return XgboostModel(model)
    if _is(model, "sklearn.base", "BaseEstimator"):
        return SklearnModel(model)
    return None


def _store_keras(model: Any, folder: ModelFolder, file_format: Format | None) -> list[str]:
    exported = export_keras(model, folder, format=file_format)
    kind = {"savedmodel": "a SavedModel", "onnx": "ONNX", "plan": "a plan"}[exported.format]
    closeness = f"to within {exported.max_difference:.0e}" if exported.max_difference else "exactly"
    return [
        f"Exported version {exported.version} as {kind}. On the test inputs it answers as the "
        f"live model does, {closeness}.",
        *exported.notes,
    ]


def learn_function(call: Any, example: object) -> tuple[ArrayFunction, Signature, Tensors]:
    """The function, its tensors, and the example as arrays by input name."""
    function, signature = ArrayFunction.learn(call, example)
    named = example if isinstance(example, Mapping) else {signature.inputs[0].name: example}
    rows = {}
    for spec in signature.inputs:
        array = as_array(named[spec.name])
        rows[spec.name] = as_bytes_tensor(array) if spec.datatype == "BYTES" else array
    return function, signature, rows


def store_function(
    function: ArrayFunction,
    signature: Signature,
    example: Tensors,
    folder: ModelFolder,
    backend: FunctionBackend,
) -> list[str]:
    name = folder.name
    write = partial(config_for, name, signature, platform="", backend=FunctionBackend.name)
    text, notes = folder.read_config(), []
    if text == write(max_batch_size=0):  # it was written for an earlier function's rows
        text = None
    if text is not None:
        try:
            complete(parse(text), signature)
        except LoadError:
            text, notes = None, ["The function's tensors changed, so its config is a new one."]
    text = write() if text is None else text
    if has_guessed_batching(text):
        verdict = _check_function(folder, function, signature, parse(text), example)
        if verdict.rows is Rows.DEPENDENT:
            text = write(max_batch_size=0) if text == write() else without_batching(text)
            notes.append(unbatched_note(verdict))
        elif not verdict.independent:  # `add` documents that a function's first axis is the batch
            notes.append(
                f"The function is batched on trust: {verdict.reason}. If one row can change the "
                "answer to another, call configure(max_batch_size=1)."
            )
    with folder.new_version() as version:
        backend.register(name, version.number, function, signature)
    folder.write_config(text)
    return notes


def _check_function(
    folder: ModelFolder,
    function: ArrayFunction,
    signature: Signature,
    config: ModelConfig,
    example: Tensors,
) -> RowVerdict:
    """Before it is registered, so that the server never sees the test."""
    backend = FunctionBackend()
    backend.register(folder.name, 1, function, signature)
    config.name, config.backend = folder.name, backend.name
    return check_rows(ModelSource(folder.path, 1, config), backend, example)


def forget_functions(folder: ModelFolder, backend: FunctionBackend, keep: Container[int]) -> None:
    """Or each run of a cell would keep all that its earlier function refers to."""
    for version in folder.versions()[:-1]:
        if version not in keep:
            backend.forget(folder.name, version)
            (folder.path / str(version)).rmdir()
