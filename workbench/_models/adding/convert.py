"""Turns a Keras file, a frozen graph or a TensorFlow 1 checkpoint into a model's next version."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from workbench._base.errors import LoadError, NotFoundError, WorkbenchError
from workbench._models.adding.importers.graph import Graph, GraphImporter, checkpoint_prefix
from workbench._models.adding.importers.keras import KerasImporter, is_keras_file, open_keras
from workbench._models.adding.importers.tensorflow import Names, TensorFlowImporter
from workbench._models.adding.publisher import PublishedVersion, publish
from workbench._models.backends.conversion import one_at_a_time
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES, is_savedmodel
from workbench._models.repository import ModelFolder
from workbench._triton.tensors import Signature


@dataclass(frozen=True)
class ConvertOptions:
    """The flags of `workbench convert`."""

    format: str | None = None
    inputs: Names = field(default_factory=dict)
    outputs: Names = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Names = field(default_factory=dict)
    # TensorFlow Serving's layout. None follows the versions that the folder has.
    in_version_folder: bool | None = None


def convert(
    path: Path, folder: ModelFolder, options: ConvertOptions
) -> tuple[PublishedVersion, Signature]:
    """Publish the model at `path`, checked against it. Returns the version and its tensors."""
    _check_source(path)
    importer: TensorFlowImporter
    with one_at_a_time, ExitStack() as opened:
        if not is_keras_file(path):
            # A placeholder may be called by the name that it is being given.
            shapes = {options.inputs.get(name) or name: s for name, s in options.shapes.items()}
            graph = opened.enter_context(closing(Graph(path, shapes, options.values)))
            importer = GraphImporter(graph, folder, options.format, options.inputs, options.outputs)
        elif options.shapes or options.values:
            raise WorkbenchError("--shape and --set are for graphs; Keras fixes its own inputs")
        else:
            model = open_keras(path)
            importer = KerasImporter(model, folder, options.format, options.inputs, options.outputs)
        if importer.format == "plan":
            raise LoadError(f"'{folder.name}' is a TensorRT plan; convert it under another name")
        is_bare = options.in_version_folder
        if is_bare is None:
            versions = [folder.path / str(number) for number in folder.versions()]
            is_bare = importer.format != "onnx" and any(map(is_savedmodel, versions))
        if is_bare:
            importer.use_tensorflow_serving_layout()
        return publish(importer, folder), importer.signature


def _check_source(path: Path) -> None:
    if path.name in PROTO_FILES or is_savedmodel(path):
        raise LoadError(f"{path} is a SavedModel already; serve it as it is, from a version folder")
    if not (path.is_file() or checkpoint_prefix(path)):
        raise NotFoundError(
            f"there is no model at {path}; name a .h5 or .keras file, a frozen .pb or a checkpoint"
        )
