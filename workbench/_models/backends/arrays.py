"""Instances that take one stacked array per input: gathering requests and splitting results."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench._base.errors import ModelError, RequestError
from workbench._models.backends.base import Instance
from workbench._triton.config import ModelConfig, schema
from workbench._triton.config.contract import Contract
from workbench._triton.config.proto import protocol_type
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import DTYPES, Array, Tensors

_SMALL_BYTES = 64 << 10


class ArrayInstance(Instance):
    def __init__(self, config: ModelConfig) -> None:
        self._contract = Contract(config)
        self._ragged = {name for name, tensor in self._contract.inputs.items() if tensor.ragged}
        self._batch_inputs = list(config.batch_input)
        # Each of these outputs is flat, and is cut up by the shapes of the input that it names.
        self._scattered = {
            target: output.source_input[0]
            for output in config.batch_output
            for target in output.target_name
        }
        outputs = (*self._contract.outputs, *self._contract.states)
        self._stacked = [name for name in outputs if name not in self._scattered]

    @abstractmethod
    def execute(self, inputs: Tensors) -> Tensors: ...

    def gather(self, requests: Sequence[InferRequest]) -> Tensors:
        first = requests[0].inputs
        if len(requests) == 1 and not self._ragged and not self._batch_inputs:
            return _aligned(first)
        gathered = {}
        for name in first:
            arrays = [request.inputs[name] for request in requests]
            if name in self._ragged:
                gathered[name] = np.concatenate(arrays, axis=None)
            else:  # only a declared input has had its type and shape checked
                stack = _stack_alike if name in self._contract.inputs else np.concatenate
                gathered[name] = stack(arrays)
        for spec in self._batch_inputs:
            sources = [request.inputs[spec.source_input[0]] for request in requests]
            gathered.update(dict.fromkeys(spec.target_name, _batch_input(spec, sources)))
        return gathered

    def split(self, result: Tensors, requests: Sequence[InferRequest]) -> list[InferResponse]:
        contract = self._contract
        stacked = contract.check_outputs(
            {name: value for name, value in result.items() if name in self._stacked},
            rows=sum([request.rows for request in requests]),
            required=self._stacked,
            requests=len(requests),
        )
        if len(requests) == 1:
            responses = [InferResponse(stacked)]
        else:
            responses, start = [], 0
            for request in requests:
                outputs, end = {}, start + request.rows
                for name in stacked:  # quicker than a comprehension, which is a call
                    outputs[name] = stacked[name][start:end]
                responses.append(InferResponse(outputs))
                start = end
        for name, source in self._scattered.items():
            pieces = self._scatter(name, result[name], [r.inputs[source] for r in requests])
            for response, piece in zip(responses, pieces, strict=True):
                response.outputs[name] = piece
        return responses

    def _scatter(self, name: str, flat: Array, sources: list[Array]) -> list[Array]:
        ends = np.cumsum([source.size for source in sources])
        if flat.size != ends[-1]:
            raise ModelError(
                f"model '{self._contract.model}' returned {flat.size} elements for '{name}', "
                f"but its batch_output needs {ends[-1]}, one for each input element"
            )
        pieces = np.split(flat.ravel(), ends[:-1])
        return [piece.reshape(source.shape) for piece, source in zip(pieces, sources, strict=True)]


def as_text(name: str, array: Array) -> Array:
    """A BYTES input as an array of `str`."""
    try:
        return np.array([item.decode() for item in array.flat], dtype=object).reshape(array.shape)
    except UnicodeDecodeError:
        raise RequestError(
            f"input '{name}' is not UTF-8 text, which this model's strings must be; "
            "send binary data as UINT8 or base64"
        ) from None


def _aligned(inputs: Tensors) -> Tensors:
    """A large input may start at any byte of its message, which native code does not expect."""
    for array in inputs.values():
        if not array.flags.aligned:
            return {name: np.require(each, requirements="A") for name, each in inputs.items()}
    return inputs


def _stack_alike(arrays: list[Array]) -> Array:
    """NumPy lets go of the GIL for each copy, and getting it back takes longer than a small one."""
    first = arrays[0]
    if 0 < first.nbytes < _SMALL_BYTES and not first.dtype.hasobject:
        joined = bytearray().join([array.tobytes() for array in arrays])
        return np.frombuffer(joined, first.dtype).reshape(sum(map(len, arrays)), *first.shape[1:])
    return np.concatenate(arrays)


def _batch_input(spec: Any, sources: list[Array]) -> Array:
    """The extra input that tells a model where each request lies in a ragged batch."""
    counts = [source.size for source in sources]
    item_shapes = [source.shape[1:] for source in sources for _ in range(len(source))]
    values: Any
    match schema.BatchInput.Kind.Name(spec.kind):
        case "BATCH_ELEMENT_COUNT":
            values = counts
        case "BATCH_ACCUMULATED_ELEMENT_COUNT":
            values = np.cumsum(counts)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            values = np.cumsum([0, *counts])
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            values = np.zeros(max(counts))
        case "BATCH_ITEM_SHAPE":
            values = item_shapes
        case _:
            values = np.ravel(item_shapes)
    return np.asarray(values, DTYPES[protocol_type(spec.data_type)])


class ErrorIsolatingInstance(Instance):
    """Keeps one request's bad values from failing the others in its batch.

    When the model refuses a batch with a RequestError, each request runs again alone.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    def gather(self, requests: Sequence[InferRequest]) -> Any:
        return self._instance.gather(requests), requests

    def execute(self, gathered: Any) -> Any:
        inputs, requests = gathered
        try:
            return self._instance.execute(inputs), None
        except RequestError:
            if len(requests) == 1:
                raise
            return None, list(map(self._alone, requests))

    def split(
        self, result: Any, requests: Sequence[InferRequest]
    ) -> Sequence[InferResponse | None]:
        outputs, responses = result
        return responses or self._instance.split(outputs, requests)

    def why_unavailable(self) -> str:
        return self._instance.why_unavailable()

    def close(self) -> None:
        self._instance.close()

    def interrupt(self, because: str) -> bool:
        return self._instance.interrupt(because)

    def abort(self) -> None:
        self._instance.abort()

    def _alone(self, request: InferRequest) -> InferResponse | None:
        instance = self._instance
        try:
            return instance.split(instance.execute(instance.gather([request])), [request])[0]
        except RequestError as error:
            return InferResponse(error=error)
