"""What the importers of Keras models and of TensorFlow 1 graphs share.

Both choose a format and the names of their tensors, and both keep those that the folder has.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError, WorkbenchError, with_panel_text
from workbench._models.adding.importers.base import ModelImporter, describe_tensors
from workbench._models.backends.base import Backend, Instance, ModelSource, NoHost
from workbench._models.backends.onnx import OnnxBackend
from workbench._models.backends.registry import Backends
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend
from workbench._models.backends.tensorrt.backend import TensorRTBackend
from workbench._models.loading.agreement import accepted_inputs, batch_sizes
from workbench._models.loading.planning import choose_source
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, ModelConfig, parse
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import quoted
from workbench._triton.tensors import Signature, Tensors, TensorSpec, shape_fits

Names = Mapping[str, str]  # each name to serve, and the model's own for it ("" if not given)
AS_SAVEDMODEL = 'format="savedmodel" (--format savedmodel)'
FORMATS: dict[str, type[Backend]] = {
    "savedmodel": SavedModelBackend,
    "onnx": OnnxBackend,
    "plan": TensorRTBackend,
}


class TensorFlowImporter(ModelImporter):
    """With no `wanted_format`, the folder keeps its format, and a new model is a SavedModel."""

    fix = "let any training finish, or try the other format"
    reshaped = False
    signature: Signature  # under the names that it is served with; `name_tensors` sets it

    def __init__(self, folder: ModelFolder, wanted_format: str | None) -> None:
        if wanted_format not in (None, *FORMATS):
            raise WorkbenchError(
                f'format must be "savedmodel", "onnx" or "plan", not {wanted_format!r}'
            )
        self._folder = folder
        self._old_config = parse(folder.read_config() or "", folder.config_path)
        self._old_format = self._current_format()
        foreign = self._old_config.platform or self._old_config.backend
        if foreign and not (wanted_format or self._old_format):
            raise LoadError(
                f"'{folder.name}' is a {foreign} model; export under another name, or pass "
                'format="savedmodel" or "onnx" to replace it'
            )
        self.format = wanted_format or self._old_format or "savedmodel"
        FORMATS[self.format]().require()
        super().__init__(FORMATS[self.format].filename)
        # A GPU multiplies float32 with fewer bits, but a TensorRT plan runs nowhere else.
        self.half_precision = self.format == "plan"
        self.checks_on_cpu = self.format != "plan"

    def use_tensorflow_serving_layout(self) -> None:
        """Write the SavedModel straight into the version folder, where it needs no config."""
        if self.format != "savedmodel":
            raise WorkbenchError("TensorFlow Serving's layout holds SavedModels, not ONNX")
        self.filename, self.needs_config = "saved_model.pb", False

    @abstractmethod
    def export(self, source: ModelSource) -> None:
        """Write the model to `source.file` in `self.format`."""

    def write(self, source: ModelSource) -> None:
        try:
            self.export(source)
        except (WorkbenchError, OSError):
            raise
        except Exception as error:  # TensorFlow and tf2onnx raise every kind
            raise self.explain(error, source.file) from error

    def explain(self, error: Exception, file: Path) -> LoadError:
        if isinstance(error, ConfigError):
            return error
        advice = "" if self.format == "savedmodel" else f"; try {AS_SAVEDMODEL}"
        return export_error(
            f"the model cannot be exported as {self.format}{advice}.\n{plain(error)}"
        )

    def summary(self, version: int, filename: str) -> str:
        kind = {"savedmodel": "a SavedModel", "onnx": "ONNX", "plan": "a plan"}[self.format]
        return f"Exported version {version} as {kind}."

    def sample_values(self) -> dict[str, Any]:
        """The arguments of `accepted_inputs` that suit this model."""
        return {"limit": 100}

    def test_inputs(self, config: ModelConfig) -> list[Tensors]:
        run, values = partial(self.run_live, config), self.sample_values()
        sizes = batch_sizes(config.max_batch_size if self.format == "plan" else 0)
        try:
            return [
                accepted_inputs(run, self.signature.inputs, rows, **values)
                for rows in reversed(sizes)
            ]
        except Exception as error:  # the model's own code runs here
            raise WorkbenchError(
                "the export cannot be checked, as the live model fails on a random batch; it must "
                f"take any batch size and any value of its input types.\n{plain(error)}"
            ) from error

    def run_saved(self, source: ModelSource, instance: Instance, inputs: Tensors) -> Tensors:
        """Run the graph itself, as the test inputs have its shapes and not the config's."""
        outputs: Tensors = instance.execute(inputs)
        return outputs

    def _keep_served_names(self, own: Signature, chosen: Set[str]) -> Signature:
        """Rename the model's tensors as clients know them. `chosen` has the user's own names."""
        try:
            named = keep_names(own, chosen, self._served_tensors())
        except LoadError as error:
            others = ", or edit or delete config.pbtxt" if self._folder.config_path.exists() else ""
            raise LoadError(f"{error}, or export under another name{others}") from None
        pairs = zip(own.inputs + own.outputs, named.inputs + named.outputs, strict=True)
        self.notes += [
            f"'{before.name}' is served as '{after.name}', the name that clients already use."
            for before, after in pairs
            if before.name != after.name and before.name in chosen
        ]
        return named

    def _check_unique(self, signature: Signature) -> Signature:
        inputs, outputs = ([s.name for s in side] for side in (signature.inputs, signature.outputs))
        # ONNX has one namespace for both.
        for names in [inputs + outputs] if self.format == "onnx" else [inputs, outputs]:
            if twice := sorted({name for name in names if names.count(name) > 1}):
                raise LoadError(
                    f"two tensors would be called {quoted(twice)}; name one differently"
                )
        return signature

    def _current_format(self) -> str | None:
        config = self._old_config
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
                for version in reversed(self._folder.versions())
                for name, kind in FORMATS.items()
                for file, platform in kind.files().items()
                if platform == kind.platform and (self._folder.path / str(version) / file).exists()
            )
        return next(found, None)

    def _served_tensors(self) -> Signature:
        """The tensors as the model sees them: from the config, or else the newest version."""
        contract, versions = Contract(self._old_config), self._folder.versions()
        inputs = tuple(tensor.model_spec for tensor in contract.inputs.values())
        outputs = tuple(tensor.model_spec for tensor in contract.outputs.values())
        if versions and self._old_format and not (inputs and outputs):
            with suppress(LoadError):  # a version that cannot load has no clients
                old, backend = choose_source(
                    self._folder, versions[-1], self._old_config, Backends(NoHost())
                )
                if backend and backend.name == FORMATS[self._old_format].name:
                    stored = backend.describe(old)
                    return Signature(inputs or stored.inputs, outputs or stored.outputs)
        return Signature(inputs, outputs)


