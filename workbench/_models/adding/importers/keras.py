"""Keras models, live or in a file, exported as a SavedModel, as ONNX or as a TensorRT plan."""

import keyword
import re
import tempfile
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base import progress
from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.importers.keras_function import KerasFunction
from workbench._models.adding.importers.tensorflow import (
    AS_SAVEDMODEL,
    Names,
    TensorFlowImporter,
    export_error,
    plain,
)
from workbench._models.backends.base import ModelSource
from workbench._models.backends.conversion import ConversionError, savedmodel_to_onnx
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.tensorrt import cuda
from workbench._models.backends.tensorrt.backend import TensorRTAccelerator
from workbench._models.backends.tensorrt.builder import build_plan
from workbench._models.repository import ModelFolder, training_record
from workbench._triton.config import ModelConfig
from workbench._triton.config.findings import quoted
from workbench._triton.tensors import DTYPES, Signature, Tensors, TensorSpec

_DEFAULT_KEY = "serving_default"
_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Settings that Keras 2 wrote for these layers, and that Keras 3 refuses.
_OBSOLETE: dict[str, Collection[str]] = {
    **{f"{kind}Conv{n}D": _KERNEL for kind in ("Depthwise", "Separable") for n in (1, 2)},
    **{f"Conv{n}DTranspose": ("groups",) for n in (1, 2, 3)},
    **{f"SpatialDropout{n}D": ("trainable", "noise_shape") for n in (1, 2, 3)},
    **dict.fromkeys(("LSTM", "GRU", "SimpleRNN"), ("time_major",)),
}
_WRAPPERS = ("Bidirectional", "TimeDistributed")
_HARMLESS = {"groups": 1, "time_major": False}  # any other value changes the answers
_GPU = 0  # the one that a plan is built for


class KerasImporter(TensorFlowImporter):
    """`inputs` and `outputs` rename tensors. Without them, the names in the folder are kept."""

    def __init__(
        self,
        model: Any,
        folder: ModelFolder,
        wanted_format: str | None,
        inputs: Names | None = None,
        outputs: Names | None = None,
    ) -> None:
        super().__init__(folder, wanted_format)
        self._model = model
        self._function = function = KerasFunction(model)
        self._inputs, self._outputs = inputs or {}, outputs or {}
        self.half_precision |= any("float16" in layer.compute_dtype for layer in function.layers)
        if not function.declares_inputs:
            self.notes.append(
                f"Keras does not record this model's input types, so they are "
                f"{model.input_dtype}; wrap it in a keras.Input to choose another."
            )

    def name_tensors(self) -> Signature:
        own = self._function.signature
        if self._inputs or self._outputs:
            inputs = _renamed("input", own.inputs, self._inputs)
            outputs = _renamed("output", own.outputs, self._outputs)
            self.signature = self._check_unique(Signature(inputs, outputs))
        else:
            self.signature = self._keep_served_names(own, self._function.chosen_names)
        return self.signature

    def export(self, source: ModelSource) -> None:
        if self.format == "savedmodel":
            key = text_parameter(source.config, "TF_SIGNATURE_DEF")
            _write_savedmodel(self._function, self.signature, source.file, key)
        elif self.format == "onnx":
            source.file.write_bytes(_to_onnx(self._function, self.signature).SerializeToString())
        else:
            self.notes.append(_write_plan(_to_onnx(self._function, self.signature), source))
        if record := training_record.of_model(self._model):
            training_record.write(record, source.file.parent)

    def sample_values(self) -> dict[str, Any]:
        """Ids that every embedding has, and words that the model knows, so a lost table shows."""
        import keras

        words, sizes = ["1"], []
        for layer in self._function.layers:
            if isinstance(layer, keras.layers.Embedding):
                sizes.append(layer.input_dim)
            if hasattr(layer, "get_vocabulary"):
                words += map(str, layer.get_vocabulary(include_special_tokens=False)[:100])
        has_ids = any("INT" in t.datatype or t.datatype == "BYTES" for t in self.signature.inputs)
        return {
            "words": [word.encode() for word in words],
            "limit": min(sizes, default=100),
            "span": None if sizes and not has_ids else (0, 1),  # Embedding takes floats as ids
        }

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        tf = import_tensorflow()
        with tf.device("/CPU:0"):  # a GPU multiplies float32 with fewer bits
            results = self._function(
                *(tf.constant(x, tf.as_dtype(x.dtype)) for x in inputs.values())
            )
        return {
            spec.name: np.asarray(y.numpy(), y.dtype.as_numpy_dtype)
            for spec, y in zip(self.signature.outputs, results, strict=True)
        }


def _renamed(side: str, specs: Sequence[TensorSpec], names: Names) -> tuple[TensorSpec, ...]:
    """Apply --input or --output. Names given alone go by order, unless they are the model's own."""
    own = [spec.name for spec in specs]
    if len(names) == len(own) and not any(names.values()) and set(names) != set(own):
        names = dict(zip(names, own, strict=True))
    new = {old or name: name for name, old in names.items()}
    if len(new) < len(names) or new.keys() - own:
        raise LoadError(
            f"the model's {side}s are {quoted(own)}; give one --{side} for each in that order, or "
            f"write --{side} NEW={own[0]}"
        )
    return tuple(replace(spec, name=new.get(spec.name, spec.name)) for spec in specs)


