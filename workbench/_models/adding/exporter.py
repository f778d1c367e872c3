"""The steps of an export: name the tensors, stage the files, check them, publish them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from workbench._base.errors import LoadError, WorkbenchError
from workbench._models.adding.comparison import Comparison, Original, compare
from workbench._models.adding.formats import to_onnx, write_onnx, write_savedmodel
from workbench._models.adding.interface import Interface, plain
from workbench._models.adding.plan import GPU, write_plan
from workbench._models.adding.target import Target
from workbench._models.backends.base import Autofill, ModelSource, Placement
from workbench._models.backends.conversion import one_at_a_time
from workbench._models.backends.parameters import text_parameter
from workbench._models.backends.tensorflow.savedmodel import IN_VERSION_FOLDER
from workbench._models.loading.row_check import KEEPS_STATE, RowTrial
from workbench._models.repository import ModelFolder
from workbench._triton.tensors import Signature


@dataclass(frozen=True)
class Exported:
    version: int
    format: str
    path: Path  # the version's folder
    max_difference: float  # between the files' outputs and the live model's
    notes: tuple[str, ...]


def export_keras(
    model: Any,
    folder: ModelFolder,
    *,
    format: Literal["savedmodel", "onnx", "plan"] | None = None,  # noqa: A002
) -> Exported:
    """Add a Keras model as the folder's next version, or raise and change nothing.

    With no `format`, a model keeps the one that it has, and a new one is a SavedModel.
    """
    with one_at_a_time:
        return _export(model, Target(folder, format))


def _export(model: Any, target: Target) -> Exported:
    interface = Interface(model)
    signature = target.name_tensors(interface.signature, interface.chosen_names)
    write = partial(write_keras, target.format, interface, signature)
    if target.format == "plan":
        write = partial(_write_plan, target, interface, signature)
    exported = publish(interface, signature, write, target)
    return replace(exported, notes=(*exported.notes, *_notes(interface)))


def publish(
    original: Original,
    signature: Signature,
    write: Callable[[ModelSource], None],
    target: Target,
    in_version_folder: bool = False,
) -> Exported:
    """`in_version_folder` is TensorFlow Serving's layout, which needs no config."""
    if target.old_text is None:
        target.write_config(signature)
    stores_config = target.old_text is not None or not in_version_folder
    with target.staging(stores_config) as staged:
        source = target.source(staged)
        target.loadable(source, signature)  # a misfit shows before the slow part
        if in_version_folder:
            source.config.default_model_filename = IN_VERSION_FOLDER
        _write(target.format, write, source)
        comparison = _check(target, original, signature, source, stores_config)
    notes = target.notes + [
        f"Only the shape of '{name}' was checked: the live model's values are random or NaN."
        for name in sorted(comparison.unchecked)
    ]
    return Exported(staged.number, target.format, staged.path, comparison.max_difference, (*notes,))


def write_keras(kind: str, interface: Interface, signature: Signature, source: ModelSource) -> None:
    if kind == "onnx":
        write_onnx(interface, signature, source.file)
    else:
        key = text_parameter(source.config, "TF_SIGNATURE_DEF")
        write_savedmodel(interface, signature, source.file, key)


def _write_plan(
    target: Target, interface: Interface, signature: Signature, source: ModelSource
) -> None:
    model = to_onnx(interface, signature)
    target.notes.append(write_plan(model, target.loadable(source, signature)))


def _write(kind: str, write: Callable[[ModelSource], None], source: ModelSource) -> None:
    try:
        write(source)
    except (WorkbenchError, OSError):
        raise
    except Exception as error:  # TensorFlow and tf2onnx raise every kind
        raise _unwritable(kind, error) from error


def _check(
    target: Target,
    original: Original,
    signature: Signature,
    source: ModelSource,
    stores_config: bool,
) -> Comparison:
    gpu = GPU if target.format == "plan" else None
    try:
        loadable = target.loadable(source, target.backend.describe(source))
        if gpu is not None:
            target.backend.complete(source, Autofill())  # refuses a config that asks for the CPU
        instance = target.backend.load(loadable, Placement("export", gpu))
    except LoadError as error:
        raise _unwritable(target.format, error) from error
    with closing(instance):
        most_rows = None if gpu is None else loadable.config.max_batch_size
        comparison = compare(original, signature, instance, most_rows)
        trial = RowTrial(loadable, comparison.inputs)
        if stores_config:
            target.batch_only_if(
                lambda: (
                    KEEPS_STATE
                    if target.backend.keeps_state(loadable)
                    else trial.compare(instance, half_precision=comparison.half_precision)
                )
            )
        return comparison


def _unwritable(kind: str, error: Exception) -> WorkbenchError:
    advice = '; try format="savedmodel" (--format savedmodel)' if kind != "savedmodel" else ""
    return WorkbenchError(f"the model cannot be exported as {kind}{advice}.\n{plain(error)}")


def _notes(interface: Interface) -> list[str]:
    if interface.declares_inputs:
        return []
    return [
        f"Keras does not record this model's input types, so they are "
        f"{interface.model.input_dtype}; wrap it in a keras.Input to choose another."
    ]
