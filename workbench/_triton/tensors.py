"""Triton's data types, their NumPy forms and their bytes on the wire."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from itertools import chain, islice, repeat
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from workbench._base.errors import RequestError

try:
    from ml_dtypes import bfloat16

    _BF16: np.dtype[Any] = np.dtype(bfloat16)
except ImportError:  # in a Python model's own environment, where the bits then pass unread
    _BF16 = np.dtype([("bfloat16", "<u2")])

Array: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Buffer: TypeAlias = bytes | bytearray | memoryview

# Keyed by the protocol's names. A BYTES tensor is an object array of `bytes`.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
    "BF16": _BF16,
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
WORTH_A_VIEW = 32 << 10  # bytes
MAX_AXES = 64  # NumPy's limit
PIECE_ELEMENTS = (
    1 << 15
)  # few enough to handle as Python's objects without holding up other threads


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as a model declares it. `shape` includes any batch axis; -1 is any size."""

    name: str
    datatype: str
    shape: tuple[int, ...] | None  # None when even the rank is unknown
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    """What a model file takes and gives."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    columns: tuple[str, ...] = field(default=(), kw_only=True)  # if it takes a table


@dataclass(frozen=True)
class NamedSignature(Signature):
    """One of the several that a SavedModel may have."""

    method: str  # such as "tensorflow/serving/classify"
    graph_inputs: Mapping[str, str]  # the graph's own name for each input
    graph_outputs: Mapping[str, str]
    configured: bool  # it is the one that the config describes


def datatype_of(dtype: np.dtype[Any]) -> str:
    """The protocol's name for a NumPy type, or NumPy's own name where the protocol has none."""
    return _DATATYPES.get(dtype) or ("BYTES" if dtype.kind in "SUT" else dtype.name)


def dtype_of(datatype: object, tensor: str) -> np.dtype[Any]:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise RequestError(
            f"input '{tensor}' has the unknown datatype {datatype!r}; "
            f"use one of {', '.join(DTYPES)}"
        )
    return DTYPES[datatype]


def format_shape(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def shape_fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    if len(shape) != len(pattern):
        return False
    for axis, expected in enumerate(pattern):
        if expected != -1 and expected != shape[axis]:
            return False
    return True


def as_array(value: object) -> Array:
    """`np.asarray`, without its silent losses.

    Text and bytes stay objects, since fixed-width strings drop trailing zeros and make text of
    numbers. A masked element becomes None, and not the number that lies under the mask.
    """
    if type(value) is np.ndarray:
        return value
    level = [value]
    for _ in range(MAX_AXES + 1):  # a list may hold itself
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) and any(
            map(np.ma.is_masked, level)
        ):
            return np.array(_unmasked(value), object)
        if any(issubclass(kind, str | bytes) for kind in kinds):
            return np.array(value, object)
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = list(chain.from_iterable(row for row in level if isinstance(row, list | tuple)))
    return np.asarray(value)


def _unmasked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_unmasked, value))
    return value.tolist() if isinstance(value, np.ma.MaskedArray) else value


def is_missing(item: object) -> bool:
    """None, or what pandas has in its place."""
    return item is None or type(item).__name__ in ("NAType", "NaTType")


def as_bytes_tensor(array: Array) -> Array:
    """Any array of text or bytes as an object array of `bytes`."""
    if array.dtype.hasobject and set(map(type, array.flat)) == {bytes}:
        return np.array(array, object, order="C")
    items = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
    return np.array(items, dtype=object).reshape(array.shape)


def joined(arrays: Iterable[Array], dtype: np.dtype[Any]) -> Array:
    """Their elements as one flat array. Unlike `np.concatenate`, it does not hold them all."""
    flat = np.empty(0, dtype)
    for array in arrays:
        append(flat, array)
    return flat


def append(flat: Array, more: Array) -> None:
    """Lengthen a flat array in place. Nothing may be a view of it."""
    size = flat.size
    flat.resize(size + more.size, refcheck=False)
    flat[size:] = more.ravel()


def bytes_elements(items: Iterable[bytes]) -> Array:
    """A flat BYTES tensor. Repeats share one object, which can be ten times its content."""
    rest = iter(items)
    piece = list(islice(rest, PIECE_ELEMENTS))
    if len(piece) < 100:
        return np.array(piece, object)
    flat = np.empty(0, object)
    while piece:
        seen: dict[bytes, bytes] = {}
        append(flat, np.array(list(map(seen.setdefault, piece, piece)), object))
        piece = list(islice(rest, PIECE_ELEMENTS))
    return flat


def to_raw(array: Array) -> bytes:
    if array.dtype.kind in "OSUT":
        items = as_bytes_tensor(array).ravel().tolist()
        return b"".join(map(bytes.__add__, map(_LENGTH.pack, map(len, items)), items))
    return array.tobytes()


def raw_view(array: Array) -> Buffer:
    """As `to_raw`, for an array that will not change. A large one is not copied."""
    if array.nbytes < WORTH_A_VIEW or array.dtype.kind in "OSUT":
        return to_raw(array)
    return array.ravel().view(np.uint8).data


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: Buffer) -> Array:
    """A read-only view of `raw` where the type allows one."""
    dtype = dtype_of(datatype, name)
    count = math.prod(shape)
    if datatype == "BYTES":
        return with_shape(name, _serialised(name, raw, count), shape)
    if len(raw) != count * dtype.itemsize:
        raise RequestError(
            f"input byte size mismatch for input '{name}': shape {format_shape(shape)} of "
            f"{datatype} takes {count * dtype.itemsize} bytes, got {len(raw)}"
        )
    return with_shape(name, np.frombuffer(raw, dtype), shape)


def miscounted(name: str, count: int, shape: Sequence[int]) -> RequestError:
    return RequestError(
        f"input '{name}' has shape {format_shape(shape)}, which holds {math.prod(shape)} "
        f"elements, but its data has {count}"
    )


def with_shape(name: str, flat: Array, shape: Sequence[int]) -> Array:
    if flat.size != math.prod(shape):
        raise miscounted(name, flat.size, shape)
    try:
        return flat.reshape(shape)
    except ValueError as error:  # too many axes, or a huge one beside an empty one
        raise RequestError(f"input '{name}' has an impossible shape: {error}") from None


def split_bytes(name: str, raw: Buffer) -> list[bytes]:
    """The elements of a serialised BYTES tensor."""
    return list(_serialised(name, raw, len(raw)))


def _serialised(name: str, raw: Buffer, at_most: int) -> Array:
    # The two kinds of read alternate, so no Python code runs for an element.
    read = BytesIO(raw).read
    order: Iterable[Literal["little"]] = repeat("little")
    lengths = map(int.from_bytes, iter(partial(read, _LENGTH.size), b""), order)
    flat = bytes_elements(islice(map(read, lengths), min(at_most, len(raw)) + 1))
    if count := len(flat):
        last_start = _LENGTH.size * (count - 1) + sum(map(len, flat[:-1]))
        if raw[last_start : last_start + _LENGTH.size] != _LENGTH.pack(len(flat[-1])):
            raise RequestError(
                f"element {count - 1} of BYTES input '{name}' is cut off; each element is "
                "a 4-byte little-endian length followed by that many bytes"
            )
    if count > at_most:
        raise RequestError(
            f"BYTES input '{name}' has a shape that holds {at_most} elements, but its data has more"
        )
    return flat
