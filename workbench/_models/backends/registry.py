"""Which model runtime serves a given config."""

from collections.abc import Iterator
from pathlib import Path

from workbench._base.errors import LoadError
from workbench._models.backends.base import Backend, Host
from workbench._models.backends.dali import DaliBackend
from workbench._models.backends.fastdeploy import FastDeployBackend
from workbench._models.backends.formats import holds
from workbench._models.backends.function import FunctionBackend
from workbench._models.backends.onnx import OnnxBackend
from workbench._models.backends.openvino import OpenVinoBackend
from workbench._models.backends.python.backend import PythonBackend
from workbench._models.backends.pytorch.backend import PyTorchBackend
from workbench._models.backends.tabular.h2o import H2oBackend
from workbench._models.backends.tabular.pmml import PmmlBackend
from workbench._models.backends.tabular.sklearn import SklearnBackend
from workbench._models.backends.tabular.xgboost import FilBackend, XgboostBackend
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend
from workbench._models.backends.tensorrt.backend import TensorRTBackend
from workbench._triton.config import ConfigError, Finding, ModelConfig


class Backends:
    """One server's backends."""

    def __init__(self, host: Host) -> None:
        self.functions = FunctionBackend()
        self.python = PythonBackend(host)
        self._all: list[Backend] = [
            SavedModelBackend(),
            OnnxBackend(),
            TensorRTBackend(),
            PyTorchBackend(self.python),
            OpenVinoBackend(),
            FastDeployBackend(self.python),
            DaliBackend(self.python),
            self.python,
            SklearnBackend(),
            XgboostBackend(),
            FilBackend(),
            PmmlBackend(self.python),
            H2oBackend(self.python),
            self.functions,
        ]

    def __iter__(self) -> Iterator[Backend]:
        return iter(self._all)

    def choose(self, config: ModelConfig, version_folder: Path) -> Backend:
        """By the config's `backend`, else its `platform`, else the model file's name."""
        if config.backend:
            return self._named("backend", config.backend, {b.name: b for b in self})
        if config.platform:
            return self._named("platform", config.platform, self.platforms())
        files = self.files()
        if written := config.default_model_filename:
            found = [name for name in files if Path(name).suffix == Path(written).suffix]
            found.sort(key=lambda name: name != written)
        else:
            found = [name for name in files if (version_folder / name).exists()]
        if found:
            file = version_folder / (written or found[0])
            # XGBoost's own examples save a model.json, which is Paddle's name too.
            is_xgboost = file.suffix == ".json" and holds(file, XgboostBackend.filename)
            return files[XgboostBackend.filename if is_xgboost else found[0]]
        raise LoadError(
            f"{version_folder} holds none of {', '.join(files)}; give "
            "the model file one of those names, or set backend and default_model_filename"
        )

    def files(self) -> dict[str, Backend]:
        """The backend that each name of a model file calls for."""
        files: dict[str, Backend] = {}
        for backend in self:
            for name in backend.files():
                files.setdefault(name, backend)
        return files

    def platforms(self) -> dict[str, Backend]:
        return {name: backend for backend in self for name in backend.files().values() if name}

    @staticmethod
    def _named(field: str, name: str, choices: dict[str, Backend]) -> Backend:
        if name in choices:
            return choices[name]
        served = ", ".join(f'"{key}"' for key, b in choices.items() if key and b.filename)
        message = f'the workbench has no {field} "{name}"; it has {served}'
        raise ConfigError([Finding("error", message, field)])
