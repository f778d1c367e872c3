"""Reads a SavedModel's graphs and signatures, and explains a folder that is not one."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf import message, text_format

from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.tensorflow.sessions import cause_of, tensor_spec
from workbench._triton.tensors import NamedSignature, Signature, TensorSpec

PROTO_FILES = ("saved_model.pb", "saved_model.pbtxt")
_NOT_FOR_SERVING = ("__saved_model_init_op", "__saved_model_train_op")
_KERAS_MAGIC = (b"PK\x03\x04", b"\x89HDF")  # .keras is a zip file
_EXPORT_INSTEAD = (
    "run workbench convert on it, or open it with keras.saving.load_model and export it with "
    "server.add(name, model)"
)


def is_savedmodel(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROTO_FILES)


def read_saved_model(folder: Path) -> Any:
    binary, text = (folder / name for name in PROTO_FILES)
    try:
        if not is_savedmodel(folder):
            raise LoadError(_why_missing(folder))
        import_tensorflow()
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

        if binary.is_file():
            saved = SavedModel.FromString(binary.read_bytes())
        else:
            saved = text_format.Parse(text.read_bytes(), SavedModel())
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        saved = None
    if saved is None or not saved.meta_graphs:
        raise LoadError(
            f"{binary if binary.is_file() else text} is cut short or is not a SavedModel; "
            "copy or export the model again"
        )
    return saved


def _why_missing(folder: Path) -> str:
    if folder.is_file():
        with folder.open("rb") as file:
            if file.read(4) in _KERAS_MAGIC:
                return (
                    f"{folder} is an archive or a Keras file, not a SavedModel folder; "
                    f"unpack it or, if Keras saved it, {_EXPORT_INSTEAD}"
                )
        return f"{folder} is a file, but a SavedModel is a folder that holds saved_model.pb"
    version = folder.parent
    problem = f"{folder} has no saved_model.pb" if folder.is_dir() else f"{folder} is missing"
    if elsewhere := next(version.rglob("saved_model.pb"), None):
        return f"{problem}; move the SavedModel there from {elsewhere.parent}"
    if keras := next((p for p in version.rglob("*") if p.suffix in (".keras", ".h5")), None):
        return f"{problem}, and {keras.name} is a Keras file, not a SavedModel; {_EXPORT_INSTEAD}"
    return f"{problem}; a SavedModel is a folder that holds saved_model.pb and variables/"


def choose_graph(graphs: Sequence[Any], tag: str) -> tuple[list[str], Any]:
    wanted = {part.strip() for part in tag.split(",")}
    for graph in graphs:
        if set(graph.meta_info_def.tags) == wanted:
            return sorted(wanted), graph
    valid = ", ".join(f"'{','.join(graph.meta_info_def.tags)}'" for graph in graphs)
    raise LoadError(
        f"the SavedModel has no graph tagged '{tag}'; set the parameter TF_GRAPH_TAG to one of: "
        f"{valid}"
    )


def choose_signature(signatures: Sequence[str], wanted: str) -> str:
    valid = sorted(key for key in signatures if key not in _NOT_FOR_SERVING)
    if not valid:
        raise LoadError(
            "the SavedModel has no signature to serve; save it again with "
            "tf.saved_model.save(..., signatures=...)"
        )
    if not wanted:
        return "serving_default" if "serving_default" in valid else valid[0]
    if wanted not in valid:
        raise LoadError(
            f"the SavedModel has no signature '{wanted}'; set the parameter TF_SIGNATURE_DEF to "
            f"one of: {', '.join(map(repr, valid))}"
        )
    return wanted


def served_outputs(definitions: Any) -> list[str]:
    """The graph's names for the outputs of every signature, since a request may name any."""
    served = (definitions[key] for key in definitions if key not in _NOT_FOR_SERVING)
    return [info.name for definition in served for info in definition.outputs.values()]


def signature_of(definition: Any) -> Signature:
    # A protobuf map has no order of its own.
    return Signature(
        tuple(_spec(name, definition.inputs[name]) for name in sorted(definition.inputs)),
        tuple(_spec(name, definition.outputs[name]) for name in sorted(definition.outputs)),
    )


def named_signatures(definitions: Any, configured: str) -> dict[str, NamedSignature]:
    """Those whose tensors the protocol can carry."""
    named = {}
    for key in sorted(set(definitions) - set(_NOT_FOR_SERVING)):
        with contextlib.suppress(LoadError):
            definition = definitions[key]
            tensors = signature_of(definition)
            named[key] = NamedSignature(
                tensors.inputs,
                tensors.outputs,
                definition.method_name,
                graph_names(sorted(definition.inputs), definition.inputs),
                graph_names(sorted(definition.outputs), definition.outputs),
                configured=key == configured,
            )
    return named


def _spec(name: str, info: Any) -> TensorSpec:
    if info.WhichOneof("encoding") != "name":
        raise LoadError(
            f"tensor '{name}' is sparse or ragged, and the protocol carries only dense tensors; "
            "export a signature that converts it"
        )
    return tensor_spec(name, info.dtype, info.tensor_shape)


def graph_names(keys: Sequence[str], tensors: Any) -> dict[str, str]:
    """The graph's own name for each of the config's tensors."""
    for key in keys:
        if key not in tensors:
            raise LoadError(
                f"the SavedModel's signature has no tensor '{key}'; use one of: "
                f"{', '.join(map(repr, sorted(tensors)))}"
            )
    return {key: tensors[key].name for key in keys}


def why_unloadable(folder: Path, error: Exception) -> str:
    if "[" in str(folder):
        return f"TensorFlow reads the square brackets in {folder} as a pattern; rename that folder"
    cause = cause_of(error)
    if type(error).__name__ == "ResourceExhaustedError":
        return f"no memory is left for {folder}; unload a model, or use fewer instances. {cause}"
    if "Op type not registered" in cause:
        return f"{folder} needs a custom op; first import the package that defines it. {cause}"
    return (
        f"TensorFlow cannot load {folder}; check that its variables/ and assets/ were copied "
        f"whole, or export it again. {cause}"
    )
