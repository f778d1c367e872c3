"""Write a Keras model's inference graph as a SavedModel or as ONNX."""

import keyword
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.interface import Interface
from workbench._models.backends.conversion import ConversionError, savedmodel_to_onnx
from workbench._triton.tensors import DTYPES, Signature, TensorSpec

_DEFAULT_KEY = "serving_default"


def write_savedmodel(interface: Interface, signature: Signature, path: Path, key: str = "") -> None:
    """`signature` names the tensors. `key` is a second name for the serving signature."""
    tf = import_tensorflow()
    import keras

    def serve(*inputs: Any) -> dict[str, Any]:
        return {t.name: y for t, y in zip(signature.outputs, interface(*inputs), strict=True)}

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
    for layer in interface.layers:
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


def write_onnx(interface: Interface, signature: Signature, path: Path) -> None:
    path.write_bytes(to_onnx(interface, signature).SerializeToString())


def to_onnx(interface: Interface, signature: Signature) -> Any:
    # The real names go on last, as they may be ones that TensorFlow would change or has in use.
    plain = Signature(_numbered("input", signature.inputs), _numbered("output", signature.outputs))
    names = {
        temporary.name: real.name
        for temporary, real in zip(
            plain.inputs + plain.outputs, signature.inputs + signature.outputs, strict=True
        )
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_savedmodel(interface, plain, Path(scratch))
        try:
            return savedmodel_to_onnx(Path(scratch), names=names)
        except ConversionError as error:
            advice = 'export it with format="savedmodel" (--format savedmodel)'
            raise WorkbenchError(f"{error}; {advice}") from None


def _numbered(stem: str, tensors: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(f"{stem}_{i:04}", t.datatype, t.shape) for i, t in enumerate(tensors))
