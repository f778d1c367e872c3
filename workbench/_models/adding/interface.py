"""A Keras model as a function from a flat list of tensors to a flat list of tensors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.naming import KerasNames, Name, without_repeats
from workbench._triton.tensors import DTYPES, Signature, TensorSpec, datatype_of

_WRAP_IT = "wrap it: x = keras.Input(shape, dtype=...); model = keras.Model(x, model(x))"


@dataclass(frozen=True)
class _Shape:
    """Keeps `keras.tree` from taking a shape for a structure."""

    shape: tuple[int | None, ...]
    dtype: str


class Interface:
    """What a Keras model takes and gives in inference mode, under the names it would choose."""

    def __init__(self, model: Any) -> None:
        self._tf = tf = import_tensorflow()
        import keras

        self._tree = keras.tree
        _check_exportable(model, keras)
        self.model = model
        self.layers: list[Any] = list(model._flatten_layers())
        self.declares_inputs = hasattr(model, "inputs")
        self._arguments = _declared(model, keras) if self.declares_inputs else _recorded(model)
        leaves = self._tree.flatten_with_path(self._arguments)
        self._specs = [tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype) for _, leaf in leaves]
        results = self._tree.flatten_with_path(self._trace())

        names = KerasNames(model, self.layers)
        inputs = names.inputs([path for path, _ in leaves])
        outputs = names.outputs([path for path, _ in results])
        unique = without_repeats([*inputs, *outputs])
        self.chosen_names = {name.text for name in unique if name.chosen}
        tensors = [*self._specs, *(tensor for _, tensor in results)]
        specs = tuple(map(self._spec, unique, tensors))
        self.signature = Signature(specs[: len(inputs)], specs[len(inputs) :])

    def __call__(self, *inputs: Any) -> list[Any]:
        return list(self._tree.flatten(self._call(*inputs)))

    def _call(self, *inputs: Any) -> Any:
        with _without_cudnn(self.layers):
            return self.model(*self._tree.pack_sequence_as(self._arguments, inputs), training=False)

    def _trace(self) -> Any:
        try:
            function = self._tf.function(self._call, autograph=False)
            return function.get_concrete_function(*self._specs).structured_outputs
        except Exception as error:  # the model's own code runs here
            advice = (
                "use keras.ops in its layers, not NumPy or Python's `if` on tensors"
                if self.declares_inputs
                else f"Keras records too little of its inputs unless they are one argument of "
                f"{self.model.input_dtype}, so {_WRAP_IT}"
            )
            raise WorkbenchError(
                f"the model cannot run as a graph with a free batch size; {advice}.\n{plain(error)}"
            ) from error

    def _spec(self, name: Name, tensor: Any) -> TensorSpec:
        if not isinstance(tensor, self._tf.Tensor | self._tf.TensorSpec):
            raise WorkbenchError(
                f"output '{name.text}' is a {type(tensor).__name__}, and the protocol carries "
                "only dense tensors; convert it in the model's last layer"
            )
        datatype = datatype_of(np.dtype(tensor.dtype.as_numpy_dtype))
        if datatype not in DTYPES:
            raise WorkbenchError(
                f"'{name.text}' has the type {datatype}, which the protocol cannot carry; cast it"
            )
        shape = None if tensor.shape.rank is None else _sizes(tensor.shape)
        return TensorSpec(name.text, datatype, shape)


def plain(error: Exception) -> str:
    """The message without the terminal codes that Keras puts in it."""
    return re.sub(r"\x1b\[\d+m", "", str(error))


@contextmanager
def _without_cudnn(layers: Sequence[Any]) -> Iterator[None]:
    """Beside a GPU, an LSTM or a GRU becomes an operation that neither a CPU nor ONNX has."""
    choices = [(layer, layer.use_cudnn) for layer in layers if hasattr(layer, "use_cudnn")]
    for layer, _ in choices:
        layer.use_cudnn = False
    try:
        yield
    finally:
        for layer, choice in choices:
            layer.use_cudnn = choice


def _sizes(shape: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(-1 if size is None else size for size in shape)


def _check_exportable(model: Any, keras: Any) -> None:
    if not isinstance(model, keras.Model):
        raise WorkbenchError(
            f"expected a Keras 3 model, not a {type(model).__name__}; "
            "open a saved one with keras.saving.load_model"
        )
    if keras.backend.backend() != "tensorflow":
        raise WorkbenchError(
            f"Keras is running on {keras.backend.backend()}, and export needs TensorFlow; save "
            "the model, restart with KERAS_BACKEND=tensorflow and load it again"
        )
    for layer in model._flatten_layers():
        if getattr(layer, "stateful", False):
            raise WorkbenchError(
                f"layer '{layer.name}' is stateful, so one client's request would change "
                "another's answer; make its state an input and an output of the model"
            )
    for weight in model.weights:
        values = np.asarray(weight.numpy())
        # A constant mask may hold infinities on purpose.
        if "float" in weight.dtype and (
            np.isnan(values).any() or (weight.trainable and np.isinf(values).any())
        ):
            raise WorkbenchError(
                f"the weight '{weight.path}' holds NaN or infinity, so training has diverged; "
                "check the data for NaN and train a new model with a lower learning rate"
            )


def _declared(model: Any, keras: Any) -> list[Any]:
    """The arguments of a functional or Sequential model."""
    for tensor in model.inputs:
        if tensor.sparse or tensor.ragged:
            raise WorkbenchError(
                f"input '{tensor.name}' is sparse or ragged, and the protocol carries only dense "
                "tensors; give the model a dense Input"
            )
    return [model.inputs[0] if isinstance(model, keras.Sequential) else model.input]


def _recorded(model: Any) -> list[Any]:
    """The arguments of a subclassed model. Keras records their shapes but not their types."""
    build = model.get_build_config() or {}
    shapes = list(build.get("shapes_dict", build).values())
    if not shapes or None in shapes:
        raise WorkbenchError(
            "the model is not built, so its input shape is unknown; start it with "
            "keras.Input(shape), or call it once on a batch: model(batch)"
        )

    def as_leaves(structure: Any) -> Any:
        if isinstance(structure, dict):
            return {key: as_leaves(value) for key, value in structure.items()}
        if all(isinstance(size, int | None) for size in structure):
            return _Shape(tuple(structure), model.input_dtype)
        return [as_leaves(item) for item in structure]

    return [as_leaves(shape) for shape in shapes]
