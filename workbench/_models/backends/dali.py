"""Serialised DALI pipelines. Their decoders read what clients send, so they run in a child.

A pipeline takes a list of samples, not a stacked array. Between the processes each request's
tensors therefore travel on their own, under the name "NUMBER/NAME".
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

from workbench._base.errors import LoadError, ModelError, RequestError
from workbench._models.backends.arrays import ArrayInstance, ErrorIsolatingInstance
from workbench._models.backends.base import Autofill, Instance, ModelSource, Placement
from workbench._models.backends.bindings import Binding, as_bindings, by_position, positions, typed
from workbench._models.backends.out_of_process import (
    OutOfProcessBackend,
    OutOfProcessInstance,
)
from workbench._models.backends.parameters import count_parameter
from workbench._models.backends.python.instance import PythonInstance
from workbench._triton.config import ConfigError, ModelConfig
from workbench._triton.config.findings import error, setting
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import Array, Signature, Tensors, format_shape

# DALI does not ship its schema or tell a pipeline's inputs. These are the numbers of its fields.
_OPERATORS, _OUTPUTS = 5, 7  # of a pipeline
_KIND, _ARGUMENTS, _INSTANCE_NAME = 1, 4, 5  # of an operator
_NAME, _INTEGERS, _STRINGS = 1, 4, 5  # of an argument
_DTYPE, _NDIM = 5, 6  # of an output
_DATATYPES = dict(
    enumerate("UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BOOL".split())  # noqa: SIM905
)
_MAX_RANK = 32  # an unset one is -1, which reads as a huge number
_NO_DEVICE = bytes.fromhex("40e1f2f9ffffffffffff01")  # device_id: -99999; the last value counts


class DaliBackend(OutOfProcessBackend):
    name = "dali"
    filename = "model.dali"
    extra = ("dali", "nvidia.dali")
    batches_listed = False
    parameters = frozenset({"num_threads"})
    reads_config = True  # a pipeline is built for a largest batch

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        count_parameter(source.config, "num_threads")
        config = super().complete(source, autofill)
        if not config.max_batch_size:
            fix = setting("write max_batch_size: 8", "max_batch_size", 8, certain=False)
            message = "a DALI pipeline takes batches; set max_batch_size above 0"
            raise ConfigError([error(message, "max_batch_size", fix)])
        for tensor in () if source.config.input else config.input:
            tensor.allow_ragged_batch = True
        return config

    def scores_rows_alone(self, source: ModelSource) -> bool:
        return True  # a pipeline's batch is a list of samples, and it cannot run without one

    def adapt_signature(self, config: ModelConfig, signature: Signature) -> Signature:
        # A ragged input is not flattened here, as completion would expect.
        ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        inputs = [
            replace(binding, shape=None) if binding.name in ragged else binding
            for binding in as_bindings(signature.inputs)
        ]
        outputs = by_position(config, "output", as_bindings(signature.outputs))
        return Signature(typed(config, "input", inputs), outputs)

    @classmethod
    def describe_in_child(cls, source: ModelSource) -> Signature:
        return _Stored(source.file).signature

    @classmethod
    def load_in_child(cls, source: ModelSource, placement: Placement) -> ArrayInstance:
        return _Pipeline(source, placement)

    @classmethod
    def gpus_in_child(cls) -> Sequence[int]:
        return range(import_module("nvidia.dali.backend").GetCUDADeviceCount())

    def _instance(self, config: ModelConfig, child: PythonInstance) -> Instance:
        # DALI fails a whole batch, and does not say which sample was to blame.
        return ErrorIsolatingInstance(_DaliInstance(config, child))


class _DaliInstance(OutOfProcessInstance):
    """The server's side."""

    def gather(self, requests: Sequence[InferRequest]) -> Tensors:
        return _join_requests([request.inputs for request in requests])

    def split(self, result: Tensors, requests: Sequence[InferRequest]) -> list[InferResponse]:
        return list(map(self._response, _split_requests(result), requests))

    def _response(self, result: Tensors, request: InferRequest) -> InferResponse:
        try:
            return super().split(result, [request])[0]
        except ModelError as failure:  # as when one image decodes to other dims than the config's
            return InferResponse(error=failure)


