"""The folder that a TensorFlow model goes into: which format it keeps, and which tensor names."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import replace

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.adding.matching import describe_tensors, keep_names
from workbench._models.adding.publishing import Publication
from workbench._models.backends.base import Backend, ModelSource, NoHost
from workbench._models.backends.onnx import OnnxBackend
from workbench._models.backends.registry import Backends
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend
from workbench._models.backends.tensorrt.backend import TensorRTBackend
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import choose_source
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, complete, with_defaults
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import Signature, TensorSpec

FORMATS: dict[str, type[Backend]] = {
    "savedmodel": SavedModelBackend,
    "onnx": OnnxBackend,
    "plan": TensorRTBackend,
}


class Target(Publication):
    """It needs no server."""

    def __init__(self, folder: ModelFolder, wanted_format: str | None) -> None:
        if wanted_format not in (None, *FORMATS):
            raise WorkbenchError(
                f'format must be "savedmodel", "onnx" or "plan", not {wanted_format!r}'
            )
        super().__init__(folder, Backends(NoHost()), RuntimeOptions())
        self._old_format = self._current_format()
        foreign = self.old_config.platform or self.old_config.backend
        if foreign and not (wanted_format or self._old_format):
            raise LoadError(
                f"'{folder.name}' is a {foreign} model; export under another name, or pass "
                'format="savedmodel" or "onnx" to replace it'
            )
        self.format = wanted_format or self._old_format or "savedmodel"
        self.choose(FORMATS[self.format].filename)

    def name_tensors(self, own: Signature, chosen: Set[str]) -> Signature:
        try:
            named = keep_names(own, chosen, self._served_tensors())
        except LoadError as error:
            others = "" if self.old_text is None else ", or edit or delete config.pbtxt"
            raise LoadError(f"{error}, or export under another name{others}") from None
        pairs = zip(own.inputs + own.outputs, named.inputs + named.outputs, strict=True)
        self.notes += [
            f"'{before.name}' is served as '{after.name}', the name that clients already use."
            for before, after in pairs
            if before.name != after.name and before.name in chosen
        ]
        return named

    def loadable(self, source: ModelSource, signature: Signature) -> ModelSource:
        """`source` with its config completed as the server would, which checks that they fit."""
        try:
            config = complete(source.config, signature)
            return replace(source, config=with_defaults(config))
        except ConfigError as error:
            fix = (
                f"The model takes {describe_tensors(signature.inputs)} and gives "
                f"{describe_tensors(signature.outputs)}. Change it, export under another name"
            )
            raise self.misfit(error, fix) from None

    def _current_format(self) -> str | None:
        config = self.old_config
        if config.platform or config.backend:
            found = (
                name
                for name, kind in FORMATS.items()
                if config.platform == kind.platform or config.backend == kind.name
            )
        elif written := config.default_model_filename:
            found = (name for name, kind in FORMATS.items() if written == kind.filename)
        else:
            found = (
                name
                for version in reversed(self.folder.versions())
                for name, kind in FORMATS.items()
                for file, platform in kind.files().items()
                if platform == kind.platform and (self.folder.path / str(version) / file).exists()
            )
        return next(found, None)

    def _served_tensors(self) -> Signature:
        """The tensors as the model sees them: from the config, or else the newest version."""
        contract, versions = Contract(self.old_config), self.folder.versions()
        inputs, outputs = (
            tuple(TensorSpec(port.name, port.datatype, port.model_shape) for port in ports.values())
            for ports in (contract.inputs, contract.outputs)
        )
        if versions and self._old_format and not (inputs and outputs):
            with suppress(LoadError):  # a version that cannot load has no clients
                old, backend = choose_source(
                    self.folder, versions[-1], self.old_config, self._backends
                )
                if backend and backend.name == FORMATS[self._old_format].name:
                    stored = backend.describe(old)
                    return Signature(inputs or stored.inputs, outputs or stored.outputs)
        return Signature(inputs, outputs)
