"""The plain data that a model and the server exchange. None of the model's own classes cross."""

from pickle import PickleBuffer
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench._triton.tensors import DTYPES, Tensors, as_bytes_tensor, datatype_of

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], Any]]  # name, datatype, shape and data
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


# An inference request, to the model or from it: the key by which its sender knows it, its inputs,
# id, requested outputs, parameters as JSON, correlation id, flags and timeout in microseconds.
# A plain tuple takes a fifth as long to pickle as a named one.
RequestMessage: TypeAlias = tuple[int, Packed, str, list[str], str, int | str, int, int]


class ResponseMessage(NamedTuple):
    outputs: Packed
    failure: Failure | None = None
    final: bool = True
    parameters: dict[str, Any] | None = None
    # The lines of the model that made each tensor and, under "", the response.
    places: dict[str, SourceLine] | None = None
    reschedule: bool = False  # this is no response: the model wants the request again


# The fields of a `ResponseMessage`, which a plain tuple may hold too.
Answer: TypeAlias = tuple[
    Packed, Failure | None, bool, dict[str, Any] | None, dict[str, SourceLine] | None, bool
]


def pack(tensors: Tensors) -> Packed:
    packed: Packed = []
    for name, array in tensors.items():
        datatype = datatype_of(array.dtype)
        data: Any
        if datatype == "BYTES":
            data = array.ravel().tolist()
            if set(map(type, data)) != {bytes}:
                data = list(map(bytes, as_bytes_tensor(array).flat))
        elif array.nbytes < _OUT_OF_BAND_BYTES:
            data = bytearray(array.tobytes())
        else:
            data = PickleBuffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        packed.append((name, datatype, array.shape, data))
    return packed


def unpack(packed: Packed) -> Tensors:
    tensors = {}
    for name, datatype, shape, data in packed:
        if datatype == "BYTES":
            tensors[name] = np.array(data, dtype=object).reshape(shape)
        else:  # a view is read-only only because the sender's array was
            buffer: Any = data.obj if type(data) is memoryview else data
            tensors[name] = np.ndarray(shape, DTYPES[datatype], buffer)
    return tensors
