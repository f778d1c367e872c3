"""Models that are already in their served format: a path, or an ONNX graph in memory."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError
from workbench._models.adding.importers.base import ModelImporter
from workbench._models.adding.importers.graph import checkpoint_prefix
from workbench._models.backends.base import ModelSource
from workbench._models.backends.formats import WEIGHTS, holds, why_unreadable
from workbench._models.backends.onnx import external_data
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES, is_savedmodel
from workbench._models.repository import ModelFolder

_SAVEDMODEL = "model.savedmodel"
_OTHER_SUFFIXES = {".pth": ".pt", ".pickle": ".pkl", ".engine": ".plan", ".pb": ".graphdef"}
_CLUTTER = shutil.ignore_patterns(".*", "__pycache__")


class OnnxImporter(ModelImporter):
    def __init__(self, model: Any) -> None:
        super().__init__("model.onnx")
        self._model = model

    def write(self, source: ModelSource) -> None:
        source.file.write_bytes(self._model.SerializeToString())


class FileImporter(ModelImporter):
    """A model's file, a SavedModel, or a folder that is laid out as a version is."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self._path = path.parent if path.name in PROTO_FILES else path
        super().__init__(_served_name(self._path, known))
        is_whole = self._path.is_file() or is_savedmodel(self._path)
        self._original = self._path if is_whole else self._path / self.filename

    def explain(self, error: LoadError, file: Path) -> LoadError:
        """Name the user's own file, as the staged copy is gone by the time the error is read."""
        message = str(error).replace(str(file), str(self._original))
        return error if message == str(error) else LoadError(message)

    def write(self, source: ModelSource) -> None:
        path, file = self._path, source.file
        if path.is_dir():
            if file.resolve().is_relative_to(path.resolve()):
                raise LoadError(f"{path} holds the model repository; name the model's own file")
            target = file if is_savedmodel(path) else file.parent
            shutil.copytree(path, target, False, _CLUTTER, shutil.copyfile, dirs_exist_ok=True)
            return
        shutil.copyfile(path, file)
        if suffix := WEIGHTS.get(self.filename):
            if not (weights := path.with_suffix(suffix)).is_file():
                raise LoadError(f"{weights} is missing; put the model's weights there")
            shutil.copyfile(weights, file.with_suffix(suffix))
        for name in external_data(path) if self.filename == "model.onnx" else ():
            if name.is_absolute() or ".." in name.parts or not (path.parent / name).is_file():
                raise LoadError(
                    f"{path} keeps its weights in '{name}', which must be in its folder"
                )
            (file.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path.parent / name, file.parent / name)


def _served_name(path: Path, known: Collection[str]) -> str:
    if path.is_dir():
        if is_savedmodel(path):
            return _SAVEDMODEL
        if found := next((name for name in known if (path / name).exists()), None):
            return found
        if versions := ModelFolder(path).versions():
            raise LoadError(f"{path} holds versions; name one, such as {path / str(versions[-1])}")
        raise LoadError(f"{path} holds none of {', '.join(known)}; name the model's own file")
    suffix = path.suffix.lower()
    if suffix == ".json":  # Paddle's or XGBoost's
        return "model.json" if holds(path, "model.json") else "xgboost.json"
    if suffix == ".xml":
        return "model.xml" if holds(path, "model.xml") else "model.pmml"
    suffix = _OTHER_SUFFIXES.get(suffix, suffix)
    by_suffix = {Path(name).suffix: name for name in known if not name.startswith("saved_model")}
    if suffix not in by_suffix:
        if checkpoint_prefix(path):
            raise LoadError(f"{path} is part of a checkpoint; run workbench convert on it")
        if path.stat().st_size and (cause := why_unreadable(path, None)):
            raise LoadError(cause)
        raise LoadError(
            f"cannot tell what kind of model {path} is; its name must end in one of "
            f"{', '.join(['.keras', '.h5', *by_suffix])}"
        )
    return by_suffix[suffix]