def export_error(message: str) -> LoadError:
    """In a panel, the advice `AS_SAVEDMODEL` is the name of a button."""
    return with_panel_text(LoadError(message), message.replace(AS_SAVEDMODEL, "SavedModel"))


def plain(error: Exception) -> str:
    """The message without the terminal codes that Keras puts in it."""
    return re.sub(r"\x1b\[\d+m", "", str(error))


def keep_names(own: Signature, chosen: Set[str], served: Signature) -> Signature:
    """`own` with the names of the `served` tensors that correspond to its own."""
    return Signature(
        _renamed("input", own.inputs, chosen, served.inputs),
        _renamed("output", own.outputs, chosen, served.outputs),
    )


def _renamed(
    side: str, own: Sequence[TensorSpec], chosen: Set[str], served: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    served_names = {tensor.name for tensor in served}
    if served_names <= {tensor.name for tensor in own}:
        return tuple(own)
    # Only a chosen name is evidence: one more hidden layer makes dense_2 a different output.
    settled = served_names & chosen & {tensor.name for tensor in own}
    free = [tensor for tensor in own if tensor.name not in settled]
    wanted = [tensor for tensor in served if tensor.name not in settled]
    names: dict[str, str] = {}
    for target in wanted:
        # With one on each side they correspond, and a later check names any difference.
        fits = free if len(free) == len(wanted) == 1 else [t for t in free if _fits(t, target)]
        if len(fits) != 1 or fits[0].name in names:
            raise LoadError(
                f"cannot tell which {side} of the model is {describe_tensors([target])}: it has "
                f"{describe_tensors(own)}. Name its {side} layers after the served tensors"
            )
        names[fits[0].name] = target.name
    for tensor in free:
        if tensor.name not in names and tensor.name in served_names:
            names[tensor.name] = f"{tensor.name}_unused"
    return tuple(replace(tensor, name=names.get(tensor.name, tensor.name)) for tensor in own)


def _fits(own: TensorSpec, served: TensorSpec) -> bool:
    if own.datatype != served.datatype:
        return False
    return own.shape is None or served.shape is None or shape_fits(served.shape, own.shape)
