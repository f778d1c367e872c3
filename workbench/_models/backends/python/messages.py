"""The plain data that a model and the server exchange. None of the model's own classes cross."""

from pickle import PickleBuffer
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench._triton.tensors import DTYPES, Array, Tensors, as_bytes_tensor, datatype_of

Packed: TypeAlias = dict[str, tuple[str, tuple[int, ...], Any]]  # datatype, shape and data
SourceLine: TypeAlias = tuple[str, int]  # a file and a line

SEQUENCE_START, SEQUENCE_END = 1, 2
_OUT_OF_BAND_BYTES = 32 << 10  # below this, a copy is cheaper than a read of its own


class Failure(NamedTuple):
    message: str
    code: str = "INTERNAL"  # the name of a TritonError code
    traceback: str = ""
    field: str = ""  # the config field that is at fault, if one is


class FailureError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class RequestMessage(NamedTuple):
    """An inference request, to the model or from it."""

    key: int  # how its sender knows it
    inputs: Packed
    id: str
    outputs: list[str]
    parameters: str  # JSON
    correlation_id: int | str
    flags: int
    timeout_microseconds: int


class ResponseMessage(NamedTuple):
    outputs: Packed
    failure: Failure | None = None
    final: bool = True
    parameters: dict[str, Any] | None = None
    # The lines of the model that made each tensor and, under "", the response.
    places: dict[str, SourceLine] | None = None
    reschedule: bool = False  # this is no response: the model wants the request again


def pack(tensors: Tensors) -> Packed:
    packed: Packed = {}
    for name, array in tensors.items():
        datatype = datatype_of(array.dtype)
        data: Any
        if datatype == "BYTES":
            data = [bytes(item) for item in as_bytes_tensor(array).flat]
        elif array.nbytes < _OUT_OF_BAND_BYTES:
            data = bytearray(array.tobytes())
        else:
            data = PickleBuffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        packed[name] = (datatype, array.shape, data)
    return packed


def unpack(packed: Packed) -> Tensors:
    return {name: _array(*parts) for name, parts in packed.items()}


def _array(datatype: str, shape: tuple[int, ...], data: Any) -> Array:
    if datatype == "BYTES":
        return np.array(data, dtype=object).reshape(shape)
    if isinstance(data, memoryview):  # read-only only because the sender's array was
        data = data.obj
    return np.ndarray(shape, DTYPES[datatype], data)