class _Pipeline(ArrayInstance):
    """The child's side."""

    def __init__(self, source: ModelSource, placement: Placement) -> None:
        config, stored = source.config, _Stored(source.file)
        super().__init__(config)
        if stored.needs_gpu and placement.gpu is None:
            raise LoadError(
                f"{source.file} has operators that need a GPU, and this instance is on the CPU; "
                'write device="cpu" for "mixed" and "gpu", and serialise it again'
            )
        self._serialised = stored.content + (_NO_DEVICE if placement.gpu is None else b"")
        self._options = {
            "batch_size": config.max_batch_size,
            "num_threads": count_parameter(config, "num_threads") or placement.threads,
            "device_id": placement.gpu,
            "prefetch_queue_depth": 1,
        }
        names = [tensor.name for tensor in config.output]
        self._outputs = positions(names, as_bindings(stored.signature.outputs))
        try:
            self._pipeline = self._build()
        except RuntimeError as failure:
            raise LoadError(f"DALI cannot build {source.file}: {_cause(failure)}") from failure

    def execute(self, inputs: Tensors) -> Tensors:
        requests = _split_requests(inputs)
        try:
            for name in requests[0]:
                self._pipeline.feed_input(name, _samples([each[name] for each in requests]))
            results = [each.as_cpu() for each in self._pipeline.run()]
        except Exception as failure:
            self._pipeline = self._build()  # after any failure it refuses to run
            raise RequestError(f"DALI failed: {_cause(failure)}") from failure
        # A copy, since the next run overwrites it.
        results = [each.as_array().copy() if each.is_dense_tensor() else each for each in results]
        answers, start = [], 0
        for request in requests:
            rows = range(start, start + len(next(iter(request.values()))))
            answers.append({n: _stacked(n, results[i], rows) for n, i in self._outputs.items()})
            start = rows.stop
        return _join_requests(answers)

    def _build(self) -> Any:
        from nvidia.dali import Pipeline

        return Pipeline.deserialize(self._serialised, **self._options)


class _Stored:
    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise LoadError(f"{file} is missing; write it with pipeline.serialize(filename=...)")
        self.content = file.read_bytes()
        try:
            pipeline = _fields(self.content)
            operators = list(map(_fields, pipeline[_OPERATORS]))
            inputs = [_input(each) for each in operators if each[_KIND] == [b"ExternalSource"]]
            outputs = [_output(i, _fields(each)) for i, each in enumerate(pipeline[_OUTPUTS])]
            devices = {name for each in operators for name in _argument(each, b"device", _STRINGS)}
        except (DecodeError, TypeError, ValueError, IndexError):
            outputs = []
        if not outputs:
            raise LoadError(
                f"{file} is cut short or is not a serialised DALI pipeline; write it with "
                "pipeline.serialize(filename=...)"
            )
        self.signature = Signature(tuple(inputs), tuple(outputs))
        self.needs_gpu = bool(devices - {b"cpu"})


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    fields = defaultdict(list)
    unknown: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    for field in unknown:
        fields[field.field_number].append(field.data)
    return fields


def _argument(operator: dict[int, list[Any]], name: bytes, kind: int) -> list[Any]:
    arguments = map(_fields, operator[_ARGUMENTS])
    return next((each[kind] for each in arguments if each[_NAME] == [name]), [])


def _input(operator: dict[int, list[Any]]) -> Binding:
    dtype, ndim = (_argument(operator, name, _INTEGERS) for name in (b"dtype", b"ndim"))
    return replace(_slot(operator[_INSTANCE_NAME][0].decode(), dtype, ndim), ragged=True)


def _output(index: int, output: dict[int, list[Any]]) -> Binding:
    own, numbered = output[_NAME][0].decode(), f"DALI_OUTPUT_{index}"
    binding = _slot(numbered if own.startswith("__") else own, output[_DTYPE], output[_NDIM])
    return replace(binding, aliases=(own, numbered))


def _slot(name: str, dtype: list[int], ndim: list[int]) -> Binding:
    shape = (-1,) * (ndim[0] + 1) if ndim and ndim[0] <= _MAX_RANK else None
    return Binding(name, _DATATYPES.get(dtype[0], "") if dtype else "", shape)


def _join_requests(requests: Sequence[Tensors]) -> Tensors:
    return {f"{i}/{name}": each[name] for i, each in enumerate(requests) for name in each}


def _split_requests(tensors: Tensors) -> list[Tensors]:
    requests: defaultdict[str, Tensors] = defaultdict(dict)
    for key, array in tensors.items():
        number, _, name = key.partition("/")
        requests[number][name] = array
    return list(requests.values())


def _samples(arrays: list[Array]) -> Array | list[Array]:
    """DALI takes one array many times faster than a list of its rows."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return [np.asarray(row) for array in arrays for row in array]


def _stacked(name: str, samples: Any, rows: range) -> Any:
    if isinstance(samples, np.ndarray):
        return samples[rows.start : rows.stop]
    arrays = [samples.at(row) for row in rows]
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise RequestError(
            f"the rows of output '{name}' have the shapes {' and '.join(map(format_shape, shapes))}"
            ", which one tensor cannot hold; send them in separate requests, or resize them"
        )
    return np.stack(arrays)


def _cause(failure: Exception) -> str:
    """The operator and its complaint, without the traceback of the pipeline's definition."""
    text = str(failure).removeprefix("Critical error in pipeline:")
    text = text.replace("Current pipeline object is no longer valid.", "")
    if "\nencountered:" in text:
        text = text.partition(",\n")[0] + ": " + text.partition("\nencountered:")[2]
    return " ".join(text.partition("Stacktrace")[0].split())
