"""Tensor names that do not depend on how many models the process has made.

Keras numbers unnamed layers with a counter that never resets, so running a cell again turns
dense_1 into dense_3. Clients hard-code tensor names, so a name that nobody chose is numbered
afresh within its model, as Keras 2 would have numbered it in a new process.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

TreePath: TypeAlias = tuple[str | int, ...]  # the keys and indices that lead to a tensor


class Name(NamedTuple):
    text: str
    chosen: bool  # by the user


class KerasNames:
    def __init__(self, model: Any, layers: Sequence[Any]) -> None:
        self._model = model
        self._inputs = [_maker(tensor) for tensor in getattr(model, "inputs", ())]
        self._outputs = [_maker(tensor) for tensor in getattr(model, "outputs", ())]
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


def without_repeats(names: Sequence[Name]) -> list[Name]:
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


def _maker(tensor: Any) -> Any:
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
