"""A plain Python function over stacked arrays, served from this process."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import (
    DTYPES,
    Array,
    Signature,
    Tensors,
    TensorSpec,
    as_array,
    as_bytes_tensor,
    datatype_of,
    is_missing,
)

_LONE_OUTPUT = "output"


@dataclass(frozen=True)
class ArrayFunction:
    """A function whose parameters are the inputs and which returns an array or a dict of them."""

    call: Callable[..., Any]
    parameters: tuple[str, ...]  # the inputs that it takes by position
    example_outputs: Tensors = field(default_factory=dict, compare=False)
    imported_because: str = ""  # why another process has it by import, and not as a copy

    @classmethod
    def learn(cls, call: Callable[..., Any], example: Any) -> tuple["ArrayFunction", Signature]:
        """Call it once on `example`, batch axis first, to see its types and shapes."""
        if example is None:
            raise LoadError(
                "a function needs example=, an array or a dict of arrays with the batch axis "
                "first, so that the server can learn its tensors' types and shapes"
            )
        names = list(inspect.signature(call).parameters) or ["input"]
        by_position = () if isinstance(example, Mapping) else (names[0],)
        named = example if isinstance(example, Mapping) else {names[0]: example}
        inputs = {
            name: _as_tensor(name, value, "the example's input") for name, value in named.items()
        }
        try:
            inspect.signature(call).bind(*by_position, **({} if by_position else inputs))
        except TypeError as error:
            raise LoadError(
                f"the example does not fit the function ({error}); pass a dict of arrays whose "
                f"keys are its parameters, {', '.join(names)}"
            ) from None
        outputs = cls(call, by_position).tensors(inputs)
        function = cls(call, by_position, {name: array.copy() for name, array in outputs.items()})
        rows = next((len(array) for array in inputs.values() if array.ndim), 0)
        return function, Signature(_specs("input", inputs, rows), _specs("output", outputs, rows))

    def tensors(self, inputs: Tensors) -> Tensors:
        return {name: _as_tensor(name, value) for name, value in self(inputs).items()}

    def __call__(self, inputs: Tensors) -> Mapping[str, Any]:
        if self.parameters:
            result = self.call(*[inputs[name] for name in self.parameters])
        else:
            result = self.call(**inputs)
        if result is None:
            raise ModelError("the function returned None; return an array or a dict of arrays")
        if isinstance(result, tuple):
            raise ModelError("the function returned a tuple; return a dict of arrays by name")
        return result if isinstance(result, Mapping) else {_LONE_OUTPUT: result}


class FunctionBackend(Backend):
    name = "function"
    filename = ""
    graph = False

    def __init__(self) -> None:
        super().__init__()
        self._functions: dict[tuple[str, int], tuple[ArrayFunction, Signature]] = {}

    def register(
        self, model: str, version: int, function: ArrayFunction, signature: Signature
    ) -> None:
        self._functions[model, version] = function, signature

    def forget(self, model: str, version: int) -> None:
        self._functions.pop((model, version), None)

    def describe(self, source: ModelSource) -> Signature:
        # One example cannot show which axes may vary, so the config has the last word on shapes.
        signature = self.find(source)[1]
        config = source.config
        listed = {tensor.name for tensor in (*config.input, *config.output)}

        def loosened(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
            return tuple(
                TensorSpec(spec.name, spec.datatype, None) if spec.name in listed else spec
                for spec in specs
            )

        return Signature(loosened(signature.inputs), loosened(signature.outputs))

    def adds_batching(self, config: ModelConfig) -> bool:
        return False

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        return _FunctionInstance(source.config, self.find(source)[0])

    def find(self, source: ModelSource) -> tuple[ArrayFunction, Signature]:
        key = (source.config.name, source.version)
        if key not in self._functions:
            raise LoadError(
                f"model '{key[0]}' is a Python function that this server does not hold; "
                f"call server.add({key[0]!r}, function, example=...)"
            )
        return self._functions[key]


class _FunctionInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, function: ArrayFunction) -> None:
        super().__init__(config)
        self._function = function

    def execute(self, inputs: Tensors) -> Tensors:
        # A lone request's arrays are views of its message, and a function may work in place.
        writable = {name: np.require(array, requirements="W") for name, array in inputs.items()}
        return {name: _as_tensor(name, value) for name, value in self._function(writable).items()}


def _as_tensor(name: str, value: Any, source: str = "the function's output") -> Array:
    """A copy, because a function may return a buffer that the next batch overwrites."""
    array = as_array(value)
    if array.dtype.kind not in "OSUT":
        return array.copy()
    for item in array.flat:
        if not isinstance(item, bytes | str | Number | np.bool_):
            found = "None or a masked value" if is_missing(item) else f"a {type(item).__name__}"
            raise ModelError(
                f"{source} '{name}' holds {found}; give numbers, text or bytes, in rows of one "
                "length"
            )
    return as_bytes_tensor(array)


def _specs(kind: str, tensors: Tensors, rows: int) -> tuple[TensorSpec, ...]:
    specs = []
    for name, array in tensors.items():
        if (datatype := datatype_of(array.dtype)) not in DTYPES:
            raise LoadError(f"{kind} '{name}' is {datatype}; use one of {', '.join(DTYPES)}")
        if not rows or array.shape[:1] != (rows,):
            raise LoadError(
                f"{kind} '{name}' has shape {list(array.shape)} for the example; every input "
                "and output needs the same first axis, with one row for each item of the batch"
            )
        specs.append(TensorSpec(name, datatype, (-1, *array.shape[1:])))
    return tuple(specs)