def _write_savedmodel(
    function: KerasFunction, signature: Signature, path: Path, key: str = ""
) -> None:
    """`signature` names the tensors. `key` is a second name for the serving signature."""
    tf = import_tensorflow()
    import keras

    def serve(*inputs: Any) -> dict[str, Any]:
        return {t.name: y for t, y in zip(signature.outputs, function(*inputs), strict=True)}

    # TensorFlow makes a Python parameter of each input, so a name such as "input:0" goes on later.
    folded = [t.name.lower() for t in signature.inputs]
    aliases = {
        t.name: t.name
        if _is_parameter_name(t.name) and folded.count(t.name.lower()) == 1
        else f"aliased_input_{index}"
        for index, t in enumerate(signature.inputs)
    }
    specs = [
        tf.TensorSpec(
            [None if n < 0 else n for n in t.shape or ()], DTYPES[t.datatype], aliases[t.name]
        )
        for t in signature.inputs
    ]
    archive = keras.export.ExportArchive()
    # Tables need tracking, but tracking a model would save its optimizer too.
    table = tf.saved_model.experimental.TrackableResource
    for layer in function.layers:
        if layer.built and not isinstance(layer, keras.Model):
            archive.track(layer)
        for value in vars(layer).values():
            if isinstance(value, table):
                archive.track(value)
    for name in {_DEFAULT_KEY, key or _DEFAULT_KEY}:
        archive.add_endpoint(name, serve, specs)
    archive.write_out(str(path), verbose=False)
    if renames := {alias: name for name, alias in aliases.items() if alias != name}:
        _rename_inputs(path, renames)


def _is_parameter_name(name: str) -> bool:
    return bool(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)) and not keyword.iskeyword(name)


def _rename_inputs(path: Path, names: dict[str, str]) -> None:
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    file = path / "saved_model.pb"
    saved = SavedModel.FromString(file.read_bytes())
    for signature in saved.meta_graphs[0].signature_def.values():
        for alias in names.keys() & signature.inputs.keys():
            signature.inputs[names[alias]].CopyFrom(signature.inputs[alias])
            del signature.inputs[alias]
    file.write_bytes(saved.SerializeToString())
    (path / "fingerprint.pb").unlink(missing_ok=True)  # optional, and no longer true


def _to_onnx(function: KerasFunction, signature: Signature) -> Any:
    # The real names go on last, as they may be ones that TensorFlow would change or has in use.
    numbered = Signature(
        _numbered("input", signature.inputs), _numbered("output", signature.outputs)
    )
    names = {
        temporary.name: real.name
        for temporary, real in zip(
            numbered.inputs + numbered.outputs, signature.inputs + signature.outputs, strict=True
        )
    }
    with tempfile.TemporaryDirectory() as scratch:
        _write_savedmodel(function, numbered, Path(scratch))
        try:
            return savedmodel_to_onnx(Path(scratch), names=names)
        except ConversionError as error:
            raise export_error(f"{error}; export it with {AS_SAVEDMODEL}") from None


def _numbered(stem: str, tensors: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(f"{stem}_{i:04}", t.datatype, t.shape) for i, t in enumerate(tensors))


def is_keras_file(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".keras")


def open_keras(path: Path) -> Any:
    import_tensorflow()
    import keras

    layers = {name: _lenient(getattr(keras.layers, name)) for name in (*_OBSOLETE, *_WRAPPERS)}
    try:
        with warnings.catch_warnings(action="ignore"):  # about how the file's layers are written
            # Keras 2's optimizers do not load.
            return keras.saving.load_model(path, custom_objects=layers, compile=False)
    except Exception as error:  # from BadZipFile to TypeError, for a layer that is not known
        raise LoadError(
            f"Keras cannot open {path}. It must hold the whole model, not weights alone. Export "
            "one with custom or Lambda layers from Python, with server.add(name, model); or save "
            "it as a SavedModel in the Keras that wrote it, and serve that.\n"
            + plain(error).strip().rpartition("\n")[2]  # the lines before it repeat the config
        ) from error


def _lenient(layer: Any) -> Any:
    class Lenient(layer):  # type: ignore[misc]
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return layer.from_config(_modern(layer.__name__, config))

    return Lenient


def _modern(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if key in ("layer", "backward_layer") and value:  # the one inside a wrapper
            kept[key] = value | {"config": _modern(value["class_name"], value["config"])}
        elif key not in _OBSOLETE.get(kind, ()) or value != _HARMLESS.get(key, value):
            kept[key] = value
    return kept


def _write_plan(onnx_model: Any, source: ModelSource) -> str:
    """Build the plan with the settings of the config's tensorrt block. Returns a note on it."""
    recipe = TensorRTAccelerator().build_settings(source.config)
    title = f"Building the {recipe.precision} TensorRT plan"

    def build(step: progress.Step) -> bytes:
        with cuda.on_gpu(_GPU):
            return build_plan(onnx_model, recipe, step)

    # On another thread, so that this one can show the progress and be interrupted.
    with progress.reported(source.folder, title) as step, ThreadPoolExecutor(1) as pool:
        built = pool.submit(build, step)
        try:
            progress.wait_showing(source.folder, lambda seconds: wait([built], seconds).done)
        finally:
            step.stopping = not built.done()
    source.file.write_bytes(built.result())
    return (
        f"The plan computes in {recipe.precision}. It runs only on this kind of GPU "
        f"({cuda.gpu_name(_GPU)}) and this version of TensorRT."
    )
