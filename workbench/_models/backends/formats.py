"""Tells what a file really holds when it does not load, and how to get a model from it.

A file is known by its content, since it is often renamed to what the server asked for. Nothing here
imports a framework or unpickles anything, and a file that loads is never looked at.
"""

import re
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from workbench._base.errors import LoadError
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES, is_savedmodel
from workbench._triton.config import ConfigError

_HEAD_BYTES = 1 << 20
_READ_GRAPHS = ("tensorflow", "openvino")
_CONVERT = "run: workbench convert {file} {model}"
_REBUILD = "build the model in Python, {}, and pass it to server.add(name, model{})"
_FROM_TORCH = _REBUILD.format("load the file into it", ", example=x")
_MARKER_BYTES = 4096
_MARKERS = {"model.json": b'"base_code"', "xgboost.json": b'"learner"', "model.xml": b"<net "}
# The suffix of the weights that lie beside a model and share its stem.
WEIGHTS = {"model.xml": ".bin", "model.pdmodel": ".pdiparams", "model.json": ".pdiparams"}


@dataclass(frozen=True)
class Format:
    """One that a backend reads has a `filename`. Any other has a `remedy`."""

    title: str
    remedy: str = ""
    filename: str = ""
    readers: tuple[str, ...] = ()  # the backends that can tell more about such a file
    suffixes: tuple[str, ...] = ()  # the remedy works only on a file that is named so


_SAVED_MODEL = Format("a SavedModel", filename="model.savedmodel", readers=_READ_GRAPHS)
_FROZEN = Format("a TensorFlow graph", filename="model.graphdef", readers=_READ_GRAPHS)
_ONNX = Format(
    "an ONNX model", filename="model.onnx", readers=("onnxruntime", "openvino", "fastdeploy")
)
_TORCHSCRIPT = Format("a TorchScript model", filename="model.pt", readers=("pytorch",))
_EXPORTED = Format("an exported PyTorch program", filename="model.pt2", readers=("pytorch",))
_PLAN = Format("a TensorRT plan", filename="model.plan", readers=("tensorrt",))
_SKLEARN = Format("a scikit-learn pickle", filename="model.pkl", readers=("sklearn",))
_KERAS = Format("a Keras file, which must be converted", _CONVERT, suffixes=(".keras",))
_KERAS_H5 = Format(_KERAS.title, _CONVERT, suffixes=(".h5", ".hdf5"))
_KERAS_WEIGHTS = Format(
    "an HDF5 file of weights, without the model's layers",
    _REBUILD.format("call its load_weights", ""),
)
_CHECKPOINT = Format("a TensorFlow 1 checkpoint, which must be converted", _CONVERT)
_CHECKPOINT_WEIGHTS = Format(
    "a TensorFlow checkpoint, which has weights but no graph", _REBUILD.format("restore it", "")
)
_TORCH_SAVE = Format(
    "from torch.save, which stores weights without the model's code",
    f"{_FROM_TORCH}, or save it with torch.jit.save or torch.export.save",
)
_ARCHIVE = Format("an archive", "unpack it, and put the model in its place", readers=("h2o",))
_PICKLE = Format(
    "a Python pickle, and only scikit-learn's are served",
    "unpickle it in Python, and pass the model to server.add(name, model)",
    readers=("sklearn",),
)
# What a file starts with. The first that matches counts.
_BY_HEAD = {
    rb"version https://git-lfs": Format(
        "a Git LFS pointer, not the model", "run git lfs pull in the clone that it came from"
    ),
    rb"\s*<(?i:!doctype html|html)": Format(
        "a web page, not the model", "download the file itself, not the page that shows it"
    ),
    rb"\x89HDF.*model_config": _KERAS_H5,
    rb"\x89HDF": _KERAS_WEIGHTS,
    rb"....TFL3": Format(
        "a TensorFlow Lite model, which must be converted",
        "run: python -m tf2onnx.convert --tflite {file} --output converted.onnx, and pass that "
        "file to server.add(name, path)",
        readers=("openvino",),
    ),
    rb'....\0\0\0\0\{"': Format(
        "a safetensors file, which has weights without the model's code", _FROM_TORCH
    ),
    rb"GGUF": Format("a GGUF file, which no backend reads", "open it in a Python model's model.py"),
    rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": _TORCH_SAVE,  # before PyTorch 1.6
    rb"\x80[\x02-\x05].{1,12}sklearn\.": _SKLEARN,
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"\x1f\x8b|.{257}ustar": Format(_ARCHIVE.title, _ARCHIVE.remedy, readers=("sklearn",)),
    rb"[fp]trt": _PLAN,
    # Protobuf messages, by their first fields.
    rb"\x08\x01\x12": Format(
        "a SavedModel's saved_model.pb",
        "copy the whole SavedModel, with its variables/, as a folder called model.savedmodel",
    ),
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]": _ONNX,
    rb"\n.*\x12\x0bPlaceholder": _FROZEN,
}
# What a zip archive holds.
_BY_MEMBER = {
    "model.weights.h5": _KERAS,
    "constants.pkl": _TORCHSCRIPT,
    "archive_format": _EXPORTED,
    "serialized_exported_program.json": _EXPORTED,  # from an older PyTorch
    "data.pkl": _TORCH_SAVE,
    "model.ini": Format("an H2O MOJO", filename="mojo.zip", readers=("h2o",)),
}
CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")


