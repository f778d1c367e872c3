"""A Keras model as a function from a flat list of named tensors to another.

Keras numbers unnamed layers with a counter that never resets, so running a cell again turns
dense_1 into dense_3. Clients hard-code tensor names, so a name that nobody chose is numbered
afresh within its model, as Keras 2 would have numbered it in a new process.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.importers.tensorflow import plain
from workbench._triton.tensors import DTYPES, Signature, TensorSpec, datatype_of

_WRAP_IT = "wrap it: x = keras.Input(shape, dtype=...); model = keras.Model(x, model(x))"
TreePath: TypeAlias = tuple[str | int, ...]  # the keys and indices that lead to a tensor


@dataclass(frozen=True)
class _Shape:
    """Keeps `keras.tree` from taking a shape for a structure."""

    shape: tuple[int | None, ...]
    dtype: str


class Name(NamedTuple):
    text: str
    chosen: bool  # by the user


class KerasFunction:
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

        names = _TensorNamer(model, self.layers)
        inputs = names.inputs([path for path, _ in leaves])
        outputs = names.outputs([path for path, _ in results])
        unique = _without_repeats([*inputs, *outputs])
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
                f"output '{name.text}' is a {type(tensor).__name__}, and the protocol has "
                "only dense tensors; convert it in the model's last layer"
            )
        datatype = datatype_of(np.dtype(tensor.dtype.as_numpy_dtype))
        if datatype not in DTYPES:
            raise WorkbenchError(
                f"'{name.text}' has the type {datatype}, which the protocol lacks; cast it"
            )
        shape = None if tensor.shape.rank is None else _sizes(tensor.shape)
        return TensorSpec(name.text, datatype, shape)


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
                f"input '{tensor.name}' is sparse or ragged, and the protocol has only dense "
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


class _TensorNamer:
    def __init__(self, model: Any, layers: Sequence[Any]) -> None:
        self._model = model
        self._inputs = [_producing_layer(tensor) for tensor in getattr(model, "inputs", ())]
        self._outputs = [_producing_layer(tensor) for tensor in getattr(model, "outputs", ())]
        self._operations = {id(operation): operation for operation in (*layers, *self._outputs)}

    def inputs(self, paths: Sequence[TreePath]) -> list[Name]:
        return [_key(path) or self._input(index) for index, path in enumerate(paths)]

    def outputs(self, paths: Sequence[TreePath]) -> list[Name]:
        return [_key(path) or self._output(index) for index, path in enumerate(paths)]

    def _input(self, index: int) -> Name:
        import keras

        if not self._inputs:
            return Name(f"input_{index + 1}", chosen=False)
        layer = self._inputs[index]
        if not _is_automatic(layer):
            return Name(layer.name, chosen=True)
        if isinstance(self._model, keras.Sequential):
            return Name(f"{self._layer(self._model.layers[0]).text}_input", chosen=False)
        return Name(f"input_{self._rank(layer, self._inputs) + 1}", chosen=False)

    def _output(self, index: int) -> Name:
        if not self._outputs:
            return Name(f"output_{index + 1}", chosen=False)
        return self._layer(self._outputs[index])

    def _layer(self, layer: Any) -> Name:
        if not _is_automatic(layer):
            return Name(layer.name, chosen=True)
        rank = self._rank(layer, list(self._operations.values()))
        return Name(f"{_stem(layer)}_{rank}" if rank else _stem(layer), chosen=False)

    def _rank(self, layer: Any, others: Sequence[Any]) -> int:
        """How many unnamed layers of its class were made before it."""
        return sum(
            (_number(other) or 0) < (_number(layer) or 0)
            for other in others
            if _stem(other) == _stem(layer) and _is_automatic(other)
        )


def _without_repeats(names: Sequence[Name]) -> list[Name]:
    """One layer may give several outputs, and ONNX has one namespace for inputs and outputs."""
    taken = {name.text for name in names}
    unique: list[Name] = []
    for name in names:
        text, number = name.text, 0
        if any(earlier.text == text for earlier in unique):
            while text in taken:
                number += 1
                text = f"{name.text}_{number}"
            taken.add(text)
        unique.append(Name(text, name.chosen))
    return unique


def _key(path: TreePath) -> Name | None:
    """The name of a tensor that is held in a dict."""
    for start, step in enumerate(path):
        if isinstance(step, str):
            return Name("_".join(map(str, path[start:])), chosen=True)
    return None


def _producing_layer(tensor: Any) -> Any:
    return tensor._keras_history.operation


def _stem(layer: Any) -> str:
    """The name that Keras gives the first layer of this class."""
    from keras.src.utils.naming import to_snake_case

    return str(to_snake_case(type(layer).__name__))


def _number(layer: Any) -> int | None:
    """The counter in a name of the form that Keras makes up, or None for any other name."""
    match = re.fullmatch(rf"{_stem(layer)}(?:_(\d+))?", layer.name)
    return int(match[1] or 0) if match else None


def _is_automatic(layer: Any) -> bool:
    # Keras does not record whether it made a name up, so Dense(10, name="dense_1") looks like any
    # second Dense. But Python interns a name that is typed in source, and not one that is computed.
    typed = sys.intern(layer.name.encode().decode()) is layer.name
    return _number(layer) is not None and not typed
