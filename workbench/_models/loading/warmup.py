"""The requests that an instance runs before it serves."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, RequestError
from workbench._models.backends.base import ModelSource
from workbench._triton.config.contract import Contract
from workbench._triton.config.proto import protocol_type
from workbench._triton.messages import InferRequest
from workbench._triton.samples import sample_tensor, zero_tensor
from workbench._triton.tensors import DTYPES, Array, Tensors, from_raw

# A slip of the finger in a config must not take the kernel's memory, or hold Apply for days.
_MAX_BATCH_BYTES, _MAX_COUNT = 1 << 30, 10_000
_REQUEST_BYTES = 1024


def _size(datatype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * DTYPES[datatype].itemsize


def _check_size(size: int, what: str) -> None:
    if size > _MAX_BATCH_BYTES:
        raise LoadError(f"{what} would take over {_MAX_BATCH_BYTES} bytes; check its dims")


def unanswered(source: ModelSource, inputs: Tensors) -> InferRequest:
    """A request that the server makes itself, whose response goes nowhere."""
    request = InferRequest(source.config.name, source.version, inputs)
    request.respond = lambda response: None
    return request


def blank_request(source: ModelSource, contract: Contract) -> InferRequest:
    """One row of zeros, enough to make a runtime do its first-call work."""
    tensors = contract.inputs.values()
    _check_size(
        sum(abs(_size(tensor.datatype, tensor.model_shape)) for tensor in tensors), "one row"
    )
    inputs = {
        tensor.name: zero_tensor(tensor.datatype, tuple(map(abs, tensor.model_shape)))
        for tensor in tensors
    }
    return unanswered(source, inputs)


def configured_warmups(
    source: ModelSource, contract: Contract
) -> Iterator[tuple[str, list[InferRequest]]]:
    """Each batch that `model_warmup` asks for, with its sample's name."""
    for sample in source.config.model_warmup:
        rows = max(1, sample.batch_size) if contract.max_batch_size else 1
        row_bytes = sum(_size(protocol_type(t.data_type), t.dims) for t in sample.inputs.values())
        _check_size(rows * (row_bytes + _REQUEST_BYTES), f"warm-up sample '{sample.name}'")
        if sample.count > _MAX_COUNT:
            raise LoadError(f"warm-up sample '{sample.name}' may have a count up to {_MAX_COUNT}")
        for _ in range(max(1, sample.count)):
            try:
                batch = [_request(source, contract, sample) for _ in range(rows)]
            except (RequestError, OSError) as error:
                raise LoadError(f"warm-up sample '{sample.name}' is not valid: {error}") from None
            yield sample.name, batch


def _request(source: ModelSource, contract: Contract, sample: Any) -> InferRequest:
    batch_axis = (1,) if contract.max_batch_size else ()
    tensors = {
        name: _tensor(source, name, spec, (*batch_axis, *spec.dims))
        for name, spec in sample.inputs.items()
    }
    # A sequence model's samples also carry its control inputs, which no client sends.
    is_sequence = source.config.HasField("sequence_batching")
    controls = {n: t for n, t in tensors.items() if is_sequence and n not in contract.inputs}
    request = unanswered(source, {n: t for n, t in tensors.items() if n not in controls})
    contract.accept(request)
    request.inputs |= controls
    return request


def _tensor(source: ModelSource, name: str, spec: Any, shape: tuple[int, ...]) -> Array:
    datatype = protocol_type(spec.data_type)
    if spec.input_data_file:
        raw = (source.folder / "warmup" / spec.input_data_file).read_bytes()
        if datatype != "BYTES":  # Triton reads as much of the file as the tensor needs
            raw = raw[: math.prod(shape) * DTYPES[datatype].itemsize]
        return from_raw(name, datatype, shape, raw)
    if spec.random_data and datatype != "BYTES":
        return sample_tensor(np.random.default_rng(0), datatype, shape, span=(0, 2))
    return zero_tensor(datatype, shape)