def format_of(path: Path) -> Format | None:
    """None for a format that is not known here, or a file that cannot be read."""
    with suppress(OSError, zipfile.BadZipFile):
        if is_savedmodel(path):
            return _SAVED_MODEL
        if not path.is_file() or path.name in PROTO_FILES:
            return None
        stem = CHECKPOINT_PART.sub("", path.name)
        if stem != path.name and path.with_name(f"{stem}.index").is_file():
            return _CHECKPOINT if path.with_name(f"{stem}.meta").is_file() else _CHECKPOINT_WEIGHTS
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                names = {name.rpartition("/")[2] for name in archive.namelist()}
            return next((each for name, each in _BY_MEMBER.items() if name in names), _ARCHIVE)
        return next((each for start, each in _BY_HEAD.items() if re.match(start, head, re.S)), None)
    return None


@contextmanager
def explaining_format(path: Path, model: Path, backend: str = "") -> Iterator[None]:
    """Blames a failure in the block on the format of what is at `path`, if that is the cause.

    `path` is the file that `backend` was to read, or a folder in which no model was found. `model`
    is the model's folder.
    """
    try:
        yield
    except ConfigError:
        raise
    except Exception as failure:  # each framework has its own
        if cause := why_unreadable(path, model, backend):
            raise LoadError(cause) from failure
        raise


def why_unreadable(path: Path, model: Path | None, backend: str = "") -> str:
    """Empty unless the format is the cause. `model` is None for a file that is in no model."""
    found = [(each, known) for each in _in_place_of(path) if (known := format_of(each))]
    if backend == "python":  # a model.py may keep anything beside it
        found = [pair for pair in found if pair[0] == path]
    elif path == model:  # and an archive beside a config is most likely a Python environment
        found = [pair for pair in found if pair[1].title != _ARCHIVE.title]
    # Beside a model that can be served, other files are only what it was made from.
    file, known = max(found, key=lambda pair: bool(pair[1].filename), default=(path, None))
    if known is _FROZEN and path.name == _SAVED_MODEL.filename:  # one backend, two platforms
        return (
            f"{file} is a frozen graph, not a SavedModel; store it as "
            f'{path.with_name(known.filename)}, and write platform: "tensorflow_graphdef"'
        )
    if known is None or (file == path and backend in known.readers):
        return ""
    if not known.filename:
        return f"{file} is {known.title}; {_remedy(file, known, model or Path('MODEL_FOLDER'))}"
    if backend in known.readers:
        return ""  # it says itself where it looked
    steps = [] if file.name == known.filename else [f"rename it to {known.filename}"]
    if model and file.parent == model:
        steps = [f"move it to {model / '1' / known.filename}"]
    if not backend:
        return f"{file} is {known.title}; {steps[0]}" if steps else ""
    steps.append(f'write backend: "{known.readers[0]}" and no platform in any config.pbtxt')
    remedy = ", and ".join(steps)
    return f"{file} is {known.title}, which the backend {backend} cannot read; {remedy}"


def _in_place_of(path: Path) -> list[Path]:
    """The file itself, or else what may have been meant for it."""
    with suppress(OSError):
        if path.is_file() or is_savedmodel(path):
            return [path]
        folder = path if path.is_dir() else path.parent
        others = [each for each in sorted(folder.iterdir()) if not each.name.startswith(".")]
        # Versions and web pages are what they seem.
        return [each for each in others if not each.name.isdecimal() and each.suffix != ".html"]
    return []


def _remedy(file: Path, known: Format, model: Path) -> str:
    renaming = ""
    if known.suffixes and file.suffix.lower() not in known.suffixes:
        file = file.with_suffix(known.suffixes[0])
        renaming = f"rename it to {file.name}, then "
    paths = {"file": shlex.quote(str(file)), "model": shlex.quote(str(model))}
    return renaming + known.remedy.format_map(paths)


def holds(file: Path, kind: str) -> bool:
    """Whether the file is a model of this kind, for the kinds whose suffix does not tell.

    A kind is the name that such a file has in a version folder, such as "model.json".
    """
    try:
        if not file.is_file():
            return False
        if kind == "model.py":
            return b"class TritonPythonModel" in file.read_bytes()
        if kind == "mojo.zip":
            with zipfile.ZipFile(file) as archive:
                return "model.ini" in archive.namelist()
        with file.open("rb") as opened:
            return kind in _MARKERS and _MARKERS[kind] in opened.read(_MARKER_BYTES)
    except (OSError, zipfile.BadZipFile):
        return False
