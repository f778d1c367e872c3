"""A plain Python function over stacked arrays, served from this process."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np

from workbench._base.errors import CancelledError, LoadError, ModelError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse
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
_EXAMPLE_RESPONSES, _EXAMPLE_YIELDS = 3, 1000  # a generator may never end


@dataclass(frozen=True)
class ArrayFunction:
    """A function whose parameters are the inputs and which returns an array or a dict of them.

    A generator function yields them instead, one for each response.
    """

    call: Callable[..., Any]
    parameters: tuple[str, ...]  # the inputs that it takes by position
    example_outputs: Tensors = field(default_factory=dict, compare=False)
    imported_because: str = ""  # why another process has it by import, and not as a copy
    streams: bool = False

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
        result = cls(call, by_position)._result(inputs)
        if inspect.isasyncgen(result):
            raise LoadError("an async generator cannot be served; write it with a plain def")
        if inspect.iscoroutine(result):
            result.close()
            raise LoadError("an async function cannot be served; write it with a plain def")
        if inspect.isgenerator(result):
            with closing(result):
                responses = map(_response, islice(result, _EXAMPLE_YIELDS))
                first = list(islice(filter(None, responses), _EXAMPLE_RESPONSES))
            signature = _stream_signature(inputs, first)
            return cls(call, by_position, first[0], streams=True), signature
        outputs = {name: _as_tensor(name, value) for name, value in _named(result).items()}
        function = cls(call, by_position, {name: array.copy() for name, array in outputs.items()})
        rows = next((len(array) for array in inputs.values() if array.ndim), 0)
        return function, Signature(_specs("input", inputs, rows), _specs("output", outputs, rows))

    def tensors(self, inputs: Tensors) -> Tensors:
        return {name: _as_tensor(name, value) for name, value in self(inputs).items()}

    def responses(self, inputs: Tensors) -> Generator[Tensors, None, None]:
        with closing(self._result(inputs)) as generator:
            yield from map(_response, generator)

    def __call__(self, inputs: Tensors) -> Mapping[str, Any]:
        """What it returns, or the first thing that it yields."""
        if self.streams:
            return next(filter(None, self.responses(inputs)), {})
        return _named(self._result(inputs))

    def _result(self, inputs: Tensors) -> Any:
        if self.parameters:
            return self.call(*[inputs[name] for name in self.parameters])
        return self.call(**inputs)


def _named(result: Any, verb: str = "return") -> Mapping[str, Any]:
    if result is None:
        raise ModelError(f"the function {verb}ed None; {verb} an array or a dict of arrays")
    if isinstance(result, tuple):
        raise ModelError(f"the function {verb}ed a tuple; {verb} a dict of arrays by name")
    return result if isinstance(result, Mapping) else {_LONE_OUTPUT: result}


def _response(yielded: Any) -> Tensors:
    named = _named(yielded, "yield")
    return {name: np.atleast_1d(_as_tensor(name, value)) for name, value in named.items()}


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
        function, signature = self.find(source)
        config = source.config
        if function.streams != config.model_transaction_policy.decoupled:
            raise LoadError(
                "a generator function needs model_transaction_policy { decoupled: true }, and "
                "any other function must not have it"
            )
        if function.streams and config.HasField("dynamic_batching"):
            raise LoadError(
                "a generator function takes one request at a time, so it cannot have "
                "dynamic_batching; raise the instance count to run several streams at once"
            )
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
        function = self.find(source)[0]
        kind = _GeneratorInstance if function.streams else _FunctionInstance
        return kind(source.config, function)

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
        return self._function.tensors(_writable(inputs))


class _GeneratorInstance(Instance):
    """Runs one request's generator to its end, and sends each response as it is yielded."""

    def __init__(self, config: ModelConfig, function: ArrayFunction) -> None:
        self._contract, self._function = Contract(config), function

    def gather(self, requests: Sequence[InferRequest]) -> Sequence[InferRequest]:
        return requests

    def execute(self, gathered: Sequence[InferRequest]) -> list[InferResponse]:
        return [self._stream(request) for request in gathered]

    def split(self, result: Any, requests: Sequence[InferRequest]) -> list[InferResponse]:
        return list(result)

    def _stream(self, request: InferRequest) -> InferResponse:
        with closing(self._function.responses(_writable(request.inputs))) as responses:
            for outputs in responses:
                request.wait_for_reader()
                if request.cancelled:
                    return InferResponse(error=CancelledError("the client left its stream"))
                if outputs:  # an empty dict says nothing
                    checked = self._contract.check_outputs(outputs, rows=None, required=())
                    request.respond(InferResponse(checked, final=False))
        return InferResponse()


def _writable(inputs: Tensors) -> Tensors:
    """A lone request's arrays are views of its message, and a function may work in place."""
    return {name: np.require(array, requirements="W") for name, array in inputs.items()}


def _as_tensor(name: str, value: Any, source: str = "the function's output") -> Array:
    """A copy, because a function may return a buffer that the next batch overwrites."""
    try:
        array = as_array(value)
    except ValueError:
        raise ModelError(f"{source} '{name}' has rows of different lengths; pad them") from None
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


def _stream_signature(inputs: Tensors, responses: list[Tensors]) -> Signature:
    """Streams are not batched, so the first axis is free, and so is the length of a row of ids."""
    if not responses:
        raise LoadError("the function yields nothing for the example; give one that it answers")

    def specs(kind: str, examples: list[Tensors]) -> tuple[TensorSpec, ...]:
        found = []
        for name in dict.fromkeys(name for example in examples for name in example):
            arrays = [example[name] for example in examples if name in example]
            [spec] = _specs(kind, {name: arrays[0]}, len(arrays[0]) if arrays[0].ndim else 0)
            sizes = zip(*(array.shape[1:] for array in arrays), strict=False)
            dims = [each[0] if len(set(each)) == 1 else -1 for each in sizes]
            if spec.datatype in ("INT32", "INT64") and len(dims) == 1 and dims[0] > 1:
                dims = [-1]
            # Flat JSON can give the size of only one free axis.
            first = 1 if -1 in dims and all(len(array) == 1 for array in arrays) else -1
            found.append(TensorSpec(name, spec.datatype, (first, *dims)))
        return tuple(found)

    return Signature(specs("input", [inputs]), specs("output", responses))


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
