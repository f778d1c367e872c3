"""Tells what kind of model `server.add` was given, and publishes it with the right importer."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from workbench._base.errors import LoadError
from workbench._base.files import as_path
from workbench._base.frameworks import require
from workbench._base.jobs import Job
from workbench._models.adding.importers.base import ModelImporter
from workbench._models.adding.importers.files import FileImporter, OnnxImporter
from workbench._models.adding.importers.huggingface import TransformersImporter
from workbench._models.adding.importers.keras import KerasImporter, is_keras_file, open_keras
from workbench._models.adding.importers.pytorch import TorchModuleImporter, TorchProgramImporter
from workbench._models.adding.importers.tabular import SklearnImporter, XgboostImporter
from workbench._models.adding.publisher import PublishedVersion, publish
from workbench._models.backends.conversion import one_at_a_time
from workbench._models.backends.pytorch.programs import Script, kind_of
from workbench._models.backends.registry import Backends
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder

Format = Literal["savedmodel", "onnx", "plan"]

# The models that need no options: the module and name of a class, and its importer.
_IMPORTERS: list[tuple[str, str, Callable[[Any], ModelImporter]]] = [
    ("onnx", "ModelProto", OnnxImporter),
    ("torch.export", "ExportedProgram", TorchProgramImporter),
    ("xgboost", "Booster", XgboostImporter),
    ("xgboost", "XGBModel", XgboostImporter),
    ("sklearn.base", "BaseEstimator", SklearnImporter),
]


def opened(model: object, example: object) -> object:
    """What `add` was given, with a training run finished and a file opened if it has to be."""
    if isinstance(model, Job):
        model = model.result()
    return _at_path(as_path(model), example) if isinstance(model, str | os.PathLike) else model


def check_options(model: object, file_format: Format | None, example: object) -> None:
    is_keras = _is(model, "keras", "Model")
    is_onnx_of_torch = file_format == "onnx" and _is(model, "torch.nn", "Module")
    if file_format is not None and not (is_keras or is_onnx_of_torch):
        raise LoadError(
            'format= is for Keras models, and format="onnx" also for PyTorch modules; any other is '
            "served in its own format"
        )
    knows_inputs = is_keras or isinstance(model, Path) or _importer_class(model)
    if example is not None and knows_inputs:
        raise LoadError(
            "example= is for functions and PyTorch modules; this model knows its own inputs"
        )
    if not (knows_inputs or callable(model)):
        raise LoadError(
            "add() takes a Keras, PyTorch, scikit-learn, XGBoost or ONNX model, the path of a "
            f"model file, or a function, not {type(model).__name__}"
        )


def is_function(model: object) -> bool:
    is_network = _is(model, "keras", "Model") or _is(model, "torch.nn", "Module")
    return callable(model) and not (is_network or _importer_class(model))


def store_live(
    model: object,
    folder: ModelFolder,
    options: RuntimeOptions,
    file_format: Format | None,
    example: object,
) -> list[str]:
    """Save a framework's model as the next version. Returns a few sentences on what was done."""
    if _is(model, "keras", "Model"):
        published = export_keras(model, folder, file_format)
    elif kind := _importer_class(model):
        published = publish(kind(model), folder, options)
    else:
        is_pretrained = _is(model, "transformers.modeling_utils", "PreTrainedModel")
        importer = TransformersImporter if is_pretrained else TorchModuleImporter
        published = publish(importer(model, example, file_format), folder, options)
    return [published.summary, *published.notes]


def store_file(
    path: Path, folder: ModelFolder, backends: Backends, options: RuntimeOptions
) -> list[str]:
    """Copy a model file in as the next version. Returns a few sentences on what was done."""
    published = publish(FileImporter(path, backends.files()), folder, options, backends)
    return [published.summary, *published.notes]


def export_keras(model: Any, folder: ModelFolder, format: Format | None = None) -> PublishedVersion:  # noqa: A002
    with one_at_a_time:
        return publish(KerasImporter(model, folder, format), folder)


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


def _importer_class(model: object) -> Callable[[Any], ModelImporter] | None:
    return next((cls for module, kind, cls in _IMPORTERS if _is(model, module, kind)), None)
