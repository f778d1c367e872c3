"""Turns a Keras file, a frozen graph or a TensorFlow 1 checkpoint into a model's next version."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from workbench._base.errors import LoadError, NotFoundError, WorkbenchError
from workbench._models.adding.exporter import Exported, publish, write_keras
from workbench._models.adding.graphs import Graph, Names, checkpoint_prefix
from workbench._models.adding.interface import Interface
from workbench._models.adding.keras_files import is_keras_file, open_keras
from workbench._models.adding.target import Target
from workbench._models.backends.base import ModelSource
from workbench._models.backends.conversion import one_at_a_time
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.tensorflow.savedmodel_files import PROTO_FILES, is_savedmodel
from workbench._models.repository import ModelFolder
from workbench._triton.config.findings import quoted
from workbench._triton.tensors import Signature, TensorSpec


@dataclass(frozen=True)
class Choices:
    format: str | None = None
    inputs: Names = field(default_factory=dict)
    outputs: Names = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Names = field(default_factory=dict)
    # TensorFlow Serving's layout. None follows the versions that the folder has.
    in_version_folder: bool | None = None


def convert(path: Path, folder: ModelFolder, choices: Choices) -> tuple[Exported, Signature]:
    """Checked against the source. If anything fails, the folder stays as it was."""
    target = Target(folder, choices.format)
    if target.format == "plan":
        raise LoadError(f"'{folder.name}' is a TensorRT plan; convert it under another name")
    bare = choices.in_version_folder
    if bare is None:
        versions = [folder.path / str(number) for number in folder.versions()]
        bare = target.format != "onnx" and any(map(is_savedmodel, versions))
    if bare and target.format == "onnx":
        raise WorkbenchError("TensorFlow Serving's layout holds SavedModels, not ONNX")
    _check_source(path)
    with one_at_a_time:
        if is_keras_file(path):
            if choices.shapes or choices.values:
                raise WorkbenchError("--shape and --set are for graphs; Keras fixes its own inputs")
            interface = Interface(open_keras(path))
            signature = _name_keras(interface, target, choices)
            write = partial(write_keras, target.format, interface, signature)
            return publish(interface, signature, write, target, bare), signature
        # A placeholder may be called by the name that it is being given.
        shapes = {choices.inputs.get(name) or name: each for name, each in choices.shapes.items()}
        with closing(Graph(path, shapes, choices.values)) as graph:
            signature = graph.name_tensors(choices.inputs, choices.outputs)
            _check_names(signature, target)

            def write_graph(source: ModelSource) -> None:
                graph.write(
                    target.format, source.file, text_parameter(source.config, "TF_SIGNATURE_DEF")
                )

            return publish(graph, signature, write_graph, target, bare), signature


def _check_source(path: Path) -> None:
    if path.name in PROTO_FILES or is_savedmodel(path):
        raise LoadError(f"{path} is a SavedModel already; serve it as it is, from a version folder")
    if not (path.is_file() or checkpoint_prefix(path)):
        raise NotFoundError(
            f"there is no model at {path}; name a .h5 or .keras file, a frozen .pb or a checkpoint"
        )


def _name_keras(interface: Interface, target: Target, choices: Choices) -> Signature:
    own = interface.signature
    if not (choices.inputs or choices.outputs):
        return target.name_tensors(own, interface.chosen_names)
    signature = Signature(
        _renamed("input", own.inputs, choices.inputs),
        _renamed("output", own.outputs, choices.outputs),
    )
    _check_names(signature, target)
    return signature


def _renamed(side: str, specs: Sequence[TensorSpec], names: Names) -> tuple[TensorSpec, ...]:
    """Names given alone go by order, unless they are the model's own."""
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


def _check_names(signature: Signature, target: Target) -> None:
    inputs, outputs = ([s.name for s in side] for side in (signature.inputs, signature.outputs))
    # ONNX has one namespace for both.
    for names in [inputs + outputs] if target.format == "onnx" else [inputs, outputs]:
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise LoadError(f"two tensors would be called {quoted(twice)}; name one differently")
